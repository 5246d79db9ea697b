"""Accept what browsers accept and aiohttp does not: sloppy heads, a missing end of chunks, mislabelled compression."""

import asyncio
import re
import sys
import zlib
from collections.abc import Iterator

import brotli

from img2shards.fetch.failures import NOT_HTTP, RowError
from img2shards.fetch.http.hop import Hop

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_HEAD = 256 * 1024
DAMAGED = (zlib.error, brotli.error, zstd.ZstdError)

_HEAD_END = re.compile(rb"\n\r?\n")
_STATUS = re.compile(rb"\s*HTTP/(\d)(?:\.(\d))? +(\d{3})\b", re.IGNORECASE)
# The parser sees only the fields that we act on. That drops every malformed one, and it is quicker too.
_FIELD = re.compile(
    rb"\n(content-(?:length|encoding|range)|transfer-encoding|connection|location|retry-after|date|set-cookie"
    rb"|x-robots-tag|tdm-reservation|content-(?:usage|signal))"
    rb"[ \t]*:[ \t]*([^\r\n]*(?:\r?\n[ \t][^\r\n]*)*)",
    re.IGNORECASE,
)
_CONTROLS_TO_SPACES = bytes.maketrans(bytes([*range(32), 127]), b" " * 33)
_CHUNKED, _END_OF_CHUNKS = b"transfer-encoding: chunked", b"\r\n0\r\n\r\n"
_WHOLE_CHUNKS = re.compile(rb"(?:(?=\r\n0)|\xff\xd9|IEND\xaeB`\x82|\0;)((?:\r\n(?:0(?:\r\n)?)?)?)\Z")
"""The empty chunk that ends a body, or the last bytes of a JPEG, PNG or GIF, and as much of the ending as has come."""

_PIECE = 4_000_000
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_ZLIB = re.compile(rb"\x1f\x8b|x[\x01\x5e\x9c\xda]")
_PLAIN = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|\0\0\x01\0|....ftyp|<[!?a-zA-Z]{2}|\Z", re.DOTALL
)
_ZSTD_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}
"""The most that RFC 9659 allows. A larger window would let each reply claim 128 MB."""


class ReplyFilter(asyncio.Protocol):
    """Stands between a connection and aiohttp's protocol, notes that bytes have come, and mends them."""

    def __init__(self, transport: asyncio.Transport, above: asyncio.Protocol, idle: "dict[ReplyFilter, None]") -> None:
        self.transport, self._above, self._idle = transport, above, idle
        self.hop: Hop | None = None
        self._head: bytes | None = None
        self._last_bytes: bytes | None = None
        self._keep = True

    def serve(self, hop: Hop, *, keep: bool) -> None:
        self.hop, self._keep, self._head, self._last_bytes = hop, keep, b"", None
        self._idle.pop(self, None)

    def data_received(self, data: bytes) -> None:
        if hop := self.hop:
            hop.attempt.heard = hop.clock.now()
            hop.attempt.received += len(data)
        while data and self._head is not None:
            searched, data = max(0, len(self._head) - 2), self._head + data
            if end := _HEAD_END.search(data, searched, MAX_HEAD):
                head, data = clean_head(data[: end.end()], keep=self._keep), data[end.end() :]
                self._head, self._last_bytes = None if head else b"", b"" if _CHUNKED in head else None
                self._above.data_received(head)
            elif len(data) < MAX_HEAD and b"HTTP/".startswith(data[:16].lstrip()[:5].upper()):
                self._head, data = data, b""
            else:
                self._head, data = None, b"not a reply\r\n\r\n"
        if self._last_bytes is not None:
            self._last_bytes = self._last_bytes[-16:] + data[-16:]
        if data:
            self._above.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.pop(self, None)
        if self.hop and self._last_bytes and (whole := _WHOLE_CHUNKS.search(self._last_bytes)):
            self._above.data_received(_END_OF_CHUNKS.removeprefix(whole[1]))
        self._above.connection_lost(exc)
        # After a malformed chunk aiohttp closes the connection, and leaves the body's reader waiting.
        content = self.hop.content if self.hop and self._last_bytes is not None else None
        if content and not content.is_eof() and not content.exception():
            content.set_exception(RowError(NOT_HTTP))


def clean_head(head: bytes, *, keep: bool) -> bytes:
    """The head for the parser: nothing for an interim reply, and unchanged if it is not HTTP at all."""
    if not (status := _STATUS.match(head)):
        return head
    if status[3].startswith(b"1") and status[3] != b"101":
        return b""
    lines = [b"HTTP/1.%b %b X" % (b"0" if status.group(1, 2) == (b"1", b"0") else b"1", status[3])]
    lengths: list[bytes] = []
    chunked = False
    for field, text in _FIELD.findall(head):
        name, value = field.lower(), text.translate(_CONTROLS_TO_SPACES).strip()
        if name == b"content-length":
            lengths += filter(bytes.isdigit, map(bytes.strip, value.split(b",")))
        elif name == b"transfer-encoding":
            chunked = chunked or b"chunked" in value.lower()
        elif name != b"set-cookie" or status[3].startswith(b"3"):
            lines.append(name + b": " + value)
    # Two different lengths are both passed on, for the parser to refuse.
    lines += [_CHUNKED] if chunked else map(b"content-length: ".__add__, set(lengths))
    return b"\r\n".join(lines) + (b"\r\n\r\n" if keep else b"\r\nconnection: close\r\n\r\n")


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
