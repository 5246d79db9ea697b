import pytest
from hypothesis import given
from hypothesis import strategies as st

from img2shards.fetch.http.client import Client
from img2shards.fetch.urls import follow, parse
from img2shards.records import Failure
from img2shards.redaction import redact
from tests.fetch.driver import BODY, fetch, reasons


@pytest.mark.parametrize(
    ("text", "url"),
    [
        (" HTTP://Example.TEST:80\r\n", "http://example.test/"),
        ("http://a.test?x=1#part", "http://a.test/?x=1"),
        ("https://bücher.test/é é.jpg", "https://xn--bcher-kva.test/%C3%A9%20%C3%A9.jpg"),
        ("http://faß.test/", "http://xn--fa-hia.test/"),
        ("//a.test/x", "https://a.test/x"),
        ("//a.test:8080/x", "http://a.test:8080/x"),
        ("http://user:p@ss@a_b.test/x", "http://a_b.test/x"),
        ("http://a.test/x\r\nHost: b", "http://a.test/xHost:%20b"),
        ("http://a.test/x/../1.jpg", "http://a.test/1.jpg"),
        ("http://a.test/img\\a\\1.jpg", "http://a.test/img/a/1.jpg"),
        ("http:/a.test/1.jpg", "http://a.test/1.jpg"),
        ("www.host.example/1.jpg", "https://www.host.example/1.jpg"),
        ("cdn.host.example:81/1.jpg", "http://cdn.host.example:81/1.jpg"),
        ("localhost:81/1.jpg", "http://localhost:81/1.jpg"),
        ("http://0x7f.1/", "http://127.0.0.1/"),
        ("http://[0:0::1]:81/", "http://[::1]:81/"),
    ],
)
def test_a_url_means_what_it_means_in_a_browser(text, url):
    assert parse(text).url == url


def test_text_that_is_no_web_url_fails_without_a_request():
    texts = ["", "UNLIKELY", "ws://a.test/", "ftp://a.test/", "file:///etc/hosts", "/etc/hosts", "data:image/png"]
    texts += [
        "http://",
        "1.jpg",
        "images/1.jpg",
        "v1.2/1.jpg",
        "http://a b/",
        "http://a..test/",
        "http://[::1/",
        "http://a.test:99999/",
    ]
    texts += ["http://a.test:0/", "http://1.2.3.4.5/", f"http://{'a' * 64}.test/", "http://a.test/\ud800"]
    assert reasons(fetch(texts)) == ["invalid_url"] * len(texts)


@given(st.sampled_from(["", "http://", "http://a.test/", "//", "/", "http://["]), st.text())
def test_any_text_gives_a_sendable_url_or_none(start, rest):
    base = parse("http://a.test/b/c")
    for target in (parse(start + rest), follow(base, (start + rest).encode())):
        assert target is None or (target.url.isascii() and target.url.isprintable() and " " not in target.url)
        assert target is None or target.path.startswith("/")


def test_signed_urls_arrive_byte_for_byte_also_after_a_redirect(web):
    web.fallback = lambda request: request.reply(BODY)
    targets = ["/a%2Cb%2fc%3A%7E?s=%2B%3d+a&amp;b=%", "//a//b~c", "/a|b[d]?x=[1]{2}^*/../", "/empty?", "/100%"]
    hops = [web.add(f"/hop{n}", b"", 302, {"Location": web.url(target)}) for n, target in enumerate(targets)]
    assert fetch([web.url(target) for target in targets] + hops) == [BODY] * 10
    assert sorted(r.target for r in web.requests if "hop" not in r.target) == sorted(targets * 2)


@pytest.mark.parametrize(
    ("location", "url"),
    [
        (b"d.jpg", "https://a.test/b/d.jpg"),
        (b"../d%2C.jpg?x=../y", "https://a.test/d%2C.jpg?x=../y"),
        (b"/d//e?", "https://a.test/d//e?"),
        (b"?y=2", "https://a.test/b/c?y=2"),
        (b"//other.test:81/x", "https://other.test:81/x"),
        ("/é é#top".encode(), "https://a.test/%C3%A9%20%C3%A9"),
        (b"\\img\\a\\1.jpg", "https://a.test/img/a/1.jpg"),
        (b"http:/other.test/x/../1.jpg", "http://other.test/1.jpg"),
        (b"/\xe9", "https://a.test/%E9"),
    ],
)
def test_a_location_is_resolved_as_a_browser_would(location, url):
    assert follow(parse("https://a.test/b/c?x=1"), location).url == url


def test_a_url_with_the_escapes_of_html_is_tried_as_written_and_then_without_them(web):
    def strict(request):
        request.reply(BODY, 200 if request.target.endswith("?w=640&s=ab&copy=1") else int(request.path[1:]))

    web.fallback = strict
    urls = [web.url(f"/{status}?w=640&amp;s=ab&amp;amp;copy=1") for status in (200, 400, 403, 404, 500)]
    assert fetch(urls, retries=0) == [BODY] * 5
    assert (web.count("/200"), web.count()) == (1, 9)
    assert reasons(fetch([web.url("/404?a&amp;b"), web.url("/404?a&b")])) == ["http_404"] * 2
    assert web.count() == 9 + 3


def test_a_url_with_no_scheme_is_tried_with_https_and_then_with_http(monkeypatch):
    asked = []

    async def get(client, hop):
        asked.append(hop.target.url)
        return Failure("tls", "No") if hop.target.site.scheme == "https" else Failure("too_large", "Found")

    monkeypatch.setattr(Client, "get", get)
    assert reasons(fetch(["www.a.test/1.jpg", "https://b.test/1.jpg"], allow_local_files=True)) == ["too_large", "tls"]
    assert sorted(asked) == ["http://www.a.test/1.jpg", "https://b.test/1.jpg", "https://www.a.test/1.jpg"]


def test_a_url_whose_secret_was_taken_out_is_not_asked_for(web):
    assert reasons(fetch([redact(web.url("/a?X-Amz-Signature=ab"))])) == ["invalid_url"]
    assert web.connections == 0


def test_redirects_are_followed_until_they_loop_or_lead_nowhere(web, other):
    other.add("/%C3%A9%20x", BODY)
    urls = [
        web.add("/away", b"moved", 308, {"Location": other.url("/é x")}),
        web.add("/near", b"", 301, {"Location": "away"}),
        web.add("/loop", b"", 302, {"Location": "/loop"}),
        web.add("/none", b"", 302),
        web.add("/file", b"", 302, {"Location": "file:///etc/hosts"}),
        web.add("/odd", b"", 304),
    ]
    assert reasons(fetch(urls, allow_local_files=True)) == ["ok", "ok"] + ["bad_redirect"] * 4
    assert web.count("/loop") == 21
