import asyncio
import contextlib
import itertools
import threading
import time

import pytest

from img2shards.fetch.scheduling import constants
from img2shards.records import Failure
from tests.fetch.driver import BODY, Driver, fetch, reasons, run
from tests.servers.web import Crowded, reply_head, stall


def numbered(url: str, count: int) -> list[str]:
    return [f"{url}?{n}" for n in range(count)]


@pytest.mark.parametrize(("status", "workers", "allowed"), [(429, 1, 2), (429, 1, 0), (503, 2, 2), (429, 4, 2)])
def test_a_host_that_serves_four_at_a_time_is_not_swamped(web, tmp_path, status, workers, allowed):
    crowded = Crowded(BODY, 4, status=status)
    urls = numbered(web.route("/a", crowded), 400)

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            drivers = [
                await stack.enter_async_context(Driver(shared_dir=tmp_path, retries=allowed)) for _ in range(workers)
            ]
            return await asyncio.gather(*(driver.fetch(urls[n::workers]) for n, driver in enumerate(drivers)))

    assert list(itertools.chain(*run(main()))).count(BODY) >= 396
    assert crowded.refusals < 150


def test_a_worker_with_endless_rows_lets_another_have_its_turn_at_a_narrow_host(web, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HOLD_SECONDS", 0.3)
    url = web.route("/a", Crowded(BODY, 1, status=503))

    async def main():
        async with Driver(shared_dir=tmp_path, workers=2) as one, Driver(shared_dir=tmp_path, workers=2) as two:
            one.submit([url] * 100_000)
            await one.until(lambda: len(one.outcomes) > 30)
            return await two.fetch(numbered(url, 50)), set(one.outcomes.values())

    assert run(main()) == ([BODY] * 50, {BODY})


def test_long_bodies_open_the_windows_before_any_is_whole(web):
    def slow(request):
        request.send(reply_head(length=3_000_000) + bytes(500_000))
        request.sleep(60)

    async def main():
        async with Driver(timeout=60, total_timeout=600) as driver:
            driver.submit(numbered(web.route("/a", slow), 80))
            await driver.until(lambda: web.count() == 80)
            return driver.outcomes

    assert run(main()) == {}


def test_a_healthy_host_gets_the_full_thread_count_and_no_more(web):
    crowded = Crowded(BODY, 1000, delay=0.3)
    assert fetch(numbered(web.route("/a", crowded), 200), thread_count=40) == [BODY] * 200
    assert crowded.peak == 40


def test_a_host_that_always_refuses_is_soon_left_alone(web, other, quick_backoff, monkeypatch):
    monkeypatch.setattr(constants, "NEW_HOST_PATIENCE", 0.5)
    outcomes = fetch(numbered(web.add("/a", b"", 429), 2000) + numbered(other.add("/a", BODY), 20))
    assert reasons(outcomes) == ["rate_limited"] * 2000 + ["ok"] * 20
    assert web.count() < 100


def test_a_host_that_asks_for_a_day_is_left_alone_and_its_rows_wait(web, other):
    async def main():
        async with Driver() as driver:
            driver.submit(numbered(web.add("/a", b"", 429, {"Retry-After": "86400"}), 300))
            assert await driver.fetch(numbered(other.add("/a", BODY), 300)) == [BODY] * 300
            await driver.until(lambda: driver.long_wait)
            return driver.long_wait, len(driver.outcomes), driver.notices

    (host, seconds), outcomes, notices = run(main())
    assert (host, round(seconds, -3), outcomes) == (f"127.0.0.1:{web.port}", 86_000, 300)
    assert notices == [f"{host} asked us to wait 86,400 s. Its rows wait, and others go on."]
    assert web.count() <= constants.FIRST_PER_HOST


def test_a_pause_that_one_worker_is_given_holds_for_the_others(web, tmp_path):
    url = web.add("/a", b"", 429, {"Retry-After": "86400"})

    async def main():
        async with Driver(shared_dir=tmp_path) as one, Driver(shared_dir=tmp_path) as two:
            for driver in (one, two):
                driver.submit([url])
                await driver.until(lambda driver=driver: driver.long_wait)

    run(main())
    assert web.count() == 1


def test_a_host_that_begins_to_forbid_everything_for_good_is_left_alone_and_its_rows_stay_retryable(web, monkeypatch):
    monkeypatch.setattr(constants, "NOTABLE_REST", 0.1)

    async def main():
        async with Driver(outage_patience=2) as driver:
            assert await driver.fetch(numbered(web.add("/a", BODY), 20)) == [BODY] * 20
            return await driver.fetch(numbered(web.add("/a", b"", 403), 3000)), driver.notices

    outcomes, notices = run(main())
    assert set(reasons(outcomes)) == {"blocked_by_host"}
    assert outcomes[0].transient
    assert len(notices) == 1
    assert f"127.0.0.1:{web.port} has stopped serving (HTTP Error 403: Forbidden)" in notices[0]
    assert web.count() < 100


def test_forbidden_urls_of_a_host_that_still_serves_are_permanent_failures(web):
    async def main():
        async with Driver() as driver:
            await driver.fetch([web.add("/a", BODY)])
            return await driver.fetch(numbered(web.add("/private", b"", 403), 100)), driver.notices

    assert run(main()) == ([Failure("http_403", "HTTP Error 403: Forbidden")] * 100, [])
    assert web.count("/private") < 300


def test_a_host_is_not_taken_to_be_gone_because_the_last_url_that_it_served_has_turned_bad(web):
    async def main():
        async with Driver(outage_patience=5) as driver:
            for path in ("/a", "/once"):
                await driver.fetch([web.add(path, BODY)])
            web.add("/once", b"", 403)
            return await driver.fetch([web.add("/private", b"", 403)])

    assert reasons(run(main())) == ["http_403"]


def test_a_host_is_not_taken_to_be_gone_because_its_first_url_has_turned_bad_and_one_trial_was_refused(web):
    turns = itertools.count()

    async def main():
        async with Driver(outage_patience=10) as driver:
            await driver.fetch([web.add("/once", BODY)])
            await driver.fetch([web.route("/a", lambda request: request.reply(BODY, 503 if next(turns) == 1 else 200))])
            web.add("/once", b"", 403)
            return await driver.fetch([web.add("/private", b"", 403)])

    assert reasons(run(main())) == ["http_403"]


def test_a_forbidden_url_that_holds_a_new_hosts_only_place_does_not_condemn_the_rows_that_it_keeps_out(web):
    urls, kept_out = [web.url("/private"), *numbered(web.url("/a"), 60)], threading.Semaphore(0)
    has_ended = threading.Event()

    def hold_the_place(request):
        for _ in () if has_ended.is_set() else urls[1:]:
            kept_out.acquire(timeout=5)
        has_ended.set()
        request.reply(b"", 403)

    def serve(request):
        status = 200 if has_ended.is_set() else 403
        kept_out.release()
        request.reply(BODY, status)

    web.route("/private", hold_the_place)
    web.route("/a", serve)
    assert reasons(fetch(urls)) == ["http_403"] + ["ok"] * 60


def test_a_host_that_still_redirects_to_itself_but_forbids_the_images_is_given_a_rest(web):
    url = web.add("/old", b"", 301, {"Location": web.add("/new", BODY)})

    async def main():
        async with Driver() as driver:
            await driver.fetch(numbered(url, 5))
            web.add("/new", b"", 403)
            tickets = driver.submit(numbered(url, 200))
            await driver.until(lambda: driver.notices)
            web.add("/new", BODY)
            return await driver.collect(tickets)

    assert run(main()) == [BODY] * 200


def test_a_forbidden_url_is_settled_although_the_one_way_to_its_host_that_worked_has_gone(web, other):
    async def main():
        async with Driver() as driver:
            await driver.fetch([other.add("/way", b"", 302, {"Location": web.add("/a", BODY)})])
            other.add("/way", b"", 404)
            return await driver.fetch([web.add("/private", b"", 403)])

    assert reasons(run(main())) == ["http_403"]


def test_a_block_is_noticed_by_a_resumed_run_too(web):
    async def main():
        async with Driver(outage_patience=0.5) as driver:
            driver.fetcher.add_saved_urls([web.add("/saved", b"", 403)])
            return await driver.fetch([web.add("/a", b"", 403)])

    assert reasons(run(main())) == ["blocked_by_host"]


def test_a_few_urls_that_ask_for_endless_pauses_do_not_condemn_their_host(web, quick_backoff):
    bad, good = web.add("/bad", b"", 503, {"Retry-After": "86400"}), web.add("/a", BODY)
    assert reasons(fetch([bad, *[good] * 20] * 6)) == ["http_503", *["ok"] * 20] * 6
    assert web.count("/bad") == 6


def test_retry_after_pauses_the_whole_host_and_no_other(web, other):
    times = []

    def refuse_once(request):
        times.append(time.monotonic())
        request.reply(*((b"", 429, {"Retry-After": "1"}) if len(times) == 1 else (BODY,)))

    async def main():
        async with Driver(thread_count=1) as driver:
            tickets = driver.submit([*numbered(web.route("/a", refuse_once), 3), other.add("/b", BODY)])
            return await driver.collect(tickets), list(driver.outcomes)

    outcomes, order = run(main())
    assert outcomes == [BODY] * 4
    assert order[0] == 3
    assert times[1] - times[0] >= 0.99


@pytest.mark.parametrize("allowed", [0, 2])
def test_bad_urls_among_good_ones_are_asked_for_no_more_than_the_retries_allow(web, allowed, quick_backoff):
    bad = [web.add(f"/{status}", b"", status) for status in (503, 500, 404)] + [web.route("/hangs", stall())]
    outcomes = fetch(bad + numbered(web.add("/a", BODY), 200), retries=allowed, timeout=0.6)
    assert reasons(outcomes) == ["http_503", "http_500", "http_404", "timeout"] + ["ok"] * 200
    assert [web.count(path) for path in ("/503", "/500", "/404", "/hangs")] == [
        1 + allowed,
        1 + allowed,
        1,
        1 + allowed,
    ]


@pytest.mark.parametrize("kind", ["hangs", "503"])
def test_a_run_of_bad_urls_does_not_condemn_a_host_that_answers(web, kind, quick_backoff):
    bad = web.route("/bad", stall()) if kind == "hangs" else web.add("/bad", b"", 503)
    outcomes = fetch(numbered(bad, 40) + numbered(web.add("/a", BODY), 200), retries=0, timeout=0.7)
    assert outcomes[40:] == [BODY] * 200
    assert web.count("/bad") < 3 * 40, "failures that come together are tried again, but not for long"


def test_a_host_that_refuses_connections_fails_fast_and_gets_another_chance(web, dead, quick_backoff):
    url = dead.add("/a", BODY)

    async def main():
        async with Driver() as driver:
            first = await driver.fetch([web.add("/a", BODY), *numbered(url, 3000)])
            dead.start()
            return first, await driver.fetch(numbered(url, 50))

    first, second = run(main())
    assert set(first[1:]) == {Failure("connect", "Cannot connect: Connection refused")}
    assert second == [BODY] * 50


def test_a_silent_host_holds_neither_the_other_hosts_nor_the_end(web, other, quick_backoff):
    released = threading.Event()
    web.fallback = lambda request: released.wait(60)
    urls = numbered(web.url("/a"), 3000) + numbered(other.add("/a", BODY), 50)
    try:
        assert reasons(fetch(urls, timeout=0.6, thread_count=64)) == ["timeout"] * 3000 + ["ok"] * 50
    finally:
        released.set()
    assert web.count() < 150
