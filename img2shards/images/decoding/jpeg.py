"""Read a JPEG file's segments, and decode it at the smallest size that will do."""

import struct
from contextlib import suppress

from PIL import Image

from img2shards.images.decoding.jpeg_ending import END_MARKER, MARKER, segment_end, with_end_marker
from img2shards.images.decoding.jpeg_lowpass import without_fine_detail
from img2shards.images.decoding.opened import OpenedImage, Size
from img2shards.images.decoding.pillow_internals import decode_jpeg
from img2shards.images.rejection import Rejection, damaged, decoding
from img2shards.options.images import LONGEST_SIDE

_START, _END, _SCAN, _CODES, _QUANTIZATION, _APP1, _APP2 = 0xD8, 0xD9, 0xDA, 0xC4, 0xDB, 0xE1, 0xE2
_RESTARTS = 0xDD
_FRAMES = frozenset(range(0xC0, 0xD0)) - {_CODES, 0xC8, 0xCC}
_PROGRESSIVE, _LOSSLESS = 0xC2, 0xC3
_HUFFMAN = frozenset({0xC0, 0xC1, _PROGRESSIVE})
_DECODABLE = _HUFFMAN | {_LOSSLESS, 0xC9, 0xCA}
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}


class JpegImage(OpenedImage):
    format = "jpg"

    def __init__(self, body: bytes) -> None:
        self.body = body
        self.coding = 0
        self.segments: list[tuple[int, int, int]] = []
        """Up to the first scan's header: each one's marker, and where its contents start and end."""
        profile_parts: list[bytes] = []
        end = 2
        while match := MARKER.search(body, end):
            at = match.end()
            marker, start, end = body[at - 1], at + 2, segment_end(body, at)
            if marker in (_START, _END) or end > len(body):
                break
            self.segments.append((marker, start, end))
            if marker == _SCAN and self.coding:
                self._scan_header, self._scan = at, end
                self.profile = b"".join(part[2:] for part in sorted(profile_parts))
                return
            if marker in _FRAMES:
                self._read_frame(marker, body[start:end])
                self._frame_start = start
            elif marker == _APP1 and not self.exif and body.startswith(b"Exif\0", start):
                self.exif = body[start + 6 : end]
            elif marker == _APP2 and body.startswith(b"ICC_PROFILE\0", start):
                profile_parts.append(body[start + 12 : end])
        raise damaged("jpg")

    def _read_frame(self, marker: int, frame: bytes) -> None:
        # The decoder writes rows as wide as the frame that it finds, so there must be no doubt which that is.
        if self.coding or len(frame) < 6:
            raise damaged("jpg")
        bits, height, width, channels = struct.unpack_from(">BHHB", frame)
        if not (width and height) or len(frame) != 6 + 3 * channels:
            raise damaged("jpg")
        if marker not in _DECODABLE or bits != 8 or channels not in _MODES:
            raise Rejection("unsupported_format", "12-bit, hierarchical and two-channel JPEG images are not supported")
        self.coding, self.frame = marker, frame
        self.mode = _MODES[channels]
        self.size = width, height
        self.gray, self.progressive = channels == 1, marker == _PROGRESSIVE
        self.plain = channels != 4 and marker in _HUFFMAN

    @property
    def quantization(self) -> list[tuple[int, int]]:
        return [(start, end) for marker, start, end in self.segments if marker == _QUANTIZATION]

    def decode(self, at_least: Size | None = None) -> tuple[Image.Image, int]:
        factor = self.reduction(at_least) if at_least else 1
        # Without an end marker, the decoder would take zeros in place of a file's lost end for picture.
        if self.body.rfind(END_MARKER, self._scan) >= 0:
            with suppress(Rejection):  # The marker may belong to a trailer that replaced the real one.
                return self._decode(self.body, factor), factor
        if self.coding not in _HUFFMAN:
            raise damaged("jpg")
        with decoding("jpg"):
            body = with_end_marker(self.body, self._scan_header, self.frame[6::3], self.progressive, self._decode)
        return self._decode(body, factor), factor

    def _decode(self, body: bytes, factor: int = 1) -> Image.Image:
        data = body if factor == 1 else without_fine_detail(body, self.frame, self.quantization, factor)
        with decoding("jpg"):
            return decode_jpeg(data, self.mode, self.size, factor)

    def reduction(self, at_least: Size) -> int:
        if self.coding == _LOSSLESS:  # libjpeg would ignore the factor.
            return 1
        spare = min(self.size[0] // at_least[0], self.size[1] // at_least[1])
        across, down = divmod(self.frame[7], 16)
        if across != down:  # Colour that is subsampled along one axis only stays so in a reduced decode.
            spare //= 2
        # At 1/8 only the mean of each block is left, so fine detail cannot be filtered out first.
        # That scale is used only where a further threefold shrinking will smooth the moire.
        return 8 if spare >= 24 else 4 if spare >= 4 else 2 if spare >= 2 else 1

    def looks_whole(self) -> bool:
        """libjpeg refuses bad segments but never bad coded data, so it is tried on the segments alone."""
        if self.coding not in _HUFFMAN or max(self.size) > LONGEST_SIDE["jpg"] or not (later := self.later_segments()):
            return False
        skeleton = bytearray(self.body[: self._scan]) + later[0]
        struct.pack_into(">HH", skeleton, self._frame_start + 1, 1, 1)
        try:
            decode_jpeg(skeleton, self.mode, (1, 1), 1)
        except ValueError:
            return False
        return True

    def later_segments(self) -> tuple[bytes, int] | None:
        """Those from the first scan to the end marker, and where that ends. A cut file has no end marker."""
        body, position = self.body, self._scan
        segments: list[bytes] = []
        while match := MARKER.search(body, position):
            marker = match[0][1]
            if marker == _END:
                return b"".join(segments) + match[0], match.end()
            if not self.progressive or marker not in (_CODES, _RESTARTS, _SCAN):
                break
            position = segment_end(body, match.end())
            segments.append(body[match.start() : position])
        return None
