"""The requests in flight: for rows, robots.txt, certificates and probes, each within its time limits."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from img2shards.fetch import urls
from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.caps import Caps
from img2shards.fetch.clock import Clock
from img2shards.fetch.descriptors import Descriptors
from img2shards.fetch.failures import REDIRECT_LOOP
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

if TYPE_CHECKING:
    from img2shards.fetch.http.issuers import Issuers

_FILE_REDIRECTS = 5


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

            self._robots = Robots(self.fetch_file, options.user_agent_token)

    async def close(self) -> None:
        await self._client.close()
        await self.resolver.close()

    def new_attempt(self, target: Target, first: Site | None, public_only: bool, spent: float = 0.0) -> HttpAttempt:
        now, public_only = self._clock.now(), public_only or bool(self._options.public_only)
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

    async def fetch_file(self, target: Target, row: HttpAttempt, first: Site | None, most: int) -> bytes | Failure:
        """The first bytes of a file that a row's request needs, under that row's address guards."""
        before = row
        for _ in range(1 + _FILE_REDIRECTS):
            public_only = before.public_only or before.public
            if objection := self._rules.objection(target, public_only=public_only):
                return objection
            before = self.new_attempt(target, first, public_only)
            before.more_to_come = target.site == row.target.site
            # A file that completes a chain must not need another such file, which could lead back to itself.
            ask = self._ask_once if row.incomplete_chain else self._ask
            result = await ask(before, "GET", most)
            row.errno = before.errno if isinstance(result, Failure) and result.transient else None
            # This request used the row's turn, so the one after it needs another.
            await self._caps.wait_turn()
            if isinstance(result, Body):
                with contextlib.closing(result):
                    return result.read()
            if isinstance(result, Failure):
                return result
            target = result
        return REDIRECT_LOOP

    @functools.cached_property
    def _issuers(self) -> "Issuers":
        # Few hosts need it, and its library is large.
        from img2shards.fetch.http.issuers import Issuers

        return Issuers(self.fetch_file, self._clock)

    async def _ask(self, attempt: HttpAttempt, method: str = "GET", first_bytes: int | None = None) -> Result:
        """Ask again for as long as a certificate that the server has left out can be found."""
        tried: set[tuple[bytes, ...]] = {()}
        while isinstance(result := await self._ask_once(attempt, method, first_bytes), Failure):
            if not attempt.incomplete_chain or attempt.connected or attempt.expired:
                break
            issuers = await self._issuers.extend(attempt)
            if isinstance(issuers, Failure):
                return issuers
            if issuers in tried:
                break
            tried.add(issuers)
            self.connector.contexts.issuers[attempt.target.site.host] = issuers
            attempt.incomplete_chain, attempt.errno = (), None
        return result

    async def _ask_once(self, attempt: HttpAttempt, method: str, first_bytes: int | None) -> Result:
        attempt.task = asyncio.current_task()
        self._attempts.add(attempt)
        try:
            return await self._client.ask(attempt, method, first_bytes=first_bytes)
        finally:
            self._attempts.remove(attempt)
