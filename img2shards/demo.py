"""A small web site on loopback with what a real list has: pictures, copies of them, junk and bad links."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from img2shards.images.drawing import draw

_SIZES = ((640, 480), (480, 640), (800, 450), (512, 512), (960, 640), (360, 540), (320, 240))


class _Page(NamedTuple):
    caption: str
    body: bytes = b""
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()


def _pages(images: int) -> dict[str, _Page]:
    chance = random.Random(0)
    pages = []
    for seed in range(images):
        extension = chance.choices(("jpg", "png", "webp"), (18, 1, 1))[0]
        body, caption = draw(seed, chance.choice(_SIZES), extension)
        pages.append((f"/images/{seed}.{extension}", _Page(caption, body)))
    photo, caption = draw(images, _SIZES[0])
    pages += [
        ("/stock.jpg", _Page(caption, photo)),
        ("/stock.webp", _Page(caption, draw(images, _SIZES[0], "webp")[0])),
        ("/pixel.gif", _Page("a tracking pixel", draw(0, (1, 1), "gif")[0])),
        ("/gone.jpg", _Page("a link that has died", status=404)),
        ("/moved-away.jpg", _Page("another link that has died", status=404)),
        ("/broken.jpg", _Page("a server with a fault", status=500)),
        ("/login.jpg", _Page("a web page under an image's name", b"<!doctype html><title>Sign in</title>")),
        ("/half.jpg", _Page("half of a picture", photo[: len(photo) // 2])),
        ("/private.jpg", _Page("an owner who opted out", photo, headers=(("X-Robots-Tag", "noai"),))),
    ]
    chance.shuffle(pages)
    return dict(pages)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is no error."""


@contextmanager
def demo_site(images: int) -> Iterator[str]:
    """Serve the site, and yield the text of a TSV list of its URLs and captions."""
    pages = _pages(images)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_HEAD(self) -> None:
            page = pages.get(self.path, _Page("", status=404))
            self.send_response(page.status)
            for name, value in (("Content-Length", str(len(page.body))), *page.headers):
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self) -> None:
            self.do_HEAD()
            self.wfile.write(pages[self.path].body if self.path in pages else b"")

        def log_message(self, format: str, *args: Any) -> None:
            """The progress bar owns the terminal."""

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            site = f"http://127.0.0.1:{server.server_port}"
            yield "url\tcaption\n" + "".join(f"{site}{path}\t{page.caption}\n" for path, page in pages.items())
        finally:
            server.shutdown()
