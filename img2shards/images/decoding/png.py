"""Open PNG files whose metadata Pillow refuses, as it does any text or profile of over 1 MB. Browsers show them."""

import io
import struct
import zlib
from contextlib import suppress

from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from img2shards.images.decoding.containers import png_chunks
from img2shards.images.editing.profiles import LARGEST_PROFILE

_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_HEADER_END = 33
"""After the signature and the IHDR chunk."""


def open_png(body: bytes) -> tuple[Image.Image, bytes]:
    """The image, and the bytes that it is read from: `body` itself, or a copy with less metadata."""
    try:
        _check_late_text(body)
        return PngImageFile(io.BytesIO(body)), body
    except (ValueError, SyntaxError):
        parts, profile = [body[:8]], b""
        for kind, start, end in png_chunks(body):
            sound = zlib.crc32(body[start - 4 : end]) == int.from_bytes(body[end : end + 4])
            if kind == b"iCCP" and sound:
                with suppress(zlib.error):
                    packed = body[start:end].partition(b"\0")[2][1:]
                    profile = zlib.decompressobj().decompress(packed, LARGEST_PROFILE + 1)
            elif kind[:1].isupper() or (sound and kind not in _TEXT):
                parts.append(body[start - 8 : end + 4])
        image = PngImageFile(io.BytesIO(bare := b"".join(parts)))
        image.info["icc_profile"] = profile
        return image, bare


def _check_late_text(body: bytes) -> None:
    """Pillow reads the text after the pixels only once it has decoded them, so it is shown that text first."""
    late: list[bytes] = []
    pixels = b""
    with suppress(struct.error):  # A cut file is reported when it is decoded.
        for kind, start, end in png_chunks(body):
            if kind == b"IDAT":
                pixels = body[start - 8 : start]
            elif pixels and kind in _TEXT[1:]:
                late.append(body[start - 8 : end + 4])
    if late:
        PngImageFile(io.BytesIO(b"".join([body[:_HEADER_END], *late, pixels])))
