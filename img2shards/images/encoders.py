"""Encode an L or RGB image, with no metadata."""

import contextlib
import io
import os
import threading
import weakref

from PIL import Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from img2shards.options.images import ImageOptions

_SMALL_PIXELS = 100_000
"""Up to this many pixels, holding the GIL costs other threads less than handing it over would."""
_KEPT_BYTES = 2 << 20


def encode(image: Image.Image, options: ImageOptions) -> bytes:
    image.info = {}  # The encoders would embed the source's profile, comment and transparent colour.
    quality = options.encode_quality
    if options.encode_format == "jpg":
        return encode_jpeg(image, quality)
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


def encode_jpeg(image: Image.Image, quality: int) -> bytes:
    if image.width * image.height > _SMALL_PIXELS and hasattr(os, "memfd_create"):
        # Pillow releases the GIL only when it writes to a descriptor. Without one to spare, the bytes are the same.
        with contextlib.suppress(OSError):
            return _memory_file.encode(image, quality)
    return _saved(image, JpegImagePlugin.JpegImageFile.format, quality=quality)


def _saved(image: Image.Image, format: str | None, **settings: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **settings)
    return file.getvalue()
