"""Undo a body's Content-Encoding."""

import re
import sys
import zlib
from collections.abc import Iterator

import brotli

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGED = (zlib.error, brotli.error, zstd.ZstdError)

_PIECE = 4_000_000
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_ZLIB = re.compile(rb"\x1f\x8b|x[\x01\x5e\x9c\xda]")
_PLAIN = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|\0\0\x01\0|....ftyp|<[!?a-zA-Z]{2}|\Z", re.DOTALL
)
_ZSTD_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}
"""The most that RFC 9659 allows. A larger window would let each reply claim 128 MB."""


def decompress(data: bytes, content_encoding: str) -> Iterator[bytes]:
    """Give a body in pieces, so that a cap can stop a bomb. Raises EOFError if it is cut short, or one of DAMAGED.

    The first bytes count for more than the label. aiohttp goes by the label, and so loses the plain images that servers
    label as compressed, and gzip with padding. It also takes half a stream for a whole one.
    """
    names = re.findall(r"[\w-]+", content_encoding.lower())
    signed = _ZSTD.match(data) or (_ZLIB.match(data) and ("br" not in names or data[:1] != b"x"))
    if _PLAIN.match(data) or not (signed or "br" in names or "deflate" in names):
        yield data
    elif "br" in names and not signed:
        unpacker = brotli.Decompressor()
        while piece := unpacker.process(data, output_buffer_limit=_PIECE):
            data = b""
            yield piece
        if not unpacker.is_finished():
            raise EOFError
    else:
        yield from _members(data)


def _members(data: bytes) -> Iterator[bytes]:
    """Of zstd, gzip or deflate, from which some servers leave zlib's header out."""
    while data:
        wbits = 47 if _ZLIB.match(data) else -15
        stream = zstd.ZstdDecompressor(options=_ZSTD_WINDOW) if _ZSTD.match(data) else zlib.decompressobj(wbits)
        while not stream.eof:
            piece, data = stream.decompress(data, _PIECE), getattr(stream, "unconsumed_tail", b"")
            if not piece and not stream.eof:
                raise EOFError
            yield piece
        # Another member may follow the first. Anything else is padding.
        data = rest if _ZSTD.match(rest := stream.unused_data) or _ZLIB.match(rest) else b""
