"""The driver that both engines share, on a cluster of threads. It needs neither Ray nor Spark."""

import json
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from queue import SimpleQueue

import pytest

from img2shards.errors import BusyError, ListError, TemporaryError, UsageError
from img2shards.options.settings import Settings
from img2shards.run.download import run_download
from img2shards.run.engines import batch as batch_module
from img2shards.run.engines.batch import Finished, run_batch
from img2shards.run.engines.driver import drive
from img2shards.run.engines.news import News, Receiver, Reporter
from img2shards.run.messages import Beat, Brief, Notice
from img2shards.store import locks
from img2shards.store.folder import Folder
from img2shards.store.shard.open_shard import ShardResult, ShardTask
from tests.running import fingerprints, serve_pictures, write_list


class Threads:
    driver_host, cores_per_task = "127.0.0.1", 1

    def __init__(self, work, slots=2):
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
def download(server, tmp_path):
    url_list = write_list(tmp_path / "list.tsv", [*serve_pictures(server, 11), server.url("/gone.jpg")])

    def download(name, cluster=None):
        values = {"url_list": url_list, "output_folder": tmp_path / name, "number_sample_per_shard": 4}
        observer, engine = Silent(), cluster and (lambda *arguments: drive(cluster, *arguments))
        summary = run_download(Settings.of(values), observer, engine)
        return replace(summary, seconds=0, output_folder=""), replace(observer.last, seconds=0)

    return download


@pytest.fixture
def brief():
    settings = Settings.of({"work_dir": "spools"})
    return Brief("out", settings.storage, None, settings.images, settings.hashes, settings.fetch, settings.run)


def tasks(count, rows=10_000):
    return (ShardTask(number, rows, b"", None) for number in range(count))


def finish(batch):
    results = [ShardResult(task.number, None, written=True) for task in batch.tasks]
    return Finished(News(batch.tasks[0].number), results, None)


@pytest.mark.parametrize("firewalled", [False, True])
def test_progress_and_summary_equal_a_local_runs_with_live_news_or_without(download, tmp_path, firewalled):
    def work(batch):
        return run_batch(replace(batch, driver=batch.driver._replace(port=0)) if firewalled else batch, 1)

    assert download("cluster", Threads(work)) == download("local")
    assert fingerprints(tmp_path / "cluster") == fingerprints(tmp_path / "local")


def test_a_node_without_the_output_folder_says_so_and_makes_none(download, server, tmp_path):
    def elsewhere(batch):
        return run_batch(replace(batch, brief=replace(batch.brief, url=str(tmp_path / "unmounted"))), 1)

    with pytest.raises(UsageError, match=r"unmounted has no job\.json here.*Mount one file system"):
        download("out", Threads(elsewhere))
    assert (server.count(), (tmp_path / "unmounted").exists()) == (0, False)


def test_a_task_outwaits_the_lock_of_a_dead_attempt(download, monkeypatch):
    monkeypatch.setattr(locks, "_SHARD_PATIENCE", 0)
    refusals = []

    def work(batch):
        held = locks.shard_lock(Folder(batch.brief.url), batch.brief.job.naming.stem(batch.tasks[0].number))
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
def test_a_long_list_is_read_only_a_little_ahead(brief, most_shards, bound):
    events, done, ahead = [], [], []

    def report(event):
        events.append(event)
        if isinstance(event, ShardResult):
            done.append(event.number)

    def watched():
        for task in tasks(2000):
            ahead.append(task.number + 1 - len(done))
            yield task

    drive(Threads(finish, slots=4), brief, watched(), report, most_shards)
    assert sorted(done) == list(range(2000))
    assert max(ahead) <= bound
    assert any(isinstance(event, Notice) and "--subjob_size" in event.text for event in events) == (most_shards == 1)


def test_a_short_list_is_spread_over_the_cluster_with_paths_that_hold_anywhere(brief, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    together, work_dirs = threading.Barrier(8, timeout=60), set()

    def work(batch):
        together.wait()
        work_dirs.add(batch.brief.storage.work_dir)
        return finish(batch)

    drive(Threads(work, slots=8), brief, tasks(8), lambda event: None)
    assert work_dirs == {str(tmp_path / "spools")}


def test_errors_of_the_list_and_of_the_engine_end_the_run(brief):
    def damaged():
        yield from tasks(3)
        raise ListError("damaged")

    with pytest.raises(ListError, match="damaged"):
        drive(Threads(finish), brief, damaged(), lambda event: None)
    with pytest.raises(TemporaryError, match="given up: division by zero"):
        drive(Threads(lambda batch: 1 / 0), brief, tasks(3), lambda event: None)


def test_the_driver_keeps_beating_while_no_task_speaks(brief):
    cluster, pending, beats = Threads(finish), Future(), []
    cluster.submit = lambda batch: pending

    def report(event):
        beats.append(event)
        if len(beats) == 3:
            pending.set_result(Finished(News(0), [], None))

    drive(cluster, brief, tasks(1), report)
    assert beats[:3] == [Beat()] * 3


def test_only_signed_news_is_heard():
    heard = SimpleQueue()
    receiver = Receiver("127.0.0.1", heard.put)
    with socket.socket(type=socket.SOCK_DGRAM) as stranger:
        stranger.sendto(bytes(32) + json.dumps(asdict(News(1))).encode(), receiver.address[:2])
    with Reporter(receiver.address, 2) as reporter:
        reporter.report(Beat(5, 4, 1000, {2: (5, 4)}))
    news = heard.get(timeout=60)
    receiver.close()
    assert (news.first_shard, news.rows, news.saved, news.bytes, news.shards) == (2, 5, 4, 1000, [[2, 5, 4]])
