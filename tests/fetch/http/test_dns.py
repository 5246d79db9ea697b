import asyncio

from img2shards.fetch.http import dns as lookups
from tests.fetch.driver import BODY, fetch, reasons, run
from tests.servers.dns import DnsServer


def test_a_name_is_looked_up_once_whether_or_not_it_exists(web, dns):
    web.add("/a", BODY)
    urls = [web.url("/a", "here.test"), web.url("/a", "missing.test")] * 40
    assert reasons(fetch(urls, dns_servers=dns.address)) == ["ok", "dns_not_found"] * 40
    assert dns.queries.count("missing.test") == 1
    probes = sum(request.method == "HEAD" for request in web.requests)
    assert dns.queries.count("here.test") <= 1 + probes


def test_a_timeout_or_servfail_is_never_taken_for_a_missing_name(web, dns):
    web.add("/a", BODY)
    urls = [web.url("/a", name) for name in ("here.test", "servfail.test", "silent.test")]
    assert reasons(fetch(urls, dns_servers=dns.address, timeout=1, retries=0)) == ["ok", "dns_timeout", "dns_timeout"]


def test_a_resolver_that_drops_and_delays_queries_costs_no_rows(web):
    web.add("/a", BODY)
    urls = [web.url("/a", f"{'slow' if n % 20 == 19 else 'h'}{n}.test") for n in range(200)]
    with DnsServer(drop=0.2) as dns:
        assert fetch(urls, dns_servers=dns.address, retries=0).count(BODY) >= 199


def test_a_name_outside_ascii_is_looked_up_and_sent_as_punycode(web, dns):
    web.add("/a", BODY)
    assert fetch([web.url("/a", "Bücher.test")], dns_servers=dns.address) == [BODY]
    assert dns.queries == ["xn--bcher-kva.test"]
    assert web.requests[0].headers["Host"] == f"xn--bcher-kva.test:{web.port}"


def with_resolver(dns, work, timeout=30):
    async def main():
        resolver = lookups.Resolver((dns.address,), timeout)
        try:
            return await work(resolver)
        finally:
            await resolver.close()

    return run(main())


def test_a_name_with_only_an_ipv6_address_is_found(dns):
    dns.records["six.test"] = "::1"
    assert with_resolver(dns, lambda resolver: resolver.addresses("six.test")) == ("::1",)


def test_a_slow_answer_is_waited_for_also_after_many_quick_ones():
    async def work(resolver):
        await asyncio.gather(*(resolver.addresses(f"h{n}.test") for n in range(20)))
        return await resolver.addresses("slow.test")

    with DnsServer(delay=2.5) as dns:
        assert with_resolver(dns, work, timeout=5) == ("127.0.0.1",)


def test_no_cache_outgrows_its_bound(dns, monkeypatch):
    monkeypatch.setattr(lookups, "CACHE_SIZE", 10)

    async def work(resolver):
        for n in [*range(30), 29, 0]:
            await resolver.addresses(f"h{n}.test")

    with_resolver(dns, work)
    assert dns.queries[-2:] == ["h29.test", "h0.test"]


def test_a_resolver_that_drops_queries_is_not_sent_ever_more(dns):
    async def work(resolver):
        dns.down = True
        asking = [asyncio.create_task(resolver.addresses(f"h{n}.test")) for n in range(400)]
        while len(set(dns.queries)) < lookups.AT_ONCE:
            await asyncio.sleep(0.01)
        waiting = resolver.waiting
        for task in asking:
            task.cancel()
        await asyncio.wait(asking)
        return waiting

    assert with_resolver(dns, work) >= 400 - 2 * lookups.AT_ONCE
