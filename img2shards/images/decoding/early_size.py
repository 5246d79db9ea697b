"""Read an image's size from the first bytes of its file, while the rest is still on its way."""

import struct

from img2shards.images.decoding.decoders import open_image
from img2shards.images.decoding.opened import Size
from img2shards.images.rejection import Rejection

SIZE_COMES_FIRST = frozenset({"jpg", "png", "webp", "gif", "bmp"})
"""The other formats may keep it anywhere."""


def early_size(format: str, start: bytes) -> Size | None:
    """The size that opening the whole file would give, or None if these bytes do not show it."""
    # Pillow reads all of a WebP file to open it, and unpacks a PNG file's text and profile.
    if format == "png":
        size = struct.unpack_from(">II", start, 16) if start[12:16] == b"IHDR" else None
    elif format == "webp":
        size = _webp_size(start)
    else:
        try:
            size = open_image(start).size
        except Rejection:
            return None
    return size if size and all(size) else None


def _webp_size(start: bytes) -> Size | None:
    """By RFC 9649."""
    match start[12:16]:
        case b"VP8X":
            return int.from_bytes(start[24:27], "little") + 1, int.from_bytes(start[27:30], "little") + 1
        case b"VP8L":
            bits = int.from_bytes(start[21:25], "little")
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"VP8 ":
            width, height = struct.unpack_from("<HH", start, 26)
            return width & 0x3FFF, height & 0x3FFF
    return None
