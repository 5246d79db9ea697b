"""Kill, freeze and abandon the real command's processes."""

import os
import pty
import signal

import psutil
import pytest

from tests.running import assert_whole, fingerprints, metadata, picture, run, started, wait_until


def workers_of(process, count=2):
    return wait_until(lambda: len(found := psutil.Process(process.pid).children()) >= count and found)


def is_gone(worker):
    try:
        return worker.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("replies", [1, 37, 76, 120])
def test_after_kill_9_the_same_command_finishes_with_the_same_bytes_and_few_requests(site, replies):
    site.hold_after(replies)
    with started(**site.flags()) as process:
        site.wait_until_held()
        os.killpg(process.pid, signal.SIGKILL)
    assert_whole(site.out)
    site.hold_after(None)
    run(**site.flags())
    assert site.server.count() <= site.rows + 2 * 2 * 4
    assert fingerprints(site.out) == site.reference()
    assert not [path for path in (site.out / "_img2shards").rglob("*") if path.suffix in (".spool", ".tmp")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_run_cleanly_and_says_how_to_resume(site, number):
    site.hold_after(60)
    with started(**site.flags()) as process:
        site.wait_until_held()
        workers = workers_of(process)
        # A terminal signals the whole group; a scheduler, the first process.
        (os.kill if number == signal.SIGTERM else os.killpg)(process.pid, number)
        output, _ = process.communicate(timeout=5)
        assert process.returncode == 128 + number
        assert all(map(is_gone, workers))
    assert "Run the same command again" in output
    assert "Traceback" not in output
    assert f"Stopped: {number.name}" in (site.out / "_img2shards/run.log").read_text()
    assert_whole(site.out)


def test_under_nohup_a_hangup_is_ignored(site):
    site.hold_after(30)
    ignore = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    with started(**site.flags(), popen=ignore) as process:
        site.wait_until_held()
        os.killpg(process.pid, signal.SIGHUP)
        site.hold_after(None)
        assert "Saved 120 of 120" in process.communicate()[0]


@pytest.mark.parametrize(("number", "notice"), [(signal.SIGKILL, "signal 9"), (signal.SIGSTOP, "stalled")])
def test_a_killed_or_frozen_worker_is_replaced(site, number, notice):
    site.hold_after(40)
    with started(**site.flags(stall_timeout=4)) as process:
        site.wait_until_held()
        # A worker that is still starting would be given far longer.
        wait_until(lambda: site.server.count() >= 40 + 2 * 4)
        victims = workers_of(process)
        for victim in victims:
            victim.send_signal(number)
        site.hold_after(None)
        output, _ = process.communicate()
        assert all(map(is_gone, victims))
    assert process.returncode == 0, output
    assert notice in output
    assert fingerprints(site.out) == site.reference()


def test_suspending_the_whole_job_past_every_timeout_harms_nothing(site):
    site.hold_after(40)
    with started(**site.flags(stall_timeout=5, timeout=5, total_timeout=5, retries=0)) as process:
        site.wait_until_held()
        os.killpg(process.pid, signal.SIGSTOP)
        with pytest.raises(psutil.TimeoutExpired):
            psutil.Process(process.pid).wait(6)
        site.hold_after(None)
        os.killpg(process.pid, signal.SIGCONT)
        output, _ = process.communicate()
    assert "Saved 120 of 120" in output
    assert "Worker" not in output


def test_workers_end_with_their_parent_even_when_frozen(site):
    site.hold_after(40)
    with started(**site.flags()) as process:
        site.wait_until_held()
        workers = workers_of(process)
        workers[0].suspend()
        process.kill()
        wait_until(lambda: all(map(is_gone, workers)), timeout=5)


SABOTAGE = """
import ctypes, os, sys, time

if "img2shards.execution.child" in " ".join(sys.orig_argv):
    from img2shards.images.pipeline import Pipeline

    process = Pipeline.process

    def sabotaged(self, body, boxes=None):
        if body == b"crash":
            ctypes.string_at(0)
        if body == b"out of memory":
            os.kill(os.getpid(), 9)
        if body == b"bug":
            raise TypeError("a changed argument")
        if body == b"no descriptors":
            raise OSError(24, "Too many open files")
        if body == b"hang":
            time.sleep(1000)
        if body == b"hang with the GIL":
            ctypes.PyDLL(None).sleep(1000)
        return process(self, body, boxes)

    Pipeline.process = sabotaged
"""


@pytest.mark.parametrize(
    ("body", "reason"), [(b"crash", "decoder_crash"), (b"hang", "decoder_hang"), (b"hang with the GIL", "decoder_hang")]
)
def test_an_image_that_crashes_or_hangs_the_decoder_fails_alone(site, tmp_path, body, reason):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    site.server.add("/33.jpg", body)
    run(**site.flags(stall_timeout=3, processes_count=1), env={"PYTHONPATH": tmp_path})
    assert {n: row["reason"] for n, row in enumerate(metadata(site.out)) if row["reason"]} == {33: reason}


@pytest.mark.parametrize(
    ("body", "exit_code", "words"),
    [(b"bug", 1, "TypeError: a changed argument"), (b"no descriptors", 75, "open files")],
)
def test_an_exception_in_the_decoder_stops_the_run_and_is_no_rows_failure(site, tmp_path, body, exit_code, words):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    site.server.add("/33.jpg", body)
    with started(**site.flags(), env={"PYTHONPATH": tmp_path}) as process:
        output, _ = process.communicate()
    assert process.returncode == exit_code
    assert "the image of row 0000108" in output
    assert words in output
    site.server.add("/33.jpg", picture(33))
    assert "Saved 120 of 120" in run(**site.flags()).text


def test_a_worker_that_the_kernel_kills_for_memory_is_no_rows_failure(site, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    site.server.add("/3.jpg", b"out of memory")
    assert "lack of memory" in run(**site.flags(processes_count=1), env={"PYTHONPATH": tmp_path}, expect=75).text
    site.server.add("/3.jpg", picture(3))
    assert "Saved 120 of 120" in run(**site.flags()).text


def test_workers_that_cannot_start_end_the_run_with_an_error(site, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        'import os, sys\nif "execution.child" in " ".join(sys.orig_argv): os._exit(9)'
    )
    assert "could not be finished" in run(**site.flags(), env={"PYTHONPATH": tmp_path}, expect=1).text


@pytest.mark.parametrize(("max_shard_retry", "exit_code"), [(0, 1), (1, 0)])
def test_a_shard_is_tried_again_after_an_unexpected_error(site, tmp_path, max_shard_retry, exit_code):
    (tmp_path / "sitecustomize.py").write_text(
        "import img2shards.folder.shard.open_shard as shard\n"
        "seal = shard.seal\n"
        "def once(*args, **kwargs):\n"
        "    shard.seal = seal\n"
        "    raise RuntimeError('a passing bug')\n"
        "shard.seal = once\n"
    )
    flags = site.flags(processes_count=1, max_shard_retry=max_shard_retry)
    run(**flags, env={"PYTHONPATH": tmp_path}, expect=exit_code)
    assert len(fingerprints(site.out)) == 5 - exit_code
    assert site.server.count() == site.rows


@pytest.mark.parametrize("channel", [os.pipe, pty.openpty])
def test_the_run_finishes_and_can_start_workers_after_its_output_closes(site, channel):
    ours, theirs = channel()
    site.hold_after(40)
    with started(**site.flags(), popen={"stdout": theirs, "stderr": theirs}) as process:
        os.close(theirs)
        site.wait_until_held()
        os.close(ours)
        for worker in workers_of(process):
            worker.kill()
        site.hold_after(None)
        assert process.wait() == 0
    story = (site.out / "_img2shards/run.log").read_text()
    assert "Another takes over" in story
    assert "Finished: 120 of 120 rows saved" in story


def test_a_second_run_is_refused_at_once_and_names_the_first(site):
    site.hold_after(10)
    with started(**site.flags(timeout=60)) as first:
        site.wait_until_held()
        for words, flags in (((), site.flags()), ((), site.flags(rank=1, world_size=2)), (("retry", site.out), {})):
            assert f"process {first.pid} on" in run(*words, **flags, expect=75).text
        site.hold_after(None)
        assert first.wait() == 0


def test_a_pipe_that_nobody_reads_stops_neither_the_run_nor_its_signals(site):
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    os.write(theirs, bytes(1 << 20))
    os.set_blocking(theirs, True)
    with started(**site.flags(), popen={"stdout": theirs, "stderr": theirs}) as process:
        wait_until((site.out / "sizes.json").exists)
        process.terminate()
        assert process.wait(5) == 143
    os.close(ours)
    os.close(theirs)
