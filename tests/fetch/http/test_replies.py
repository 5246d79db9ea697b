import gzip
import zlib

import brotli
import pytest

from img2shards.fetch.http.client import Client
from img2shards.fetch.http.compression import decompress, zstd
from img2shards.records import Failure
from tests.fetch.driver import BODY, fetch, reasons
from tests.running import picture
from tests.servers.web import WebServer, drip, endless, raw, reply_head, stall, truncate

OK = b"HTTP/1.1 200 OK\r\n"
LENGTH = b"Content-Length: %d\r\n" % len(BODY)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
CHUNKS = b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)


def encoded(name: str, data: bytes) -> bytes:
    return reply_head(200, {"Content-Encoding": name}, len(data)) + data


SLOPPY = {
    "no length": OK + b"\r\n" + BODY,
    "chunked": OK + CHUNKED + CHUNKS,
    "chunked with a length": OK + b"Content-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n" + CHUNKS,
    "no line after the last chunk": OK + CHUNKED + CHUNKS[:-2],
    "nothing after the last chunk's size": OK + CHUNKED + CHUNKS[:-4],
    "a 20 kB header": OK + b"Set-Cookie: " + b"a" * 20_000 + b"\r\n" + LENGTH + b"\r\n" + BODY,
    "2000 headers": OK + b"A: b\r\n" * 2000 + LENGTH + b"\r\n" + BODY,
    "a space in a name": OK + b"Cache Control: no\r\n" + LENGTH + b"\r\n" + BODY,
    "a line with no colon": OK + b"nonsense\r\n" + LENGTH + b"\r\n" + BODY,
    "control bytes": OK + b"Server: \x00\x1b\xff\r\n" + LENGTH + b"\r\n" + BODY,
    "the length twice": OK + LENGTH + LENGTH + b"\r\n" + BODY,
    "a length that is no number": OK + b"Content-Length: many\r\n\r\n" + BODY,
    "more than declared": OK + LENGTH + b"\r\n" + BODY + b"<!-- cached -->",
    "bare line feeds": b"HTTP/1.0 200\nServer: x\n\n" + BODY,
    "early hints": b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + OK + LENGTH + b"\r\n" + BODY,
    "a wrong type": OK + b"Content-Type: text/html\r\n" + LENGTH + b"\r\n" + BODY,
    "gzip": encoded("gzip", gzip.compress(BODY)),
    "gzip in two members": encoded("GZIP", gzip.compress(BODY[:99]) + gzip.compress(BODY[99:])),
    "deflate": encoded("deflate", zlib.compress(BODY)),
    "deflate without its header": encoded("deflate", zlib.compress(BODY, wbits=-15)),
    "br": encoded("br", brotli.compress(BODY)),
    "zstd": encoded("zstd", zstd.compress(BODY)),
    "zstd in two frames": encoded("zstd", zstd.compress(BODY[:99]) + zstd.compress(BODY[99:])),
    "zstd in name only": encoded("zstd", BODY),
    "gzip with padding": encoded("gzip", gzip.compress(BODY) + bytes(30)),
    "gzip in name only": encoded("gzip", BODY),
    "a meaningless encoding": encoded("UTF-8", BODY),
}
BROKEN = {
    "nothing": (b"", "disconnected"),
    "half a head": (OK + b"Conte", "disconnected"),
    "half the chunks": (OK + CHUNKED + CHUNKS[:900], "disconnected"),
    "chunks that stop early": (OK + CHUNKED + CHUNKS[:-5], "disconnected"),
    "a chunk that stops as if it were the last": (OK + CHUNKED + b"99\r\nabc\r\n0\r\n", "disconnected"),
    "half a gzip stream": (OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(BODY)[:99], "disconnected"),
    "damaged gzip": (encoded("gzip", gzip.compress(BODY)[:20] + b"\xff" * 400), "bad_response"),
    "half a br stream": (encoded("br", brotli.compress(BODY)[:99]), "bad_response"),
    "half a zstd stream": (encoded("zstd", zstd.compress(BODY)[:99]), "bad_response"),
    "damaged zstd": (encoded("zstd", zstd.compress(BODY)[:8] + b"\xff" * 400), "bad_response"),
    "a bad chunk size": (OK + b"Transfer-Encoding: chunked\r\n\r\nzz\r\nabc\r\n", "bad_response"),
    "another protocol": (b"SSH-2.0-\x1b[31m\r\n", "bad_response"),
    "two lengths": (OK + LENGTH + b"Content-Length: 7\r\n\r\n" + BODY, "bad_response"),
    "an endless head": (OK + b"A: b\r\n" * 60_000, "bad_response"),
    "a part": (reply_head(206, {"Content-Range": "bytes 0-2/9"}, 3) + b"abc", "bad_response"),
    "an upgrade": (reply_head(101, {"Connection": "upgrade", "Upgrade": "websocket"}), "bad_response"),
}


@pytest.mark.parametrize("plain", [False, True], ids=["uvloop", "asyncio"])
def test_what_a_browser_accepts_is_accepted(web, plain):
    urls = [web.route(f"/{n}", raw(reply)) for n, reply in enumerate(SLOPPY.values())]
    assert dict(zip(SLOPPY, fetch(urls, plain=plain), strict=True)) == dict.fromkeys(SLOPPY, BODY)


def test_a_broken_reply_fails_with_a_reason_and_a_clean_message(web):
    outcomes = fetch([web.route(f"/{n}", raw(reply)) for n, (reply, _) in enumerate(BROKEN.values())], retries=0)
    assert dict(zip(BROKEN, reasons(outcomes), strict=True)) == {name: why for name, (_, why) in BROKEN.items()}
    assert all(outcome.message.isprintable() and str(web.port) not in outcome.message for outcome in outcomes)


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("ending", [b"", b"\r\n", b"\r\n0\r\n", b"\r\n0\r\n\r\n"])
def test_a_chunked_image_is_whole_however_soon_after_it_the_connection_closes(tls, ending):
    images = [picture(1), picture(1, format="PNG"), picture(1, format="GIF"), bytes(3_000_000) + picture(1)]
    with WebServer(tls=tls) as server:
        replies = [OK + CHUNKED + b"1\r\n%b\r\n%x\r\n%b" % (each[:1], len(each) - 1, each[1:]) for each in images]
        urls = [server.route(f"/{n}", raw(reply + ending)) for n, reply in enumerate(replies)]
        assert fetch(urls, retries=0, ignore_ssl_certificate=True) == images


def test_a_dropped_request_is_repeated_only_by_the_scheduler_and_never_by_aiohttp(web, monkeypatch, quick_backoff):
    asked, get = [], Client.get
    monkeypatch.setattr(Client, "get", lambda client, hop: asked.append(hop.target.path) or get(client, hop))
    assert reasons(fetch([web.add("/a", BODY), web.route("/drop", raw(b""))], retries=0)) == ["ok", "disconnected"]
    assert web.count("/drop") == asked.count("/drop") > 0


def test_a_reply_that_comes_byte_by_byte_is_whole(web):
    def trickle(request):
        for byte in encoded("gzip", gzip.compress(b"image")):
            request.send(bytes([byte]))
            request.sleep(0.001)

    assert fetch([web.route("/a", trickle)]) == [b"image"]


def test_a_body_shorter_than_declared_fails(web):
    expected = Failure("disconnected", "The connection ended before the body was whole")
    assert fetch([web.add("/good", BODY), web.route("/a", truncate(BODY))], retries=0) == [BODY, expected]


def test_a_status_is_reported_in_standard_words(web):
    url = web.route("/a", raw(b"HTTP/1.1 404 \x1b[2J gone fishing\r\nContent-Length: 0\r\n\r\n"))
    assert fetch([url]) == [Failure("http_404", "HTTP Error 404: Not Found")]


def test_a_body_is_cut_off_at_the_cap_however_it_comes(web):
    urls = [
        web.route("/plain", endless()),
        web.route("/gzip", endless(gzip=True)),
        web.route("/declared", stall(reply_head(length=10**9))),
        web.add("/over", bytes(5_000_001)),
        web.add("/fits", bytes(5_000_000)),
        web.add("/fits-gzipped", gzip.compress(bytes(5_000_000)), headers={"Content-Encoding": "gzip"}),
    ]
    outcomes = fetch(urls, max_download_size=5_000_000)
    assert reasons(outcomes) == ["too_large"] * 4 + ["ok"] * 2
    assert outcomes[4] == outcomes[5] == bytes(5_000_000)


def test_a_url_that_drips_for_ever_costs_one_row_even_alone(web):
    outcomes = fetch([web.route("/a", drip(0.02))], total_timeout=0.5, retries=0)
    assert outcomes == [Failure("timeout", "The download took longer than total_timeout")]


def test_a_url_that_never_answers_costs_one_row_even_alone(web):
    outcomes = fetch([web.route("/a", stall())], timeout=0.3, retries=0)
    assert outcomes == [Failure("timeout", "The server did not answer in time", unconfirmed=True)]


def test_a_slow_body_outlasts_the_timeout_while_bytes_keep_coming(web):
    def slow(request):
        request.send(reply_head(length=30))
        for _ in range(30):
            request.sleep(0.04)
            request.send(b"x")

    assert fetch([web.route("/a", slow)], timeout=0.8, total_timeout=60, retries=0) == [b"x" * 30]


def test_a_connection_is_reused_also_after_an_error_page(web):
    urls = [web.add("/a", BODY), web.url("/missing"), web.url("/a")]
    assert reasons(fetch(urls, thread_count=1)) == ["ok", "http_404", "ok"]
    assert web.connections == 1


def test_a_kept_connection_that_the_server_drops_spends_no_retry(web):
    seen = set()

    def once_per_connection(request):
        if request.connection_number in seen:
            request.close()
        else:
            seen.add(request.connection_number)
            request.reply(BODY)

    assert fetch([web.route("/a", once_per_connection)] * 4, thread_count=1, retries=0) == [BODY] * 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "ICO"])
def test_an_image_labelled_deflate_or_br_arrives_whether_it_is_packed_or_not(web, format):
    image = picture(1, format=format)
    bodies = [("deflate", body) for body in (image, *(zlib.compress(image, level, wbits=-15) for level in (0, 6)))]
    bodies += [("br", body) for body in (image, brotli.compress(image, quality=1), brotli.compress(image, lgwin=16))]
    urls = [web.add(f"/{n}", body, headers={"Content-Encoding": name}) for n, (name, body) in enumerate(bodies)]
    assert fetch(urls) == [image] * 6


PACKERS = {"gzip": gzip.compress, "br": lambda data: brotli.compress(data, quality=4), "zstd": zstd.compress}


@pytest.mark.parametrize("name", PACKERS)
def test_a_packed_body_comes_out_in_pieces_of_bounded_size(name):
    plain = bytes(30_000_000) + BODY
    pieces = list(decompress(PACKERS[name](plain), name))
    assert b"".join(pieces) == plain
    assert max(map(len, pieces)) < 10_000_000


@pytest.mark.parametrize("name", ["br", "zstd"])
def test_the_cap_counts_a_body_as_unpacked(web, name):
    bodies = {size: PACKERS[name](bytes(size)) for size in (1_000_000, 1_000_001)}
    urls = [web.add(f"/{size}", body, headers={"Content-Encoding": name}) for size, body in bodies.items()]
    assert reasons(fetch(urls, max_download_size=1_000_000)) == ["ok", "too_large"]
