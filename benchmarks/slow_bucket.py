"""A folder served on loopback as a read-only S3 bucket that waits before each reply.

It costs next to no CPU, where a full S3 server would take the cores from the reader that is being measured.
"""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    root: Path
    delay: float
    requests: Any


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        with self.server.requests.get_lock():
            self.server.requests.value += 1
        time.sleep(self.server.delay)
        target, root = urlsplit(self.path), self.server.root
        query = parse_qs(target.query)
        path = (root / query.get("prefix", [unquote(target.path).removeprefix("/bucket/")])[0]).resolve()
        if "list-type" in query:
            self._reply(200, self._listing(path))
        elif path.is_file() and path.is_relative_to(root):
            self._send_file(path)
        else:
            self._reply(404, b"<Error><Code>NoSuchKey</Code></Error>")

    do_HEAD = do_GET

    def _listing(self, folder: Path) -> bytes:
        entries, root = [], self.server.root
        for path in sorted(folder.glob("*")) if folder.is_relative_to(root) else ():
            key = escape(str(path.relative_to(root)))
            entries.append(
                f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
                if path.is_dir()
                else f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size></Contents>"
            )
        return f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries)}</ListBucketResult>".encode()

    def _send_file(self, path: Path) -> None:
        size = path.stat().st_size
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, stop = int(first), min(size, int(last or size) + 1)
        self._begin(206 if "Range" in self.headers else 200, stop - start)
        if self.command == "GET":
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)

    def _reply(self, status: int, body: bytes) -> None:
        self._begin(status, len(body))
        if self.command == "GET":
            self.wfile.write(body)

    def _begin(self, status: int, length: int) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()


@contextmanager
def slow_bucket(root: Path, delay: float) -> Iterator[tuple[dict[str, Any], Any]]:
    """Serve `root` as s3://bucket. Gives the storage options, and a shared count of the requests."""
    fork = multiprocessing.get_context("fork")
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.root, server.delay, server.requests = root.resolve(), delay, fork.Value("q")
        process = fork.Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            endpoint = f"http://127.0.0.1:{server.server_port}"
            yield {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}, server.requests
        finally:
            process.kill()
            process.join()
