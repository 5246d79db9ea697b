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

from img2shards.downloader.worker.crashes import crash_failures
from img2shards.downloader.worker.decoders import Body, Decoders, Processor
from img2shards.downloader.worker.work import DownloadWork
from img2shards.errors import Img2ShardsError
from img2shards.execution.child import HEARTBEAT_SECONDS, Parent
from img2shards.execution.function import run_fault
from img2shards.execution.messages import Assignment, Broadcast, CoreShare, Done, Notice, ShardError, WantsShard
from img2shards.fetch.fetcher import Fetcher
from img2shards.fetch.local import local_path
from img2shards.records import Failure, Outcome, Row, Sample
from img2shards.storage.disk import storage_errors
from img2shards.store.folder import Folder, machine_folder
from img2shards.store.shard.open_shard import OpenShard, ShardResult, ShardTask

T = TypeVar("T")

_ANSWERED_URLS = "answered URLs"
_BATCH = 12
_OPEN_ROWS = 100_000
_FILES_PER_SHARD = 2
_OTHER_FILES = 40


@dataclass(eq=False)
class _ShardProgress:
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


class DownloadWorker:
    def __init__(self, work: DownloadWork, parent: Parent) -> None:
        self._work, self._parent = work, parent
        self._loop = asyncio.get_running_loop()
        self._folder = Folder(work.url, work.storage)
        self._most_open = _most_open_shards(work.job.setting("number_sample_per_shard"))
        self._fetcher: Fetcher[tuple[_ShardProgress, Row]] = Fetcher(
            work.fetch,
            deliver=self._fetched,
            notify=lambda text: parent.send(Notice(text)),
            wants_more=self._ask_for_shard,
            shared_dir=machine_folder() / f"{self._folder.identity}.limits",
            reserved_files=_OTHER_FILES + _FILES_PER_SHARD * self._most_open,
        )
        self._fetcher.add_witnesses(work.saved_urls, live=False)
        self._decoders = Decoders(Processor(work.images, work.hashes), parent, self._decoded)
        # Apart, so that a slow upload never delays the next shard's first request.
        self._opening = ThreadPoolExecutor(1, "open")
        self._sealing = ThreadPoolExecutor(1 if self._folder.root else 3, "seal")
        self._owned: dict[int, _ShardProgress] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._spooled: deque[tuple[_ShardProgress, int, int, bool]] = deque()
        self._asked = True
        self._answered_urls: tuple[str, ...] = ()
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
            case CoreShare(cores):
                self._decoders.use_threads(cores)
            case Broadcast(topic, urls) if topic == _ANSWERED_URLS:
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
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _beat(self) -> None:
        progress = {
            each.number: (each.count - each.pending, each.saved) for each in self._owned.values() if each.counted
        }
        self._parent.heartbeat({"rows": self._rows, "saved": self._saved, "bytes": self._bytes}, progress)
        self._rows = self._saved = self._bytes = 0
        if len(urls := self._fetcher.witnesses) > len(self._answered_urls):
            self._answered_urls = urls
            self._parent.send(Broadcast(_ANSWERED_URLS, urls))

    def _ask_for_shard(self) -> None:
        if not self._asked and len(self._owned) < self._most_open and (self._fetcher.hungry or not self._owned):
            self._asked = True
            self._parent.send(WantsShard())

    async def _in_thread(self, pool: ThreadPoolExecutor, call: Callable[[], T]) -> T:
        with storage_errors(self._folder.name):
            return await self._loop.run_in_executor(pool, call)

    async def _own(self, assignment: Assignment) -> None:
        task: ShardTask = assignment.task.payload
        owned = self._owned[task.number] = _ShardProgress(
            task.number, task.count, OpenShard(self._folder, self._work.job, task)
        )
        message: Done | ShardError
        try:
            message = Done(task.number, await self._complete(owned, assignment))
        except Img2ShardsError:
            raise
        except Exception as error:  # A bug, which --max_shard_retry gives another chance.
            traceback.print_exc()
            message = ShardError(task.number, f"{type(error).__name__}: {error}")
        finally:
            owned.shard.close()
        self._beat()
        del self._owned[task.number]
        self._parent.send(message)
        self._ask_for_shard()

    async def _complete(self, owned: _ShardProgress, assignment: Assignment) -> ShardResult:
        shard, given_up = owned.shard, crash_failures(assignment.crashes)
        crashed = {row for crash in assignment.crashes for row in crash.rows}
        try:
            step = await self._in_thread(self._opening, shard.advance)
        finally:
            self._asked = False
        while not isinstance(step, ShardResult):
            self._fetcher.add_witnesses(shard.saved_urls(3), live=False)
            owned.pending, owned.saved, owned.counted = len(step), shard.saved_count(), True
            owned.drained.clear()
            for row in step:
                if row.index in given_up:
                    self._fetched((owned, row), given_up[row.index])
                    continue
                if row.index in crashed:
                    self._decoders.crashed_rows.add((owned.number, row.index))
                self._fetcher.submit(self._absolute(row.url), (owned, row))
            step = []
            self._ask_for_shard()
            await owned.drained.wait()
            if owned.unconfirmed and self._fetcher.has_reply:
                owned.unconfirmed = False
                shard.forget_unconfirmed()
            step = await self._in_thread(self._sealing, shard.advance)
        return step

    def _absolute(self, url: str) -> str:
        """A relative path means the same in a retry from another directory, and on another node."""
        base = self._work.job.base_directory
        return os.path.join(base, url) if base and local_path(url) == url else url

    def _fetched(self, ticket: tuple[_ShardProgress, Row], result: bytes | Failure) -> None:
        owned, row = ticket
        if isinstance(result, Failure):
            owned.unconfirmed |= result.unconfirmed
            with storage_errors(self._folder.name):
                owned.shard.record(row.index, result)
            self._settled(owned, row.index, saved=False)
        else:
            self._decoders.submit(Body(owned.number, row, result))

    def _decoded(self, body: Body, outcome: Outcome | Exception) -> None:
        """Runs on a decoder's thread."""
        if isinstance(outcome, Exception):
            subject = f"the image of row {self._work.job.naming.key(body.shard, body.row.index)}"
            self._loop.call_soon_threadsafe(
                self._fail, run_fault(outcome, subject, "--processes_count or --max_pixels")
            )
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

    def _settled(self, owned: _ShardProgress, index: int, *, saved: bool) -> None:
        self._decoders.crashed_rows.discard((owned.number, index))
        self._rows += 1
        self._saved += saved
        owned.saved += saved
        owned.pending -= 1
        if owned.pending == 0:
            owned.drained.set()
