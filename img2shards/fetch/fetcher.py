"""Turn URLs into bodies or failures, by running the scheduler on an event loop."""

import asyncio
import random
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from time import monotonic, thread_time
from typing import Any, Generic, TypeVar

from img2shards.fetch import failures
from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.buckets import BucketReader
from img2shards.fetch.caps import Caps
from img2shards.fetch.descriptors import Descriptors
from img2shards.fetch.http import dns
from img2shards.fetch.http.client import Client
from img2shards.fetch.request import Requester, Route
from img2shards.fetch.scheduling.records import Attempt, QueuedRow, Wait
from img2shards.fetch.scheduling.scheduler import Scheduler
from img2shards.fetch.shared_state import SharedState
from img2shards.machine import MemoryBudget
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure

T = TypeVar("T")

_TICK, _LONGEST_TICK = 0.1, 0.3
"""If a tick takes longer, this process stood still."""


class Fetcher(Generic[T]):
    """Make it on an event loop and `run` it. Everything is called on that loop, and so are the callbacks."""

    def __init__(
        self,
        options: FetchOptions,
        *,
        deliver: Callable[[T, Body | Failure], None],
        notify: Callable[[str], None],
        changed: Callable[[], None],
        check_start: Callable[[T, bytes], Failure | bool] | None = None,
        check_reply: Callable[[T | None, str, str, Body | None], Awaitable[Failure | None]] = lambda *_: asyncio.sleep(
            0
        ),
        storage_options: Mapping[str, Any] | None = None,
        shared_dir: Path | None = None,
        spill_dir: Path | None = None,
        rests_file: Path | None = None,
        workers: int = 1,
        reserved_files: int = 48,
    ) -> None:
        """`workers` run on this machine, and meet in `shared_dir`.

        `changed` is called whenever `scheduler.wants_rows` may have. The checks are a `StartCheck` and a
        `ReplyCheck` that are given the ticket first. The trial of a resting host has none.
        """
        self._options, self._deliver, self._changed = options, deliver, changed
        self._check_start, self._check_reply = check_start, check_reply
        self._budget = MemoryBudget.of(options.max_memory, workers)
        self.bodies = BodyStore(self._budget.bodies, spill_dir, workers)
        self._shared = SharedState(workers, shared_dir, rests_file)
        self._caps = caps = Caps(options, self._shared)
        self._descriptors = Descriptors(reserved_files, options.outage_patience)
        self._client = Client(options, caps.bandwidth, self._descriptors)
        self._buckets = BucketReader(options, storage_options, caps.bandwidth)
        self._requester = Requester(options, self._client, self.bodies, caps, self._buckets)
        self.notify, self.forget_connections = notify, self._client.reset
        self.scheduler = Scheduler(options, self, self._shared, random.Random())
        self._tasks, self._woken = asyncio.TaskGroup(), asyncio.Event()
        self.loop_busy = 0.0
        """The share of the time for which the event loop works, or waits for a core."""

    def submit(self, url: str, ticket: T, *, first: bool = False, is_inquiry: bool = False) -> None:
        """Exactly one `deliver(ticket, ...)` follows, never from inside this call."""
        self.scheduler.queue.add(url, ticket, first=first, is_inquiry=is_inquiry)
        self._woken.set()

    def release(self, body: Body) -> None:
        """Say that a delivered body has been dealt with."""
        self.scheduler.link.hold(-1, -body.size)
        body.close()
        self._woken.set()

    def add_saved_urls(self, saved: Iterable[str]) -> None:
        """Take URLs that gave a sample in an earlier run. They can show an outage, or that a host has blocked us."""
        for url in saved:
            if isinstance(route := self._requester.route(url), Route) and route.host:
                self.scheduler.outage.add_earlier(route.host, url)

    async def run(self) -> None:
        """Serve until cancelled. Raises NetworkError if our own network stays down, and whatever a callback raises."""
        try:
            async with self._tasks:
                self._tasks.create_task(self._keep_ticking())
                await self._keep_starting()
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from faults.exceptions[0].__cause__
        finally:
            self._buckets.threads.shutdown(wait=False, cancel_futures=True)
            with self._shared.resources:
                await self._client.close()

    # The scheduler's `Driver`

    def route(self, row: QueuedRow) -> str | Failure:
        route = row.route = row.route or self._requester.route(row.url)
        return route if isinstance(route, Failure) else route.host

    def room(self, in_flight: int) -> tuple[int, str]:
        return min(
            (0 if self.bodies.on_disk > self.bodies.disk else sys.maxsize, "disk"),
            (0 if self._client.resolver.waiting > 2 * dns.AT_ONCE else sys.maxsize, "dns"),
            (self._descriptors.allowed - self.bodies.files - in_flight, "files"),
            (self._budget.connections - in_flight, "memory"),
        )

    def start(self, row: QueuedRow, host: str, attempt: Attempt) -> Wait | None:
        if isinstance(place := self._caps.admit(host) if host else None, Wait):
            return place
        self._tasks.create_task(self._request(row, attempt, place))
        return None

    def probe(self, url: str) -> None:
        self._tasks.create_task(self._probe(url))

    def fail(self, row: QueuedRow, failure: Failure) -> None:
        self._deliver(row.ticket, failure)

    # The event loop

    async def _keep_starting(self) -> None:
        timer = (loop := asyncio.get_running_loop()).call_soon(self._woken.set)
        while await self._woken.wait():
            self._woken.clear()
            if self.scheduler.start_rows(now := monotonic()):
                loop.call_soon(self._woken.set)
            if (due := self.scheduler.next_wakeup(now)) < now + _TICK:
                timer.cancel()
                timer = loop.call_later(max(due - now, 0.001), self._woken.set)
            self._changed()

    async def _keep_ticking(self) -> None:
        while True:
            began, worked = monotonic(), thread_time()
            await asyncio.sleep(_TICK)
            took = (now := monotonic()) - began
            self.loop_busy += 0.2 * (max(thread_time() - worked, took - _TICK) / took - self.loop_busy)
            if (lost := max(0, took - _LONGEST_TICK)) > max(1.0, self._options.timeout / 4):
                self.scheduler.outage.ended_at = now  # The servers' clocks went on meanwhile.
            self._client.end_overdue(now, lost)
            self._descriptors.tick()
            self.scheduler.tick(now)
            self._woken.set()

    async def _request(self, row: QueuedRow, attempt: Attempt, place: int | None) -> None:
        route, scheduler, check_reply = row.route, self.scheduler, partial(self._check_reply, row.ticket)
        check_start = partial(self._check_start, row.ticket) if self._check_start and not row.trial_of else None
        result, now = await self._requester.request(route, attempt, check_start, check_reply), monotonic()
        self._caps.give_back(place)
        if result is failures.SHORT:
            self._descriptors.ran_short(len(scheduler.in_flight) - 1 + self.bodies.files, now)
            self._client.reset()
            result = route
        else:
            self._descriptors.short_since = None
        row.route = result if isinstance(result, Route) else route
        scheduler.finished(attempt, result if isinstance(result, Failure) else None, now, again=row.route is result)
        if isinstance(result, Body) and not row.trial_of:
            scheduler.link.hold(1, result.size)
            self._deliver(row.ticket, result)
        elif isinstance(result, Body):
            result.close()
        self._woken.set()

    async def _probe(self, url: str) -> None:
        route, attempt, host = self._requester.route(url), Attempt(monotonic(), probe=True), ""
        if isinstance(route, Route) and route.host and not self.scheduler.is_told_to_wait(route.host, monotonic()):
            host, place, attempt.started = route.host, await self._caps.wait_place(route.host), monotonic()
            await self._requester.request(route, attempt, None, partial(self._check_reply, None))
            self._caps.give_back(place)
        self.scheduler.outage.heard(attempt, host, url, monotonic())
