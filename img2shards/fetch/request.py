"""Turn a row's URL into requests, one hop at a time. Consent, redirects and second tries are the steps around each."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from http.cookiejar import CookieJar
from time import monotonic
from typing import TYPE_CHECKING, Any

from img2shards.fetch import failures, local, urls
from img2shards.fetch.body import Body, BodyStore, StartCheck
from img2shards.fetch.caps import Caps
from img2shards.fetch.http import dns
from img2shards.fetch.http.client import Client, Redirect
from img2shards.fetch.http.hop import Hop
from img2shards.fetch.policy.consent import OptOut, Robots
from img2shards.fetch.policy.headers import Headers, keep_cookies
from img2shards.fetch.policy.url_rules import UrlRules
from img2shards.fetch.resources import Descriptors
from img2shards.fetch.scheduling.records import Attempt
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure, is_short_form
from img2shards.redaction import is_redacted

if TYPE_CHECKING:
    from img2shards.fetch.buckets import BucketReader
    from img2shards.fetch.http.issuers import Issuers

MAX_REDIRECTS, _FILE_REDIRECTS = 20, 5
"""As in browsers, and as RFC 9309 asks for robots.txt."""

_BUCKETS_NOT_ALLOWED = Failure("invalid_url", "An s3:// or gs:// URL needs --allow_bucket_urls")
_HTML_AMPERSAND = re.compile(r"&(?:amp;|#0*38;|#x26;)+", re.IGNORECASE)
_WRONG_QUERY = {"http_401", "http_403", "http_404", "http_410", "http_4xx", "http_500", "bad_redirect", "not_an_image"}
"""What a host may answer to a query that it cannot read."""
_NO_HTTPS = {"connect", "tls", "timeout", "disconnected"}


@dataclass(slots=True)
class Route:
    """The next hop of one try of a row, and what the hops before it have left."""

    url: str
    host: str
    """What limits go by. It is empty if no network is needed."""
    target: urls.Target | None = None
    spelling: str = ""
    """The row's URL as this try has it."""
    listed: urls.Site | None = None
    """The site of that URL."""
    public_only: bool = True
    seconds: float = 0.0
    """What is left of the total timeout."""
    hosts: tuple[str, ...] = ()
    """The names that redirects have led to."""
    cookies: CookieJar | None = None
    fresh: bool = False
    passing: Failure | None = None
    """A transient failure of the URL as it was written, which outranks that of another spelling."""


class Requester:
    def __init__(
        self,
        options: FetchOptions,
        bodies: BodyStore,
        caps: Caps,
        descriptors: Descriptors,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        self._options, self._bodies, self._caps = options, bodies, caps
        self._rules, self._headers, self._opt_out = UrlRules(options), Headers(options), OptOut(options)
        self._robots = Robots(options.user_agent_token) if options.respect_robots_txt else None
        self._client = Client(options, bodies, caps.bandwidth, descriptors)
        self.end_overdue = self._client.end_overdue
        self._buckets: BucketReader | None = None
        if options.allow_bucket_urls:
            from img2shards.fetch import buckets

            self._buckets = buckets.BucketReader(options, storage_options, caps.bandwidth)

    @property
    def congested(self) -> bool:
        """Many more names wait than can be looked up at once."""
        return self._client.resolver.waiting > 2 * dns.AT_ONCE

    def reset(self) -> None:
        """Drop the idle connections and the names that were looked up."""
        self._client.resolver.forget()
        self._client.connector.close_idle()

    async def close(self) -> None:
        if self._buckets:
            self._buckets.close()
        await self._client.close()

    def route(self, url: str) -> Route | Failure:
        """The first hop of a row, unless its text alone rules it out."""
        options = self._options
        if is_redacted(url) or is_short_form(url):
            return failures.NOT_KEPT
        if local.DATA_URL.match(url) or (options.allow_local_files and local.local_path(url)):
            return Route(url, "")
        if target := urls.parse(url):
            site, public_only = target.site, options.public_only is not False
            if objection := self._rules.objection(target, public_only=public_only):
                return objection
            return Route(target.url, site.host, target, url, site, public_only, options.attempt_seconds)
        if stored := urls.parse_object(url):
            return Route(url, stored.host) if self._buckets else _BUCKETS_NOT_ALLOWED
        return failures.INVALID_URL

    async def request(
        self, route: Route, attempt: Attempt, check_start: StartCheck | None = None
    ) -> Body | Failure | Route:
        """Make one hop. A route as the result is the hop to make next, and stands for no failure."""
        if route.target is None:
            result: Body | Failure | Route = await self._read_without_http(route.url, attempt)
        else:
            result = await self._ask_host(route, route.target, attempt, check_start)
        attempt.short = result is failures.SHORT
        if isinstance(result, Body):
            result.hosts = route.hosts
        elif isinstance(result, Failure) and not attempt.probe and not attempt.short:
            return self._respell(route, attempt, result) or route.passing or result
        return result

    async def _ask_host(
        self, route: Route, target: urls.Target, attempt: Attempt, check_start: StartCheck | None
    ) -> Body | Failure | Route:
        headers = self._headers.to_send(target, None if attempt.probe else route.listed, route.cookies)
        hop = Hop(target, headers, attempt, route.public_only, route.seconds, route.fresh or attempt.probe)
        if attempt.probe:
            self._client.resolver.forget(target.site.name)
            result = await self._client.get(hop)
            return failures.BAD_LOCATION if isinstance(result, Redirect) else result
        if self._robots:
            attempt.holding = True
            if objection := await self._robots.objection(target, functools.partial(self._get_file, hop, route.listed)):
                return objection
        # A redirect's target has no rows in the queue to show that it will be needed again.
        attempt.keep_alive |= bool(route.hosts)
        hop.check_headers, hop.check_start = self._opt_out.objection, check_start
        result = await self._get(hop)
        if isinstance(result, Redirect):
            return self._follow(route, hop, result)
        if result is failures.NO_REPLY and attempt.reused and not attempt.received:
            # Servers close idle connections whenever they like.
            return replace(route, fresh=True)
        if isinstance(result, Body) and check_start and _HTML_AMPERSAND.search(route.spelling):
            verdict = check_start(result.read())
            if isinstance(verdict, Failure) and verdict.reason in _WRONG_QUERY:
                result.close()
                return verdict
        return result

    def _follow(self, route: Route, hop: Hop, redirect: Redirect) -> Route | Failure:
        """The next hop queues like any row, so the limits of the host that it leads to hold."""
        target, public_only = redirect.target, route.public_only or hop.public
        if len(route.hosts) >= MAX_REDIRECTS:
            return failures.REDIRECT_LOOP
        return self._rules.objection(target, public_only=public_only, redirected=True) or replace(
            route,
            url=target.url,
            host=target.site.host,
            target=target,
            public_only=public_only,
            fresh=False,
            seconds=hop.attempt.deadline - monotonic(),
            hosts=(*route.hosts, target.site.name),
            cookies=keep_cookies(route.cookies, redirect.cookies, route.url) if redirect.cookies else route.cookies,
        )

    def _respell(self, route: Route, attempt: Attempt, failure: Failure) -> Route | None:
        """The second try of a URL that was scraped from HTML with its escapes, or that has no scheme and no https."""
        spelling, passing = route.spelling, route.passing
        if attempt.status and failure.reason in _WRONG_QUERY:
            spelling, passing = _HTML_AMPERSAND.sub("&", spelling), failure if failure.transient else passing
        elif not route.hosts and not attempt.status and failure.reason in _NO_HTTPS and urls.lacks_scheme(spelling):
            spelling = "http:" + spelling.strip() if route.url.startswith("https") else spelling
        if spelling != route.spelling and isinstance(second := self.route(spelling), Route):
            return replace(second, listed=route.listed, passing=passing)
        return None

    async def _get(self, hop: Hop) -> Body | Failure | Redirect:
        """Ask again for as long as a certificate that the server has left out can be found."""
        tried: set[tuple[bytes, ...]] = {()}
        known, host = self._client.contexts.issuers, hop.target.site.host
        while isinstance(result := await self._client.get(hop), Failure) and hop.incomplete_chain:
            sent, hop.incomplete_chain, hop.attempt.holding = hop.incomplete_chain, (), True
            get_file = functools.partial(self._get_file, hop, None)
            issuers = await self._issuers.extend(sent, known.get(host, ()), get_file, hop.public_only or hop.public)
            if isinstance(issuers, Failure) or issuers in tried:
                return issuers if isinstance(issuers, Failure) else result
            tried.add(issuers)
            known[host] = issuers
        return result

    async def _get_file(self, row: Hop, listed: urls.Site | None, target: urls.Target, most: int) -> bytes | Failure:
        """The start of a robots.txt, or with no `listed` of a certificate, under the guards of a redirect."""
        hop = row
        for _ in range(1 + _FILE_REDIRECTS):
            public_only, headers = hop.public_only or hop.public, self._headers.to_send(target, listed)
            if objection := self._rules.objection(target, public_only=public_only):
                return objection
            attempt = Attempt(monotonic(), keep_alive=listed is not None)
            hop = Hop(target, headers, attempt, public_only, self._options.attempt_seconds, True, most)
            # A certificate must not need another, which could lead back to itself.
            result = await (self._get if listed else self._client.get)(hop)
            # This request used the row's turn, so the one after it needs another.
            await self._caps.wait_turn()
            if isinstance(result, Body):
                data = result.read()[:most]
                result.close()
                return data
            if isinstance(result, Failure):
                row.attempt.retry_after, row.attempt.looked_up = attempt.retry_after, attempt.looked_up
                row.attempt.status, row.attempt.replied = attempt.status, attempt.replied
                return result
            target = result.target
        return failures.REDIRECT_LOOP

    @functools.cached_property
    def _issuers(self) -> "Issuers":
        # Few hosts need it, and its library is large.
        from img2shards.fetch.http import issuers

        return issuers.Issuers()

    async def _read_without_http(self, url: str, attempt: Attempt) -> Body | Failure:
        try:
            with Body(self._bodies) as body:
                if self._buckets and (stored := urls.parse_object(url)):
                    await self._buckets.read(stored, body, attempt)
                elif path := local.local_path(url):
                    await local.read_file(path, body, self._options.max_download_size)
                else:
                    local.read_data_url(url, body, self._options.max_download_size)
            return body
        except failures.RowError as error:
            return error.failure
        except OSError as error:
            if error.errno not in failures.SHORTAGES:
                raise
            return failures.SHORT
