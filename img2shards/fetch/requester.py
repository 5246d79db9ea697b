"""Carry out the scheduler's decisions on the event loop, and tell it what came of them."""

import math
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from img2shards.fetch import request
from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.caps import Caps
from img2shards.fetch.clock import Clock
from img2shards.fetch.descriptors import Descriptors
from img2shards.fetch.scheduling.driver import Room, Wait
from img2shards.fetch.scheduling.host import Host
from img2shards.fetch.scheduling.scheduler import Scheduler
from img2shards.fetch.scheduling.work import Attempt, KnownUrl, QueuedRow
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure


@dataclass(slots=True, eq=False, kw_only=True)
class _Attempt(Attempt):
    probe: bool = False
    keep_alive: bool = False
    short: bool = False
    connected: bool = False
    looked_up: bool = False


@dataclass(frozen=True)
class Callbacks:
    deliver: Callable[[QueuedRow, Body | Failure], None]
    notify: Callable[[str], None]
    spawn: Callable[[Coroutine[Any, Any, None]], None]
    wake: Callable[[], None]
    check_start: Callable[[Any, bytes], Failure | bool] | None
    """A `StartCheck` that is given the row's ticket first."""


class Requester:
    """Implements the scheduler's `Driver`."""

    scheduler: Scheduler

    def __init__(
        self,
        options: FetchOptions,
        clock: Clock,
        bodies: BodyStore,
        caps: Caps,
        descriptors: Descriptors,
        most_connections: int,
        callbacks: Callbacks,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        self._clock, self._bodies, self._caps = clock, bodies, caps
        self._descriptors, self._most_connections, self._callbacks = descriptors, most_connections, callbacks
        options = replace(options, public_only=bool(options.public_only))
        self._http = request.Requester(options, clock, bodies, caps, descriptors, storage_options)
        self.requests = self.resolver = self
        self._slot: int | None = None
        self._looked_up = -1.0
        self.tick, self.close, self.forget_connections = self._http.tick, self._http.close, self._http.reset

    def sweep(self) -> None:
        """`tick` does it."""

    def resolver_worked_at(self, urls: Iterable[str]) -> float:
        routes = [route for url in urls if isinstance(route := self._http.route(url), request.Route)]
        return self._looked_up if any(r.target and not r.target.site.is_address for r in routes) else math.inf

    def host_of(self, row: QueuedRow) -> str | Failure:
        route = row.route or self._http.route(row.url)
        row.route = None if isinstance(route, Failure) else route
        return route if isinstance(route, Failure) else route.host

    def room(self, in_flight: int) -> Room:
        if self._bodies.disk_full:
            return Room(0, "disk")
        if self._http.congested:
            return Room(0, "dns")
        files = self._descriptors.allowed(self._clock.now()) - self._bodies.files
        return min(Room(files - in_flight, "files"), Room(self._most_connections - in_flight, "memory"))

    def admit(self, host: Host) -> Wait | None:
        admission = self._caps.admit(host.key) if host.key else None
        if isinstance(admission, Wait):
            return admission
        self._slot = admission
        return None

    def start(self, row: QueuedRow, host: Host, *, fresh: bool) -> Attempt:
        now = self._clock.now()
        attempt = _Attempt(started=now, deadline=now, heard=now, keep_alive=bool(host.rows or host.active > 1))
        attempt.replied = None if row.route.target else now
        row.route.fresh |= fresh
        self._callbacks.spawn(self._get(row, row.route, attempt, self._slot))
        return attempt

    def probe(self, url: str) -> None:
        async def ask() -> None:
            await self._ask_aside(url, probe=True)
            self.scheduler.outage.probe_ended(url)

        self._callbacks.spawn(ask())

    def recheck(self, host: Host, url: KnownUrl) -> None:
        async def ask() -> None:
            attempt, failure = await self._ask_aside(url.url, probe=False)
            self.scheduler.outcomes.rechecked(host, attempt, failure, self._clock.now())

        self._callbacks.spawn(ask())

    def fail(self, row: QueuedRow, failure: Failure) -> None:
        self._callbacks.deliver(row, failure)

    def notify(self, text: str) -> None:
        self._callbacks.notify(text)

    async def _ask_aside(self, url: str, *, probe: bool) -> tuple[Attempt, Failure | None]:
        now, result = self._clock.now(), None
        attempt = _Attempt(started=now, deadline=now, heard=now, probe=probe)
        if isinstance(route := self._http.route(url), request.Route) and route.target:
            async with self._caps.turn(route.host):
                result = await self._request(replace(route, fresh=True), attempt, None)
        if isinstance(result, Body):
            result.close()
        return attempt, result if isinstance(result, Failure) else None

    async def _request(self, route: request.Route, attempt: Any, check: Any) -> Body | Failure | request.Route:
        result = await self._http.request(route, attempt, check)
        if attempt.looked_up:
            self._looked_up = self._clock.now()
        if attempt.status and route.target:
            url = route.url if attempt.status == 200 else route.target.site.origin + "/"
            self.scheduler.replied(attempt, route.host, url, attempt.replied)
        return result

    async def _get(self, row: QueuedRow, route: request.Route, attempt: _Attempt, slot: int | None) -> None:
        check = self._callbacks.check_start
        result = await self._request(route, attempt, check and partial(check, row.ticket))
        self._caps.give_back(slot)
        now = self._clock.now()
        if attempt.short or isinstance(result, request.Route):
            row.route = route if attempt.short else result
            self.scheduler.finished(attempt, None, now)
            self.scheduler.queue.put(row, now, first=True)
            if attempt.short:
                self._descriptors.ran_short(len(self.scheduler.in_flight) + self._bodies.files, now)
                self._http.reset()
        elif isinstance(result, Failure):
            self._descriptors.sufficed()
            self.scheduler.finished(attempt, result, now)
        else:
            self._descriptors.sufficed()
            self.scheduler.finished(attempt, None, now, KnownUrl(row.url) if route.target else None)
            self._callbacks.deliver(row, result)
        self._callbacks.wake()
