"""Make the stored file, with no metadata: encode pixels, or keep a JPEG's coded data where that is no worse."""

import contextlib
import functools
import io
import operator
import os
import threading
import weakref

from PIL import Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from img2shards.images.decoding import jpeg
from img2shards.images.decoding.jpeg import JpegImage
from img2shards.options.images import ImageOptions

_SMALL_PIXELS = 100_000
"""Up to this many pixels, holding the GIL costs other threads less than handing it over would."""
_KEPT_BYTES = 2 << 20
_JFIF = b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
"""The start of a file whose colours are YCbCr or gray, and whose pixels are square."""
_NEEDED = frozenset({jpeg.BASELINE, jpeg.PROGRESSIVE, jpeg.CODES, jpeg.QUANTIZATION, jpeg.RESTARTS, jpeg.SCAN})
_USUAL_SAMPLING = (b"\x11", b"\x22", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x22\x11\x11")
"""Gray, in two spellings, and 4:4:4, 4:2:2, 4:4:0 and 4:2:0."""


def encode(image: Image.Image, options: ImageOptions) -> bytes:
    image.info = {}  # The encoders would embed the source's profile, comment and transparent colour.
    quality = options.encode_quality
    if options.encode_format == "jpg":
        return _encode_jpeg(image, quality)
    if options.encode_format == "png":
        return _saved(image, PngImagePlugin.PngImageFile.format, compress_level=options.png_compression)
    settings = {"lossless": True} if quality > 100 else {"quality": quality}
    return _saved(image, WebPImagePlugin.WebPImageFile.format, **settings)


class _MemoryFile(threading.local):
    """A thread's file in memory. It is kept, since a new one would pay for its pages on every image."""

    _file: io.FileIO | None = None

    def encode(self, image: Image.Image, quality: int) -> bytes:
        if self._file is None:
            self._file = io.FileIO(os.memfd_create("jpeg"), "r+", closefd=False)
            weakref.finalize(self._file, os.close, self._file.fileno())
        file = self._file
        file.seek(0)
        image.save(file, JpegImagePlugin.JpegImageFile.format, quality=quality)
        data = os.pread(file.fileno(), file.tell(), 0)
        if len(data) > _KEPT_BYTES:
            file.truncate(_KEPT_BYTES)
        return data


_memory_file = _MemoryFile()


def _encode_jpeg(image: Image.Image, quality: int) -> bytes:
    """simplejpeg's encoder is not used: whatever it is told, it takes the fast, rough transform."""
    if image.width * image.height > _SMALL_PIXELS and hasattr(os, "memfd_create"):
        # Pillow releases the GIL only when it writes to a descriptor. Without one to spare, the bytes are the same.
        with contextlib.suppress(OSError):
            return _memory_file.encode(image, quality)
    return _saved(image, JpegImagePlugin.JpegImageFile.format, quality=quality)


def _saved(image: Image.Image, format: str | None, **settings: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **settings)
    return file.getvalue()


def bare_jpeg(source: JpegImage, quality: int) -> JpegImage | None:
    """The same picture, if every reader decodes its kind and no step of its quantization is finer than `quality`'s."""
    if not (_is_usual(source) and _no_finer(_steps(source), _steps_of_quality(quality))):
        return None
    ending = jpeg.MARKER.search(source.body, source.scans[-1].end)
    if not ending or ending[0] != jpeg.END_MARKER:
        return None
    view = memoryview(source.body)
    header = (view[start - 4 : end] for marker, start, end in source.header if marker in _NEEDED)
    return JpegImage(b"".join([_JFIF, *header, view[source.scans[0].end : ending.end()]]))


def _is_usual(source: JpegImage) -> bool:
    """Files of Motion JPEG lack their Huffman tables. Adobe's segment, or the channels' names, can say RGB."""
    transforms = {source.body[start + 11 : start + 12] for marker, start, _ in source.header if marker == jpeg.ADOBE}
    return (
        source.coding in _NEEDED
        and source.frame[7::3] in _USUAL_SAMPLING
        and source.frame[6::3] != b"RGB"
        and (source.gray or transforms <= {b"\1"})
        and any(segment.marker == jpeg.CODES for segment in source.header)
        and all(segment.marker in _NEEDED for segment in source.scans)
    )


def _steps(source: JpegImage) -> list[bytes]:
    """Each channel's 64 steps of quantization. A table that is missing, or has 16-bit steps, gives none."""
    tables = {}
    for marker, start, end in source.header:
        for at in range(start, end, 65) if marker == jpeg.QUANTIZATION else ():
            if source.body[at] > 3:
                return [b""]
            tables[source.body[at]] = source.body[at + 1 : at + 65]
    return [tables.get(number, b"") for number in source.frame[8::3]]


@functools.cache
def _steps_of_quality(quality: int) -> list[bytes]:
    return _steps(JpegImage(_encode_jpeg(Image.new("RGB", (1, 1)), quality)))


def _no_finer(steps: list[bytes], limits: list[bytes]) -> bool:
    return all(len(own) == 64 and all(map(operator.ge, own, limit)) for own, limit in zip(steps, limits, strict=False))
