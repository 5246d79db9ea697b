"""A threaded HTTP or HTTPS server on loopback, with handlers that misbehave."""

import contextlib
import http.client
import socket
import ssl
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

from tests.servers.listener import Listener

Headers = Mapping[str, str] | Iterable[tuple[str, str]] | None


@dataclass
class Request:
    method: str
    target: str
    """As it came on the wire, read as Latin-1."""
    headers: Message
    connection: socket.socket
    connection_number: int
    stopped: threading.Event
    keep_alive: bool = True

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    def send(self, data: bytes) -> None:
        self.connection.sendall(data)

    def reply(self, body: bytes = b"", status: int = 200, headers: Headers = None) -> None:
        head = reply_head(status, headers, len(body))
        self.send(head if self.method == "HEAD" else head + body)

    def close(self) -> None:
        """End the connection once the handler returns."""
        self.keep_alive = False

    def sleep(self, seconds: float) -> None:
        if self.stopped.wait(seconds):
            raise ConnectionAbortedError


Handler = Callable[[Request], None]


def reply_head(status: int = 200, headers: Headers = None, length: int | None = None) -> bytes:
    pairs = list(headers.items() if isinstance(headers, Mapping) else headers or ())
    if length is not None:
        pairs.append(("Content-Length", str(length)))
    lines = [f"HTTP/1.1 {status} {http.client.responses.get(status, 'Odd')}", *(f"{k}: {v}" for k, v in pairs)]
    return "\r\n".join([*lines, "", ""]).encode("utf-8", "surrogateescape")


class WebServer(Listener):
    """`names` are what the certificate is for. `authority` is a `trustme.CA` to share between servers."""

    def __init__(self, tls: bool = False, *, names=("127.0.0.1", "localhost"), authority=None, **certificate) -> None:
        super().__init__()
        self.requests: list[Request] = []
        self.fallback: Handler = lambda request: request.reply(b"not found", 404)
        self._routes: dict[str, Handler] = {}
        self._arrival = threading.Condition()
        self.context = None
        if tls:
            import trustme

            self.authority = authority or trustme.CA()
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.authority.issue_cert(*names, **certificate).configure_cert(self.context)
            self._folder = tempfile.TemporaryDirectory()
            self.ca_file = str(Path(self._folder.name, "ca.pem"))
            self.authority.cert_pem.write_to_path(self.ca_file)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self.context:
            self._folder.cleanup()

    def url(self, path: str, host: str = "127.0.0.1") -> str:
        return f"{'https' if self.context else 'http'}://{host}:{self.port}{_rooted(path)}"

    def route(self, path: str, handler: Handler) -> str:
        self._routes[_rooted(path).partition("?")[0]] = handler
        return self.url(path)

    def add(self, path: str, body: bytes, status: int = 200, headers: Headers = None, delay: float = 0) -> str:
        def answer(request: Request) -> None:
            request.sleep(delay)
            request.reply(body, status, headers)

        return self.route(path, answer)

    def count(self, path: str | None = None) -> int:
        """The GETs of a path, or of all paths."""
        wanted = path and _rooted(path)
        return sum(r.method == "GET" and wanted in (None, r.path, r.target) for r in list(self.requests))

    def wait_for(self, n_requests: int, timeout: float = 60) -> None:
        with self._arrival:
            if not self._arrival.wait_for(lambda: len(self.requests) >= n_requests, timeout):
                raise TimeoutError(f"{len(self.requests)} requests came, not {n_requests}")

    def serve(self, connection: socket.socket, number: int, stopped: threading.Event) -> None:
        with contextlib.ExitStack() as stack:
            if self.context:
                # Wrapping detaches a socket, and stop() needs the original to cut the connection.
                wrapped = self.context.wrap_socket(connection.dup(), server_side=True, do_handshake_on_connect=False)
                connection = stack.enter_context(wrapped)
                wrapped.do_handshake()
            stream = stack.enter_context(connection.makefile("rb"))
            while len(words := stream.readline().decode("latin-1").rstrip("\r\n").split(" ")) == 3:
                request = Request(words[0], words[1], http.client.parse_headers(stream), connection, number, stopped)
                with self._arrival:
                    self.requests.append(request)
                    self._arrival.notify_all()
                self._routes.get(request.path, self.fallback)(request)
                if not request.keep_alive:
                    return


def _rooted(path: str) -> str:
    return path if path.startswith("/") else "/" + path


def drip(interval: float = 1.0) -> Handler:
    """Headers, then a byte every so often, for ever."""

    def handle(request: Request) -> None:
        request.send(reply_head(200, {"Content-Type": "image/jpeg"}))
        while True:
            request.send(b"x")
            request.sleep(interval)

    return handle


def stall(after: bytes = b"") -> Handler:
    """These raw bytes, then silence until either side cuts the connection."""

    def handle(request: Request) -> None:
        request.send(after)
        request.connection.recv(1)
        request.close()

    return handle


def raw(data: bytes) -> Handler:
    """These raw bytes, then the end of the connection."""

    def handle(request: Request) -> None:
        request.send(data)
        request.close()

    return handle


def truncate(body: bytes) -> Handler:
    """Declare the whole body and send half."""
    return raw(reply_head(length=len(body)) + body[: len(body) // 2])


def endless(*, gzip: bool = False, size: int = 10**9) -> Handler:
    """A gigabyte that starts as a JPEG does, with no Content-Length."""

    def handle(request: Request) -> None:
        request.send(reply_head(200, {"Content-Encoding": "gzip"} if gzip else None))
        packer, block = zlib.compressobj(1, wbits=31), b"\xff\xd8\xff".ljust(10**6, b"\0")
        for _ in range(size // len(block)):
            request.send(packer.compress(block) + packer.flush(zlib.Z_SYNC_FLUSH) if gzip else block)
        request.send(packer.flush() if gzip else b"")
        request.close()

    return handle


def endless_gzip() -> Handler:
    return endless(gzip=True)


class Crowded:
    """A handler that serves `capacity` requests at a time and refuses the rest."""

    def __init__(self, body: bytes, capacity: int, delay: float = 0.02, status: int = 429, headers: Headers = None):
        self._body, self._capacity, self._delay, self._status, self._headers = body, capacity, delay, status, headers
        self._lock = threading.Lock()
        self._active = self.peak = self.refusals = 0

    def __call__(self, request: Request) -> None:
        with self._lock:
            full = self._active >= self._capacity
            self.refusals += full
            self._active += not full
            self.peak = max(self.peak, self._active)
        if full:
            request.reply(b"", self._status, self._headers)
            return
        try:
            request.sleep(self._delay)
        finally:
            with self._lock:
                self._active -= 1
        request.reply(self._body)
