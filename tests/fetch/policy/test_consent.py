import pytest

from img2shards.fetch.policy import consent
from img2shards.fetch.policy.consent import FORBIDDEN, NO_TRAINING, OptOut, RobotsRules, agent_names
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure
from tests.fetch.driver import BODY, fetch, reasons
from tests.servers.web import endless


@pytest.mark.parametrize(
    ("header", "forbids"),
    [
        ("noai", True),
        ("NoFollow,NOIMAGEAI", True),
        ("none", True),
        ("max-snippet: 20, noai", True),
        ("unavailable_after: Fri, 25 Jun 2030 15:00:00 GMT, noai", True),
        ("Lab: noindex", True),
        ("img2shards: max-snippet: 1, noai", True),
        ("img2dataset: noai", True),
        ("otherbot: nofollow, lab: noai", True),
        ("otherbot: nofollow, noai", False),
        ("max-image-preview: none", False),
        ("all, noaix", False),
        ("", False),
    ],
)
def test_x_robots_tag_is_read_in_all_its_forms(header, forbids):
    assert OptOut(FetchOptions(user_agent_token="lab")).forbids(header) == forbids


def test_any_of_several_headers_opts_out_unless_the_check_is_off(web):
    url = web.add("/a", BODY, headers=[("X-Robots-Tag", "otherbot: noindex"), ("x-robots-tag", "noai")])
    assert fetch([url]) == [Failure("opted_out", "Use of image disallowed by X-Robots-Tag directive")]
    assert fetch([url], disallowed_header_directives="[]") == [BODY]


def test_a_redirect_can_opt_its_image_out(web, other):
    url = web.add("/a", b"", 302, {"Location": other.add("/a", BODY), "X-Robots-Tag": "noai"})
    assert (reasons(fetch([url])), other.count()) == (["opted_out"], 0)


@pytest.mark.parametrize(
    ("text", "forbidden", "allowed"),
    [
        ("User-agent: *|Crawl-delay: 5|User-agent: other|Disallow: /x", "/x", "/y"),
        ("User-agent: lab|Sitemap: /s.xml||User-agent: other|Disallow: /x|User-agent: b|Disallow: /", "/x", "/y"),
        ("User-agent: *|Disallow: /x/|Allow: /x/index.html", "/x/ /x/a.jpg", "/x/index.html /x"),
        ("User-agent: *|Disallow: /%7ea/%c3%a9|Disallow: /猫", "/~a/%C3%A9 /%7Ea/%c3%a9 /%E7%8C%AB", "/~a/e"),
        ("User-agent: *|Disallow: /a%2Fb|Disallow: /c/d", "/a%2fb /%63/d", "/a/b /c%2Fd"),
        ("User-agent: *|Disallow: /q?u=https://f|Disallow: /r?a%2Fb", "/q?u=https%3A%2F%2Ff /r?a/b", "/q?u=https"),
        ("Disallow: /a|User-agent: *|Disallow: /b", "/b", "/a"),
        ("User-agent: *|Disallow: /a%2A|Disallow: /b%24|Disallow: /c$d", "/a* /b$ /c$d", "/ab /b /c"),
        ("User-agent: *|Disallow: /*.gif$|Disallow: /*?*id=", "/a.gif /a.gif/b.gif /a?x&id=1", "/a.gif?x /id="),
        ("User-agent: *|Disallow: /a|Allow: /a|Allow: /b|Disallow: /b/c", "/b/c", "/a /b"),
        ("User-agent: *|Disallow: /|User-agent: lab|Disallow:", "", "/a"),
        ("User-agent: *|Disallow: /" + "*a" * 40 + "b", "/" + "a" * 40 + "b", "/" + "a" * 2000),
    ],
)
def test_rules_follow_rfc_9309(text, forbidden, allowed):
    rules = RobotsRules(text.replace("|", "\n"), agent_names("lab"))
    expected = dict.fromkeys(forbidden.split(), FORBIDDEN) | dict.fromkeys(allowed.split())
    assert {path: rules.objection(path) for path in expected} == expected


def test_robots_txt_is_fetched_once_and_obeyed_also_after_a_redirect(web, other):
    rules = b"\xef\xbb\xbfUser-agent: *\nDisallow: /\n\nUser-agent: img2shards\nDisallow: /no\nAllow: /no/*.png$\n"
    web.add("/robots.txt", b"", 301, {"Location": "/rules"})
    web.add("/rules", rules, headers={"X-Robots-Tag": "noindex"})
    urls = [web.add(path, BODY) for path in ("/yes", "/no/a.jpg", "/no/a.png")]
    urls.append(other.add("/hop", b"", 302, {"Location": urls[1]}))
    assert reasons(fetch(urls * 10, respect_robots_txt=True)) == ["ok", "robots_txt", "ok", "robots_txt"] * 10
    assert (web.count("/robots.txt"), other.count("/robots.txt"), web.count("/no/a.jpg")) == (1, 1, 0)
    assert fetch(urls) == [BODY] * 4
    assert web.count("/robots.txt") == 1


@pytest.mark.parametrize("agent", [b"Lab", b"img2dataset", b"img2shards", b"IMG2SHARDS/1.0 # us"])
def test_robots_txt_may_address_the_token_or_this_tool(web, agent):
    web.add("/robots.txt", b"User-agent: %b\nDisallow: /\n" % agent)
    assert reasons(fetch([web.add("/a", BODY)], respect_robots_txt=True, user_agent_token="lab")) == ["robots_txt"]


@pytest.mark.parametrize("agent", [b"img", b"la", b"labrador", b"img2shards-beta"])
def test_the_group_of_a_crawler_with_a_similar_name_is_not_ours(web, agent):
    web.add("/robots.txt", b"User-agent: %b\nAllow: /a\nDisallow: /b\n\nUser-agent: *\nDisallow: /a\n" % agent)
    urls = [web.add(path, BODY) for path in ("/a", "/b")]
    assert reasons(fetch(urls, respect_robots_txt=True, user_agent_token="lab")) == ["robots_txt", "ok"]


def test_nothing_is_asked_of_a_host_whose_robots_txt_is_unreachable(web, quick_backoff):
    web.add("/robots.txt", b"", 503)
    outcomes = fetch([web.add("/a", BODY)] * 10, respect_robots_txt=True)
    assert set(outcomes) == {Failure("http_503", "HTTP Error 503: Service Unavailable (for robots.txt)")}
    assert web.count("/a") == 0
    assert web.count("/robots.txt") <= 3


def test_a_retry_gets_past_one_error_of_robots_txt(web):
    web.route("/robots.txt", lambda request: request.reply(b"", 500 if web.count() == 1 else 200))
    assert fetch([web.add("/a", BODY)] * 10, respect_robots_txt=True) == [BODY] * 10


def test_an_endless_robots_txt_is_cut(web):
    web.route("/robots.txt", endless())
    assert fetch([web.add("/a", BODY)], respect_robots_txt=True) == [BODY]


def test_the_cache_of_robots_txt_is_bounded(web, other, monkeypatch):
    monkeypatch.setattr(consent, "CACHE_BYTES", 300)
    urls = [web.add("/a", BODY), other.add("/a", BODY), web.url("/a")]
    assert fetch(urls, respect_robots_txt=True, thread_count=1) == [BODY] * 3
    assert web.count("/robots.txt") == 2


HEADERS = {
    ("TDM-Reservation", "1"): "opted_out",
    ("tdm-reservation", "0"): "ok",
    ("Content-Usage", "search=y, train-ai=n"): "opted_out",
    ("Content-Usage", "bots=n"): "opted_out",
    ("Content-Usage", "train-ai=y, train-genai=n"): "opted_out",
    ("Content-Usage", "bots=n, train-ai=y"): "ok",
    ("Content-Usage", "search=n, ai-use=n"): "ok",
    ("Content-Usage", "train-ai=never"): "ok",
    ("Content-Signal", "AI-Train = no"): "opted_out",
    ("Content-Signal", "ai-train=yes, ai-input=no"): "ok",
}


def test_headers_that_rule_out_training_count_as_noai(web):
    urls = [web.add(f"/{n}", BODY, headers=[header]) for n, header in enumerate(HEADERS)]
    outcomes = fetch(urls)
    assert dict(zip(HEADERS, reasons(outcomes), strict=True)) == HEADERS
    assert outcomes[2].message == "Use of image disallowed by Content-Usage header"
    for off in ("[]", "[noindex]"):
        assert fetch(urls, disallowed_header_directives=off) == [BODY] * len(urls)


@pytest.mark.parametrize(
    ("text", "objections"),
    [
        ("User-agent: *|Content-Signal: search=yes,ai-train=no|Allow: /", [NO_TRAINING, NO_TRAINING]),
        ("# ai-train=no|User-agent: *|Content-Signal: search=yes # ai-train=no", [None, None]),
        ("Content-Signal: ai-train=no|User-agent: other|Disallow: /", [NO_TRAINING, NO_TRAINING]),
        ("User-agent: other|Content-Signal: ai-train=no|User-agent: *|Allow: /", [None, None]),
        ("User-agent: img2dataset||User-agent: other|Content-Signal: ai-train=no", [NO_TRAINING, NO_TRAINING]),
        ("User-agent: *|Content-Signal: /blog/ ai-train=no", [None, NO_TRAINING]),
        ("User-agent: *|Content-Usage: train-ai=n|Content-Usage: /*/b.jpg$ train-ai=y", [NO_TRAINING, None]),
        ("User-agent: *|Content-Signal: ai-train=no|Content-Usage: train-ai=y", [NO_TRAINING, NO_TRAINING]),
        ("User-agent: *|Content-Signal: ai-train=no|User-agent: lab|Content-Signal: ai-train=yes", [None, None]),
        ("User-agent: *|Content-Signal: ai-train=no|User-agent: lab|Disallow: /a", [FORBIDDEN, NO_TRAINING]),
        ("User-agent: img2dataset|Disallow: /blog|User-agent: img2shards|Disallow: /a", [FORBIDDEN, FORBIDDEN]),
    ],
)
def test_signals_in_robots_txt_go_by_agent_and_path(text, objections):
    rules = RobotsRules(text.replace("|", "\r\n"), agent_names("Lab/2.0"))
    assert [rules.objection(path) for path in ("/a.jpg", "/blog/b.jpg")] == objections


def test_a_content_signal_is_obeyed_with_robots_txt_only(web):
    web.add("/robots.txt", b"User-agent: *\nContent-Signal: search=yes, ai-train=no\nAllow: /\n")
    url = web.add("/a", BODY)
    assert (fetch([url], respect_robots_txt=True), web.count("/a")) == ([NO_TRAINING], 0)
    assert fetch([url]) == [BODY]
