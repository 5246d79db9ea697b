"""Live progress from a cluster's tasks to the driver, which Ray and Spark tell nothing until a task has ended.

It travels by UDP and may be lost. Each datagram holds a task's totals so far, and so does the task's result, so a
firewall costs only the liveliness of the progress bar.
"""

import hmac
import json
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from img2shards.execution.messages import Done, Event, Heartbeat, Notice

_SEND_SECONDS = 1.0
_POLL_SECONDS = 0.1
_MAX_NOTICES = 20
_SIGNATURE_BYTES = 32


class DriverAddress(NamedTuple):
    host: str
    port: int
    """0 if the driver could not listen."""
    key: bytes


@dataclass
class BatchProgress:
    """All that one attempt at a batch has done so far."""

    first_shard: int
    attempt: str = field(default_factory=lambda: secrets.token_hex(8))
    events: int = 0
    """How many went into it. Of two datagrams, the later has more."""
    totals: Heartbeat = field(default_factory=Heartbeat)
    notices: list[str] = field(default_factory=list)

    def encode(self) -> bytes:
        return json.dumps(vars(self) | {"totals": vars(self.totals)}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "BatchProgress":
        fields = json.loads(data)
        totals = fields.pop("totals")
        shards = {int(number): state for number, state in totals["shards"].items()}
        return cls(**fields, totals=Heartbeat(Counter(totals["counts"]), shards, totals["statuses"]))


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


class ProgressSender:
    """A task's end: it adds up the supervisor's events, and sends the totals every second."""

    def __init__(self, driver: DriverAddress, first_shard: int) -> None:
        self.progress = BatchProgress(first_shard)
        self.results: list[Done] = []
        self._key, self._sent = driver.key, 0.0
        self._socket = _socket_for(driver.host, driver.port, socket.socket.connect) if driver.port else None

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def report(self, event: Event) -> None:
        self.progress.events += 1
        match event:
            case Heartbeat():
                self.progress.totals.add(event)
            case Notice(text) if len(self.progress.notices) < _MAX_NOTICES:
                self.progress.notices.append(text)
            case Done():
                self.results.append(event)
        if self._socket and time.monotonic() - self._sent >= _SEND_SECONDS:
            self._sent, body = time.monotonic(), self.progress.encode()
            with suppress(OSError):
                self._socket.send(_signature(self._key, body) + body, socket.MSG_DONTWAIT)


class ProgressReceiver:
    """The driver's end. It listens only at the address by which the cluster itself reaches the driver."""

    def __init__(self, host: str, deliver: Callable[[BatchProgress], None]) -> None:
        channel = _socket_for(host, 0, socket.socket.bind)
        self.address = DriverAddress(host, channel.getsockname()[1] if channel else 0, secrets.token_bytes(32))
        self._closed = False
        self._thread = threading.Thread(target=self._listen, args=(channel, deliver), name="progress", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._thread.join()

    def _listen(self, channel: socket.socket | None, deliver: Callable[[BatchProgress], None]) -> None:
        if channel is None:
            return
        with channel:
            channel.settimeout(_POLL_SECONDS)
            while not self._closed:
                with suppress(OSError):
                    datagram = channel.recv(1 << 16)
                    signature, body = datagram[:_SIGNATURE_BYTES], datagram[_SIGNATURE_BYTES:]
                    if hmac.compare_digest(signature, _signature(self.address.key, body)):
                        deliver(BatchProgress.decode(body))
