"""Hosts that die, block us or ask us to wait, through the command."""

import re
import socket
import threading
import time
from collections import Counter

import pytest

import img2shards
from tests.running import metadata, picture, run, serve_pictures, started, wait_until, write_list
from tests.servers.dns import DnsServer
from tests.servers.web import Crowded, WebServer


class OneConnection(WebServer):
    """It closes every connection but one."""

    _taken = threading.Lock()

    def serve(self, connection, number, stopped):
        if self._taken.acquire(blocking=False):
            try:
                super().serve(connection, number, stopped)
            finally:
                self._taken.release()


@pytest.fixture
def other():
    with WebServer() as server:
        yield server


@pytest.fixture
def flags(tmp_path):
    def of(urls, **changes):
        usual = {"url_list": write_list(tmp_path / "list.tsv", urls), "output_folder": tmp_path / "out"}
        return usual | {"caption_col": "caption", "image_size": 32, "number_sample_per_shard": 100} | changes

    return of


def reasons(tmp_path):
    return Counter(row["reason"] for row in metadata(tmp_path / "out"))


def test_a_sorted_list_whose_second_host_is_dead_finishes(server, other, flags, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = [f"http://127.0.0.1:{unused.getsockname()[1]}/{n}.jpg" for n in range(3000)]
        run(**flags([*serve_pictures(server, 5), *dead, *serve_pictures(other, 5)], number_sample_per_shard=1000))
    assert reasons(tmp_path) == {None: 10, "connect": 3000}


def test_a_list_that_opens_with_dead_names_finishes(server, flags, tmp_path):
    urls = [*(f"http://missing{n}.test/a.jpg" for n in range(1000)), *serve_pictures(server, 5)]
    with DnsServer() as dns:
        run(**flags(urls, dns_servers=dns.address, public_only=False))
    assert reasons(tmp_path) == {None: 5, "dns_not_found": 1000}


@pytest.mark.parametrize("status", [429, 503])
def test_a_long_wait_ends_the_run_for_now_and_the_next_run_keeps_it_too(server, other, flags, tmp_path, status):
    strict = server.add("/a.jpg", b"", status, {"Retry-After": "600"})
    given = flags([*(f"{strict}?{n}" for n in range(100)), *serve_pictures(other, 100)], outage_patience=60)
    stay_away = f"127.0.0.1:{server.port} has asked us to stay away until"
    assert stay_away in run(**given, expect=75).text
    assert reasons(tmp_path) == {None: 100}
    asked = server.count()
    assert asked <= 6
    # The output folder is all that a new machine would have.
    (tmp_path / "out").rename(tmp_path / "moved")
    assert stay_away in run(**given | {"output_folder": tmp_path / "moved"}, expect=75).text
    assert server.count() == asked


def test_a_run_after_the_wait_saves_every_row(server, flags, tmp_path):
    strict = server.add("/a.jpg", b"", 429, {"Retry-After": "6"})
    given = flags([f"{strict}?{n}" for n in range(100)], outage_patience=1)
    run(**given, expect=75)
    server.add("/a.jpg", picture(0))
    assert "Saved 100 of 100" in run(**given | {"outage_patience": 60}).text


def test_a_block_is_told_and_retry_asks_for_its_rows_again(server, flags, tmp_path):
    def serve_twenty(request):
        request.reply(*((picture(0),) if len(server.requests) <= 20 else (b"", 403)))

    url = server.route("/a.jpg", serve_twenty)
    text = run(**flags([f"{url}?{n}" for n in range(200)], thread_count=1, outage_patience=5)).text
    assert "has stopped serving (HTTP Error 403: Forbidden)" in text
    assert set(reasons(tmp_path)) == {None, "blocked_by_host"}
    server.add("/a.jpg", picture(0))
    assert img2shards.retry(tmp_path / "out").saved == 200


def test_the_run_and_status_say_what_limits_it(server, flags, tmp_path):
    finish = threading.Event()
    last = server.route("/last.jpg", lambda request: finish.wait(90) and request.reply(picture(0)))
    given = flags([last, *serve_pictures(server, 59)], max_requests_per_second=10, timeout=90)
    with started(**given) as process:
        wait_until((tmp_path / "out/_img2shards/job.json").exists)
        wait_until(lambda: (live := img2shards.status(tmp_path / "out").progress) and live.saved and live.limited_by)
        status = run("status", tmp_path / "out").text
        finish.set()
        output, _ = process.communicate()
    assert re.search(r"Progress: [1-9]\d? of 60 \(\d+%\) rows, [1-9]\d? saved, \d+ images/s.*\nLimit: ", status)
    assert "It was limited by --max_requests_per_second. Raise it" in output
    assert "Limited by --max_requests_per_second" in (tmp_path / "out/_img2shards/run.log").read_text()


def test_a_host_that_forbids_more_than_eight_requests_at_once_gives_every_row(server, flags, tmp_path):
    crowded = Crowded(picture(0), 8, delay=0.05, status=403)
    url = server.route("/a.jpg", crowded)
    run(**flags([f"{url}?{n}" for n in range(400)]))
    assert reasons(tmp_path) == {None: 400}
    assert 0 < crowded.refusals < 200


def test_a_host_that_takes_one_connection_gives_every_row_to_four_processes(flags, tmp_path):
    with OneConnection() as narrow:
        url = narrow.add("/a.jpg", picture(0), delay=0.01)
        text = run(**flags([f"{url}?{n}" for n in range(200)], number_sample_per_shard=25, processes_count=4)).text
    assert reasons(tmp_path) == {None: 200}
    assert "network" not in text


@pytest.mark.parametrize("status", [503, 403])
def test_a_host_that_stops_serving_for_a_while_is_left_alone_and_gives_every_row(server, flags, tmp_path, status):
    refused = []

    def moody(request):
        banned = len(server.requests) > 20 and (not refused or time.monotonic() < refused[0] + 3)
        refused.extend([time.monotonic()] * banned)
        request.reply(*((b"", status) if banned else (picture(0),)))

    url = server.route("/a.jpg", moody)
    run(**flags([f"{url}?{n}" for n in range(300)]))
    assert reasons(tmp_path) == {None: 300}
    assert len(refused) < 120
