"""Repair AVIF files from early encoders that libavif refuses.

They list each item's properties in an `ipma` box of its own, where the standard allows one such box for all.
"""

import struct

from img2shards.images.decoding.containers import iso_boxes

_IPMA_HEADER = 16
"""Length, type, version with flags, and the number of entries."""


def merge_property_lists(body: bytes) -> bytes:
    """The same file with one `ipma` box, or `body` itself if there is nothing to merge."""
    start, end = _find(body, b"meta", 0, len(body))
    start, end = _find(body, b"iprp", start + 12, end)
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


def _find(body: bytes, wanted: bytes, start: int, end: int) -> tuple[int, int]:
    found = ((left, right) for kind, left, right in iso_boxes(body, start, end) if kind == wanted and right <= end)
    return next(found, (0, 0))


def _box(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I4s", 8 + len(content), kind) + content
