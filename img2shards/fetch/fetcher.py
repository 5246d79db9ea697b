"""Turn URLs into bodies or failures, by running the scheduler on an event loop."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from img2shards.bottlenecks import Bottleneck
from img2shards.fetch import urls
from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.budget import MemoryBudget
from img2shards.fetch.caps import Caps
from img2shards.fetch.clock import TICK, Clock
from img2shards.fetch.descriptors import Descriptors
from img2shards.fetch.requester import Callbacks, Requester
from img2shards.fetch.scheduling.driver import Rules
from img2shards.fetch.scheduling.scheduler import Scheduler
from img2shards.fetch.scheduling.work import KnownUrl, QueuedRow
from img2shards.fetch.shared_state import SharedState
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure

T = TypeVar("T")

_BUSY_LOOP = 0.7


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
        self._options, self._on_outcome, self._wants_more = options, deliver, wants_more
        self._loop, self._clock = asyncio.get_running_loop(), Clock()
        budget = MemoryBudget.of(options.max_memory, workers)
        self.bodies = BodyStore(budget.bodies, spill_dir, workers)
        self._shared = SharedState(shared_dir)
        self._requester = requester = Requester(
            options,
            self._clock,
            self.bodies,
            Caps(options, self._shared),
            Descriptors(reserved_files, options.outage_patience),
            budget.connections,
            Callbacks(self._deliver, notify, self._spawn, self._wake, check_start),
            storage_options,
        )
        rules = Rules(
            options.timeout, options.attempt_seconds, options.retries, options.outage_patience, options.thread_count
        )
        self.scheduler = requester.scheduler = Scheduler(rules, requester, self._shared, random.Random())
        self.outage = self.scheduler.outage
        self._tasks: set[asyncio.Task[None]] = set()
        self._fault: asyncio.Future[BaseException] = self._loop.create_future()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._woken, self._was_hungry = False, True
        self._loop_busy = 0.0

    def submit(self, url: str, ticket: T, *, first: bool = False) -> None:
        """Exactly one `deliver(ticket, ...)` follows, never from inside this call."""
        self.scheduler.add(url, ticket, self._clock.now())
        self._was_hungry = False
        self._wake()

    def refused(self, url: str, ticket: T) -> None:
        """The body for this URL was the host's way of refusing. One more `deliver` follows."""
        self._loop.call_later(0.5, self.submit, url, ticket)

    def release(self, body: Body) -> None:
        """A delivered body has been dealt with."""
        self.scheduler.cpu.remove(body.size)
        body.close()
        self._wake()

    @property
    def hungry(self) -> bool:
        """More rows would be used."""
        return self.scheduler.wants_rows(self._clock.now())

    @property
    def bottleneck(self) -> Bottleneck | None:
        scheduler = self.scheduler
        kind = "cpu" if self._loop_busy > _BUSY_LOOP or scheduler.cpu.pressure >= 0.5 else scheduler.limited_by
        if kind in ("link", "host", None) and scheduler.link.full:
            kind = "max_bandwidth" if self._options.max_bandwidth else "link"
        elif kind == "host" and (host := scheduler.slowest_host()) and host.key:
            capped = self._options.max_per_host and host.can_start(self._clock.now())
            return Bottleneck("max_per_host") if capped else Bottleneck("host", host.key)
        elif kind in ("link", "host", "ramp_up"):
            return None
        kind = kind or ("slow_replies" if scheduler.in_flight else None)
        return Bottleneck(kind) if kind else None

    @property
    def long_wait(self) -> tuple[str, float] | None:
        """A host and its seconds, if all that is left is to wait for longer than the patience, as it has asked."""
        now = self._clock.now()
        host = self.scheduler.waits_in_vain(now)
        return (host.key, host.not_before - now) if host else None

    def add_saved_urls(self, saved: Iterable[str]) -> None:
        """URLs that gave a sample in an earlier run. They can show an outage, or that a host has blocked us."""
        by_host = {target.site.host: KnownUrl(url) for url in saved if (target := urls.parse(url))}
        self.scheduler.add_served_earlier(by_host)

    async def run(self) -> None:
        """Serve until cancelled. Raises NetworkError if our own network stays down, and whatever a callback raises."""
        self._spawn(self._keep_ticking())
        try:
            raise await asyncio.shield(self._fault)
        finally:
            self._fail(asyncio.CancelledError())
            if self._timer:
                self._timer.cancel()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            with contextlib.closing(self._shared):
                await self._requester.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if error := RuntimeError("A request was cancelled from outside.") if task.cancelled() else task.exception():
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self._fault.done():
            self._fault.set_result(error)

    def _deliver(self, row: QueuedRow, outcome: Body | Failure) -> None:
        if isinstance(outcome, Body):
            self.scheduler.cpu.add(outcome.size)
        if not self._fault.done():
            self._on_outcome(row.ticket, outcome)

    async def _keep_ticking(self) -> None:
        requests = self._requester.requests
        while True:
            began, worked = time.monotonic(), time.thread_time()
            await asyncio.sleep(TICK)
            # Time on the CPU, and time spent waiting for one.
            took = time.monotonic() - began
            self._loop_busy += 0.2 * (max(time.thread_time() - worked, took - TICK) / took - self._loop_busy)
            if self._clock.tick() > max(1.0, self._options.timeout / 4):
                # The clock stood still meanwhile, but the servers' clocks did not.
                self.scheduler.blame.stalled_at = self._clock.now()
            requests.sweep()
            await requests.resolver.tick()
            if self.outage.holds_any:
                self.outage.resolver_worked_at = requests.resolver_worked_at(self.outage.answered.values())
            self.scheduler.tick(self._clock.now())
            self._wake()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._woken = False
        if self._fault.done():
            return
        try:
            now = self._clock.now()
            if self.scheduler.start_rows(now):
                self._wake()
            self._set_timer(self.scheduler.next_wakeup(now), now)
            if not self._was_hungry and not self.scheduler.queue.any_ready and self.hungry:
                self._was_hungry = True
                self._wants_more()
        except Exception as error:  # It would otherwise only be logged, and the run would stand still.
            self._fail(error)

    def _set_timer(self, due: float, now: float) -> None:
        if due < now + TICK and (due < self._timer_due or self._timer_due <= now):
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_later(max(due - now, 0.001), self._end_timer), due

    def _end_timer(self) -> None:
        self._timer_due = math.inf
        self._wake()
