"""Live progress from tasks to the driver, which an engine tells nothing until a task has ended.

It travels by UDP and may be lost. Each datagram holds a task's totals so far, and so does the task's result, so a
firewall costs only the liveliness of the progress bar.
"""

import hmac
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, Self

from img2shards.run.messages import Beat, Event, Notice
from img2shards.store.shard.open_shard import ShardResult

_SECONDS = 1.0
_MOST_NOTICES = 20
_SIGNATURE_BYTES = 32


class ReturnAddress(NamedTuple):
    host: str
    port: int
    """0 if the driver could not listen."""
    key: bytes


@dataclass
class News:
    """All that one attempt at a batch has done so far."""

    first_shard: int
    attempt: str = field(default_factory=lambda: secrets.token_hex(8))
    rows: int = 0
    saved: int = 0
    bytes: int = 0
    shards: list[tuple[int, int, int]] = field(default_factory=list)
    """For each shard begun: its number, its rows with an outcome, and the samples among them."""
    notices: list[str] = field(default_factory=list)


def _signature(key: bytes, body: bytes) -> bytes:
    return hmac.digest(key, body, "sha256")


def _socket_for(host: str, port: int, attach: Callable[[socket.socket, tuple[str, int]], None]) -> socket.socket | None:
    channel = None
    try:
        channel = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
        attach(channel, (host.strip("[]"), port))
    except OSError:
        if channel:
            channel.close()
        return None
    return channel


class Reporter:
    """A task's end: it adds up the supervisor's events, and sends the totals every second."""

    def __init__(self, driver: ReturnAddress, first_shard: int) -> None:
        self.news = News(first_shard)
        self.results: list[ShardResult] = []
        self._shards: dict[int, tuple[int, int]] = {}
        self._key, self._sent = driver.key, 0.0
        self._socket = _socket_for(driver.host, driver.port, socket.socket.connect) if driver.port else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._socket:
            self._socket.close()

    def report(self, event: Event) -> None:
        news = self.news
        match event:
            case Beat():
                news.rows += event.rows
                news.saved += event.saved
                news.bytes += event.bytes
                self._shards |= event.open_shards
            case Notice(text) if len(news.notices) < _MOST_NOTICES:
                news.notices.append(text)
            case ShardResult():
                self.results.append(event)
                self._shards[event.number] = (event.marker.count, event.marker.successes)
        if self._socket and time.monotonic() - self._sent >= _SECONDS:
            self._sent = time.monotonic()
            news.shards = [(number, *counts) for number, counts in self._shards.items()]
            body = json.dumps(asdict(news)).encode()
            with suppress(OSError):
                self._socket.send(_signature(self._key, body) + body, socket.MSG_DONTWAIT)


class Receiver:
    """The driver's end. It listens only at the address by which the engine itself reaches the driver."""

    def __init__(self, host: str, deliver: Callable[[News], None]) -> None:
        channel = _socket_for(host, 0, socket.socket.bind)
        self.address = ReturnAddress(host, channel.getsockname()[1] if channel else 0, secrets.token_bytes(32))
        self._closed = False
        if channel:
            threading.Thread(target=self._listen, args=(channel, deliver), name="news", daemon=True).start()

    def close(self) -> None:
        self._closed = True

    def _listen(self, channel: socket.socket, deliver: Callable[[News], None]) -> None:
        channel.settimeout(_SECONDS)
        with closing(channel):
            while not self._closed:
                with suppress(OSError):
                    datagram = channel.recv(1 << 16)
                    signature, body = datagram[:_SIGNATURE_BYTES], datagram[_SIGNATURE_BYTES:]
                    if hmac.compare_digest(signature, _signature(self.address.key, body)):
                        deliver(News(**json.loads(body)))
