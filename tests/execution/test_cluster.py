"""The driver that Ray and Spark share, on a cluster of threads. It needs neither."""

import socket
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

import pytest

from img2shards.downloader.download import run_download
from img2shards.errors import BusyError, ListError, TemporaryError, UsageError
from img2shards.execution.cluster import batch as batch_module
from img2shards.execution.cluster.batch import (
    BatchProgress,
    BatchResult,
    ProgressReceiver,
    ProgressSender,
    SharedFolder,
    run_batch,
)
from img2shards.execution.cluster.driver import ClusterDriver
from img2shards.execution.engine import Engine
from img2shards.execution.messages import Done, Heartbeat, Notice, Task
from img2shards.execution.read_ahead import TaskStream
from img2shards.folder import locks
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import read_job
from img2shards.options.job import RunOptions
from img2shards.options.settings import Settings
from tests.running import fingerprints, serve_pictures, write_list


class Threads:
    driver_host, cores_per_task = "127.0.0.1", 1

    def __init__(self, work, slots=2, max_shards=None):
        self.max_shards = max_shards
        self._work, self._slots, self._pool = work, slots, ThreadPoolExecutor(slots)

    def slots(self):
        return self._slots

    def submit(self, batch):
        return self._pool.submit(self._work, batch)

    def explain(self, error):
        return TemporaryError(f"given up: {error}")


class Silent:
    def progress(self, progress):
        self.last = progress

    def notice(self, text):
        pass


@pytest.fixture
def download(server, tmp_path, monkeypatch):
    url_list = write_list(tmp_path / "list.tsv", [*serve_pictures(server, 11), server.url("/gone.jpg")])

    def download(name, cluster=None, **flags):
        def run(engine, work, stream, report):
            ClusterDriver(cluster, work, engine.options, SharedFolder.of(engine.folder, "run.log"), report).run(stream)

        values = {"url_list": url_list, "output_folder": tmp_path / name, "number_sample_per_shard": 4} | flags
        with monkeypatch.context() as patched:
            if cluster:
                patched.setattr(Engine, "run", run)
            summary = run_download(Settings.of(values), observer := Silent())
        timed = dict.fromkeys(("seconds", "cpu_seconds", "images_per_second", "megabytes_per_second"), 0)
        return replace(summary, seconds=0, output_folder=""), replace(observer.last, **timed)

    return download


def drive(cluster, tasks, report=lambda event: None):
    ClusterDriver(cluster, None, RunOptions(), None, report).run(TaskStream(tasks))


def tasks(count, rows=10_000, size=0):
    return (Task(number, None, rows, size) for number in range(count))


def finish(batch):
    return BatchResult(BatchProgress(batch.tasks[0].number), [Done(task.number, None) for task in batch.tasks], None)


@pytest.mark.parametrize("firewalled", [False, True])
def test_progress_and_summary_equal_a_local_runs_with_live_progress_or_without(download, tmp_path, firewalled):
    def work(batch):
        return run_batch(replace(batch, driver=batch.driver._replace(port=0)) if firewalled else batch, 1)

    assert download("cluster", Threads(work)) == download("local")
    assert fingerprints(tmp_path / "cluster") == fingerprints(tmp_path / "local")


def test_a_node_without_the_output_folder_says_so_and_makes_none(download, server, tmp_path):
    def elsewhere(batch):
        return run_batch(replace(batch, folder=replace(batch.folder, url=str(tmp_path / "unmounted"))), 1)

    with pytest.raises(UsageError, match=r"unmounted has no job\.json here.*Mount one file system"):
        download("out", Threads(elsewhere))
    assert (server.count(), (tmp_path / "unmounted").exists()) == (0, False)


def test_a_task_outwaits_the_lock_of_a_dead_attempt(download, monkeypatch):
    monkeypatch.setattr(locks, "_SHARD_TIMEOUT", 0)
    refusals = []

    def work(batch):
        folder = Folder(batch.folder.url)
        held = locks.shard_lock(folder, read_job(folder).naming.stem(batch.tasks[0].number))
        held.__enter__()

        def released_once_refused(folder, stem):
            try:
                with locks.shard_lock(folder, stem):
                    pass
            except BusyError:
                refusals.append(stem)
                held.__exit__(None, None, None)
                raise
            return locks.shard_lock(folder, stem)

        monkeypatch.setattr(batch_module, "shard_lock", released_once_refused)
        return run_batch(batch, 1)

    summary, _ = download("out", Threads(work, slots=1))
    assert (summary.saved, refusals) == (11, ["00000", "00001", "00002"])


@pytest.mark.parametrize(("most_shards", "bound"), [(None, 7 * 5), (6, 6 + 1), (1, 1 + 1)])
def test_a_long_list_is_read_only_a_little_ahead(most_shards, bound):
    events, done, ahead = [], [], []

    def report(event):
        events.append(event)
        if isinstance(event, Done):
            done.append(event.number)

    def watched():
        for task in tasks(2000):
            ahead.append(task.number + 1 - len(done))
            yield task

    drive(Threads(finish, slots=4, max_shards=most_shards), watched(), report)
    assert sorted(done) == list(range(2000))
    assert max(ahead) <= bound
    assert any(isinstance(event, Notice) and "--subjob_size" in event.text for event in events) == (most_shards == 1)


def test_large_shards_make_small_batches():
    sizes = []
    drive(Threads(lambda batch: sizes.append(len(batch.tasks)) or finish(batch)), tasks(200, size=60 << 20))
    assert max(sizes) == 2


def test_a_short_list_is_spread_over_the_cluster():
    together, done = threading.Barrier(8, timeout=60), []
    drive(Threads(lambda batch: (together.wait(), finish(batch))[1], slots=8), tasks(8), done.append)
    assert sorted(event.number for event in done if isinstance(event, Done)) == list(range(8))


def test_paths_hold_on_a_node_with_another_working_directory(download, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    work_dirs = set()

    def work(batch):
        work_dirs.update((batch.work.storage.work_dir, batch.folder.options.work_dir))
        return run_batch(batch, 1)

    download("out", Threads(work), work_dir="spools")
    assert work_dirs == {str(tmp_path / "spools")}


def test_errors_of_the_list_and_of_the_engine_end_the_run():
    def damaged():
        yield from tasks(3)
        raise ListError("damaged")

    with pytest.raises(ListError, match="damaged"):
        drive(Threads(finish), damaged())
    with pytest.raises(TemporaryError, match="given up: division by zero"):
        drive(Threads(lambda batch: 1 / 0), tasks(3))


def test_the_driver_keeps_beating_while_no_task_speaks():
    cluster, pending, beats = Threads(finish), Future(), []
    cluster.submit = lambda batch: pending

    def report(event):
        beats.append(event)
        if len(beats) == 3:
            pending.set_result(BatchResult(BatchProgress(0), [], None))

    drive(cluster, tasks(1), report)
    assert beats[:3] == [Heartbeat()] * 3


def test_only_signed_progress_is_heard():
    heard = SimpleQueue()
    heartbeat = Heartbeat(Counter(rows=5, bytes=1000), {2: [5, 4]}, {"node:17": "the link"})
    with closing(ProgressReceiver("127.0.0.1", heard.put)) as receiver:
        with socket.socket(type=socket.SOCK_DGRAM) as unsigned:
            unsigned.sendto(bytes(32) + BatchProgress(1).encode(), receiver.address[:2])
        with closing(ProgressSender(receiver.address, 2)) as sender:
            sender.report(heartbeat)
        progress = heard.get(timeout=60)
    assert (progress.first_shard, progress.totals) == (2, heartbeat)
