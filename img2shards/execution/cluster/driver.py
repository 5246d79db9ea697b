"""The driver's side of a cluster: group the stream of shards into batches, bound them, and report their progress."""

import os
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from img2shards.errors import Img2ShardsError
from img2shards.execution.child import HEARTBEAT_SECONDS, Work
from img2shards.execution.cluster.batch import Batch, BatchProgress, BatchResult, ProgressReceiver, SharedFolder
from img2shards.execution.messages import Heartbeat, Notice, Report, Task
from img2shards.execution.read_ahead import ReadAhead, TaskStream
from img2shards.options.job import RunOptions

C = TypeVar("C")

_STOP_SECONDS = 40.0
"""Long enough for a local cluster to finish starting, and then to stop."""
_RECOUNT_SECONDS = 5.0
_ROWS_PER_CORE = 50_000
_SHARDS_PER_BATCH = 200
_BYTES_PER_BATCH = 128 << 20


class Cluster(Protocol):
    driver_host: str
    """Where tasks reach the driver."""
    cores_per_task: int
    max_shards: int | None
    """The most that may be submitted and unfinished."""

    def slots(self) -> int:
        """How many tasks can run at once, as of now."""

    def submit(self, batch: Batch) -> Future[BatchResult]:
        """Have `run_batch` called somewhere, and again elsewhere if its node dies."""

    def explain(self, error: BaseException) -> Img2ShardsError:
        """Our error for a task that the cluster has given up."""


@contextmanager
def on_own_thread(cluster: AbstractContextManager[C]) -> Iterator[C]:
    """Start and stop a cluster on a thread that lives as long as it does.

    On the main thread Ray and Spark would replace the signal handlers, and a signal could cut their start short, which
    leaves processes behind.
    """
    started, finished = Future[C](), threading.Event()

    def hold() -> None:
        try:
            with cluster as running:
                started.set_result(running)
                finished.wait()
        except BaseException as error:
            if not started.done():  # Later, the error that ended the run matters more.
                started.set_exception(error)

    thread = threading.Thread(target=hold, name="cluster", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        finished.set()
        thread.join(_STOP_SECONDS)


@contextmanager
def default_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables that the user has not, for a while."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@dataclass
class _Submitted:
    shard_count: int
    attempts: dict[str, BatchProgress] = field(default_factory=dict)
    """The latest progress of each."""


class ClusterDriver:
    def __init__(self, cluster: Cluster, work: Work, options: RunOptions, folder: SharedFolder, report: Report) -> None:
        self._cluster, self._work, self._options, self._folder, self._report = cluster, work, options, folder, report
        self._inbox: queue.SimpleQueue[BatchProgress | Future[BatchResult] | None] = queue.SimpleQueue()
        self._submitted: dict[int, _Submitted] = {}
        self._slots = -1
        self._unreported = Heartbeat()

    def run(self, stream: TaskStream) -> None:
        """Reports every task as Done, or raises. Closing the cluster cancels what an error leaves."""
        self._count_slots()
        counted = reported = time.monotonic()
        batches = replace(stream, tasks=self._batches(stream.tasks))
        with (
            closing(ProgressReceiver(self._cluster.driver_host, self._inbox.put)) as receiver,
            closing(ReadAhead(batches, 1, lambda: self._inbox.put(None))) as planned,
        ):
            while not planned.exhausted or self._submitted:
                with suppress(queue.Empty):
                    match self._inbox.get(timeout=HEARTBEAT_SECONDS):
                        case BatchProgress() as progress:
                            self._note_progress(progress)
                        case Future() as future:
                            self._finish(future)
                if (upcoming := planned.peek()) and self._has_room(len(tasks := upcoming.payload)):
                    self._submitted[upcoming.number] = _Submitted(len(tasks))
                    batch = Batch(self._work, tasks, self._options, self._folder, receiver.address)
                    self._cluster.submit(batch).add_done_callback(self._inbox.put)
                    planned.pop()
                if (now := time.monotonic()) - reported >= HEARTBEAT_SECONDS:
                    self._report_progress()
                    reported = now
                if now - counted >= _RECOUNT_SECONDS:
                    self._count_slots()
                    counted = now

    def _count_slots(self) -> None:
        before, self._slots, most = self._slots, self._cluster.slots(), self._cluster.max_shards
        if self._slots == 0 and before != 0:
            self._report(Notice("The cluster has no CPU to offer. Waiting for a node to join."))
        if most and before <= most < self._slots:
            self._report(Notice(f"--subjob_size {most} leaves some of the cluster's {self._slots:,} slots idle."))

    def _has_room(self, shards: int) -> bool:
        shards += sum(each.shard_count for each in self._submitted.values())
        # The tasks that wait are also what makes an autoscaler add nodes.
        return len(self._submitted) < self._slots * 1.25 + 1 and shards <= (self._cluster.max_shards or shards)

    def _batches(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """Each is a task whose payload is a list of tasks."""
        planned = 0
        while batch := self._next_batch(tasks, planned):
            planned += len(batch)
            yield Task(batch[0].number, batch)

    def _next_batch(self, tasks: Iterator[Task], planned: int) -> list[Task]:
        """Batches start small, to spread a short list over the cluster, and grow, since each ends in stragglers."""
        slots, cores = max(1, self._slots), self._cluster.cores_per_task
        most = min(cores + planned // (4 * slots), _SHARDS_PER_BATCH)
        if self._cluster.max_shards:
            most = min(most, max(1, self._cluster.max_shards // slots))
        batch: list[Task] = []
        for task in tasks:
            batch.append(task)
            fitting = min(cores * _ROWS_PER_CORE // task.rows, _BYTES_PER_BATCH // max(1, task.size))
            if len(batch) >= min(most, max(cores, fitting)):
                break
        return batch

    def _note_progress(self, progress: BatchProgress) -> None:
        if (batch := self._submitted.get(progress.first_shard)) is None:
            return
        if batch.attempts and progress.attempt not in batch.attempts:
            self._report(Notice(f"The task that began with shard {progress.first_shard} was lost. Another takes over."))
        before = batch.attempts.get(progress.attempt, BatchProgress(progress.first_shard))
        if progress.events < before.events:
            return  # A later datagram has overtaken it.
        batch.attempts[progress.attempt] = progress
        for text in progress.notices[len(before.notices) :]:
            self._report(Notice(text))
        self._unreported.add(replace(progress.totals, counts=progress.totals.counts - before.totals.counts))

    def _finish(self, future: Future[BatchResult]) -> None:
        if error := future.exception():
            raise self._cluster.explain(error) from error
        result = future.result()
        self._note_progress(result.progress)
        self._report_progress()
        lost = self._submitted.pop(result.progress.first_shard).attempts
        del lost[result.progress.attempt]
        for done in result.results:
            self._report(replace(done, resumed=any(done.number in each.totals.shards for each in lost.values())))
        if result.error:
            raise result.error

    def _report_progress(self) -> None:
        heartbeat, self._unreported = self._unreported, Heartbeat()
        self._report(heartbeat)
