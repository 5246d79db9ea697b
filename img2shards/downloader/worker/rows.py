"""Take the rows of a worker's shards from their requests, through the decoders, to the spool."""

import asyncio
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from img2shards.downloader.worker.decoders import Decoded, Decoders, FetchedImage, Processor
from img2shards.downloader.worker.fallback import next_step
from img2shards.downloader.worker.stand_ins.known import KnownStandIns, needs_another_try
from img2shards.downloader.worker.stand_ins.look_alikes import Reply, Tries
from img2shards.downloader.worker.stand_ins.search import StandInSearch
from img2shards.downloader.worker.work import WorkerSettings
from img2shards.errors import Img2ShardsError
from img2shards.execution.child import Parent
from img2shards.execution.function import run_fault
from img2shards.execution.messages import Notice
from img2shards.fetch.body import Body
from img2shards.fetch.fetcher import Fetcher
from img2shards.fetch.local import local_path
from img2shards.fetch.urls import HTML_AMPERSAND
from img2shards.folder.folder import Folder
from img2shards.folder.shard.open_shard import OpenShard
from img2shards.folder.stand_ins import host_of
from img2shards.images.decoding.signatures import identify
from img2shards.images.identity import picture_id
from img2shards.images.rejection import Rejection
from img2shards.reasons import BUSY
from img2shards.records import Failure, Outcome, Row, Sample
from img2shards.storage.disk import storage_errors

T = TypeVar("T")

_BATCH = 12
_INQUIRY_SECONDS, _INQUIRY_TRIES = 60.0, 3


@dataclass(eq=False)
class ShardProgress:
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
    tries: defaultdict[str, Tries] = field(default_factory=lambda: defaultdict(Tries))
    """By URL, while it is asked for at a host that has a stand-in."""
    inquiries: list[asyncio.Task[None]] = field(default_factory=list)
    """Into pictures that repeat. The shard is not sealed before they end."""


_Ticket = tuple[ShardProgress | asyncio.Future[Body | Failure], str]
"""Who waits for a URL: a shard's rows, or an inquiry."""


class RowFlow:
    """`shards` has the worker's open shards by number. `changed` is called whenever more rows may be wanted."""

    def __init__(
        self,
        work: WorkerSettings,
        parent: Parent,
        folder: Folder,
        process: Processor,
        shards: Mapping[int, ShardProgress],
        changed: Callable[[], None],
        reserved_files: int,
    ) -> None:
        self._work, self._folder, self._process, self._shards = work, folder, process, shards
        self._loop = asyncio.get_running_loop()
        self.stand_ins = KnownStandIns(folder, notify := lambda text: parent.send(Notice(text)), self._make_sketch)
        self._search = StandInSearch(self.stand_ins, self._inquire)
        self.fetcher: Fetcher[_Ticket] = Fetcher(
            work.fetch,
            deliver=self._fetched,
            notify=notify,
            changed=changed,
            check_start=self._check_start,
            check_reply=self._check_reply,
            storage_options=work.storage.storage_options,
            shared_dir=folder.shared_by_workers,
            spill_dir=folder.spools,
            rests_file=folder.work / "rests",
            workers=parent.machine_workers,
            reserved_files=reserved_files,
        )
        self.decoders = Decoders(process, parent, self._decoded)
        self.counts, self.writing_seconds = Counter[str](), 0.0
        """Since the worker's last beat."""
        self.fault: asyncio.Future[None] = self._loop.create_future()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._spooled: deque[tuple[FetchedImage, str, Outcome, list[Row | Outcome]]] = deque()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run it as a task, whose exception is a fault of the run."""

        def ended(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._stop(error)

        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    def _stop(self, error: BaseException) -> None:
        if not self.fault.done():
            self.fault.set_exception(error)

    def request(self, owned: ShardProgress, row: Row) -> None:
        """Rows of a shard that name the same URL share one request."""
        if sharing := owned.requested.get(row.url):
            sharing.append(row)
        else:
            owned.requested[row.url] = [row]
            self.fetcher.submit(self._absolute(row.url), (owned, row.url))

    def _absolute(self, url: str) -> str:
        """A relative path means the same in a retry from another directory, and on another node."""
        base = self._work.job.base_directory
        return os.path.join(base, url) if base and local_path(url) == url else url

    def _check_start(self, ticket: _Ticket, start: bytes) -> Failure | bool:
        waiting, url = ticket
        return isinstance(waiting, asyncio.Future) or self._process.check_start(waiting.requested[url], start)

    async def _check_reply(self, ticket: _Ticket | None, url: str, target: str, body: Body | None) -> Failure | None:
        try:
            # The fetcher has another spelling of such a URL, so it must hear of an error page.
            if body and HTML_AMPERSAND.search(url):
                identify(body.read())
        except Rejection as rejection:
            return Failure(rejection.reason, rejection.message)
        if not self.stand_ins.any_at(url):
            return None
        match ticket:
            case (ShardProgress() as owned, listed):
                return await self.stand_ins.failure_for(url, target, body, owned.tries[listed])
        # The trial of a resting host has no ticket, and is judged like a row's first try.
        return await self.stand_ins.failure_for(url, target, body, None if ticket else Tries())

    def _fetched(self, ticket: _Ticket, result: Body | Failure) -> None:
        owned, url = ticket
        if isinstance(owned, asyncio.Future):
            owned.set_result(result)
            return
        if tries := owned.tries.get(url):
            if needs_another_try(tries, result):
                self.spawn(self._try_again(ticket, tries))
                return
            del owned.tries[url]
            if tries.look_alikes and isinstance(result, Body):
                owned.shard.note_checked(row.index for row in owned.requested[url])
            if tries.was_missing:
                picture = picture_id(result.read()) if isinstance(result, Body) else ""
                owned.inquiries.append(self.spawn(self.stand_ins.note_second_try(url, picture)))
        if isinstance(result, Failure):
            self.fail(owned, owned.requested.pop(url), result)
        else:
            self.decoders.submit(FetchedImage.for_rows(owned.number, result, owned.requested.pop(url)))

    async def _try_again(self, ticket: _Ticket, tries: Tries) -> None:
        await self._search.wait_for_next_try(ticket[1], tries)
        self.fetcher.submit(ticket[1], ticket, first=True)

    async def _inquire(self, url: str) -> Reply:
        async def read() -> Reply:
            for _ in range(_INQUIRY_TRIES):  # The scheduler tries again only where it is told that the host is busy.
                self.fetcher.submit(url, (result := self._loop.create_future(), url), first=True, is_inquiry=True)
                if not isinstance(body := await result, Failure) or not body.transient or body.reason in BUSY:
                    break
            if isinstance(body, Failure):
                return Reply(url)
            reply = Reply(url, picture_id(body.read()), body.size, await self._make_sketch(url, body))
            self.fetcher.release(body)
            return reply

        # A reply that comes too late must still be released.
        await asyncio.wait([task := self.spawn(read())], timeout=_INQUIRY_SECONDS)
        return task.result() if task.done() else Reply(url)

    async def _make_sketch(self, url: str, body: Body) -> str:
        """If the image crashes or stalls its decoder, that counts against a row that waits for it, if one does."""
        rows = ((number, row.index) for number, each in self._shards.items() for row in each.requested.get(url, ()))
        row, work = next(rows, None), partial(self._process, Row(0, url), body.read())
        turn = asyncio.wrap_future(self.decoders.call(*row, work)) if row else asyncio.to_thread(work)
        if isinstance(outcome := await turn, Exception):
            raise run_fault(outcome, f"an image of {host_of(url)}", "--processes_count or --max_pixels")
        return outcome.picture.sketch if isinstance(outcome, Sample) else ""

    def fail(self, owned: ShardProgress, rows: list[Row], failure: Failure) -> None:
        with storage_errors(self._folder.name):
            self._proceed(owned, rows, self._record(owned, rows, failure))

    def _decoded(self, fetched: FetchedImage, decoded: Decoded | Exception) -> None:
        """Runs on a decoder's thread."""
        began = time.monotonic()
        if isinstance(decoded, Exception):
            subject = f"the image of row {self._work.job.naming.key(fetched.shard, fetched.rows[0].index)}"
            self._loop.call_soon_threadsafe(
                self._stop, run_fault(decoded, subject, "--processes_count or --max_pixels")
            )
            return
        outcome, picture = decoded
        download_id = picture if self._work.job.boxes_column else None
        if isinstance(outcome, Sample) and (fetched.body.hosts or download_id):
            outcome = replace(outcome, redirects=fetched.body.hosts, download_id=download_id)
        try:
            steps = self._record(self._shards[fetched.shard], fetched.rows, outcome)
        except (OSError, Img2ShardsError) as error:
            self._loop.call_soon_threadsafe(self._stop, error)
            return
        self.writing_seconds += (time.monotonic() - began) / self.decoders.threads
        self._spooled.append((fetched, picture, outcome, steps))
        # With work queued, the loop is woken once for several images: each wake-up costs hand-offs of the GIL.
        if len(self._spooled) >= _BATCH or self.decoders.queued < 2 * _BATCH:
            self._loop.call_soon_threadsafe(self.collect)

    def _record(self, owned: ShardProgress, rows: list[Row], outcome: Outcome) -> list[Row | Outcome]:
        """Spool each row's outcome, unless it has a fallback URL to try. Any thread may call this."""
        steps = [next_step(row, outcome) for row in rows]
        for row, step in zip(rows, steps, strict=True):
            if not isinstance(step, Row):
                owned.shard.record(row.index, step)
        return steps

    def collect(self) -> None:
        while self._spooled:
            fetched, picture, outcome, steps = self._spooled.popleft()
            owned = self._shards[fetched.shard]
            if inquiry := self._search.note(fetched.rows[0].url, picture, fetched.body.size, outcome):
                owned.inquiries.append(self.spawn(inquiry))
            if fetched.later:
                self.decoders.submit(fetched._replace(rows=fetched.later.pop()))
            else:
                self.counts["bytes"] += fetched.body.size
                self.fetcher.release(fetched.body)
            self._proceed(owned, fetched.rows, steps)

    def _proceed(self, owned: ShardProgress, rows: list[Row], steps: list[Row | Outcome]) -> None:
        for row, step in zip(rows, steps, strict=True):
            if isinstance(step, Row):
                self.request(owned, step)
            else:
                self._settled(owned, row.index, step)

    def _settled(self, owned: ShardProgress, index: int, outcome: Outcome) -> None:
        saved = isinstance(outcome, Sample)
        owned.unconfirmed |= isinstance(outcome, Failure) and outcome.unconfirmed
        self.decoders.crashed_rows.discard((owned.number, index))
        self.counts["rows"] += 1
        self.counts[outcome.reason if isinstance(outcome, Failure) else "saved"] += 1
        owned.saved += saved
        owned.pending -= 1
        if owned.pending == 0:
            owned.drained.set()
