import contextlib
import ssl
from datetime import datetime

import pytest

from img2shards.fetch.http import tls
from img2shards.fetch.http.connections import Connector, HopRequest
from img2shards.fetch.http.proxies import Proxies
from img2shards.fetch.urls import parse
from img2shards.records import Failure
from tests.fetch.driver import BODY, Driver, fetch, reasons, run
from tests.servers.listener import Listener
from tests.servers.proxy import ProxyServer
from tests.servers.web import WebServer, reply_head, truncate


@pytest.fixture
def secure(monkeypatch):
    with WebServer(tls=True, names=("127.0.0.1", "secure.test")) as server:
        monkeypatch.setenv("SSL_CERT_FILE", server.ca_file)
        server.add("/a", BODY)
        yield server


@pytest.mark.parametrize("plain", [False, True], ids=["uvloop", "asyncio"])
def test_https_works_with_the_authority_of_ssl_cert_file(secure, web, plain):
    large = BODY * 500
    urls = [secure.add("/large", large), web.add("/up", b"", 301, {"Location": secure.url("/a")})]
    urls += [secure.add("/down", b"", 301, {"Location": web.add("/a", BODY)}), secure.route("/cut", truncate(large))]
    outcomes = fetch(urls, plain=plain, retries=0)
    assert outcomes[:3] == [large, BODY, BODY]
    assert reasons(outcomes[3:]) == ["disconnected"]


def test_an_aiohttp_that_does_the_handshake_itself_still_gets_https_verified(secure, monkeypatch):
    monkeypatch.delattr(HopRequest, "is_ssl")
    with WebServer(tls=True) as untrusted:
        assert reasons(fetch([secure.url("/a")] * 3 + [untrusted.url("/a")], thread_count=1)) == ["ok"] * 3 + ["tls"]
    assert secure.connections == 1


def test_no_private_method_of_aiohttp_is_overridden():
    for ours in (Connector, HopRequest):
        overridden = {name for name in vars(ours) if hasattr(ours.__base__, name) and not name.endswith("__")}
        assert overridden in ({"connect"}, {"is_ssl"})


@pytest.mark.parametrize("plain", [False, True], ids=["uvloop", "asyncio"])
def test_the_end_of_a_tls_stream_loses_nothing_that_a_cap_on_bandwidth_has_held_back(secure, plain):
    def send_and_close(request):
        chunk = b"%x\r\n%b\r\n" % (len(BODY), BODY)
        request.send(reply_head(200, {"Transfer-Encoding": "chunked"}) + chunk * 200 + b"0\r\n\r\n")
        request.close()
        request.connection.unwrap()

    url = secure.route("/chunks", send_and_close)
    assert fetch([url] * 2, max_bandwidth=4_000_000, retries=0, plain=plain) == [BODY * 200] * 2


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_host_that_closes_each_connection_has_its_session_resumed_and_no_other_name_gets_it(secure, dns, version):
    resumed = []

    def answer(request):
        resumed.append(request.connection.session_reused)
        request.reply(BODY, headers={"Connection": "close"})

    secure.context.maximum_version = version
    secure.route("/a", answer)

    async def main():
        async with Driver(thread_count=1, dns_servers=dns.address) as driver:
            assert await driver.fetch([secure.url("/a", "secure.test")] * 5) == [BODY] * 5
            return await driver.fetch([secure.url("/a", "other.test")])

    assert reasons(run(main())) == ["tls"]
    assert resumed == [False] + [True] * 4


def test_the_curves_on_offer_are_read_from_the_hello():
    context = tls.make_context(verify=False)
    context.set_ecdh_curve("secp384r1")
    assert tls.offered_curves(context) == (24, (24,))


@pytest.mark.parametrize(
    ("system", "narrowed"), [((24, (24, 23, 29)), True), ((24, (24,)), False), ((29, (29, 23)), False)]
)
def test_x25519_is_offered_alone_only_where_the_system_allows_it_and_prefers_a_costly_curve(
    monkeypatch, system, narrowed
):
    offered = tls.offered_curves
    monkeypatch.setattr(tls, "offered_curves", lambda context: system)
    assert (offered(tls.Contexts(verify=False).for_host("a.test")) == (29, (29,))) == narrowed


@pytest.mark.parametrize("old", [False, True], ids=["no X25519", "TLS 1.2 with a P-256 certificate"])
def test_a_host_that_turns_the_cheap_curve_down_is_offered_all_from_then_on(secure, monkeypatch, old):
    monkeypatch.setattr(tls, "offered_curves", lambda context: (24, (24, 23, 29)))
    if old:
        secure.context.maximum_version = ssl.TLSVersion.TLSv1_2
    else:
        secure.context.set_ecdh_curve("prime256v1")
    url = secure.add("/a", BODY, headers={"Connection": "close"})
    assert fetch([url] * 3, thread_count=1, retries=0) == [BODY] * 3
    assert secure.connections == 4


@pytest.mark.parametrize("proxied", [False, True])
def test_a_wildcard_covers_a_name_with_an_underscore_and_the_certificate_is_still_verified(
    secure, dns, monkeypatch, proxied
):
    names, asked = ("*.s3.host.test", "my-bucket.other.test"), []
    with (
        WebServer(tls=True, names=names, authority=secure.authority) as trusted,
        WebServer(tls=True, names=names) as untrusted,
        ProxyServer() as proxy,
    ):
        monkeypatch.setenv("HTTPS_PROXY", proxy.url() if proxied else "")
        trusted.context.sni_callback = lambda connection, name, context: asked.append(name)
        trusted.add("/a", BODY)
        hosts = ["my_bucket.s3.host.test", "my_bucket.other.test", "a_b.c.s3.host.test"]
        urls = [*(trusted.url("/a", host) for host in hosts), untrusted.url("/a", hosts[0])]
        assert reasons(fetch(urls, dns_servers=dns.address)) == ["ok"] + ["tls"] * 3
        assert (set(asked), trusted.count(), untrusted.count()) == (set(hosts), 1, 0)


def test_a_tls_failure_says_which_kind_and_certificates_can_be_ignored(secure):
    class PlainText(Listener):
        def serve(self, connection, number, stopped):
            connection.recv(65536)
            connection.sendall(reply_head(400, length=0))

    with contextlib.ExitStack() as stack:
        long_ago = {"not_before": datetime(2001, 1, 1), "not_after": datetime(2002, 1, 1)}
        settings = [
            {"authority": secure.authority, **long_ago},
            {"authority": secure.authority, "names": ["b.test"]},
            {},
        ]
        urls = [stack.enter_context(WebServer(tls=True, **each)).add("/a", BODY) for each in settings]
        plain = f"https://127.0.0.1:{stack.enter_context(PlainText()).port}/a"
        assert fetch([*urls, plain]) == [
            Failure("tls", "The TLS certificate has expired"),
            Failure("tls", "The TLS certificate is for another host name"),
            Failure("tls", "The TLS certificate is from an unknown authority, or its chain is incomplete"),
            Failure("tls", "The TLS handshake failed: the server does not speak TLS"),
        ]
        assert fetch(urls, ignore_ssl_certificate=True) == [BODY] * 3


@pytest.mark.parametrize("plain", [False, True], ids=["uvloop", "asyncio"])
def test_the_proxy_variables_are_obeyed_and_the_password_goes_only_to_the_proxy(secure, web, dns, monkeypatch, plain):
    web.add("/a", BODY)
    with ProxyServer("me:p@ss") as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url("me:p%40ss"))
        monkeypatch.setenv("https_proxy", proxy.url("me:p%40ss"))
        monkeypatch.setenv("NO_PROXY", "direct.test")
        urls = [web.url("/a?x=%2C", "plain.test"), secure.url("/a", "secure.test"), web.url("/a", "direct.test")]
        outcomes = fetch(urls * 2, dns_servers=dns.address, header="*=X-Key: secret", thread_count=1, plain=plain)
    assert outcomes == [BODY] * 6
    assert [request[:2] for request in proxy.requests] == [
        ("GET", urls[0]),
        ("CONNECT", f"secure.test:{secure.port}"),
        ("GET", urls[0]),
    ]
    assert proxy.requests[1][2]["X-Key"] is None
    assert dns.queries == ["direct.test"]
    assert {request.headers["Proxy-Authorization"] for request in web.requests + secure.requests} == {None}


def test_a_proxy_that_refuses_or_is_down_is_named_without_its_password(secure, web, monkeypatch):
    urls = [web.url("/a"), secure.url("/a")]
    with ProxyServer("me:right") as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy.url("me:wrong"))
        assert fetch(urls, retries=0) == [Failure("proxy", "The proxy answered 407", unconfirmed=True)] * 2
        proxy.stop()
        assert fetch(urls, retries=0) == [Failure("proxy", "Cannot connect to the proxy", unconfirmed=True)] * 2


def test_public_only_holds_behind_a_private_proxy(web, dns, monkeypatch):
    with ProxyServer() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url())
        urls = [web.url("/a"), web.url("/a", "inside.test")]
        assert reasons(fetch(urls, public_only=True, dns_servers=dns.address)) == ["blocked_address"] * 2
    assert proxy.requests == []


def test_a_proxy_is_left_to_look_up_the_names_that_this_machine_cannot(web, dns, monkeypatch):
    web.add("/a", BODY)
    with ProxyServer() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url())
        urls = [web.url("/a", "missing.test"), *(web.url("/a", f"servfail{n}.test") for n in range(30))]
        assert fetch(urls, public_only=True, dns_servers=dns.address, thread_count=1) == [BODY] * 31
    assert len(set(dns.queries)) < 10


def test_no_proxy_takes_domains_ports_and_networks(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", ".a.test, b.test:81,10.0.0.0/8,::1")
    hosts = ["a.test", "x.a.test", "b.test:81", "10.1.2.3:8", "[::1]", "xa.test", "b.test", "127.0.0.1"]
    chosen = [Proxies().url_for(parse(f"http://{host}/").site) for host in hosts]
    assert chosen == [None] * 5 + ["http://proxy.test:3128"] * 3
