"""A worker's event loop: it owns shards from salvage to marker, and opens the next while stragglers finish."""

import asyncio
import os
import random
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from img2shards.downloader.host_sample import read_sample
from img2shards.downloader.worker.bottleneck import find_bottleneck
from img2shards.downloader.worker.decoders import Decoders, FetchedImage, Processor, crash_failures
from img2shards.downloader.worker.fallback import next_step
from img2shards.downloader.worker.inquiries import Inquiries
from img2shards.downloader.worker.stand_ins import MISSING, KnownStandIns
from img2shards.downloader.worker.work import WorkerSettings, WorkerStatus
from img2shards.errors import Img2ShardsError
from img2shards.execution.child import HEARTBEAT_SECONDS, Parent
from img2shards.execution.function import run_fault
from img2shards.execution.messages import Assignment, CoreShare, Done, Notice, ShardError, WantsShard
from img2shards.fetch.body import Body
from img2shards.fetch.fetcher import Fetcher
from img2shards.fetch.local import local_path
from img2shards.fetch.urls import HTML_AMPERSAND
from img2shards.folder.folder import Folder
from img2shards.folder.shard.open_shard import OpenShard, ShardResult, ShardTask
from img2shards.images.decoding.signatures import identify
from img2shards.images.identity import picture_id
from img2shards.images.rejection import Rejection
from img2shards.machine import MemoryBudget, raise_file_limit
from img2shards.records import Failure, Outcome, Row, Sample
from img2shards.storage.disk import storage_errors

T = TypeVar("T")

_BATCH = 12
_BYTES_PER_ROW = 800
"""What a waiting row takes besides its columns."""
_FILES_PER_SHARD = 2
_OTHER_FILES = 40
_MOST_SHARDS = 512
_SEALS_BEHIND = 2
_SAMPLE_POLL_SECONDS = 0.25
_PROBE_SECONDS = 60.0


@dataclass(eq=False)
class _ShardProgress:
    """A shard's progress in this worker."""

    number: int
    count: int
    size: int
    shard: OpenShard
    pending: int = 0
    saved: int = 0
    counted: bool = False
    unconfirmed: bool = False
    requested: dict[str, list[Row]] = field(default_factory=dict)
    """The rows that wait for each URL."""
    drained: asyncio.Event = field(default_factory=asyncio.Event)
    missing: set[str] = field(default_factory=set)
    """The URLs that have given the stand-in for a missing image. Each is asked for once more."""
    inquiries: list[asyncio.Task[None]] = field(default_factory=list)
    """Into pictures that repeat. The shard is not sealed before they end."""


_Ticket = tuple[_ShardProgress | asyncio.Future[str], str]
"""Who waits for a URL: a shard's rows, or an inquiry."""


def _picture_in(result: Body | Failure) -> str:
    return picture_id(result.read()) if isinstance(result, Body) else ""


class DownloadWorker:
    def __init__(self, work: WorkerSettings, parent: Parent) -> None:
        self._work, self._parent = work, parent
        self._loop = asyncio.get_running_loop()
        self._folder = Folder(work.url, work.storage)
        self._budget = MemoryBudget.of(work.fetch.max_memory, parent.machine_workers)
        self._most_open = max(2, min(_MOST_SHARDS, raise_file_limit() // 32))
        self._process = process = Processor(work.images, work.hashes, self._budget.pixels)
        self._stand_ins = KnownStandIns(self._folder, notify := lambda text: parent.send(Notice(text)))
        self._inquiries = Inquiries(self._stand_ins, self._probe)
        self._fetcher: Fetcher[_Ticket] = Fetcher(
            work.fetch,
            deliver=self._fetched,
            notify=notify,
            changed=self._ask_for_shard,
            check_start=self._check_start,
            check_reply=self._check_reply,
            storage_options=work.storage.storage_options,
            shared_dir=self._folder.shared_by_workers,
            spill_dir=self._folder.spools,
            rests_file=self._folder.work / "rests",
            workers=parent.machine_workers,
            reserved_files=_OTHER_FILES + _FILES_PER_SHARD * self._most_open,
        )
        self._fetcher.add_saved_urls(work.saved_urls)
        self._decoders = Decoders(process, parent, self._decoded)
        self._reuser = None
        if work.reuse:
            from img2shards.downloader.worker.reuse import Reuser

            self._reuser = Reuser(work.reuse, work, process, self._decoders)
        # Apart, so that a slow upload never delays the next shard's first request.
        self._opening = ThreadPoolExecutor(1, "open")
        self._sealing = ThreadPoolExecutor(1 if self._folder.root else 3, "seal")
        self._owned: dict[int, _ShardProgress] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._spooled: deque[tuple[FetchedImage, str, Outcome, list[Row | Outcome]]] = deque()
        self._asked = True
        self._writing_seconds, self._beaten_at = 0.0, time.monotonic()
        self._counts, self._cpu_seconds = Counter[str](), time.process_time()
        self._fault: asyncio.Future[None] = self._loop.create_future()

    async def run(self) -> None:
        """Serves until the process is ended. Raises a fault of the run."""
        self._spawn(self._fetcher.run())
        self._spawn(self._keep_beating())
        if self._work.host_sample:
            self._spawn(self._supply_host_sample(self._work.host_sample))
        await self._fault

    def receive(self, message: object) -> None:
        match message:
            case Assignment():
                self._spawn(self._own(message))
            case CoreShare(cores):
                self._decoders.use_threads(cores)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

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
        counts, self._counts = self._counts, Counter()
        counts.update(self._reuser.new_counts() if self._reuser else ())
        # Any count tells the supervisor that this worker gets somewhere, so time alone must not make one.
        if counts:
            before, self._cpu_seconds = self._cpu_seconds, time.process_time()
            counts["cpu_microseconds"] = round(1e6 * (self._cpu_seconds - before))
        self._parent.heartbeat(counts, progress, self._status())

    def _status(self) -> WorkerStatus:
        fetcher, now = self._fetcher, time.monotonic()
        writing, self._writing_seconds, self._beaten_at = self._writing_seconds / (now - self._beaten_at), 0.0, now
        if not self._sealing_count() and (long_wait := fetcher.long_wait):
            return WorkerStatus(True, "host", *long_wait)
        has_cap = bool(self._work.fetch.max_bandwidth)
        kind, host = find_bottleneck(fetcher, is_writing=writing > 0.5, has_bandwidth_cap=has_cap)
        if fetcher.hungry and self._seals_behind():
            kind, host = "disk", ""
        return WorkerStatus(bool(self._owned), kind, host, wants_host_sample=fetcher.outage.wants_sample)

    def _sealing_count(self) -> int:
        return sum(each.counted and not each.pending for each in self._owned.values())

    def _seals_behind(self) -> bool:
        return self._sealing_count() > _SEALS_BEHIND + len(self._owned) // 2

    def _ask_for_shard(self) -> None:
        if not self._asked and (not self._owned or (self._fetcher.hungry and self._has_room_for_shard())):
            self._asked = True
            self._parent.send(WantsShard())

    def _has_room_for_shard(self) -> bool:
        """Rows that wait for a host hold nothing up until they fill their share of the memory."""
        sizes = [each.size for each in self._owned.values()]
        fits = len(sizes) < 2 or sum(sizes) + sizes[-1] <= self._budget.rows
        return fits and len(sizes) < self._most_open and not self._seals_behind()

    async def _supply_host_sample(self, name: str) -> None:
        outage = self._fetcher.outage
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
        owned = self._owned[task.number] = _ShardProgress(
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

    async def _complete(self, owned: _ShardProgress, assignment: Assignment) -> ShardResult:
        shard, given_up = (
            owned.shard,
            crash_failures(assignment.crashes, partial(self._work.job.naming.key, owned.number)),
        )
        crashed = {row for crash in assignment.crashes for row in crash.rows}
        reuser, task = self._reuser, assignment.task.payload
        try:
            await self._stand_ins.refresh()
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
                    self._failed(owned, [row], failure)
                    continue
                if row.index in crashed:
                    self._decoders.crashed_rows.add((owned.number, row.index))
                self._request(owned, row)
            step = []
            self._ask_for_shard()
            await owned.drained.wait()
            await asyncio.gather(*owned.inquiries)
            if owned.unconfirmed and self._fetcher.outage.has_reply:
                owned.unconfirmed = False
                shard.forget_unconfirmed()
            if not isinstance(step := await self._in_thread(self._sealing, shard.advance), ShardResult):
                await self._stand_ins.refresh()
        return step

    def _request(self, owned: _ShardProgress, row: Row) -> None:
        """Rows of a shard that name the same URL share one request."""
        if sharing := owned.requested.get(row.url):
            sharing.append(row)
        else:
            owned.requested[row.url] = [row]
            self._fetcher.submit(self._absolute(row.url), (owned, row.url))

    def _absolute(self, url: str) -> str:
        """A relative path means the same in a retry from another directory, and on another node."""
        base = self._work.job.base_directory
        return os.path.join(base, url) if base and local_path(url) == url else url

    def _check_start(self, ticket: _Ticket, start: bytes) -> Failure | bool:
        waiting, url = ticket
        return isinstance(waiting, asyncio.Future) or self._process.check_start(waiting.requested[url], start)

    def _check_reply(self, url: str, target: str, body: Body | None) -> Failure | None:
        try:
            # The fetcher has another spelling of such a URL, so it must hear of an error page.
            if body and HTML_AMPERSAND.search(url):
                identify(body.read())
        except Rejection as rejection:
            return Failure(rejection.reason, rejection.message)
        return self._stand_ins.failure_for(url, target, body)

    def _fetched(self, ticket: _Ticket, result: Body | Failure) -> None:
        owned, url = ticket
        if isinstance(owned, asyncio.Future):
            owned.set_result(_picture_in(result))
            if isinstance(result, Body):
                self._fetcher.release(result)
            return
        if result is MISSING and url not in owned.missing:
            owned.missing.add(url)
            self._loop.call_later(random.random(), self._fetcher.submit, url, ticket)  # Not in the same burst.
            return
        if url in owned.missing:
            owned.inquiries.append(self._spawn(self._stand_ins.note_second_try(url, _picture_in(result))))
        if isinstance(result, Failure):
            self._failed(owned, owned.requested.pop(url), result)
        else:
            self._decoders.submit(FetchedImage.for_rows(owned.number, result, owned.requested.pop(url)))

    async def _probe(self, url: str) -> str:
        reply: asyncio.Future[str] = self._loop.create_future()
        self._fetcher.submit(url, (reply, url), is_inquiry=True)
        await asyncio.wait([reply], timeout=_PROBE_SECONDS)
        return reply.result() if reply.done() else ""

    def _failed(self, owned: _ShardProgress, rows: list[Row], failure: Failure) -> None:
        with storage_errors(self._folder.name):
            self._proceed(owned, rows, self._record(owned, rows, failure))

    def _decoded(self, fetched: FetchedImage, outcome: Outcome | Exception) -> None:
        """Runs on a decoder's thread."""
        began = time.monotonic()
        if isinstance(outcome, Exception):
            subject = f"the image of row {self._work.job.naming.key(fetched.shard, fetched.rows[0].index)}"
            self._loop.call_soon_threadsafe(
                self._fail, run_fault(outcome, subject, "--processes_count or --max_pixels")
            )
            return
        try:
            picture = _picture_in(fetched.body)
            download_id = picture if self._work.job.boxes_column else None
            if isinstance(outcome, Sample) and (fetched.body.hosts or download_id):
                outcome = replace(outcome, redirects=fetched.body.hosts, download_id=download_id)
            steps = self._record(self._owned[fetched.shard], fetched.rows, outcome)
        except (OSError, Img2ShardsError) as error:
            self._loop.call_soon_threadsafe(self._fail, error)
            return
        self._writing_seconds += (time.monotonic() - began) / self._decoders.threads
        self._spooled.append((fetched, picture, outcome, steps))
        # With work queued, the loop is woken once for several images: each wake-up costs hand-offs of the GIL.
        if len(self._spooled) >= _BATCH or self._decoders.queued < 2 * _BATCH:
            self._loop.call_soon_threadsafe(self._collect)

    def _record(self, owned: _ShardProgress, rows: list[Row], outcome: Outcome) -> list[Row | Outcome]:
        """Spool each row's outcome, unless it has a fallback URL to try. Any thread may call this."""
        steps = [next_step(row, outcome) for row in rows]
        for row, step in zip(rows, steps, strict=True):
            if not isinstance(step, Row):
                owned.shard.record(row.index, step)
        return steps

    def _collect(self) -> None:
        while self._spooled:
            fetched, picture, outcome, steps = self._spooled.popleft()
            owned = self._owned[fetched.shard]
            if inquiry := self._inquiries.note(fetched.rows[0].url, picture, fetched.body.size, outcome):
                owned.inquiries.append(self._spawn(inquiry))
            if fetched.later:
                self._decoders.submit(fetched._replace(rows=fetched.later.pop()))
            else:
                self._counts["bytes"] += fetched.body.size
                self._fetcher.release(fetched.body)
            self._proceed(owned, fetched.rows, steps)

    def _proceed(self, owned: _ShardProgress, rows: list[Row], steps: list[Row | Outcome]) -> None:
        for row, step in zip(rows, steps, strict=True):
            if isinstance(step, Row):
                self._request(owned, step)
            else:
                self._settled(owned, row.index, step)

    def _settled(self, owned: _ShardProgress, index: int, outcome: Outcome) -> None:
        saved = isinstance(outcome, Sample)
        owned.unconfirmed |= isinstance(outcome, Failure) and outcome.unconfirmed
        self._decoders.crashed_rows.discard((owned.number, index))
        self._counts["rows"] += 1
        self._counts[outcome.reason if isinstance(outcome, Failure) else "saved"] += 1
        owned.saved += saved
        owned.pending -= 1
        if owned.pending == 0:
            owned.drained.set()
