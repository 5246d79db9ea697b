"""One request in flight, and the bytes of its reply, mended where browsers accept what aiohttp does not."""

import asyncio
import contextlib
import re
import ssl
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic

from aiohttp import StreamReader

from img2shards.fetch.body import Body, StartCheck
from img2shards.fetch.failures import NOT_HTTP, RowError
from img2shards.fetch.scheduling.records import Attempt
from img2shards.fetch.urls import Target
from img2shards.records import Failure

MAX_HEAD = 256 * 1024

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


@dataclass(slots=True, eq=False)
class Hop:
    target: Target
    headers: dict[str, str]
    body: Body
    """Where the reply goes."""
    attempt: Attempt
    """What the scheduler is told."""
    public_only: bool
    seconds: float
    """What is left of the row's total timeout."""
    fresh: bool = False
    """Use a new connection."""
    first_bytes: int | None = None
    """Read no more than this, and take a longer body as cut there."""
    check_headers: Callable[[Iterable[tuple[str, str]]], Failure | None] | None = None
    check_start: StartCheck | None = None

    proxy: str | None = None
    public: bool = False
    """The server has a public address."""
    replies: "ReplyFilter | None" = None
    """That of its connection, once the handshake is over."""
    content: StreamReader | None = None
    charged: int = 0
    """Bytes that the cap on bandwidth has counted."""
    set_cookies: Sequence[str] = ()
    """Those of a redirect."""
    incomplete_chain: tuple[bytes, ...] = ()
    """The certificates that the server sent, its own first, if they led to no authority."""
    task: "asyncio.Task[object] | None" = None
    """Cancelled, and then forgotten, when the time is up."""

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Stop the time limits for a wait that is not the server's doing."""
        attempt, began = self.attempt, monotonic()
        attempt.holding = True
        try:
            yield
        finally:
            attempt.holding, attempt.heard = False, monotonic()
            attempt.deadline += attempt.heard - began


class ReplyFilter(asyncio.Protocol):
    """Stands between a connection and aiohttp's protocol, notes that bytes have come, and mends them."""

    def __init__(self, transport: asyncio.Transport, above: asyncio.Protocol, idle: "dict[ReplyFilter, None]") -> None:
        self.transport, self._above, self._idle = transport, above, idle
        self.hop: Hop | None = None
        self.tls: ssl.SSLObject | None = None
        self._head: bytes | None = None
        self._last_bytes: bytes | None = None
        self._keep = True

    def serve(self, hop: Hop, *, keep: bool) -> None:
        self.hop, self._keep, self._head, self._last_bytes = hop, keep, b"", None
        self._idle.pop(self, None)

    def data_received(self, data: bytes) -> None:
        if hop := self.hop:
            hop.attempt.heard = monotonic()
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
