import asyncio
import time

import pytest

from img2shards.errors import NetworkError
from img2shards.records import Failure
from tests.fetch.driver import BODY, Driver, fetch, reasons, run
from tests.servers.web import reply_head, stall

REFUSED = Failure("connect", "Cannot connect: Connection refused")


def test_a_dead_link_is_confirmed_by_a_probe_of_a_url_that_answered(web, dead):
    async def main():
        async with Driver(retries=0) as driver:
            await driver.fetch([web.url("/missing"), web.add("/a", BODY)])
            return await driver.fetch([dead.url("/a")]), driver

    outcomes, driver = run(main())
    assert outcomes == [REFUSED]
    assert (web.requests[-1].method, web.requests[-1].target) == ("HEAD", "/a")
    assert web.requests[-1].connection_number not in [request.connection_number for request in web.requests[:2]]
    assert driver.fetcher.scheduler.outage.has_reply
    assert driver.notices == []


@pytest.mark.parametrize("plain", [False, True], ids=["uvloop", "asyncio"])
def test_an_outage_pauses_the_run_and_loses_no_row(web, plain):
    async def main():
        async with Driver(retries=0, thread_count=16) as driver:
            tickets = driver.submit([web.add("/a", BODY, delay=0.01)] * 300)
            await driver.until(lambda: len(driver.outcomes) >= 20)
            web.stop()
            await driver.until(lambda: driver.notices)
            assert driver.fetcher.scheduler.outage.paused_at
            web.start()
            return await driver.collect(tickets), driver.notices

    outcomes, notices = run(main(), plain=plain)
    assert outcomes == [BODY] * 300
    assert [notice.partition(".")[0] for notice in notices] == ["The network seems to be down", "The network is back"]


def test_an_outage_too_short_for_a_probe_loses_no_row(web):
    async def main():
        async with Driver(retries=0, thread_count=16) as driver:
            tickets = driver.submit([web.add("/a", BODY, delay=0.02)] * 200)
            await driver.until(lambda: len(driver.outcomes) >= 40)
            web.stop()
            await asyncio.sleep(0.02)
            web.start()
            return await driver.collect(tickets)

    assert run(main()) == [BODY] * 200


def test_an_outage_in_which_packets_vanish_loses_no_row(web):
    async def main():
        async with Driver(retries=0, timeout=0.5) as driver:
            url = web.add("/a", BODY)
            await driver.fetch([url])
            web.fallback = stall()
            tickets = driver.submit([web.route("/a", stall())] * 40)
            await driver.until(lambda: driver.notices)
            web.add("/a", BODY)
            return await driver.collect(tickets)

    assert run(main()) == [BODY] * 40


def test_an_outage_of_the_resolver_alone_loses_no_row(web, dns):
    web.add("/a", BODY)

    async def main():
        async with Driver(retries=0, timeout=0.5, dns_servers=dns.address) as driver:
            await driver.fetch([web.url("/a", "first.test"), web.url("/a")])
            dns.down = True
            tickets = driver.submit(web.url("/a", f"h{n}.test") for n in range(10))
            await driver.until(lambda: driver.notices)
            dns.down = False
            return await driver.collect(tickets)

    assert run(main()) == [BODY] * 10


def test_the_run_stops_when_its_patience_ends(web):
    async def main():
        async with Driver(outage_patience=0.3) as driver:
            await driver.fetch([web.add("/a", BODY)])
            web.stop()
            with pytest.raises(NetworkError, match=r"has been down for 0\.3 s\. Check the connection"):
                await driver.fetch([web.url("/a")] * 50)
            assert len(driver.outcomes) == 1
            raise InterruptedError

    with pytest.raises(InterruptedError):
        run(main())


def test_the_death_of_the_only_host_that_answered_is_no_outage_if_other_hosts_answer(web, other):
    async def main():
        async with Driver(retries=0, thread_count=2, timeout=1, outage_patience=4) as driver:
            await driver.fetch([web.add("/a", BODY)])
            web.stop()
            lost = driver.submit([web.url("/a")] * 5)
            await driver.until(lambda: driver.notices)
            return await driver.fetch([other.add("/a", BODY)]), await driver.collect(lost)

    assert run(main()) == ([BODY], [REFUSED] * 5)


def test_a_few_dead_hosts_with_no_reply_at_all_fail_unconfirmed(dead, quick_backoff):
    outcomes = fetch([dead.url("/a")] * 2500)
    assert set(outcomes) == {Failure(REFUSED.reason, REFUSED.message, unconfirmed=True)}


def test_many_dead_hosts_with_no_reply_at_all_stop_the_run(dns):
    with pytest.raises(NetworkError, match="none answered"):
        fetch([f"http://missing{n}.test/" for n in range(50)], dns_servers=dns.address)


def test_many_dead_hosts_before_a_slow_live_one_are_ordinary_failures(web, dns):
    urls = [f"http://missing{n}.test/" for n in range(300)] + [web.add("/a", BODY, delay=0.3)]
    outcomes = fetch(urls, dns_servers=dns.address, thread_count=8)
    assert reasons(outcomes) == ["dns_not_found"] * 300 + ["ok"]
    assert not any(outcome.unconfirmed for outcome in outcomes[:300])


@pytest.mark.parametrize("source", ["another worker", "an earlier run", "the rest of the list"])
def test_a_url_from_elsewhere_confirms_failures(web, dead, tmp_path, source):
    async def main():
        async with Driver(shared_dir=tmp_path) as other, Driver(retries=0, shared_dir=tmp_path) as driver:
            if source == "another worker":
                await other.fetch([web.url("/a")])
            elif source == "an earlier run":
                driver.fetcher.add_saved_urls(
                    ["not a URL", web.url("/a"), *(dead.url(f"/{n}", "localhost") for n in range(20))]
                )
            else:
                driver.fetcher.scheduler.outage.sample = [dead.url("/robots.txt"), web.url("/robots.txt")]
            assert driver.fetcher.scheduler.outage.has_reply == (source == "another worker")
            return await driver.fetch([dead.url("/a")]), driver.fetcher.scheduler.outage.has_reply

    assert run(main()) == ([REFUSED], True)


def test_urls_of_an_earlier_run_that_do_not_answer_stop_the_run(dead):
    async def main():
        async with Driver() as driver:
            driver.fetcher.add_saved_urls([dead.url("/old")])
            await driver.fetch([dead.url("/a")])

    with pytest.raises(NetworkError, match="earlier run"):
        run(main())


def test_a_stall_of_our_own_loop_fails_no_row(web):
    def dropped_the_first_time(request):
        if web.count("/dropped") > 1 or request.method == "HEAD":
            request.reply(BODY)
        else:
            request.send(reply_head(length=10))
            request.sleep(0.5)
            request.close()

    async def main():
        async with Driver(retries=0, timeout=0.8, total_timeout=1) as driver:
            tickets = driver.submit([web.add("/a", BODY, delay=0.3), web.route("/dropped", dropped_the_first_time)])
            await driver.until(lambda: len(web.requests) >= 2)
            time.sleep(1.5)
            return await driver.collect(tickets)

    assert run(main()) == [BODY, BODY]


def test_a_run_on_a_machine_that_is_always_busy_still_ends(web):
    async def main():
        async with Driver(retries=0, timeout=0.3) as driver:
            driver.submit([web.route("/a", stall())])
            while not driver.outcomes:
                time.sleep(0.1)
                await asyncio.sleep(0)
            return driver.outcomes.values()

    assert reasons(run(main())) == ["timeout"]
