"""Carry out the scheduler's decisions on the event loop, and tell it what came of them."""

import errno
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from img2shards.fetch import buckets, data_urls, failures, local, urls
from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.caps import Caps
from img2shards.fetch.clock import Clock
from img2shards.fetch.descriptors import Descriptors
from img2shards.fetch.http.attempt import HttpAttempt
from img2shards.fetch.http.cookies import Cookies
from img2shards.fetch.http.requests import Requests
from img2shards.fetch.policy.url_rules import UrlRules
from img2shards.fetch.scheduling.driver import Room, Wait
from img2shards.fetch.scheduling.host import Host
from img2shards.fetch.scheduling.scheduler import Scheduler
from img2shards.fetch.scheduling.work import Attempt, KnownUrl, QueuedRow
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure

MAX_REDIRECTS = 20
"""As in browsers."""

_NO_HOST = ""
"""The key under which rows queue that need no request."""
_NO_ROUTE = (errno.ENETUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL)


@dataclass(slots=True)
class _Route:
    """How far a row's present attempt has got through its redirects."""

    target: urls.Target
    first: urls.Site
    public_only: bool
    redirects: int = 0
    seconds: float = 0.0
    fresh: bool = False
    cookies: Cookies | None = None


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
        self._options, self._clock, self._bodies, self._caps = options, clock, bodies, caps
        self._descriptors, self._most_connections, self._callbacks = descriptors, most_connections, callbacks
        self._rules = UrlRules(options)
        self.requests = Requests(options, clock, bodies, caps, descriptors, self._rules, self._replied)
        self._buckets = buckets.Buckets(options, storage_options, bodies, caps.bandwidth)
        self._slot: int | None = None

    async def close(self) -> None:
        self._buckets.close()
        await self.requests.close()

    def host_of(self, row: QueuedRow) -> str | Failure:
        if row.route is None:
            if (target := urls.parse(row.url)) is None:
                return self._host_without_http(row.url)
            row.route = _Route(target, target.site, self._options.public_only)
        route: _Route = row.route
        objection = self._rules.objection(route.target, public_only=route.public_only, redirected=route.redirects > 0)
        return objection or route.target.site.host

    def room(self, in_flight: int) -> Room:
        if self._bodies.disk_full:
            return Room(0, "disk")
        if self.requests.resolver.behind:
            return Room(0, "dns")
        files = self._descriptors.allowed(self._clock.now()) - self._bodies.files
        return min(Room(files - in_flight, "files"), Room(self._most_connections - in_flight, "memory"))

    def admit(self, host: Host) -> Wait | None:
        admission = None if host.key == _NO_HOST else self._caps.admit(host.key)
        if isinstance(admission, Wait):
            return admission
        self._slot = admission
        return None

    def start(self, row: QueuedRow, host: Host, *, fresh: bool) -> Attempt:
        if (route := row.route) is None:
            now = self._clock.now()
            reading = Attempt(started=now, deadline=now, heard=now, replied=now)
            self._callbacks.spawn(self._read_without_http(row, reading, self._slot))
            return reading
        attempt = self.requests.new_attempt(route.target, route.first, route.public_only, route.seconds)
        attempt.fresh, attempt.more_to_come = route.fresh or fresh, bool(host.rows or host.active > 1)
        attempt.cookies = route.cookies
        if self._callbacks.check_start:
            attempt.check_start = partial(self._callbacks.check_start, row.ticket)
        self._callbacks.spawn(self._get(row, route, attempt, self._slot))
        return attempt

    def probe(self, url: str) -> None:
        async def ask() -> None:
            if target := self._allowed(url):
                # A reply from a cached address would say nothing for the resolver.
                self.requests.resolver.forget([target.site.name])
                await self.requests.ask_for_head(target, "HEAD")
            self.scheduler.outage.probe_ended(url)

        self._callbacks.spawn(ask())

    def recheck(self, host: Host, url: KnownUrl) -> None:
        async def ask() -> None:
            now = self._clock.now()
            attempt, failure = Attempt(started=now, deadline=now, heard=now), None
            if target := self._allowed(url.url):
                # A signed URL is valid for one method, so HEAD would be refused even without a block.
                attempt, failure = await self.requests.ask_for_head(target, "GET", target.site if url.listed else None)
            self.scheduler.outcomes.rechecked(host, attempt, failure, self._clock.now())

        self._callbacks.spawn(ask())

    def fail(self, row: QueuedRow, failure: Failure) -> None:
        self._callbacks.deliver(row, failure)

    def forget_connections(self) -> None:
        self.requests.resolver.forget()
        self.requests.connector.close_idle()

    def notify(self, text: str) -> None:
        self._callbacks.notify(text)

    def _allowed(self, url: str) -> urls.Target | None:
        target = urls.parse(url)
        return target if target and not self._rules.objection(target, public_only=self._options.public_only) else None

    def _replied(self, attempt: HttpAttempt) -> None:
        site = attempt.target.site
        # A URL that failed is not asked for again. Any reply from its host will do.
        url = attempt.target.url if attempt.status == 200 else site.origin + "/"
        self.scheduler.replied(attempt, site.host, url, self._clock.now())

    def _host_without_http(self, url: str) -> str | Failure:
        if stored := buckets.parse(url):
            return stored.host if self._options.allow_bucket_urls else buckets.NOT_ALLOWED
        if data_urls.is_data_url(url) or (self._options.allow_local_files and local.local_path(url)):
            return _NO_HOST
        return failures.INVALID_URL

    async def _read_without_http(self, row: QueuedRow, attempt: Attempt, slot: int | None) -> None:
        cap = self._options.max_download_size
        if stored := buckets.parse(row.url):
            result = await self._buckets.read(stored, attempt)
            self._caps.give_back(slot)
        elif path := local.local_path(row.url):
            try:
                result = await local.read(path, cap, self._bodies)
            except OSError:
                self._ran_short(row, attempt)
                return
        else:
            result = data_urls.read(row.url, cap, self._bodies)
        self._finish(row, attempt, result, None)

    async def _get(self, row: QueuedRow, route: _Route, attempt: HttpAttempt, slot: int | None) -> None:
        result = await self.requests.get(attempt)
        self._caps.give_back(slot)
        if isinstance(result, Body):
            # Asked for without its cookies, the last URL might be refused, which would look like a block.
            direct = route.redirects and not route.cookies
            self._finish(row, attempt, result, KnownUrl(route.target.url, False) if direct else KnownUrl(row.url))
        elif isinstance(result, urls.Target):
            self._follow(row, route, attempt, result)
        elif not attempt.status and attempt.errno in failures.SHORTAGES:
            self._ran_short(row, attempt)
        elif result is failures.NO_REPLY and attempt.reused and not attempt.received and not route.fresh:
            # Servers close idle connections whenever they like.
            route.fresh = True
            self._put_back(row, attempt)
        else:
            if attempt.errno in _NO_ROUTE:
                self.requests.resolver.no_route()
            attempt.hindered = attempt.held > 0.5 or attempt.errno in _NO_ROUTE
            self._finish(row, attempt, result, None)

    def _follow(self, row: QueuedRow, route: _Route, attempt: HttpAttempt, target: urls.Target) -> None:
        if route.redirects >= MAX_REDIRECTS:
            self._finish(row, attempt, failures.REDIRECT_LOOP, None)
            return
        # It queues like any row, so the limits of the host that it leads to hold.
        route.target, route.redirects, route.cookies = target, route.redirects + 1, attempt.cookies
        route.seconds += self._clock.now() - attempt.started - attempt.held
        route.public_only = route.public_only or attempt.public
        self._put_back(row, attempt)

    def _ran_short(self, row: QueuedRow, attempt: Attempt) -> None:
        self._put_back(row, attempt)
        self._descriptors.ran_short(len(self.scheduler.in_flight) + self._bodies.files, self._clock.now())
        self.requests.connector.close_idle()

    def _put_back(self, row: QueuedRow, attempt: Attempt) -> None:
        now = self._clock.now()
        self.scheduler.finished(attempt, None, now)
        self.scheduler.queue.put(row, now, first=True)
        self._callbacks.wake()

    def _finish(self, row: QueuedRow, attempt: Attempt, result: Body | Failure, served: KnownUrl | None) -> None:
        self._descriptors.sufficed()
        if isinstance(result, Failure):
            self.scheduler.finished(attempt, result, self._clock.now())
        else:
            self.scheduler.finished(attempt, None, self._clock.now(), served)
            self._callbacks.deliver(row, result)
        self._callbacks.wake()
