"""The engine on work that has nothing to do with downloading."""

import gc
import os
import signal
import sys
import threading
import tracemalloc
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

from img2shards import DamageError, Img2ShardsError, TemporaryError
from img2shards.execution.engine import open_engine
from img2shards.execution.messages import Done, Heartbeat, Task
from img2shards.execution.read_ahead import ReadAhead, TaskStream
from img2shards.folder.folder import Folder
from img2shards.machine import ordered_map
from img2shards.options.job import RunOptions
from tests.execution import functions
from tests.running import wait_until


class Recorder:
    def __init__(self):
        self.notices, self.counts = [], []

    def notice(self, text):
        self.notices.append(text)

    def count(self, *count):
        self.counts.append(count)


@pytest.fixture
def seen():
    return Recorder()


@pytest.fixture
def engine(tmp_path, seen):
    """Also checks that the run leaves no thread and no process."""

    @contextmanager
    def opened(writes=True, **options):
        before = set(threading.enumerate()), set(psutil.Process().children())
        options = RunOptions(**{"processes_count": 2} | options)
        try:
            with open_engine(Folder(tmp_path / "out"), "test", options, seen, writes=writes) as running:
                yield running
        finally:
            assert set(threading.enumerate()) <= before[0]
            assert set(psutil.Process().children()) <= before[1]

    return opened


@pytest.mark.parametrize("light", [False, True])
def test_a_function_gives_a_result_for_each_shard_of_the_rank_and_progress_is_shown(engine, seen, light):
    with engine(rank=1, world_size=3) as running:
        results = running.map(functions.square, running.own(range(11)), "Squaring", light=light)
        assert running.map(functions.square, [4, 2], "Squaring", inputs=iter([5, 6]), light=light) == {4: 25, 2: 36}
    assert list(results.items()) == [(1, 1), (4, 16), (7, 49), (10, 100)]
    shown = [done for stage, done, total in seen.counts if (stage, total) == ("Squaring", 4) and done]
    assert (shown == sorted(shown), shown[0] <= 2, shown[-1]) == (True, True, 4)  # Two workers may end in one tick.


@pytest.mark.parametrize(("shards", "processes", "light"), [(5, 2, True), (1, 2, False), (5, 1, False)])
def test_no_process_is_started_where_it_could_not_help(engine, shards, processes, light):
    with engine(processes_count=processes) as running:
        assert set(running.map(functions.process_id, range(shards), "", light=light).values()) == {os.getpid()}


def test_each_process_works_on_as_many_shards_at_once_as_it_has_threads(engine, tmp_path):
    with engine() as running:
        ids = list(running.map(partial(functions.meeting, tmp_path, 6), range(6), "", threads=3).values())
    assert [ids.count(each) for each in set(ids) - {os.getpid()}] == [3, 3]


def test_a_function_is_set_up_once_in_each_process(engine, tmp_path):
    with engine() as running:
        ids = running.map(functions.Scorer(tmp_path), range(20), "").values()
    assert sorted(map(int, (tmp_path / "loads").read_text().split())) == sorted(set(ids))


@pytest.mark.parametrize("uses_pandas", [False, True])
def test_workers_load_pandas_only_for_work_that_uses_it(engine, uses_pandas):
    with engine() as running:
        assert set(running.map(functions.has_pandas, range(2), "", uses_pandas=uses_pandas).values()) == {uses_pandas}


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        ("bug", Img2ShardsError, r"(?s)shard 3 failed:\nTraceback.*in raising.*KeyError: 'no such column'$"),
        ("ours", DamageError, "^torn$"),
        ("disk", TemporaryError, "is full"),
    ],
)
def test_an_exception_stops_the_run_alike_in_a_worker_and_in_this_process(
    engine, tmp_path, light, error, kind, message
):
    inputs = ordered_map(int, range(99), threads=2)
    with pytest.raises(kind, match=message), engine() as running:
        running.map(partial(functions.raising, error), range(99), "", inputs=inputs, threads=2, light=light)
    assert "Stopped: " in (tmp_path / "out/_img2shards/run.log").read_text()


@pytest.mark.parametrize(("number", "notice"), [(signal.SIGKILL, "signal 9"), (signal.SIGSTOP, "stalled")])
def test_a_killed_or_frozen_worker_is_replaced(engine, seen, tmp_path, number, notice):
    with engine(stall_timeout=3) as running:
        results = running.map(partial(functions.signalling_once, tmp_path, number), range(6), "")
    assert list(results.values()) == list(range(6))
    assert any(notice in text for text in seen.notices)


def test_a_shard_that_kills_every_worker_ends_the_run_and_a_reader_writes_nothing(engine, tmp_path):
    error = "Shard 3: its worker was ended by signal 9, again and again. The same command"
    with pytest.raises(Img2ShardsError, match=error), engine(writes=False) as running:
        running.map(functions.dying, range(6), "")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("writes", [False, True])
def test_a_library_that_ends_a_worker_for_lack_of_memory_stops_the_run_for_now(engine, writes):
    with pytest.raises(TemporaryError, match="ran out of memory"), engine(writes=writes) as running:
        running.map(functions.aborting, range(2), "")


def test_a_function_that_workers_cannot_import_stops_the_run_at_once(engine, seen, monkeypatch):
    monkeypatch.setattr(functions.square, "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "square", functions.square, raising=False)
    with pytest.raises(Img2ShardsError, match=r"(?s)could not load its work.*'square'"), engine() as running:
        running.map(functions.square, range(2), "")
    assert not seen.notices


def test_workers_report_counts_and_a_status(engine):
    total, results = Heartbeat(), {}

    def report(event):
        if isinstance(event, Done):
            results[event.number] = event.value
        else:
            total.add(event)

    with engine() as running:
        running.run(functions.Counting(), TaskStream(map(Task, (0, 1))), report)
    assert (results, total.counts, list(total.statuses.values())) == ({0: 0, 1: -1}, {"rows": 4}, [2, 2])


def test_large_tasks_that_workers_hold_wait_on_disk_and_survive_a_death(engine, tmp_path):
    size, events, held = 10 << 20, [], []
    tasks = (Task(number, bytes(size), size=size) for number in range(16))

    def report(event):
        events.append(event)
        held.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        with engine(processes_count=1) as running:
            running.run(functions.Hoarder(tmp_path, 16), TaskStream(tasks), report)
    finally:
        tracemalloc.stop()
    assert [event for event in events if isinstance(event, Done)] == [Done(number, size) for number in range(16)]
    assert max(held) < 6 * size


@pytest.mark.parametrize(("size", "waiting"), [(0, 2), (100 << 20, 1)])
def test_fewer_tasks_are_read_ahead_when_they_are_large(size, waiting):
    made = []
    planned = ReadAhead(TaskStream(made.append(n) or Task(n, size=size) for n in range(9)), 2, lambda: None)
    wait_until(lambda: len(made) >= waiting)
    planned.close()
    assert len(made) == waiting


def test_a_stream_that_blocks_is_interrupted_when_the_run_fails(engine):
    interrupted = threading.Event()

    def tasks():
        yield Task(0)
        interrupted.wait()

    def report(event):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), engine() as running:
        running.run(functions.Counting(), TaskStream(tasks(), interrupted.set), report)
    assert interrupted.is_set()


def test_the_garbage_collector_does_not_wait_for_the_threads_of_an_abandoned_map():
    released, began, ended = threading.Event(), threading.Event(), threading.Event()

    def call(number):
        if number == 1:
            began.set()
            released.wait(30)
            ended.set()

    before, circle = set(threading.enumerate()), [ordered_map(call, range(9), threads=2)]
    circle.append(circle)
    next(circle[0])
    began.wait()
    del circle
    gc.collect()
    assert not ended.is_set()
    released.set()
    for thread in set(threading.enumerate()) - before:
        thread.join()
