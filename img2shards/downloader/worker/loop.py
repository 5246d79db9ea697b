"""A worker's event loop: it owns shards from salvage to marker, and opens the next while stragglers finish."""

import asyncio
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from img2shards.downloader.host_sample import read_sample
from img2shards.downloader.worker.bottleneck import find_bottleneck
from img2shards.downloader.worker.decoders import Processor, crash_failures
from img2shards.downloader.worker.rows import RowFlow, ShardProgress
from img2shards.downloader.worker.work import WorkerSettings, WorkerStatus
from img2shards.errors import Img2ShardsError
from img2shards.execution.child import HEARTBEAT_SECONDS, Parent
from img2shards.execution.messages import Assignment, CoreShare, Done, ShardError, WantsShard
from img2shards.folder.folder import Folder
from img2shards.folder.shard.open_shard import OpenShard
from img2shards.folder.shard.task import ShardResult, ShardTask
from img2shards.machine import MemoryBudget, raise_file_limit
from img2shards.storage.disk import storage_errors

T = TypeVar("T")

_BYTES_PER_ROW = 800
"""What a waiting row takes besides its columns."""
_FILES_PER_SHARD = 2
_OTHER_FILES = 40
_MOST_SHARDS = 512
_SEALS_BEHIND = 5
"""So many shards may wait to be written, or as many as are being fetched, before no more are opened."""
_SAMPLE_POLL_SECONDS = 0.25


class DownloadWorker:
    def __init__(self, work: WorkerSettings, parent: Parent) -> None:
        self._work, self._parent = work, parent
        self._loop = asyncio.get_running_loop()
        self._folder = Folder(work.url, work.storage)
        self._budget = MemoryBudget.of(work.fetch.max_memory, parent.machine_workers)
        self._most_open = max(2, min(_MOST_SHARDS, raise_file_limit() // 32))
        self._owned: dict[int, ShardProgress] = {}
        process = Processor(work.images, work.hashes, self._budget.pixels)
        reserved_files = _OTHER_FILES + _FILES_PER_SHARD * self._most_open
        self._rows = RowFlow(work, parent, self._folder, process, self._owned, self._ask_for_shard, reserved_files)
        self._fetcher, self._decoders = self._rows.fetcher, self._rows.decoders
        self._fetcher.add_saved_urls(work.saved_urls)
        self._reuser = None
        if work.reuse:
            from img2shards.downloader.worker.reuse import Reuser

            self._reuser = Reuser(work.reuse, work, process, self._decoders)
        # Apart, so that a slow upload never delays the next shard's first request.
        self._opening = ThreadPoolExecutor(1, "open")
        self._sealing = ThreadPoolExecutor(1 if self._folder.root else 3, "seal")
        self._asked = True
        self._beaten_at, self._cpu_seconds = time.monotonic(), time.process_time()

    async def run(self) -> None:
        """Serves until the process is ended. Raises a fault of the run."""
        self._rows.spawn(self._fetcher.run())
        self._rows.spawn(self._keep_beating())
        if self._work.host_sample:
            self._rows.spawn(self._supply_host_sample(self._work.host_sample))
        await self._rows.fault

    def receive(self, message: object) -> None:
        match message:
            case Assignment():
                self._rows.spawn(self._own(message))
            case CoreShare(cores):
                self._decoders.use_threads(cores)

    async def _keep_beating(self) -> None:
        while True:
            self._rows.collect()
            self._beat()
            self._ask_for_shard()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _beat(self) -> None:
        progress = {
            each.number: (each.count - each.pending, each.saved) for each in self._owned.values() if each.counted
        }
        counts, self._rows.counts = self._rows.counts, Counter()
        counts.update(self._reuser.new_counts() if self._reuser else ())
        # Any count tells the supervisor that this worker gets somewhere, so time alone must not make one.
        if counts:
            before, self._cpu_seconds = self._cpu_seconds, time.process_time()
            counts["cpu_microseconds"] = round(1e6 * (self._cpu_seconds - before))
        self._parent.heartbeat(counts, progress, self._status())

    def _status(self) -> WorkerStatus:
        fetcher, now = self._fetcher, time.monotonic()
        writing = self._rows.writing_seconds / (now - self._beaten_at)
        self._rows.writing_seconds, self._beaten_at = 0.0, now
        if not self._sealing_count() and (long_wait := fetcher.scheduler.long_wait(now)):
            return WorkerStatus(True, "host", *long_wait)
        has_cap = bool(self._work.fetch.max_bandwidth)
        kind, host = find_bottleneck(fetcher, is_writing=writing > 0.5, has_bandwidth_cap=has_cap)
        if fetcher.scheduler.wants_rows(now) and self._seals_behind():
            kind, host = "disk", ""
        return WorkerStatus(bool(self._owned), kind, host, wants_host_sample=fetcher.scheduler.outage.wants_sample)

    def _sealing_count(self) -> int:
        return sum(each.counted and not each.pending for each in self._owned.values())

    def _seals_behind(self) -> bool:
        return self._sealing_count() > max(_SEALS_BEHIND, len(self._owned) // 2)

    def _ask_for_shard(self) -> None:
        if not self._asked and (not self._owned or self._can_use_shard()):
            self._asked = True
            self._parent.send(WantsShard())

    def _can_use_shard(self) -> bool:
        """Rows that wait for a host hold nothing up until they fill their share of the memory."""
        if not self._fetcher.scheduler.wants_rows(time.monotonic()):
            return False
        sizes = [each.size for each in self._owned.values()]
        fits = len(sizes) < 2 or sum(sizes) + sizes[-1] <= self._budget.rows
        return fits and len(sizes) < self._most_open and not self._seals_behind()

    async def _supply_host_sample(self, name: str) -> None:
        outage = self._fetcher.scheduler.outage
        outage.sample_complete = False
        while not outage.sample_complete:
            await asyncio.sleep(_SAMPLE_POLL_SECONDS)
            if outage.wants_sample:
                outage.sample, outage.sample_complete = await asyncio.to_thread(read_sample, self._folder, name)

    async def _in_thread(self, pool: ThreadPoolExecutor, call: Callable[[], T]) -> T:
        with storage_errors(self._folder.name):
            return await self._loop.run_in_executor(pool, call)

    async def _own(self, assignment: Assignment) -> None:
        task: ShardTask = assignment.task.payload
        owned = self._owned[task.number] = ShardProgress(
            task.number,
            task.count,
            assignment.task.size + task.count * _BYTES_PER_ROW,
            OpenShard(self._folder, self._work.job, task),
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

    async def _complete(self, owned: ShardProgress, assignment: Assignment) -> ShardResult:
        shard, given_up = (
            owned.shard,
            crash_failures(assignment.crashes, partial(self._work.job.naming.key, owned.number)),
        )
        crashed = {row for crash in assignment.crashes for row in crash.rows}
        reuser, task = self._reuser, assignment.task.payload
        try:
            await self._rows.stand_ins.refresh()
            step = await self._in_thread(
                self._opening, partial(reuser.advance, shard, task, crashed) if reuser else shard.advance
            )
        finally:
            self._asked = False
        while not isinstance(step, ShardResult):
            self._fetcher.add_saved_urls(shard.saved_urls(8))
            owned.pending, owned.saved, owned.counted = len(step), len(shard.saved), True
            owned.drained.clear()
            # Rows with the same URLs would crash the decoder too.
            fatal = {(row.url, row.fallback_urls): given_up[row.index] for row in step if row.index in given_up}
            for row in step:
                if fatal and (failure := fatal.get((row.url, row.fallback_urls))):
                    self._rows.fail(owned, [row], failure)
                    continue
                if row.index in crashed:
                    self._decoders.crashed_rows.add((owned.number, row.index))
                self._rows.request(owned, row)
            step = []
            self._ask_for_shard()
            await owned.drained.wait()
            await asyncio.gather(*owned.inquiries)
            if owned.unconfirmed and self._fetcher.scheduler.outage.has_reply:
                owned.unconfirmed = False
                shard.forget_unconfirmed()
            if not isinstance(step := await self._in_thread(self._sealing, shard.advance), ShardResult):
                await self._rows.stand_ins.refresh()
        return step
