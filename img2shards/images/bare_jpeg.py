"""Keep a JPEG's coded data, where encoding it anew would cost time, bytes and quality."""

import functools
import operator

from PIL import Image

from img2shards.images.decoding.jpeg import JpegImage
from img2shards.images.decoding.jpeg_ending import END_MARKER, last_scan
from img2shards.images.decoding.jpeg_lowpass import without_fine_detail
from img2shards.images.decoding.opened import Size
from img2shards.images.decoding.pillow_internals import decode_whole_jpeg
from img2shards.images.encoders import encode_jpeg
from img2shards.images.rejection import decoding

_JFIF = b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
"""The start of a file whose colours are YCbCr or gray, and whose pixels are square."""
_BASELINE, _PROGRESSIVE, _CODES, _QUANTIZATION, _RESTARTS, _SCAN, _ADOBE = 0xC0, 0xC2, 0xC4, 0xDB, 0xDD, 0xDA, 0xEE
_NEEDED = frozenset({_BASELINE, _PROGRESSIVE, _CODES, _QUANTIZATION, _RESTARTS, _SCAN})
_USUAL_SAMPLING = (b"\x11", b"\x22", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x22\x11\x11")
"""Gray, in two spellings, and 4:4:4, 4:2:2, 4:4:0 and 4:2:0."""


class BareJpeg(JpegImage):
    """A JPEG without metadata. It decodes only if its coded data ends where its pixels do."""

    def decode(self, at_least: Size | None = None) -> tuple[Image.Image, int]:
        factor = self.reduction(at_least) if at_least else 1
        data = without_fine_detail(self.body, self.frame, self.quantization, factor) if factor > 1 else self.body
        with decoding("jpg"):
            return decode_whole_jpeg(memoryview(data)[: -len(END_MARKER)], self.mode, self.size, factor), factor


def without_metadata(source: JpegImage, quality: int) -> BareJpeg | None:
    """The same picture, if every reader decodes its kind and no step of its quantization is finer than `quality`'s."""
    if not (_is_usual(source) and _no_finer(_steps(source), _steps_of_quality(quality))):
        return None
    if not (later := source.later_segments()) or not _has_every_scan(source, later[0]):
        return None
    view = memoryview(source.body)
    # A segment's marker and length are the four bytes before it.
    header = (view[start - 4 : end] for marker, start, end in source.segments if marker in _NEEDED)
    return BareJpeg(b"".join([_JFIF, *header, view[source.segments[-1][2] : later[1]]]))


def _is_usual(source: JpegImage) -> bool:
    """Files of Motion JPEG lack their Huffman tables. Adobe's segment, or the channels' names, can say RGB."""
    return (
        source.coding in (_BASELINE, _PROGRESSIVE)
        and source.frame[7::3] in _USUAL_SAMPLING
        and source.frame[6::3] != b"RGB"
        and any(marker == _CODES for marker, _, _ in source.segments)
        and (source.gray or all(source.body[start + 11 : start + 12] == b"\1" for start in _adobe_segments(source)))
    )


def _adobe_segments(source: JpegImage) -> list[int]:
    return [
        start for marker, start, _ in source.segments if marker == _ADOBE and source.body.startswith(b"Adobe", start)
    ]


def _has_every_scan(source: JpegImage, later_segments: bytes) -> bool:
    _, start, end = source.segments[-1]
    try:
        last_scan(source.body[start - 4 : end] + later_segments, 2, source.frame[6::3], source.progressive)
    except ValueError:
        return False
    return True


def _steps(source: JpegImage) -> list[bytes]:
    """Each channel's 64 steps of quantization. A table that is missing, or has 16-bit steps, gives none."""
    tables = {}
    for start, end in source.quantization:
        for at in range(start, end, 65):
            if source.body[at] > 3:
                return [b""]
            tables[source.body[at]] = source.body[at + 1 : at + 65]
    return [tables.get(number, b"") for number in source.frame[8::3]]


@functools.cache
def _steps_of_quality(quality: int) -> list[bytes]:
    return _steps(JpegImage(encode_jpeg(Image.new("RGB", (1, 1)), quality)))


def _no_finer(steps: list[bytes], limits: list[bytes]) -> bool:
    return all(len(own) == 64 and all(map(operator.ge, own, limit)) for own, limit in zip(steps, limits, strict=False))
