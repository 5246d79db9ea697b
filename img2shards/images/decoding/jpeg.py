"""Read a JPEG file's segments, and decode it at the smallest size that will do, unless any of its picture is lost.

Where the coded data ends early, libjpeg paints the rest gray and warns. Pillow hides that warning, so simplejpeg
decodes. It stops at the first warning, harmless or not, which is why an odd file gets a second, closer look.
"""

import functools
import io
import random
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import simplejpeg  # type: ignore[import-untyped, unused-ignore]
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from img2shards.images.decoding.opened import OpenedImage, Size
from img2shards.images.decoding.sketch import make_sketch
from img2shards.images.rejection import damaged, decoding, unsupported

BASELINE, PROGRESSIVE, CODES, SCAN, QUANTIZATION, RESTARTS, ADOBE = 0xC0, 0xC2, 0xC4, 0xDA, 0xDB, 0xDD, 0xEE
_EXTENDED, _START, _END, _APP1, _APP2 = 0xC1, 0xD8, 0xD9, 0xE1, 0xE2
_FRAMES = frozenset(range(0xC0, 0xD0)) - {CODES, 0xC8, 0xCC}
METADATA = frozenset({*range(_APP1, ADOBE), 0xEF, 0xFE})
"""JFIF's segment and Adobe's are not among these, since they say how the colours are coded."""
MARKER = re.compile(rb"\xff[^\x00\xff\x01\xd0-\xd7]")
"""The next marker that is not a restart. Like libjpeg, it passes over fill bytes and stray ones."""
END_MARKER = b"\xff\xd9"
_ENDING = re.compile(END_MARKER)
_LAYOUTS = {
    # Channels: (Pillow's mode, simplejpeg's name for the decoded bytes, and Pillow's). Adobe stores ink inverted.
    1: ("L", "GRAY", "L"),
    3: ("RGB", "RGBX", "RGBX"),
    4: ("CMYK", "CMYK", "CMYK;I"),
}

_LOSS_WARNING = re.compile("premature end of data segment|instead of RST|bad Huffman code")
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_TEXT = bytes([*b"\t\r\n", *range(0x20, 0x7F)])
_MARKUP = re.compile(rb"<(?:!doctype|\?xml|html|head|body|script|div |br />)|HTTP/1\.", re.IGNORECASE)
_CHANCE_TEXT = 8
"""So many of the last bytes of real coded data may look like text."""
_MOST_STRAY, _MOST_STRAY_BEFORE_END = 16, 256
"""Bytes after the last pixel, and where an end marker follows them. Beyond that, junk may have filled a cut."""
_NOISE = random.Random(0).randbytes(4096).replace(b"\xff", b"\xfe")


class JpegSegment(NamedTuple):
    marker: int
    start: int
    """Of its contents. Its marker and length are the four bytes before."""
    end: int


def jpeg_parts(body: bytes) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start and end, up to the first scan. That is taken to last until the end marker."""
    for marker, start, end in _segments(body, 2):
        if marker == SCAN:
            # Nearly every file ends there, which saves a search.
            ending = None if body.endswith(END_MARKER) else _ENDING.search(body, end)
            yield marker, start, ending.end() if ending else len(body)
            return
        yield marker, start, end


def _segments(body: bytes, end: int) -> Iterator[JpegSegment]:
    while match := MARKER.search(body, end):
        at = match.end()
        end = at + max(2, int.from_bytes(body[at : at + 2]))
        if body[at - 1] in (_START, _END) or end > len(body):
            return
        yield JpegSegment(body[at - 1], at + 2, end)


class JpegImage(OpenedImage):
    format = "jpg"

    def __init__(self, body: bytes) -> None:
        self.body, self.coding, self._flawless = body, 0, False
        self.header: list[JpegSegment] = []
        """The segments up to the first scan's, without metadata."""
        profile_parts: list[bytes] = []
        for segment in _segments(body, 2):
            marker, start, end = segment
            if marker not in METADATA:
                self.header.append(segment)
            if marker == SCAN and self.coding:
                self.profile = b"".join(part[2:] for part in sorted(profile_parts))
                return
            if marker in _FRAMES:
                self._read_frame(marker, body[start:end])
            elif marker == _APP1 and not self.exif and body.startswith(b"Exif\0", start):
                self.exif = body[start + 6 : end]
            elif marker == _APP2 and body.startswith(b"ICC_PROFILE\0", start):
                profile_parts.append(body[start + 12 : end])
        raise damaged("jpg")

    def _read_frame(self, marker: int, frame: bytes) -> None:
        if self.coding or len(frame) < 6:
            raise damaged("jpg")
        bits, height, width, channels = struct.unpack_from(">BHHB", frame)
        if not (width and height) or len(frame) != 6 + 3 * channels:
            raise damaged("jpg")
        # Browsers show none of these, and libjpeg cannot tell whether arithmetic-coded data is cut.
        if marker not in (BASELINE, _EXTENDED, PROGRESSIVE) or bits != 8 or channels not in _LAYOUTS:
            raise unsupported("12-bit, arithmetic-coded, lossless and two-channel JPEG")
        self.coding, self.frame, self.size = marker, frame, (width, height)
        self.gray, self.plain = channels == 1, channels != 4
        self._mode, self._decoded_as, self._raw_mode = _LAYOUTS[channels]

    @functools.cached_property
    def scans(self) -> list[JpegSegment]:
        """The segments from the first scan's to the one after which every coefficient has all its bits."""
        missing, found = dict.fromkeys(self.frame[6::3], 2**64 - 1), []
        for segment in _segments(self.body, self.header[-1].start - 4):
            found.append(segment)
            if segment.marker == SCAN and segment.end - segment.start >= 6:
                *channels, first, last, bits = self.body[segment.start + 1 : segment.end]
                band = 0 if bits & 15 else (2 << last) - (1 << first)
                for channel in missing.keys() & channels[::2]:
                    missing[channel] &= ~band if self.coding == PROGRESSIVE else 0
                if not any(missing.values()):
                    return found
        raise damaged("jpg")

    def looks_whole(self) -> bool:
        """Nothing in a JPEG's structure shows a cut, so this decodes as little as libjpeg can."""
        if not self._flawless:
            with suppress(ValueError):
                pixels = self._strictly(self._for_decoder(1), "GRAY" if self.plain else "CMYK", 8)
                self._flawless, self.sketch = True, make_sketch(Image.fromarray(pixels[..., 0]), self.size)
        return self._flawless

    def _decode(self, at_least: Size | None) -> tuple[Image.Image, int]:
        factor = self._reduction(at_least) if at_least else 1
        try:
            pixels = self._strictly(self._for_decoder(factor), self._decoded_as, factor)
            self._flawless = True
        except ValueError:
            return self._decode_odd(factor)
        image = Image.new(self._mode, pixels.shape[1::-1], None)  # Image.frombytes would first paint it black.
        image.frombytes(pixels, "raw", self._raw_mode)
        return image, factor

    def _strictly(self, data: bytes, decoded_as: str, factor: int) -> Any:
        """Raises ValueError with libjpeg's first complaint."""
        width, height = (-(-side // factor) if factor > 1 else 0 for side in self.size)
        try:
            # The fast transform and upsampling would save 0.1 ms, and cost a re-encoded photo 5 dB.
            return simplejpeg.decode_jpeg(data, decoded_as, min_width=width, min_height=height)
        except ValueError as error:
            if re.search("Insufficient memory|allocation failure", str(error)):
                raise MemoryError(str(error)) from error
            raise

    def _decode_odd(self, factor: int) -> tuple[Image.Image, int]:
        """libjpeg takes any bytes for coded data. So a picture counts as whole only if it ends where its data does."""
        end = self._end_of_data()
        try:
            self._strictly(self._for_decoder(1, end) + END_MARKER, self._decoded_as, 8)
        except ValueError as warning:
            if _LOSS_WARNING.search(str(warning)):
                raise damaged("jpg") from None
        stray = _MOST_STRAY_BEFORE_END if self.body.startswith(END_MARKER, end) else _MOST_STRAY
        with decoding("jpg", self.size):
            has_room_for_junk = end - stray > self.scans[-1].end
            if self._goes_on_after(end, end) or (has_room_for_junk and not self._goes_on_after(end - stray, end)):
                raise damaged("jpg")
            image = JpegImageFile(io.BytesIO(self._for_decoder(factor, end) + END_MARKER))
            drafted = image.draft(None, (self.size[0] // factor, self.size[1] // factor))
            image.load()
        return image, round(self.size[0] / drafted[1][2]) if drafted else 1

    def _goes_on_after(self, end: int, data_end: int) -> bool:
        """Whether the picture depends on the bytes from `end` on: on noise there, or on the file's own."""
        data, restarts = self._for_decoder(1, end), len(_RESTART.findall(self.body, self.scans[-1].end, end))
        data, more = data.rstrip(b"\xff"), _NOISE + bytes([0xFF, 0xD0 + restarts % 8]) + _NOISE
        files = (data, data + more, *[self._for_decoder(1, data_end)] * (end < data_end))
        pictures = (JpegImageFile(io.BytesIO(file + END_MARKER)) for file in files)
        return len({hash(picture.tobytes()) for picture in pictures}) > 1

    def _end_of_data(self) -> int:
        """A cut file may go on with a server's error message, or with the zeros of an unfinished copy."""
        start = self.scans[-1].end
        stops = [match.start() for pattern in (MARKER, _MARKUP) if (match := pattern.search(self.body, start))]
        coded = self.body[start : min(stops, default=None)].rstrip(b"\xff")
        coded = coded[: len(coded.rstrip(_TEXT)) + _CHANCE_TEXT]
        if coded.endswith(b"\0\0"):
            coded = coded.rstrip(b"\0")
        return start + len(coded) + coded.endswith(b"\xff")  # In coded data, a zero follows every 0xFF.

    def _reduction(self, at_least: Size) -> int:
        spare = min(self.size[0] // at_least[0], self.size[1] // at_least[1])
        across, down = divmod(self.frame[7], 16)
        if across != down:  # Colour that is subsampled along one axis only stays so in a reduced decode.
            spare //= 2
        # At 1/8 only the mean of each block is left, so fine detail cannot be filtered out first.
        # That scale is used only where a further threefold shrinking will smooth the moire.
        # Scales such as 3/8 have no SIMD code, and are no faster than 1/2.
        return 8 if spare >= 24 else 4 if spare >= 4 else 2 if spare >= 2 else 1

    def _for_decoder(self, factor: int, stop: int | None = None) -> bytes:
        """The file without the metadata and stray bytes that a decoder might complain of, if it has every scan."""
        view = memoryview(self.body)
        parts: list[bytes | bytearray | memoryview] = [view[:2]]
        for marker, start, end in self.header:
            filtered = marker == QUANTIZATION and factor > 1
            segment = view[start - 4 : end]
            parts.append(_without_fine_detail(bytearray(segment), self.frame, factor) if filtered else segment)
        return b"".join([*parts, view[self.scans[0].end : stop]])


def _without_fine_detail(segment: bytearray, frame: bytes, factor: int) -> bytearray:
    """Change a segment of quantization tables for a decode at 1/`factor` size.

    libjpeg-turbo shrinks by averaging pixels, which folds detail that the smaller image cannot hold into moire. A zero
    in a table removes that frequency from every block beforehand, and costs no time.
    """
    at = 4
    while at < len(segment):
        kept, width = _kept_frequencies(frame[7:], factor).get(segment[at] & 15, 8), 2 if segment[at] >> 4 else 1
        values = slice(at + 1, at + 1 + 64 * width)
        if values.stop <= len(segment) and 1 < kept < 8:
            segment[values] = (int.from_bytes(segment[values]) & _mask(kept, width)).to_bytes(64 * width)
        at = values.stop
    return segment


@functools.lru_cache
def _kept_frequencies(channels: bytes, factor: int) -> dict[int, int]:
    """For each table, how many of a block's 8 frequencies per axis fit. Subsampled colour is shrunk less."""
    samplings = [(sampling >> 4 or 1, sampling & 15 or 1) for sampling in channels[::3]]
    widest, tallest = map(max, zip(*samplings, strict=True))
    kept: dict[int, int] = {}
    for (across, down), table in zip(samplings, channels[1::3], strict=True):
        kept[table] = max(kept.get(table, 0), 8 // factor * max(widest // across, tallest // down))
    return kept


@functools.cache
def _mask(kept: int, width: int) -> int:
    # Tables run in zigzag order. The mask is symmetric, so the direction along each diagonal does not matter.
    cells = sorted(((u, v) for u in range(8) for v in range(8)), key=lambda cell: (sum(cell), cell))
    return int.from_bytes(b"".join((b"\xff" if max(cell) < kept else b"\0") * width for cell in cells))
