import asyncio
import errno
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import aiohappyeyeballs
import pytest

from img2shards.downloader.worker.bottleneck import find_bottleneck
from img2shards.fetch.fetcher import Fetcher
from img2shards.fetch.scheduling import constants
from img2shards.fetch.shared_state import remove_if_unused
from img2shards.options.fetch import FetchOptions
from tests.fetch.driver import BODY, Driver, fetch, reasons, run
from tests.servers.web import Crowded, endless, raw, reply_head, stall


async def settle(driver, web):
    """Until nothing is in flight and several ticks have started nothing."""
    while True:
        before = web.count()
        await asyncio.sleep(0.2)
        if before == web.count() == len(driver.outcomes) > 0:
            return


def test_unreleased_bodies_stop_at_twice_the_thread_count_with_no_clock_running(web):
    async def main():
        async with Driver(release=False, thread_count=5, retries=0) as driver:
            tickets = driver.submit([web.add("/a", BODY)] * 50)
            await driver.until(lambda: len(driver.outcomes) >= 10)
            await settle(driver, web)
            assert sorted(driver.outcomes) == list(range(10))
            assert not driver.hungry
            driver.releasing = True
            driver.release()
            return await driver.collect(tickets)

    assert run(main()) == [BODY] * 50


def test_requests_stop_while_bodies_wait_for_the_cpu(web):
    async def main():
        async with Driver(release=False) as driver:
            driver.submit([web.add("/a", bytes(300_000))] * 1000)
            await settle(driver, web)
            assert find_bottleneck(driver.fetcher, is_writing=False, has_bandwidth_cap=False) == ("cpu", "")
            return driver.fetcher.bodies.in_memory

    assert 8_000_000 <= run(main()) <= 24_000_000 + 300_000


def test_bodies_beyond_the_memory_budget_go_to_disk(web):
    large = bytes(range(256)) * 12_000

    async def main():
        async with Driver(release=False, retries=0, max_memory="120MB") as driver:
            assert await driver.fetch([web.add("/a", large)] * 4) == [large] * 4
            store = driver.fetcher.bodies
            assert (store.in_memory, store.on_disk, store.files) == (0, 4 * len(large), 4)
            driver.release()
            assert (store.in_memory, store.on_disk, store.files) == (0, 0, 0)

    run(main())


def test_a_large_local_file_is_never_in_memory_whole(tmp_path):
    with (path := tmp_path / "a.tif").open("wb") as file:
        file.truncate(size := 60_000_000)

    async def main():
        sizes = asyncio.Queue()
        options = FetchOptions(allow_local_files=True)
        fetcher = Fetcher(
            options, deliver=lambda _, body: sizes.put_nowait(body.size) or body.close(), notify=print, changed=list
        )
        running = asyncio.create_task(fetcher.run())
        fetcher.submit(str(path), 0)
        tracemalloc.start()
        try:
            return await sizes.get(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            running.cancel()

    delivered, peak = run(main())
    assert delivered == size
    assert peak < size / 2


def test_large_slow_bodies_go_to_disk_and_hold_nothing_up(web, other):
    def slow(request):
        request.send(reply_head(length=50_000_000) + bytes(300_000))
        while True:
            request.sleep(0.2)
            request.send(b"x")

    async def main():
        async with Driver(total_timeout=600) as driver:
            driver.submit([web.route("/slow", slow)] * 20)
            await driver.until(lambda: driver.fetcher.bodies.files == 20)
            assert driver.fetcher.bodies.in_memory == 0
            return await driver.fetch([other.add("/a", BODY)] * 200)

    assert run(main()) == [BODY] * 200


def test_a_failed_body_gives_its_memory_back(web):
    async def main():
        async with Driver(retries=0, max_download_size=100_000) as driver:
            cut = web.route("/cut", raw(reply_head(length=90_000) + bytes(50_000)))
            outcomes = await driver.fetch([web.add("/a", BODY), cut, web.route("/endless", endless())])
            assert reasons(outcomes) == ["ok", "disconnected", "too_large"]
            return driver.fetcher.bodies.in_memory

    assert run(main()) == 0


def test_it_is_hungry_only_when_its_waiting_rows_cannot_use_the_free_slots(web, other):
    async def main():
        async with Driver(thread_count=32, timeout=60) as driver:
            assert driver.hungry
            tickets = driver.submit([web.add("/a", BODY, delay=0.01)] * 300)
            assert not driver.hungry
            await driver.until(lambda: driver.appetites)
            assert web.count() > 200
            await driver.collect(tickets)
            before = driver.appetites
            driver.submit([other.route("/a", stall())] * 1000)
            await driver.until(lambda: driver.appetites > before)
            assert driver.hungry

    run(main())


def test_idle_connections_and_host_states_are_bounded(web, dns, monkeypatch):
    monkeypatch.setattr(constants, "IDLE_HOSTS", 20)
    web.add("/a", BODY)

    async def main():
        async with Driver(dns_servers=dns.address, thread_count=16) as driver:
            assert await driver.fetch(web.url("/a", f"h{n}.test") for n in range(200)) == [BODY] * 200
            await driver.until(lambda: len(web._open) <= 32)
            assert len(driver.fetcher.scheduler.queue.hosts) == 20

    run(main())


def test_running_out_of_descriptors_fails_no_row(web, monkeypatch):
    calls = iter(range(10**6))

    connect = aiohappyeyeballs.start_connection

    async def scarce(**named):
        if next(calls) < 12:
            raise OSError(errno.EMFILE, "Too many open files")
        return await connect(**named)

    monkeypatch.setattr(aiohappyeyeballs, "start_connection", scarce)
    assert fetch([web.add("/a", BODY)] * 50, retries=0) == [BODY] * 50


def worker(code: str, *arguments: object) -> subprocess.Popen:
    start = "import sys, pathlib; from tests.fetch.driver import *\n"
    return subprocess.Popen([sys.executable, "-c", start + code, *map(str, arguments)], cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("reserved", [48, -200], ids=["known", "miscounted"])
def test_a_hard_limit_of_128_files_fails_no_row(web, dns, reserved):
    web.add("/a", BODY, delay=0.1)
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))\n"
        "urls = [f'http://h{n}.test:{sys.argv[1]}/a' for n in range(300)]\n"
        "outcomes = fetch(urls, dns_servers=sys.argv[2], retries=0, reserved_files=int(sys.argv[3]))\n"
        "assert set(outcomes) == {BODY}, set(outcomes) - {BODY}"
    )
    assert worker(code, web.port, dns.address, reserved).wait() == 0


def test_max_per_host_holds_over_more_processes_than_slots_and_a_killed_one_frees_its_own(web, tmp_path):
    code = (
        "outcomes = fetch([sys.argv[1]] * 20, max_per_host=2, timeout=60, shared_dir=pathlib.Path(sys.argv[2]))\n"
        "assert outcomes == [BODY] * 20"
    )
    with worker(code, web.route("/hangs", stall()), tmp_path) as hog:
        web.wait_for(2)
        crowded = Crowded(BODY, 1000)
        workers = [worker(code, web.route("/a", crowded), tmp_path) for _ in range(3)]
        hog.kill()
    assert [process.wait() for process in workers] == [0, 0, 0]
    assert crowded.peak == 2


@pytest.mark.parametrize("cap", [{"max_requests_per_second": 40}, {"max_bandwidth": 40 * 50_000}])
def test_a_rate_cap_is_shared_and_its_waits_time_nothing_out(web, tmp_path, cap):
    body = bytes(50_000)

    async def main():
        settings = {"shared_dir": tmp_path, "retries": 0, "total_timeout": 0.9, **cap}
        async with Driver(**settings) as one, Driver(**settings) as two:
            return await asyncio.gather(*(driver.fetch([web.add("/a", body)] * 25) for driver in (one, two)))

    began = time.monotonic()
    assert run(main()) == [[body] * 25] * 2
    assert time.monotonic() - began >= 1.1


def test_a_full_disk_under_the_shared_files_stops_no_worker(web, tmp_path):
    code = (
        "import resource, tempfile; tempfile.gettempdir(); resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
        "assert fetch([sys.argv[1]], shared_dir=pathlib.Path(sys.argv[2])) == [BODY]"
    )
    assert worker(code, web.add("/a", BODY), tmp_path).wait() == 0


def test_the_shared_files_are_private_and_go_once_no_worker_uses_them(web, tmp_path):
    async def main():
        async with Driver(shared_dir=tmp_path / "shared") as driver:
            await driver.fetch([web.add("/a", BODY)])
            remove_if_unused(tmp_path / "shared")
            assert (tmp_path / "shared").stat().st_mode & 0o777 == 0o700

    run(main())
    remove_if_unused(tmp_path / "shared")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("path", ["/a", None], ids=["after a request", "without one"])
def test_an_error_in_a_callback_ends_the_run(web, path):
    class Broken(Driver):
        def _deliver(self, ticket, outcome):
            raise OSError(errno.ENOSPC, "No space left on device")

    async def main():
        async with Broken() as driver:
            await driver.fetch([web.url(path) if path else "nonsense"] * 20)

    with pytest.raises(OSError, match="No space"):
        run(main())


def test_no_outcome_comes_from_inside_submit_and_cancelling_closes_everything(web):
    driver = Driver()

    async def main():
        async with driver:
            driver.submit(["nonsense"] + [web.route("/a", stall())] * 20)
            assert driver.outcomes == {}
            await driver.until(lambda: len(web.requests) >= 6)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        while web._open:
            await asyncio.sleep(0.01)

    run(main())
    assert list(driver.outcomes) == [0]
