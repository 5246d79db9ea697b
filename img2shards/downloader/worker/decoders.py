"""A worker's threads that turn bodies into outcomes, so that no image can stall its event loop."""

import itertools
import queue
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

from img2shards.downloader.hashes import Hasher
from img2shards.errors import TemporaryError
from img2shards.execution.activity import MAX_THREADS
from img2shards.execution.child import Parent
from img2shards.execution.messages import Crash
from img2shards.fetch.body import Body
from img2shards.images.identity import picture_id
from img2shards.images.pipeline import Pipeline
from img2shards.machine import MOST_PIXELS
from img2shards.options.images import ImageOptions
from img2shards.options.job import HashOptions
from img2shards.records import Failure, Outcome, Row, Sample

T = TypeVar("T")

Decoded = tuple[Outcome, str]
"""With the `picture_id` of the body."""

_MOST_KILLS = 4
_HANG = Failure("decoder_hang", "the image stalled the decoder")
_CRASH = Failure("decoder_crash", "the image crashed the decoder")


class FetchedImage(NamedTuple):
    """A body, and the rows of a shard that name its URL."""

    shard: int
    body: Body
    rows: list[Row]
    """They have the same boxes and expected hash, so one decode serves them all."""
    later: list[list[Row]]
    """Further such groups, which get the body in turn."""

    @classmethod
    def for_rows(cls, shard: int, body: Body, rows: list[Row]) -> "FetchedImage":
        if len(rows) == 1:
            return cls(shard, body, rows, [])
        groups: dict[object, list[Row]] = {}
        for row in rows:
            groups.setdefault((repr(row.boxes), row.expected_hash), []).append(row)
        first, *later = groups.values()
        return cls(shard, body, first, later)


class _Turn(NamedTuple):
    shard: int
    row: int
    work: Callable[[], Any]
    finished: Callable[[Any], None]


class Processor:
    """Turns a row's downloaded bytes into its sample or failure."""

    def __init__(self, images: ImageOptions, hashes: HashOptions, pixel_budget: int = MOST_PIXELS) -> None:
        self._hasher = Hasher(hashes)
        self._pipeline = Pipeline(images, pixel_budget)

    def __call__(self, row: Row, data: bytes) -> Outcome:
        hashed = self._hasher.check(data, row.expected_hash)
        if isinstance(hashed, Failure):
            return hashed
        picture = self._pipeline.process(data, row.boxes)
        return picture if isinstance(picture, Failure) else Sample(picture, *hashed)

    def check_start(self, rows: list[Row], start: bytes) -> Failure | bool:
        """A `StartCheck` for the rows that share a body. A hash is judged before the image, and needs every byte."""
        if any(self._hasher.may_reject(row.expected_hash) or row.boxes != rows[0].boxes for row in rows):
            return True
        return self._pipeline.check_start(start, rows[0].boxes)


class Decoders:
    """`finished` gets each outcome, on the decoder's thread. An exception in its place is a fault of the run."""

    def __init__(
        self, process: Processor, parent: Parent, finished: Callable[[FetchedImage, Decoded | Exception], None]
    ) -> None:
        self._process, self._parent, self._finished = process, parent, finished
        self._queue: queue.SimpleQueue[_Turn] = queue.SimpleQueue()
        self.threads = 0
        self._running: set[int] = set()
        self._resizing = threading.Lock()
        self._alone = threading.Lock()
        self.crashed_rows: set[tuple[int, int]] = set()
        """Shard and row of each image that a worker died with, until it has an outcome. While there are any, images
        are decoded one at a time, so that another crash points at one row."""

    @property
    def queued(self) -> int:
        return self._queue.qsize()

    def submit(self, fetched: FetchedImage) -> None:
        def work() -> Decoded:
            return self._process(fetched.rows[0], data := fetched.body.read()), picture_id(data)

        self._queue.put(_Turn(fetched.shard, fetched.rows[0].index, work, partial(self._finished, fetched)))

    def call(self, shard: int, row: int, work: Callable[[], T]) -> Future[T | Exception]:
        """Do other work on a row's image, with the same watch for crashes and stalls."""
        future = Future[T | Exception]()
        self._queue.put(_Turn(shard, row, work, future.set_result))
        return future

    def use_threads(self, count: int) -> None:
        with self._resizing:
            # Part of each image needs the GIL, so more threads in one process would only queue for it.
            self.threads = min(count, MAX_THREADS)
            for thread in set(range(self.threads)) - self._running:
                self._running.add(thread)
                self._parent.start_thread(partial(self._serve, thread))

    def _serve(self, thread: int) -> None:
        for turn in itertools.count(1):
            if thread >= self.threads and self._retire(thread):
                return
            self._decode(thread, turn, self._queue.get())

    def _retire(self, thread: int) -> bool:
        with self._resizing:
            if thread >= self.threads:
                self._running.discard(thread)
            return thread not in self._running

    def _decode(self, thread: int, number: int, turn: _Turn) -> None:
        with self._alone if self.crashed_rows else nullcontext():
            self._parent.activity.enter(thread, number, turn.shard, turn.row)
            try:
                outcome = turn.work()
            except Exception as error:  # What is wrong with an image comes as a Failure, so this is our own fault.
                outcome = error
            self._parent.activity.leave(thread)
        turn.finished(outcome)


def crash_failures(crashes: Iterable[Crash], key_of: Callable[[int], str]) -> dict[int, Failure]:
    """The rows of a shard that are not to be decoded again, each with the failure to record.

    Only a crash that repeats, with the row alone, is held against its image.
    """
    own, kills, failures = Counter[int](), Counter[int](), {}
    for crash in crashes:
        # A kill comes from a person, or from a kernel that is out of memory. Neither makes the image a bad one.
        killed = not crash.stalled and crash.status in (-signal.SIGKILL, -signal.SIGTERM)
        (kills if killed else own).update(crash.rows)
        for row in crash.rows if crash.alone else ():
            if kills[row] >= _MOST_KILLS:
                raise TemporaryError(
                    f"A worker was killed {kills[row]} times on the image of row {key_of(row)}, most likely for lack "
                    "of memory. Allow more, or lower --processes_count or --max_pixels."
                )
            if not killed and own[row] >= 2:
                failures[row] = _HANG if crash.stalled else _CRASH
    return failures
