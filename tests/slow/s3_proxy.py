"""A proxy in front of the S3 server, which does to each request what the test says."""

import http.client
import threading
from collections import Counter
from contextlib import closing

from tests.servers.listener import Listener
from tests.servers.web import Request, reply_head

_HOP_HEADERS = ("connection", "content-length", "transfer-encoding", "expect")


class Exchange:
    """One request. Its methods are the things that can become of it."""

    def __init__(self, request, body, upstream_port):
        self.method, self.target, self.path = request.method, request.target, request.path
        self.headers, self.sleep = request.headers, request.sleep
        self._request, self._body, self._upstream_port = request, body, upstream_port

    def relay(self):
        self._request.send(self._ask())

    def fail(self, status=500, code="InternalError"):
        self._request.reply(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), status)

    def slow_down(self):
        self.fail(503, "SlowDown")

    def ask_to_wait(self):
        self._request.send(reply_head(503, [("Retry-After", "40")], 0))

    def pretend(self):
        """A success, though the server never hears of it."""
        self._request.reply()

    def drop(self):
        self._request.close()

    def cut_request(self):
        """The server gets half of the body."""
        with closing(self._begin()) as upstream:
            upstream.send(self._body[: len(self._body) // 2])
        self.drop()

    def cut_reply(self):
        """The request takes effect, and the client gets half of the reply's body, or nothing if it has none."""
        head, _, body = self._ask().partition(b"\r\n\r\n")
        self._request.send(head + b"\r\n\r\n" + body[: len(body) // 2] if body else b"")
        self.drop()

    def lose_reply(self):
        self._ask()
        self.drop()

    def _begin(self):
        upstream = http.client.HTTPConnection("127.0.0.1", self._upstream_port, timeout=120)
        # Host is signed, so it stays the proxy's.
        upstream.putrequest(self.method, self.target, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() not in _HOP_HEADERS:
                upstream.putheader(name, value)
        upstream.putheader("Content-Length", str(len(self._body)))
        upstream.endheaders()
        return upstream

    def _ask(self):
        with closing(self._begin()) as upstream:
            upstream.send(self._body)
            reply = upstream.getresponse()
            data = reply.read()
        headers = [(name, value) for name, value in reply.getheaders() if name.lower() not in _HOP_HEADERS]
        length = int(reply.getheader("Content-Length", 0)) if self.method == "HEAD" else len(data)
        return reply_head(reply.status, headers, length) + data


FAULTS = (
    *(Exchange.fail, Exchange.slow_down, Exchange.drop),
    *(Exchange.cut_request, Exchange.cut_reply, Exchange.lose_reply),
)


class EveryTenth:
    """A rule that spoils one request in ten, with each kind of fault in turn."""

    def __init__(self):
        self.dealt, self._count, self._lock = Counter(), 0, threading.Lock()

    def __call__(self, exchange):
        with self._lock:
            self._count += 1
            fate = Exchange.relay if self._count % 10 else FAULTS[self._count // 10 % len(FAULTS)]
            self.dealt[fate] += 1
        fate(exchange)


class S3Proxy(Listener):
    def __init__(self, s3):
        super().__init__()
        self.rule = Exchange.relay
        self.seen = []
        """The method and target of each request."""
        self.options = s3.options | {"endpoint_url": f"http://127.0.0.1:{self.port}"}
        self._upstream_port = s3.port

    def serve(self, connection, number, stopped):
        with connection.makefile("rb") as stream:
            while len(words := stream.readline().decode("latin-1").split()) == 3:
                request = Request(words[0], words[1], http.client.parse_headers(stream), connection, number, stopped)
                if "Expect" in request.headers:
                    request.send(b"HTTP/1.1 100 Continue\r\n\r\n")
                length = int(request.headers.get("Content-Length", 0))
                if len(body := stream.read(length)) < length:
                    return
                self.seen.append((request.method, request.target))
                self.rule(Exchange(request, body, self._upstream_port))
                if not request.keep_alive:
                    return
