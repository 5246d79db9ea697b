"""Walk the chunks, blocks and boxes of image files: to find where they were cut off, and what Pillow leaves unread."""

import struct
from collections.abc import Callable, Iterator

from zlib_ng import zlib_ng

from img2shards.images.rejection import damaged

_IPMA_HEADER = 16
"""Length, type, version with flags, and the number of entries."""


def ends_properly(format: str, body: bytes) -> bool:
    """True if the structure is complete, False if it leaves doubt. Rejects a file that is plainly damaged."""
    check = _CHECKS.get(format)
    try:
        return check is not None and check(body)
    except (EOFError, IndexError, ValueError, struct.error):
        raise damaged(format) from None


def png_chunks(body: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's type, and where its data starts and ends."""
    position, kind = 8, b""
    while position < len(body) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", body, position)
        yield kind, position + 8, position + 8 + length
        position += length + 12


def gif_blocks(body: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The screen, and then each block's introducer with any label, and where the block starts and ends."""
    yield b"GIF", 0, (position := 13 + _palette_length(body[10]))
    while body.startswith((b"!", b","), start := position):
        is_image = body[start] == ord(",")
        position += 11 + _palette_length(body[start + 9]) if is_image else 2
        while length := body[position]:
            position += 1 + length
        yield body[start : start + 2 - is_image], start, (position := position + 1)
    if position != len(body):
        yield bytes([body[position]]), position, position + 1


def webp_chunks(body: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's type, and where its data starts and ends."""
    position = 12
    while position < 8 + int.from_bytes(body[4:8], "little"):
        kind, length = struct.unpack_from("<4sI", body, position)
        yield kind, position + 8, position + 8 + length
        position += 8 + length + length % 2


def iso_boxes(body: bytes, position: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Each box's type, and where the box, with its header, starts and ends."""
    while position + 8 <= end:
        length, kind = struct.unpack_from(">I4s", body, position)
        if length == 1:
            length = int.from_bytes(body[position + 8 : position + 16])
        if length < 8:
            return
        yield kind, position, position + length
        position += length


def _png(body: bytes) -> bool:
    view, kinds, sound = memoryview(body), set(), True
    for kind, start, end in png_chunks(body):
        (checksum,) = struct.unpack_from(">I", body, end)
        if zlib_ng.crc32(view[start - 4 : end]) != checksum:
            if kind == b"IDAT":  # Pillow does not check these, and may decode wrong pixels from them.
                raise ValueError("bad checksum")
            sound = False
        kinds.add(kind)
    return sound and {b"IDAT", b"IEND"} <= kinds


def _gif(body: bytes) -> bool:
    return any(kind == b";" for kind, _, _ in gif_blocks(body))  # Some encoders leave the trailer out.


def _palette_length(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0


def _webp(body: bytes) -> bool:
    if len(body) < 8 + int.from_bytes(body[4:8], "little"):
        raise EOFError
    return True


def _iso(body: bytes) -> bool:
    ends = [end for kind, _, end in iso_boxes(body, 0, len(body)) if kind == b"mdat"]
    if ends and ends[-1] > len(body):  # libheif would leave the missing tiles blank.
        raise EOFError
    return ends == [len(body)]


_CHECKS: dict[str, Callable[[bytes], bool]] = {"png": _png, "gif": _gif, "webp": _webp, "avif": _iso, "heic": _iso}


def nclx_code_points(body: bytes) -> tuple[int, int]:
    """The primaries and transfer curve of an AVIF or HEIC file. Encoders list the main image's properties first."""
    start, end = _properties(body)
    at = body.find(b"colrnclx", start, end)
    return struct.unpack_from(">HH", body, at + 8) if at > 0 else (2, 2)


def merge_property_lists(body: bytes) -> bytes:
    """Early AVIF encoders gave each item an `ipma` box of its own, and libavif refuses more than one."""
    start, end = _properties(body)
    children = [(kind, body[left:right]) for kind, left, right in iso_boxes(body, start + 8, end)]
    lists = [box for kind, box in children if kind == b"ipma"]
    if len(lists) < 2 or len({box[8:12] for box in lists}) > 1:
        return body
    count = sum(int.from_bytes(box[12:16]) for box in lists)
    merged = _box(b"ipma", lists[0][8:12] + struct.pack(">I", count) + b"".join(box[_IPMA_HEADER:] for box in lists))
    properties = _box(b"iprp", b"".join(box for kind, box in children if kind != b"ipma") + merged)
    # Items are found by their offsets in the file, so padding takes up the bytes that were saved.
    padding = _box(b"free", bytes(end - start - len(properties) - 8))
    return body[:start] + properties + padding + body[end:]


def _properties(body: bytes) -> tuple[int, int]:
    start, end = _find(body, b"meta", 0, len(body))
    return _find(body, b"iprp", start + 12, end)


def _find(body: bytes, wanted: bytes, start: int, end: int) -> tuple[int, int]:
    found = ((left, right) for kind, left, right in iso_boxes(body, start, end) if kind == wanted and right <= end)
    return next(found, (0, 0))


def _box(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I4s", 8 + len(content), kind) + content
