"""Tell a JPEG that lacks only its end marker from one that lacks pixels.

libjpeg takes any bytes for coded data, so it cannot say which it has. But a picture that is the same whatever
follows the data has taken nothing from beyond it.
"""

import random
import re
from collections.abc import Callable

from PIL import Image

MARKER = re.compile(rb"\xff[^\x00\xff\x01\xd0-\xd7]")
"""The next marker that is not a restart. Like libjpeg, it passes over fill bytes and stray ones."""
END_MARKER = b"\xff\xd9"

_SCAN = 0xDA
_TEXT = bytes([*b"\t\r\n", *range(0x20, 0x7F)])
_MARKUP = re.compile(rb"<(?:!doctype|\?xml|html|head|body|script|div |br />)|HTTP/1\.", re.IGNORECASE)
_CHANCE_TEXT = 8
"""So many of the last bytes of real coded data may look like text."""
_NOISE = random.Random(0).randbytes(4096).replace(b"\xff", b"\xfe")


def segment_end(body: bytes, at: int) -> int:
    """Of the segment whose length field is at `at`."""
    return at + max(2, int.from_bytes(body[at : at + 2]))


def with_end_marker(
    body: bytes, first_scan: int, components: bytes, progressive: bool, decode: Callable[[bytes], Image.Image]
) -> bytes:
    """The file up to the end of its coded data, and an end marker. It raises ValueError if pixels are missing."""
    last = last_scan(body, first_scan, components, progressive)
    start = segment_end(body, last)
    # A cut file may go on with a server's error message, or with the zeros of an unfinished copy.
    stops = [match.start() for pattern in (MARKER, _MARKUP) if (match := pattern.search(body, start))]
    coded = body[start : min(stops, default=len(body))].rstrip(b"\xff")
    coded = coded[: len(coded.rstrip(_TEXT)) + _CHANCE_TEXT]
    if coded.endswith(b"\0\0"):
        coded = coded.rstrip(b"\0")
        coded += bytes(coded.endswith(b"\xff"))  # In coded data, a zero follows every 0xFF.
    data = body[:start] + coded
    # With one scan, libjpeg reports that it ran out of data unless it meets a marker. With several, it needs one.
    endings = (bytes(16), _NOISE[:16]) if last == first_scan else (END_MARKER, _NOISE + END_MARKER)
    if len({hash(decode(data + ending).tobytes()) for ending in endings}) > 1:
        raise ValueError("the coded data ends early")
    return data + END_MARKER


def last_scan(body: bytes, at: int, components: bytes, progressive: bool) -> int:
    """The header of the scan after which every coefficient of every component has all its bits."""
    missing = {(component, coefficient) for component in components for coefficient in range(64)}
    while True:
        if body[at - 1] == _SCAN:
            *header, first, last, bits = body[at + 3 : segment_end(body, at)]
            if not (progressive and bits & 15):
                band = range(first, last + 1) if progressive else range(64)
                missing -= {(component, coefficient) for component in header[::2] for coefficient in band}
            if not missing:
                return at
        if not (match := MARKER.search(body, segment_end(body, at))):
            raise ValueError("a scan is missing")
        at = match.end()
