"""Know a picture again, although it has another time stamp or request id each time."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable

from zlib_ng.zlib_ng import crc32

from img2shards.images.decoding import jpeg
from img2shards.images.decoding.containers import gif_blocks, png_chunks, webp_chunks
from img2shards.images.decoding.decoders import open_image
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
_PIXELS = {jpeg.SCAN, b"IDAT", b",", b"VP8 ", b"VP8L", b"ANMF"}
_MOST_PARTS = 20_000
"""Padding reads as millions of empty ones."""
_SKETCHED_SIZE = 64, 64


def picture_id(body: bytes) -> str:
    """The length and checksum of a file without its metadata and whatever follows its end. Empty if it is no image."""
    try:
        walk = _PARTS.get(identify(body))
        parts = list(itertools.islice(walk(body), _MOST_PARTS)) if walk else []
    except (Rejection, IndexError, struct.error):
        return ""
    # Where the walk has gone astray, the parts might be all that two different pictures have in common.
    if len(parts) < _MOST_PARTS and any(kind in _PIXELS for kind, _, _ in parts):
        pieces = [memoryview(body)[start:end] for kind, start, end in parts if kind not in _METADATA]
    else:
        pieces = [memoryview(body)]
    return f"{sum(map(len, pieces))}-{functools.reduce(lambda crc, piece: crc32(piece, crc), pieces, 0):08x}"


def sketch_of(stored: bytes) -> str:
    """That of an image which has been decoded before, and so will not crash a decoder. Empty if it is damaged."""
    try:
        (image := open_image(stored)).decode(_SKETCHED_SIZE)
    except Rejection:
        return ""
    return image.sketch
