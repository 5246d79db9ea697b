"""Run the real command out of disk, network, descriptors and memory."""

import resource
import signal
import struct
import subprocess
import zlib
from pathlib import Path

import psutil
import pytest

from tests.running import assert_whole, fingerprints, metadata, picture, run, started, wait_until, write_list
from tests.servers.web import endless


@pytest.fixture
def small_disk(tmp_path):
    """A real 4 MB file system, reached through the process whose mount namespace holds it."""
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=4m none "$0" && echo mounted && read -r _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    try:
        holder = subprocess.Popen(["unshare", "-rm", "sh", "-c", script, tmp_path / "disk"], **pipes)
    except FileNotFoundError:
        pytest.skip("there is no unshare here")
    with holder:
        if not holder.stdout.readline():
            pytest.skip("a tmpfs cannot be mounted here")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")


def fill(disk):
    with (disk / "ballast").open("wb", buffering=0) as file:
        assert file.write(bytes(5 << 20)) < 5 << 20


def test_a_full_disk_is_exit_75_and_the_same_command_finishes_later(site, small_disk):
    flags = site.flags(output_folder=small_disk / "out")
    site.hold_after(60)
    with started(**flags) as process:
        site.wait_until_held()
        fill(small_disk)
        site.hold_after(None)
        output, _ = process.communicate()
    assert process.returncode == 75, output
    assert [line for line in output.splitlines() if "full" in line] == output.splitlines()[-1:]
    assert_whole(small_disk / "out")
    (small_disk / "ballast").unlink()
    run(**flags)
    assert fingerprints(small_disk / "out") == site.reference()


def test_counts_match_the_files_when_the_disk_is_full_for_a_moment(site, small_disk):
    flags = site.flags(output_folder=small_disk / "out")
    site.hold_after(30)
    with started(**flags) as process:
        site.wait_until_held()
        fill(small_disk)
        site.hold_after(20)
        wait_until(lambda: process.poll() is not None or site.server.count() >= 50)
        (small_disk / "ballast").unlink()
        site.hold_after(None)
        assert process.wait() in (0, 75)
    assert_whole(small_disk / "out")
    run(**flags)
    assert fingerprints(small_disk / "out") == site.reference()


def read_until(process, word):
    assert any(word in line for line in process.stdout), f"the run never said {word!r}"


def test_when_the_network_drops_the_run_pauses_and_loses_no_row(site):
    site.hold_after(50)
    with started(**site.flags(retries=0)) as process:
        site.wait_until_held()
        site.server.stop()
        read_until(process, "network")
        site.hold_after(None)
        site.server.start()
        assert "Saved 120 of 120" in process.stdout.read()
    assert fingerprints(site.out) == site.reference()


def test_a_long_outage_is_exit_75_and_so_is_a_rerun_during_it(site):
    flags = site.flags(retries=0, outage_patience=1)
    site.hold_after(60)
    with started(**flags) as process:
        site.wait_until_held()
        site.server.stop()
        assert process.wait() == 75
    run(**flags, expect=75)
    site.hold_after(None)
    site.server.start()
    run(**flags)
    assert fingerprints(site.out) == site.reference()


def test_with_no_network_from_the_start_the_exit_says_so_and_a_rerun_fetches(site):
    site.server.stop()
    assert "run the same command again" in run(**site.flags(retries=0), expect=3).text
    site.server.start()
    run(**site.flags(retries=0))
    assert fingerprints(site.out) == site.reference()


def test_concurrency_fits_itself_to_128_open_files(tmp_path, server):
    urls = [server.add(f"/{n}.jpg", picture(n % 5), delay=0.1) for n in range(600)]
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))}
    flags = {"retries": 0, "processes_count": 1, "number_sample_per_shard": 10, "image_size": 32}
    with started(write_list(tmp_path / "l.tsv", urls), output_folder=tmp_path / "out", popen=limit, **flags) as process:
        assert "Saved 600 of 600" in process.communicate()[0]


def huge_png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    pixels = zlib.compress(bytes(side * (side // 8 + 1)), 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def test_huge_bodies_and_huge_images_fail_within_bounded_memory(tmp_path, server):
    urls = [
        server.route("/gigabyte", endless()),
        server.route("/gzipped-gigabyte", endless(gzip=True)),
        server.add("/huge.png", huge_png(20_000)),
        server.add("/fine.jpg", picture(0)),
    ]
    flags = {"output_folder": tmp_path / "out", "timeout": 60}
    # An address space too small for any of them: a worker that tried to hold one would fail otherwise.
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (900 << 20, 900 << 20))}
    with started(write_list(tmp_path / "l.tsv", urls), popen=limit, **flags) as process:
        output, _ = process.communicate()
    assert "Worker" not in output
    assert [row["reason"] for row in metadata(tmp_path / "out")] == ["too_large", "too_large", "too_many_pixels", None]


WATCH_DECODES = """
import os, sys

if "img2shards.execution.child" in " ".join(sys.orig_argv):
    from img2shards.images.pipeline import Pipeline

    render, log = Pipeline._render, os.open(os.environ["DECODES"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def watched(*arguments):
        os.write(log, b"(")
        try:
            return render(*arguments)
        finally:
            os.write(log, b")")

    Pipeline._render = watched
"""


def test_images_that_together_exceed_the_budget_are_decoded_one_at_a_time(tmp_path, server):
    (tmp_path / "sitecustomize.py").write_text(WATCH_DECODES)
    large = server.add("/large.png", huge_png(8_000))
    url_list = write_list(tmp_path / "l.tsv", [f"{large}?{copy}" for copy in range(4)])
    variables = {"PYTHONPATH": tmp_path, "DECODES": tmp_path / "decodes"}
    assert "Saved 4 of 4" in run(url_list, output_folder=tmp_path / "out", env=variables).stdout
    assert (tmp_path / "decodes").read_text() == "()" * 4


def test_our_own_lack_of_memory_is_exit_75_and_no_rows_failure(tmp_path, server):
    url_list = write_list(tmp_path / "l.tsv", [server.add("/large.png", huge_png(13_000))])
    flags = {"output_folder": tmp_path / "out", "resize_mode": "border", "image_size": 13_001, "border_color": "red"}
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))}
    with started(url_list, popen=limit, **flags) as process:
        output, _ = process.communicate()
    assert process.returncode == 75, output
    assert "Out of memory on the image of row 000000000" in output
    assert not metadata(tmp_path / "out")


def limited(kind, megabytes):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (megabytes << 20, megabytes << 20))}


def test_a_download_fits_into_900_mb_of_address_space(site):
    with started(**site.flags(), popen=limited(resource.RLIMIT_AS, 900)) as process:
        assert "Saved 120 of 120" in process.communicate()[0]


@pytest.mark.parametrize(("target", "number", "code"), [("child", signal.SIGABRT, 75), ("parent", signal.SIGTERM, 143)])
def test_under_a_ulimit_an_abort_is_exit_75_and_a_signal_still_stops_the_run(site, target, number, code):
    site.hold_after(5)
    with started(**site.flags(), popen=limited(resource.RLIMIT_AS, 4000)) as process:
        site.wait_until_held()
        parent = psutil.Process(process.pid)
        (parent if target == "parent" else parent.children()[0]).send_signal(number)
        output, _ = process.communicate()
    assert (process.returncode, "Run the same command again" in output) == (code, True)


def test_a_full_work_dir_is_named_and_not_the_output_folder(site, small_disk):
    (small_disk / "ballast").write_bytes(bytes((4 << 20) - 8192))
    assert f"holds {small_disk}/" in run(**site.flags(work_dir=small_disk), expect=75).text
