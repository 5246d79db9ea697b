"""Turn URLs into bodies or failures, by running the scheduler on an event loop."""

import asyncio
import contextlib
import math
import random
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial
from pathlib import Path
from time import monotonic, thread_time
from typing import Any, Generic, TypeVar

from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.caps import Caps
from img2shards.fetch.request import Requester, Route
from img2shards.fetch.resources import Bottleneck, Descriptors, MemoryBudget
from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.records import Attempt, QueuedRow, Rules, Wait
from img2shards.fetch.scheduling.scheduler import Scheduler
from img2shards.fetch.shared_state import SharedState
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure

T = TypeVar("T")

_TICK, _LONGEST_TICK = 0.1, 0.3
"""If a tick takes longer, this process stood still."""
_BUSY_LOOP = 0.7
"""An event loop that works, or waits for a core, for this share of the time is limited by the CPU."""


class Fetcher(Generic[T]):
    """Make it on an event loop and `run` it. Everything is called on that loop, and so are the callbacks."""

    def __init__(
        self,
        options: FetchOptions,
        *,
        deliver: Callable[[T, Body | Failure], None],
        notify: Callable[[str], None],
        wants_more: Callable[[], None],
        check_start: Callable[[T, bytes], Failure | bool] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        shared_dir: Path | None = None,
        spill_dir: Path | None = None,
        rests_file: Path | None = None,
        workers: int = 1,
        reserved_files: int = 48,
    ) -> None:
        """`workers` run on this machine, and meet in `shared_dir`. `check_start` is a `StartCheck` with a ticket."""
        self._options, self._deliver, self._wants_more, self._check_start = options, deliver, wants_more, check_start
        self._loop = asyncio.get_running_loop()
        self._budget = MemoryBudget.of(options.max_memory, workers)
        self.bodies = BodyStore(self._budget.bodies, spill_dir, workers)
        self._shared = SharedState(shared_dir, rests_file)
        self._caps = caps = Caps(options, self._shared)
        self._descriptors = Descriptors(reserved_files, options.outage_patience)
        self._requester = Requester(options, self.bodies, caps, self._descriptors, storage_options)
        self.notify, self.forget_connections = notify, self._requester.reset
        patience = options.outage_patience
        rules = Rules(
            options.timeout, options.attempt_seconds, options.retries, patience, options.thread_count, workers
        )
        self._scheduler = Scheduler(rules, self, self._shared, random.Random())
        self._scheduler.judge.waited_for = self._shared.waited_for(longer_than=patience)
        self.outage = self._scheduler.outage
        self._tasks: set[asyncio.Task[None]] = set()
        self._fault: asyncio.Future[BaseException] = self._loop.create_future()
        self._timer_due = math.inf
        self._woken, self._was_hungry = False, True
        self._loop_busy = 0.0

    def submit(self, url: str, ticket: T, *, is_inquiry: bool = False) -> None:
        """Exactly one `deliver(ticket, ...)` follows, never from inside this call."""
        self._scheduler.queue.add(url, ticket, is_inquiry=is_inquiry)
        self._was_hungry = False
        self._wake()

    def refused(self, url: str, ticket: T, failure: Failure) -> None:
        """Say that the body for this URL was its host's way of refusing. One more `deliver` follows."""
        if isinstance(route := self._requester.route(url), Route):
            self._scheduler.stood_in(route.host, failure, monotonic())
        self._loop.call_later(constants.FIRST_BACKOFF, self.submit, url, ticket)

    def release(self, body: Body) -> None:
        """Say that a delivered body has been dealt with."""
        self._scheduler.link.hold(-1, -body.size)
        body.close()
        self._wake()

    def add_saved_urls(self, saved: Iterable[str]) -> None:
        """Take URLs that gave a sample in an earlier run. They can show an outage, or that a host has blocked us."""
        routes = ((self._requester.route(url), url) for url in saved)
        by_host = {route.host: url for route, url in routes if isinstance(route, Route) and route.host}
        self._scheduler.add_served_earlier(by_host)

    @property
    def hungry(self) -> bool:
        """Whether more rows would be used."""
        return self._scheduler.wants_rows(monotonic())

    @property
    def bottleneck(self) -> Bottleneck | None:
        kind, host = ("cpu", "") if self._loop_busy > _BUSY_LOOP else self._scheduler.bottleneck()
        kind = "max_bandwidth" if kind == "link" and self._options.max_bandwidth else kind
        return Bottleneck(kind, host) if kind else None

    @property
    def long_wait(self) -> tuple[str, float] | None:
        """A host and its seconds, if all that is left is to wait for longer than the patience, as it has asked."""
        return self._scheduler.long_wait(monotonic())

    async def run(self) -> None:
        """Serve until cancelled. Raises NetworkError if our own network stays down, and whatever a callback raises."""
        self._spawn(self._keep_ticking())
        try:
            raise await asyncio.shield(self._fault)
        finally:
            self._stop(asyncio.CancelledError())
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            with contextlib.closing(self._shared):
                await self._requester.close()

    # The scheduler's `Driver`

    def route(self, row: QueuedRow) -> str | Failure:
        route = row.route = row.route or self._requester.route(row.url)
        return route if isinstance(route, Failure) else route.host

    def room(self, in_flight: int) -> tuple[int, str]:
        if self.bodies.disk_full:
            return 0, "disk"
        if self._requester.congested:
            return 0, "dns"
        files = self._descriptors.allowed(monotonic()) - self.bodies.files
        return min((files - in_flight, "files"), (self._budget.connections - in_flight, "memory"))

    def start(self, row: QueuedRow, host: str, attempt: Attempt) -> Wait | None:
        if isinstance(place := self._caps.admit(host) if host else None, Wait):
            return place
        self._spawn(self._request(row, attempt, place))
        return None

    def probe(self, url: str) -> None:
        self._spawn(self._probe(url))

    def fail(self, row: QueuedRow, failure: Failure) -> None:
        if not self._fault.done():
            self._deliver(row.ticket, failure)

    # The event loop

    async def _request(self, row: QueuedRow, attempt: Attempt, place: int | None) -> None:
        route, scheduler, is_row = row.route, self._scheduler, row.ticket is not None
        attempt.connected = route.target is None
        check_start = partial(self._check_start, row.ticket) if self._check_start and is_row else None
        result = await self._requester.request(route, attempt, check_start)
        now = monotonic()
        self._caps.give_back(place)
        if attempt.short:
            self._descriptors.ran_short(len(scheduler.in_flight) - 1 + self.bodies.files, now)
            self._requester.reset()
            result = route
        else:
            self._descriptors.sufficed()
        if isinstance(result, Route):
            row.route = result
            scheduler.finished(attempt, None, now, again=True)
        elif isinstance(result, Failure):
            scheduler.finished(attempt, result, now)
        else:
            if route.host and not attempt.status:  # An object store's client shows no status.
                attempt.status, attempt.replied = 200, now
            scheduler.finished(attempt, None, now)
            if is_row and not self._fault.done():
                scheduler.link.hold(1, result.size)
                self._deliver(row.ticket, result)
            else:
                result.close()
        self._wake()

    async def _probe(self, url: str) -> None:
        route, attempt, host = self._requester.route(url), Attempt(monotonic(), probe=True), ""
        if isinstance(route, Route) and not self._scheduler.is_told_to_wait(host := route.host, monotonic()):
            async with self._caps.turn(host):
                attempt.started = attempt.heard = monotonic()
                if isinstance(result := await self._requester.request(route, attempt), Body):
                    result.close()
        self.outage.heard(attempt, host, url, monotonic())

    async def _keep_ticking(self) -> None:
        while True:
            began, worked = monotonic(), thread_time()
            await asyncio.sleep(_TICK)
            took = (now := monotonic()) - began
            self._loop_busy += 0.2 * (max(thread_time() - worked, took - _TICK) / took - self._loop_busy)
            if (lost := max(0, took - _LONGEST_TICK)) > max(1.0, self._options.timeout / 4):
                self._scheduler.judge.our_fault_until = now  # The servers' clocks went on meanwhile.
            self._requester.end_overdue(now, lost)
            self._scheduler.tick(now)
            self._wake()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if error := RuntimeError("A request was cancelled from outside.") if task.cancelled() else task.exception():
            self._stop(error)

    def _stop(self, error: BaseException) -> None:
        if not self._fault.done():
            self._fault.set_result(error)

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._woken = False
        if self._fault.done():
            return
        try:
            now = monotonic()
            if self._scheduler.start_rows(now):
                self._wake()
            if (due := self._scheduler.next_wakeup(now)) < min(now + _TICK, self._timer_due):
                self._timer_due = due
                self._loop.call_later(max(due - now, 0.001), self._ring)
            if not self._was_hungry and self._scheduler.wants_rows(now):
                self._was_hungry = True
                self._wants_more()
        except Exception as error:  # It would otherwise only be logged, and the run would stand still.
            self._stop(error)

    def _ring(self) -> None:
        self._timer_due = math.inf
        self._wake()
