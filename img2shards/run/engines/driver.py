"""The driver's side of every engine: cut the stream of shards into batches, bound them, and report their progress."""

import os
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from img2shards.errors import Img2ShardsError
from img2shards.options.declare import Group
from img2shards.run.engines.batch import Batch, Finished
from img2shards.run.engines.news import News, Receiver
from img2shards.run.messages import Beat, Brief, Notice, Report
from img2shards.store.shard.open_shard import ShardTask

G = TypeVar("G", bound=Group)

_TICK = 0.25
_RECOUNT_SECONDS = 5.0
_ROWS_PER_CORE = 50_000
_SHARDS_PER_BATCH = 200


class Cluster(Protocol):
    driver_host: str
    """Where tasks reach the driver."""
    cores_per_task: int

    def slots(self) -> int:
        """How many tasks can run at once, as of now."""

    def submit(self, batch: Batch) -> Future[Finished]:
        """Have `run_batch` called somewhere, and again elsewhere if its node dies."""

    def explain(self, error: BaseException) -> Img2ShardsError:
        """The engine has given a task up."""


def drive(
    cluster: Cluster, brief: Brief, tasks: Iterator[ShardTask], report: Report, most_shards: int | None = None
) -> None:
    """Commit every task's shard, with at most `most_shards` in flight. The caller cancels what an error leaves."""
    brief = replace(
        brief,
        storage=_anchored(brief.storage, "work_dir"),
        fetch=_anchored(brief.fetch, "blocked_domains"),
        hashes=_anchored(brief.hashes, "placeholder_hashes"),
    )
    _Driver(cluster, report, most_shards).run(brief, tasks)


def _anchored(group: G, name: str) -> G:
    """A task does not start in the driver's working directory."""
    path = getattr(group, name)
    return group if path is None or path.startswith("~") else replace(group, **{name: os.path.abspath(path)})


@dataclass
class _Flight:
    shard_count: int
    heard: dict[str, News] = field(default_factory=dict)
    """The latest from each attempt."""


class _Driver:
    def __init__(self, cluster: Cluster, report: Report, most_shards: int | None) -> None:
        self._cluster, self._report, self._most_shards = cluster, report, most_shards
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._flights: dict[int, _Flight] = {}
        self._next: list[ShardTask] | None = None
        self._room = threading.Semaphore(1)
        self._planned_all = self._stopping = False
        self._slots = -1
        self._beat = Beat()

    def run(self, brief: Brief, tasks: Iterator[ShardTask]) -> None:
        self._count_slots()
        counted = beaten = time.monotonic()
        # Reading the list may block for long, on a pipe or a remote store.
        threading.Thread(target=self._plan, args=(tasks,), name="plan", daemon=True).start()
        try:
            with closing(Receiver(self._cluster.driver_host, self._inbox.put)) as receiver:
                while not self._planned_all or self._next or self._flights:
                    with suppress(queue.Empty):
                        self._handle(self._inbox.get(timeout=_TICK))
                    if self._next and self._has_room(self._next):
                        self._flights[self._next[0].number] = _Flight(len(self._next))
                        self._cluster.submit(Batch(brief, self._next, receiver.address)).add_done_callback(
                            self._inbox.put
                        )
                        self._next = None
                        self._room.release()
                    if (now := time.monotonic()) - beaten >= _TICK:
                        self._report_beat()
                        beaten = now
                    if now - counted >= _RECOUNT_SECONDS:
                        self._count_slots()
                        counted = now
        finally:
            self._stopping = True
            self._room.release()

    def _count_slots(self) -> None:
        before, self._slots = self._slots, self._cluster.slots()
        if self._slots == 0 and before != 0:
            self._report(Notice("The cluster has no CPU to offer. Waiting for a node to join."))
        if self._most_shards and before <= self._most_shards < self._slots:
            self._report(
                Notice(f"--subjob_size {self._most_shards} leaves some of the cluster's {self._slots:,} slots idle.")
            )

    def _has_room(self, batch: list[ShardTask]) -> bool:
        shards = len(batch) + sum(flight.shard_count for flight in self._flights.values())
        # The tasks that wait are also what makes an autoscaler add nodes.
        return len(self._flights) < self._slots * 1.25 + 1 and shards <= (self._most_shards or shards)

    def _plan(self, tasks: Iterator[ShardTask]) -> None:
        planned = 0
        try:
            while self._room.acquire() and not self._stopping:
                batch = self._cut(tasks, planned)
                planned += len(batch)
                self._inbox.put(batch)
                if not batch:
                    return
        except BaseException as error:
            self._inbox.put(error)

    def _cut(self, tasks: Iterator[ShardTask], planned: int) -> list[ShardTask]:
        """Batches start small, to spread a short list over the cluster, and grow, since each ends in stragglers."""
        slots, cores = max(1, self._slots), self._cluster.cores_per_task
        size = min(cores + planned // (4 * slots), _SHARDS_PER_BATCH)
        if self._most_shards:
            size = min(size, max(1, self._most_shards // slots))
        batch: list[ShardTask] = []
        for task in tasks:
            batch.append(task)
            if len(batch) == size or len(batch) >= max(cores, cores * _ROWS_PER_CORE // task.count):
                break
        return batch

    def _handle(self, message: object) -> None:
        match message:
            case BaseException():
                raise message
            case []:
                self._planned_all = True
            case list():
                self._next = message
            case News():
                self._hear(message)
            case Future():
                if error := message.exception():
                    raise self._cluster.explain(error) from error
                self._land(message.result())

    def _hear(self, news: News) -> None:
        flight = self._flights.get(news.first_shard)
        if flight is None:
            return
        if flight.heard and news.attempt not in flight.heard:
            self._report(Notice(f"The task that began with shard {news.first_shard} was lost. Another takes over."))
        before = flight.heard.get(news.attempt, News(news.first_shard))
        if news.rows < before.rows or len(news.notices) < len(before.notices):
            return  # Overtaken on its way.
        flight.heard[news.attempt] = news
        for text in news.notices[len(before.notices) :]:
            self._report(Notice(text))
        beat = self._beat
        beat.open_shards.update({number: (done, saved) for number, done, saved in news.shards})
        self._beat = Beat(
            beat.rows + news.rows - before.rows,
            beat.saved + news.saved - before.saved,
            beat.bytes + news.bytes - before.bytes,
            beat.open_shards,
        )

    def _land(self, finished: Finished) -> None:
        news = finished.news
        self._hear(news)
        self._report_beat()
        lost = [each for each in self._flights.pop(news.first_shard).heard.values() if each.attempt != news.attempt]
        begun_earlier = {number for each in lost for number, _, _ in each.shards}
        for result in finished.results:
            # What a lost attempt committed is this run's work too, and belongs in its closing check.
            self._report(replace(result, written=True) if result.number in begun_earlier else result)
        if finished.error:
            raise finished.error

    def _report_beat(self) -> None:
        beat, self._beat = self._beat, Beat()
        self._report(beat)
