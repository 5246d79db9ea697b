"""One connection's incoming bytes: note that they came, and rewrite heads that browsers accept and aiohttp does not."""

import asyncio
import re

from img2shards.fetch.http.aiohttp_internals import BaseProtocol
from img2shards.fetch.http.attempt import HttpAttempt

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


def clean_head(head: bytes) -> bytes:
    """The head for the parser: nothing for an interim reply, and unchanged if it is not HTTP at all."""
    status = _STATUS.match(head)
    if not status:
        return head
    if status[3].startswith(b"1") and status[3] != b"101":
        return b""
    lines = [b"HTTP/1.%b %b X" % (b"0" if status.group(1, 2) == (b"1", b"0") else b"1", status[3])]
    framing: dict[bytes, None] = {}
    chunked = False
    for field, text in _FIELD.findall(head):
        name, value = field.lower(), text.translate(_CONTROLS_TO_SPACES).strip()
        if name == b"content-length":
            for length in value.split(b","):
                if length.strip().isdigit():
                    framing[b"content-length: " + length.strip()] = None
        elif name == b"transfer-encoding":
            chunked = chunked or b"chunked" in value.lower()
        elif name != b"set-cookie" or status[3].startswith(b"3"):
            lines.append(name + b": " + value)
    # Two different lengths are both passed on, for the parser to refuse.
    lines += [b"transfer-encoding: chunked"] if chunked else framing
    return b"\r\n".join(lines) + b"\r\n\r\n"


class Protocol(BaseProtocol):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.attempt: HttpAttempt | None = None
        self.address = ""
        self._head: bytes | None = b""

    def serve(self, attempt: HttpAttempt) -> None:
        self.attempt = attempt
        self._head = b""

    def data_received(self, data: bytes) -> None:
        if data and (attempt := self.attempt):
            attempt.heard = attempt.clock.now()
            attempt.received += len(data)
        while data and self._head is not None:
            searched = max(0, len(self._head) - 2)
            data = self._head + data
            end = _HEAD_END.search(data, searched, MAX_HEAD)
            if end:
                head, data = clean_head(data[: end.end()]), data[end.end() :]
                self._head = None if head else b""
                super().data_received(head)
                if not data:
                    return
            elif len(data) < MAX_HEAD and b"HTTP/".startswith(data[:16].lstrip()[:5].upper()):
                self._head = data
                return
            else:
                self._head, data = None, b"not a reply\r\n\r\n"
        super().data_received(data)
