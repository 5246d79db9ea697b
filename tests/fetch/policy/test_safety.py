import ipaddress
import os

import aiohappyeyeballs
import pytest

from img2shards.errors import UsageError
from img2shards.fetch.policy import addresses
from img2shards.fetch.policy.headers import Headers
from img2shards.fetch.preflight import settle
from img2shards.fetch.urls import parse
from img2shards.options.fetch import FetchOptions
from img2shards.version import __version__
from tests.fetch.driver import BODY, Driver, fetch, reasons, run

LINK_LOCAL = ["169.254.0.7", "2851995655", "0xa9.0xfe.0.7", "0251.0376.0.07", "169.254.7", "169.254.0.7.", "[fe80::7]"]
LINK_LOCAL += [
    "[::ffff:169.254.0.7]",
    "[64:ff9b::a9fe:7]",
    "[2002:a9fe:7::]",
    "１６９.２５４.０.７",
    "%31%36%39.254.0.7",
]


@pytest.fixture(autouse=True)
def escapes(monkeypatch):
    """Should a guard fail, this stub in aiohttp's way to connect is reached, and no socket is opened."""
    escaped, connect = [], aiohappyeyeballs.start_connection

    async def stub(addr_infos, **named):
        if foreign := [info[4][0] for info in addr_infos if info[4][0] != "127.0.0.1"]:
            escaped.extend(foreign)
            raise ConnectionRefusedError
        return await connect(addr_infos, **named)

    monkeypatch.setattr(aiohappyeyeballs, "start_connection", stub)
    yield
    assert escaped == []


def test_a_link_local_address_is_refused_however_it_is_spelled_resolved_or_redirected_to(web, dns):
    dns.records |= {"four.test": "169.254.0.7", "six.test": "fe80::7", "mapped.test": "::ffff:a9fe:7"}
    urls = [f"http://{host}/" for host in [*LINK_LOCAL, *dns.records]]
    urls += [web.add(f"/{n}", b"", 302, {"Location": url}) for n, url in enumerate(urls)]
    assert set(fetch(urls, dns_servers=dns.address)) == {addresses.LINK_LOCAL}


def test_addresses_are_told_apart_by_their_text():
    private = ["10.0.0.1", "127.0.0.1", "0.0.0.0", "100.64.0.1", "224.0.0.1", "::1", "::", "fc00::1", "::ffff:10.0.0.1"]
    assert {addresses.objection(address, public_only=False) for address in private} == {None}
    assert {addresses.objection(address, public_only=True) for address in private} == {addresses.NOT_PUBLIC}
    assert {addresses.objection(str(a), public_only=False) for a in addresses._METADATA} == {addresses.LINK_LOCAL}
    assert addresses.is_public(str(ipaddress.ip_address(0x01020304)))


def test_public_only_refuses_this_machine(web, dns):
    urls = [web.url("/a", host) for host in ("127.0.0.1", "localhost", "inside.test")]
    assert fetch(urls, public_only=True, dns_servers=dns.address) == [addresses.NOT_PUBLIC] * 3
    assert web.connections == 0


def test_a_public_host_may_not_redirect_to_a_private_one_even_over_a_kept_connection(web, other, dns, monkeypatch):
    other.add("/a", BODY)
    private = [other.url("/a", host) for host in ("127.0.0.1", "kept.test", "new.test")]
    for n, url in enumerate(private):
        web.add(f"/{n}", b"", 302, {"Location": url})

    async def main():
        async with Driver(dns_servers=dns.address) as driver:
            assert await driver.fetch([web.url("/0"), web.url("/1")]) == [BODY] * 2
            # From here on, the host that redirects passes for a public one.
            monkeypatch.setattr(addresses, "is_public", lambda address: True)
            return await driver.fetch(web.url(f"/{n}", "public.test") for n in range(3))

    assert run(main()) == [addresses.NOT_PUBLIC] * 3
    assert len(other.requests) == other.connections == 2


def test_blocked_domains_cover_subdomains_and_redirects(web, dns, tmp_path):
    (path := tmp_path / "blocked.txt").write_text("# never\n\nBad.test\n*.bücher.test  # books\n")
    web.add("/a", BODY)
    urls = [web.url("/a", host) for host in ("bad.test", "a.b.BAD.test.", "xn--bcher-kva.test", "notbad.test")]
    urls.append(web.add("/hop", b"", 302, {"Location": urls[0]}))
    outcomes = fetch(urls, blocked_domains=path, dns_servers=dns.address)
    assert reasons(outcomes) == ["blocked_domain"] * 3 + ["ok", "blocked_domain"]
    assert dns.queries == ["notbad.test"]


def test_a_redirect_to_a_known_stand_in_is_not_followed(web, dns):
    stand_ins = ["https://i.imgur.com/removed.png", "https://s.yimg.com/pw/images/en-us/photo_unavailable_l.png"]
    urls = [web.add(f"/{n}", b"", 302, {"Location": url}) for n, url in enumerate(stand_ins)]
    assert reasons(fetch(urls, dns_servers=dns.address)) == ["placeholder"] * 2
    assert dns.queries == []


def test_added_headers_stay_with_their_origin(web, other):
    other.add("/away", BODY)
    web.add("/near", b"", 302, {"Location": other.url("/away")})
    url = web.add("/a", b"", 302, {"Location": "/near"}).replace("//", "//me:p%40ss@")
    header = ["*=X-All: a, b", "127.0.0.1=X-Here: c=d", "elsewhere.test=X-There: e", "accept: image/png"]
    assert fetch([url], header=header) == [BODY]
    names = ("X-All", "X-Here", "X-There", "Authorization")
    for request in web.requests:
        assert [request.headers[name] for name in names] == ["a, b", "c=d", None, "Basic bWU6cEBzcw=="]
        assert request.headers.get_all("Accept") == ["image/png"]
    assert [other.requests[0].headers[name] for name in names] == [None] * 4
    assert other.requests[0].headers["Accept"] == "image/png"


def test_a_header_with_no_host_goes_to_the_lists_one_host_and_not_where_it_redirects(web, dns):
    web.add("/image", BODY)
    web.add("/a", b"", 302, {"Location": web.url("/image", "cdn.test")})
    urls = [web.url("/a", "own.test")]
    header = settle(FetchOptions(header=["Authorization: secret", "Referer: r"], public_only=False), urls).header
    assert fetch(urls, header=header, dns_servers=dns.address) == [BODY]
    assert [(each.headers["Authorization"], each.headers["Referer"]) for each in web.requests] == [
        ("secret", "r"),
        (None, "r"),
    ]


def test_a_second_host_for_such_a_header_stops_the_run_before_it_gets_a_request(web, other):
    options, urls = FetchOptions(header="X-Key: secret"), [web.add("/a", BODY), other.add("/a", BODY)]
    with pytest.raises(UsageError, match=r"'host=X-Key: value'.*'\*=X-Key: value'") as early:
        settle(options, urls)
    # This worker sees only the second host, as another process or machine may.
    with pytest.raises(UsageError, match=f"127.0.0.1:{other.port}") as late:
        fetch(urls[1:], header=settle(options, urls[:1]).header)
    assert "secret" not in f"{early.value} {late.value}"
    assert other.connections == 0


def test_a_host_with_a_value_of_its_own_is_no_second_host(web, other):
    urls = [web.add("/a", BODY), other.add("/a", BODY)]
    options = settle(FetchOptions(header=["X-Key: second", f"127.0.0.1:{web.port}=x-key: first"]), urls)
    assert fetch(urls, header=options.header) == [BODY] * 2
    assert [server.requests[0].headers.get_all("X-Key") for server in (web, other)] == [["first"], ["second"]]


def test_a_header_follows_its_host_up_to_https_but_not_down():
    headers = Headers(FetchOptions(header=["a.test=X-Key: 1", "*=X-All: 1"]))
    plain, secure = parse("http://a.test/"), parse("https://a.test/")
    assert {"X-Key", "X-All"} <= headers.to_send(secure, plain.site).keys()
    assert {"X-Key", "X-All"}.isdisjoint(headers.to_send(plain, secure.site))


@pytest.mark.parametrize(
    ("hosts", "public_only"),
    [
        ("inside.test", False),
        ("10.0.0.1 inside.test a.test", False),
        ("10.0.0.1 missing1.test missing2.test", False),
        ("a.test", True),
        ("a.test " + "127.0.0.1 " * 50, True),
        ("localhost a.test b.test", True),
        ("10.0.0.1 servfail1.test servfail2.test", True),
        ("missing.test servfail.test", None),
    ],
)
def test_private_addresses_are_allowed_only_if_most_of_the_first_hosts_are_private(dns, hosts, public_only):
    # These names are looked up, and nothing is connected to.
    dns.records |= {"a.test": "1.2.3.4", "b.test": "1.2.3.5"}
    urls = [None, "nonsense", *(f"http://{host}/a.jpg" for host in hosts.split())]
    assert settle(FetchOptions(dns_servers=dns.address), urls).public_only is public_only
    for given in (False, True):
        assert settle(FetchOptions(public_only=given), urls).public_only is given


def test_a_name_with_addresses_of_several_kinds_keeps_the_most_public():
    assert addresses.most_public(["10.0.0.1", "1.2.3.4", "169.254.0.7"]) == ("1.2.3.4",)
    assert addresses.most_public(["169.254.0.7", "10.0.0.1", "::1"]) == ("10.0.0.1", "::1")


def test_a_body_names_the_hosts_that_its_redirects_led_through(web, dns):
    web.add("/2", b"", 302, {"Location": web.url("/3", "c.test")})
    urls = [web.add("/1", b"", 302, {"Location": web.url("/2", "b.test")}), web.add("/3", BODY)]

    async def main():
        async with Driver(release=False, dns_servers=dns.address) as driver:
            await driver.fetch(urls)
            return {body.hosts for body in driver.unreleased}

    assert run(main()) == {(), ("b.test", "c.test")}


@pytest.mark.parametrize(
    ("options", "agent"),
    [
        ({}, f"Mozilla/5.0 (compatible; img2shards/{__version__})"),
        ({"user_agent_token": "lab"}, f"Mozilla/5.0 (compatible; img2shards/{__version__}) lab"),
        ({"user_agent": "mine/1"}, "mine/1"),
    ],
)
def test_the_user_agent_names_this_tool_unless_replaced(web, options, agent):
    fetch([web.url("/a")], **options)
    assert web.requests[0].headers["User-Agent"] == agent
    assert web.requests[0].headers["Accept"].startswith("image/jpeg")


def test_local_files_are_read_only_when_allowed_and_only_if_regular(tmp_path):
    (image := tmp_path / "a b.jpg").write_bytes(BODY)
    (large := tmp_path / "large").write_bytes(BODY * 2)
    os.mkfifo(tmp_path / "pipe")
    urls = [str(image), image.as_uri(), str(large), str(tmp_path / "pipe"), str(tmp_path), str(tmp_path / "none")]
    assert reasons(fetch(urls)) == ["invalid_url"] * 6
    outcomes = fetch([*urls, "file://elsewhere/a", "ftp://a.test/a"], allow_local_files=True, max_download_size=6000)
    assert outcomes[:2] == [BODY, BODY]
    assert reasons(outcomes[2:]) == ["too_large"] + ["file_unreadable"] * 3 + ["invalid_url"] * 2
