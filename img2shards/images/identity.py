"""Know a picture again without decoding it, although its file has another time stamp or request id each time."""

import struct
from collections.abc import Callable, Iterable

from zlib_ng.zlib_ng import crc32

from img2shards.images.decoding import jpeg
from img2shards.images.decoding.containers import gif_blocks, png_chunks, webp_chunks
from img2shards.images.decoding.png import TEXT_CHUNKS
from img2shards.images.decoding.signatures import identify
from img2shards.images.rejection import Rejection

_PARTS: dict[str, Callable[[bytes], Iterable[tuple[object, int, int]]]] = {
    "jpg": jpeg.jpeg_parts,
    "png": png_chunks,
    "gif": gif_blocks,
    "webp": webp_chunks,
}
_METADATA = {*jpeg.METADATA, *TEXT_CHUNKS, b"tIME", b"eXIf", b"!\xfe", b"!\xff", b"EXIF", b"XMP "}


def picture_id(body: bytes) -> str:
    """The length and checksum of a file without its metadata and whatever follows its end. Empty if it is no image."""
    try:
        walk = _PARTS.get(identify(body))
        spans = [(start, end) for kind, start, end in walk(body) if kind not in _METADATA] if walk else [(0, len(body))]
    except (Rejection, IndexError, struct.error):
        return ""
    picture = b"".join(memoryview(body)[start:end] for start, end in spans)
    return f"{len(picture)}-{crc32(picture):08x}"
