"""The requests in flight: for rows, for robots.txt and for probes, each within its time limits."""

import asyncio
import math
from collections.abc import Callable, Iterable

from img2shards.fetch import urls
from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.caps import Caps
from img2shards.fetch.clock import Clock
from img2shards.fetch.descriptors import Descriptors
from img2shards.fetch.http.aiohttp_internals import check_aiohttp
from img2shards.fetch.http.attempt import HttpAttempt
from img2shards.fetch.http.client import Client, Result
from img2shards.fetch.http.connector import Connector
from img2shards.fetch.http.dns import Resolver
from img2shards.fetch.http.proxies import Proxies
from img2shards.fetch.http.reading import BodyReader
from img2shards.fetch.policy.url_rules import UrlRules
from img2shards.fetch.urls import Site, Target
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure


class Requests:
    def __init__(
        self,
        options: FetchOptions,
        clock: Clock,
        bodies: BodyStore,
        caps: Caps,
        descriptors: Descriptors,
        rules: UrlRules,
        on_reply: Callable[[HttpAttempt], None],
    ) -> None:
        check_aiohttp()
        self._options, self._clock, self._caps, self._rules = options, clock, caps, rules
        self._seconds = options.attempt_seconds
        self._attempts: set[HttpAttempt] = set()
        self._proxies = Proxies()
        self.resolver = Resolver(options.dns_servers, min(options.timeout, self._seconds), clock)
        self.connector = Connector(
            self.resolver,
            verify=not options.ignore_ssl_certificate,
            max_idle=descriptors.max_idle,
            race_addresses=descriptors.plenty,
        )
        reader = BodyReader(bodies, caps.bandwidth)
        self._client = Client(options, self.connector, self.resolver, reader, self._proxies, on_reply)
        self._robots = None
        if options.respect_robots_txt:
            from img2shards.fetch.policy.robots import Robots

            self._robots = Robots(self._ask_for_robots, options.user_agent_token)

    async def close(self) -> None:
        await self._client.close()
        await self.resolver.close()

    def new_attempt(self, target: Target, first: Site | None, public_only: bool, spent: float = 0.0) -> HttpAttempt:
        now, public_only = self._clock.now(), public_only or self._options.public_only
        deadline = now + self._seconds - spent
        return HttpAttempt(target, first, self._clock, public_only, started=now, deadline=deadline, heard=now)

    def sweep(self) -> None:
        """End the requests that are out of time."""
        now, timeout = self._clock.now(), self._options.timeout
        for attempt in self._attempts:
            attempt.expire_if_due(now, timeout)

    def resolver_worked_at(self, probe_urls: Iterable[str]) -> float:
        """Infinite if none of the URLs needs a lookup, and so no probe could show it."""
        sites = (target.site for url in probe_urls if (target := urls.parse(url)))
        named = any(not site.is_address and not self._proxies.url_for(site) for site in sites)
        return self.resolver.answered_at if named else math.inf

    async def get(self, attempt: HttpAttempt) -> Result:
        if self._robots and (objection := await self._robots.objection(attempt)):
            return objection
        return await self._ask(attempt)

    async def ask_for_head(
        self, target: Target, method: str, first: Site | None = None
    ) -> tuple[HttpAttempt, Failure | None]:
        """A request that is no row's: on a new connection, ahead of the rows, and ended before the body."""
        async with self._caps.turn(target.site.host):
            attempt = self.new_attempt(target, first, public_only=False)
            attempt.fresh = True
            attempt.deadline = min(attempt.deadline, attempt.started + 2 * self._options.timeout)
            result = await self._ask(attempt, method, first_bytes=0)
        return attempt, result if isinstance(result, Failure) else None

    async def _ask(self, attempt: HttpAttempt, method: str = "GET", first_bytes: int | None = None) -> Result:
        attempt.task = asyncio.current_task()
        self._attempts.add(attempt)
        try:
            return await self._client.ask(attempt, method, first_bytes=first_bytes)
        finally:
            self._attempts.remove(attempt)

    async def _ask_for_robots(
        self, target: Target, before: HttpAttempt, most_bytes: int
    ) -> tuple[HttpAttempt, bytes | Failure | Target]:
        public_only = before.public_only or before.public
        if objection := self._rules.objection(target, public_only=public_only):
            return before, objection
        attempt = self.new_attempt(target, before.first, public_only)
        attempt.more_to_come = True
        result = await self._ask(attempt, first_bytes=most_bytes)
        # This request used the row's turn, so the one after it needs another.
        await self._caps.wait_turn()
        if not isinstance(result, Body):
            return attempt, result
        text = result.read()
        result.close()
        return attempt, text
