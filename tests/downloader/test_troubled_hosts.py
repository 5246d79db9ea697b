"""Hosts that die, block us or ask us to wait, through the command."""

import re
import socket
import threading
from collections import Counter

import pytest

import img2shards
from tests.running import metadata, picture, run, serve_pictures, started, wait_until, write_list
from tests.servers.dns import DnsServer
from tests.servers.web import WebServer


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
        run(**flags(urls, dns_servers=dns.address))
    assert reasons(tmp_path) == {None: 5, "dns_not_found": 1000}


def test_a_wait_longer_than_the_patience_ends_the_run_for_now_and_loses_no_row(server, other, flags, tmp_path):
    strict = server.add("/a.jpg", b"", 429, {"Retry-After": "600"})
    given = flags([*(f"{strict}?{n}" for n in range(100)), *serve_pictures(other, 100)], outage_patience=60)
    text = run(**given, expect=75).text
    assert f"127.0.0.1:{server.port} has asked us to stay away until" in text
    assert reasons(tmp_path) == {None: 100}
    assert server.count() <= 6
    server.add("/a.jpg", picture(0))
    assert "Saved 200 of 200" in run(**given).text


def test_a_block_is_told_and_retry_asks_for_its_rows_again(server, flags, tmp_path):
    def serve_twenty(request):
        request.reply(*((picture(0),) if len(server.requests) <= 20 else (b"", 403)))

    url = server.route("/a.jpg", serve_twenty)
    assert "seems to have blocked us" in run(**flags([f"{url}?{n}" for n in range(200)], thread_count=1)).text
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
