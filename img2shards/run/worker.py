"""A worker's event loop: it owns shards from salvage to marker, and opens the next while stragglers finish."""

import asyncio
import os
import resource
import traceback
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from img2shards.errors import Img2ShardsError, TemporaryError
from img2shards.fetch.fetcher import Fetcher
from img2shards.fetch.local import local_path
from img2shards.records import Failure, Outcome, Row, Sample
from img2shards.run.decoders import Body, Decoders, Processor
from img2shards.run.messages import Assignment, Beat, Brief, Notice, ShardError, UseThreads, WantsShard, Witnesses
from img2shards.run.slots import Slots
from img2shards.storage.disk import storage_errors
from img2shards.store.folder import Folder, machine_folder
from img2shards.store.shard.open_shard import OpenShard, ShardResult

T = TypeVar("T")

_BEAT_SECONDS = 0.25
_BATCH = 12
_OPEN_ROWS = 100_000
_FILES_PER_SHARD = 2
_OTHER_FILES = 40


@dataclass(eq=False)
class _Owned:
    """A shard's progress in this worker."""

    number: int
    count: int
    shard: OpenShard
    pending: int = 0
    saved: int = 0
    counted: bool = False
    unconfirmed: bool = False
    drained: asyncio.Event = field(default_factory=asyncio.Event)


def _most_open_shards(rows_per_shard: int) -> int:
    """Enough to keep the network busy past stragglers; few enough for memory and the open-file limit."""
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    by_files = 64 if files == resource.RLIM_INFINITY else files // 32
    return max(2, min(max(4, _OPEN_ROWS // rows_per_shard), 64, by_files))


class Worker:
    def __init__(self, brief: Brief, slots: Slots, send: Callable[[object], None]) -> None:
        self._brief, self._send = brief, send
        self._loop = asyncio.get_running_loop()
        self._folder = Folder(brief.url, brief.storage)
        self._most_open = _most_open_shards(brief.job.setting("number_sample_per_shard"))
        self._fetcher: Fetcher[tuple[_Owned, Row]] = Fetcher(
            brief.fetch,
            deliver=self._fetched,
            notify=lambda text: send(Notice(text)),
            wants_more=self._ask_for_shard,
            shared_dir=machine_folder() / f"{self._folder.identity}.limits",
            reserved_files=_OTHER_FILES + _FILES_PER_SHARD * self._most_open,
        )
        self._fetcher.add_witnesses(brief.hints, live=False)
        self._decoders = Decoders(Processor(brief.images, brief.hashes), slots, self._decoded)
        # Apart, so that a slow upload never delays the next shard's first request.
        self._opening = ThreadPoolExecutor(1, "open")
        self._sealing = ThreadPoolExecutor(1 if self._folder.root else 3, "seal")
        self._owned: dict[int, _Owned] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._spooled: deque[tuple[_Owned, int, int, bool]] = deque()
        self._asked = True
        self._witnesses: tuple[str, ...] = ()
        self._rows = self._saved = self._bytes = 0
        self._fault: asyncio.Future[None] = self._loop.create_future()

    async def run(self) -> None:
        """Serves until the process is ended. Raises a fault of the run."""
        self._spawn(self._fetcher.run())
        self._spawn(self._keep_beating())
        await self._fault

    def receive(self, message: object) -> None:
        match message:
            case Assignment():
                self._spawn(self._own(message))
            case UseThreads(count):
                self._decoders.use_threads(count)
            case Witnesses(urls):
                self._fetcher.add_witnesses(urls, live=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)

    def _fail(self, error: BaseException) -> None:
        if not self._fault.done():
            self._fault.set_exception(error)

    async def _keep_beating(self) -> None:
        while True:
            self._collect()
            self._beat()
            self._ask_for_shard()
            await asyncio.sleep(_BEAT_SECONDS)

    def _beat(self) -> None:
        progress = {
            each.number: (each.count - each.pending, each.saved) for each in self._owned.values() if each.counted
        }
        self._send(Beat(self._rows, self._saved, self._bytes, progress))
        self._rows = self._saved = self._bytes = 0
        if len(witnesses := self._fetcher.witnesses) > len(self._witnesses):
            self._witnesses = witnesses
            self._send(Witnesses(witnesses))

    def _ask_for_shard(self) -> None:
        if not self._asked and len(self._owned) < self._most_open and (self._fetcher.hungry or not self._owned):
            self._asked = True
            self._send(WantsShard())

    async def _in_thread(self, pool: ThreadPoolExecutor, call: Callable[[], T]) -> T:
        with storage_errors(self._folder.name):
            return await self._loop.run_in_executor(pool, call)

    async def _own(self, assignment: Assignment) -> None:
        task = assignment.task
        owned = self._owned[task.number] = _Owned(
            task.number, task.count, OpenShard(self._folder, self._brief.job, task)
        )
        message: ShardResult | ShardError
        try:
            message = await self._complete(owned, assignment)
        except Img2ShardsError:
            raise
        except Exception as error:
            traceback.print_exc()
            message = ShardError(task.number, f"{type(error).__name__}: {error}")
        finally:
            owned.shard.close()
        del self._owned[task.number]
        self._beat()
        self._send(message)
        self._ask_for_shard()

    async def _complete(self, owned: _Owned, assignment: Assignment) -> ShardResult:
        shard = owned.shard
        try:
            step = await self._in_thread(self._opening, shard.advance)
        finally:
            self._asked = False
        while not isinstance(step, ShardResult):
            self._fetcher.add_witnesses(shard.saved_urls(3), live=False)
            owned.pending, owned.saved, owned.counted = len(step), shard.saved_count(), True
            owned.drained.clear()
            for row in step:
                if row.index in assignment.convicted:
                    self._fetched((owned, row), assignment.convicted[row.index])
                    continue
                if row.index in assignment.suspects:
                    self._decoders.suspects.add((owned.number, row.index))
                self._fetcher.submit(self._anchored(row.url), (owned, row))
            step = []
            self._ask_for_shard()
            await owned.drained.wait()
            if owned.unconfirmed and self._fetcher.has_reply:
                owned.unconfirmed = False
                shard.forget_unconfirmed()
            step = await self._in_thread(self._sealing, shard.advance)
        return step

    def _anchored(self, url: str) -> str:
        """A relative path means the same in a retry from another directory, and on another node."""
        base = self._brief.job.base_directory
        return os.path.join(base, url) if base and local_path(url) == url else url

    def _fetched(self, ticket: tuple[_Owned, Row], result: bytes | Failure) -> None:
        owned, row = ticket
        if isinstance(result, Failure):
            owned.unconfirmed |= result.unconfirmed
            with storage_errors(self._folder.name):
                owned.shard.record(row.index, result)
            self._settled(owned, row.index, saved=False)
        else:
            self._decoders.submit(Body(owned.number, row, result))

    def _decoded(self, body: Body, outcome: Outcome | MemoryError) -> None:
        """Runs on a decoder's thread."""
        if isinstance(outcome, MemoryError):
            key = self._brief.job.naming.key(body.shard, body.row.index)
            text = f"Out of memory on the image of row {key}. Allow more, or lower --processes_count or --max_pixels."
            self._loop.call_soon_threadsafe(self._fail, TemporaryError(text))
            return
        owned = self._owned[body.shard]
        try:
            owned.shard.record(body.row.index, outcome)
        except OSError as error:
            self._loop.call_soon_threadsafe(self._fail, error)
            return
        self._spooled.append((owned, body.row.index, len(body.data), isinstance(outcome, Sample)))
        # With work queued, the loop is woken once for several images: each wake-up costs hand-offs of the GIL.
        if len(self._spooled) >= _BATCH or self._decoders.queued < 2 * _BATCH:
            self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        while self._spooled:
            owned, index, size, saved = self._spooled.popleft()
            self._bytes += size
            self._fetcher.release(size)
            self._settled(owned, index, saved=saved)

    def _settled(self, owned: _Owned, index: int, *, saved: bool) -> None:
        self._decoders.suspects.discard((owned.number, index))
        self._rows += 1
        self._saved += saved
        owned.saved += saved
        owned.pending -= 1
        if owned.pending == 0:
            owned.drained.set()
