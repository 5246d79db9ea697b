"""Turn a row's URL into requests, one hop at a time. Consent, redirects and second tries are the steps around each."""

import functools
from contextlib import ExitStack
from dataclasses import dataclass, replace
from http.cookiejar import CookieJar
from time import monotonic

from img2shards.fetch import failures, local, urls
from img2shards.fetch.body import Body, BodyStore, ReplyCheck, StartCheck
from img2shards.fetch.buckets import OBJECT_URL, BucketReader
from img2shards.fetch.caps import Caps
from img2shards.fetch.http.client import Client
from img2shards.fetch.http.hop import Hop
from img2shards.fetch.policy.consent import OptOut, Robots
from img2shards.fetch.policy.headers import Headers, keep_cookies
from img2shards.fetch.policy.url_rules import UrlRules
from img2shards.fetch.scheduling.records import Attempt
from img2shards.fetch.shared_cache import SharedCache
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure, is_short_form
from img2shards.redaction import is_redacted

MAX_REDIRECTS, _FILE_REDIRECTS = 20, 5
"""As in browsers, and as RFC 9309 asks for robots.txt."""

_CERTIFICATE_BYTES, _CERTIFICATES_KEPT, _CERTIFICATE_SECONDS = 64 * 1024, 128, 3600.0
_WRONG_QUERY = {
    "placeholder",
    "http_401",
    "http_403",
    "http_404",
    "http_410",
    "http_4xx",
    "http_500",
    "bad_redirect",
    "not_an_image",
}
"""What a host may answer to a query that it cannot read."""
_NO_HTTPS = {"connect", "tls", "timeout", "disconnected"}


@dataclass(slots=True)
class Route:
    """The next hop of one try of a row, and what the hops before it have left."""

    url: str
    """The row's URL as this try spells it."""
    host: str
    """What limits go by. It is empty if no network is needed."""
    target: urls.Target | None = None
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
    """A transient failure of this try's first start, which outranks that of its second."""


class Requester:
    def __init__(
        self,
        options: FetchOptions,
        client: Client,
        bodies: BodyStore,
        caps: Caps,
        buckets: BucketReader,
    ) -> None:
        self._options, self._client, self._bodies, self._caps, self._buckets = options, client, bodies, caps, buckets
        self._rules, self._headers, self._opt_out = UrlRules(options), Headers(options), OptOut(options)
        self._robots = Robots(options.user_agent_token)
        self._certificates = SharedCache[bytes | Failure](
            _CERTIFICATES_KEPT, lambda data: 0 if isinstance(data, Failure) and data.transient else _CERTIFICATE_SECONDS
        )

    def route(self, url: str, passing: Failure | None = None) -> Route | Failure:
        """The first hop of a row, unless its text alone rules it out."""
        if is_redacted(url) or is_short_form(url):
            return Failure("invalid_url", "Only the list has the whole of this URL")
        if local.DATA_URL.match(url) or (self._options.allow_local_files and local.local_path(url)):
            return Route(url, "")
        if target := urls.parse(url):
            site, public_only = target.site, self._options.public_only is not False
            objection = self._rules.objection(target, public_only=public_only)
            return objection or Route(
                url, site.host, target, site, public_only, self._options.attempt_seconds, passing=passing
            )
        if (stored := OBJECT_URL.fullmatch(url)) and self._options.allow_bucket_urls:
            return Route(url, f"{stored[1].lower()}://{stored[2]}")
        return (
            Failure("invalid_url", "An s3:// or gs:// URL needs --allow_bucket_urls")
            if stored
            else failures.INVALID_URL
        )

    async def request(
        self, route: Route, attempt: Attempt, check_start: StartCheck | None, check_reply: ReplyCheck
    ) -> Body | Failure | Route:
        """Make one hop. A route as the result is the hop to make next, and stands for no failure."""
        body, attempt.connected = Body(self._bodies, route.hosts), route.target is None
        with ExitStack() as unless_filled:
            unless_filled.callback(body.close)
            if route.target:
                result = await self._ask_host(route, route.target, body, attempt, check_start, check_reply)
            elif route.host:
                result = await self._buckets.read(route.url, body, attempt)
            else:
                result = await local.read(route.url, body, self._options.max_download_size)
            if result is None:
                unless_filled.pop_all()
                return body
        if isinstance(result, Route) or result is failures.SHORT:
            return result
        return self._respell(route, attempt, result) or route.passing or result

    async def _ask_host(
        self,
        route: Route,
        target: urls.Target,
        body: Body,
        attempt: Attempt,
        check_start: StartCheck | None,
        check_reply: ReplyCheck,
    ) -> Failure | Route | None:
        headers = self._headers.to_send(target, None if attempt.probe else route.listed, route.cookies)
        hop = Hop(target, headers, body, attempt, route.public_only, route.seconds, route.fresh or attempt.probe)
        if attempt.probe:  # Any reply will do, on a new connection and after a new lookup.
            self._client.resolver.forget(target.site.name)
            return result if isinstance(result := await self._client.get(hop), Failure) else None
        attempt.holding, get_file = True, functools.partial(self._get_file, hop, route.listed)
        if self._options.respect_robots_txt and (objection := await self._robots.objection(target, get_file)):
            return objection
        # A redirect's target has no rows in the queue to show that it will be needed again.
        attempt.keep_alive |= bool(route.hosts)
        hop.check_headers, hop.check_start = self._opt_out.objection, check_start
        if isinstance(result := await self._get(hop), urls.Target):
            return await check_reply(route.url, result.url, None) or self._follow(route, hop, result)
        if result is failures.NO_REPLY and attempt.reused and not attempt.received:
            # Servers close idle connections whenever they like.
            return replace(route, fresh=True)
        if stand_in := not result and await check_reply(route.url, target.url, body):
            # Where the redirect itself was the refusal, the row starts once more, so that the right host is blamed.
            by_redirect = route.hosts and not route.passing and await check_reply(route.url, target.url, None)
            return self.route(route.url, passing=stand_in) if by_redirect else stand_in
        return result

    def _follow(self, route: Route, hop: Hop, target: urls.Target) -> Route | Failure:
        """The next hop queues like any row, so the limits of the host that it leads to hold."""
        public_only = route.public_only or hop.public
        if len(route.hosts) >= MAX_REDIRECTS:
            return failures.REDIRECT_LOOP
        return self._rules.objection(target, public_only=public_only, redirected=True) or replace(
            route,
            host=target.site.host,
            target=target,
            public_only=public_only,
            fresh=False,
            seconds=hop.attempt.deadline - monotonic(),
            hosts=(*route.hosts, target.site.name),
            cookies=keep_cookies(route.cookies, hop.set_cookies, hop.target.url) if hop.set_cookies else route.cookies,
        )

    def _respell(self, route: Route, attempt: Attempt, failure: Failure) -> Route | None:
        """The second try of a URL that was scraped from HTML with its escapes, or that has no scheme and no https."""
        spelling, passing = route.url, route.passing
        if attempt.status and failure.reason in _WRONG_QUERY:
            spelling, passing = urls.HTML_AMPERSAND.sub("&", spelling), failure if failure.transient else passing
        elif not route.hosts and not attempt.status and failure.reason in _NO_HTTPS and urls.lacks_scheme(spelling):
            spelling = "http:" + spelling.strip() if route.listed and route.listed.scheme == "https" else spelling
        if spelling != route.url and isinstance(second := self.route(spelling, passing), Route):
            return replace(second, listed=route.listed)
        return None

    async def _get(self, hop: Hop) -> Failure | urls.Target | None:
        """Ask again for as long as a certificate that the server has left out can be found."""
        tried: set[tuple[bytes, ...]] = {()}
        known, host = self._client.contexts.issuers, hop.target.site.host
        while isinstance(result := await self._client.get(hop), Failure) and hop.incomplete_chain:
            from img2shards.fetch.http.issuers import find_issuers  # Few hosts need it, and its library is large.

            sent, hop.incomplete_chain, hop.attempt.holding = hop.incomplete_chain, (), True
            issuers = await find_issuers(sent, known.get(host, ()), functools.partial(self._get_certificate, hop))
            if isinstance(issuers, Failure) or issuers in tried:
                return issuers if isinstance(issuers, Failure) else result
            tried.add(issuers)
            known[host] = issuers
        return result

    async def _get_certificate(self, row: Hop, target: urls.Target) -> bytes | Failure:
        return await self._certificates.get(
            (target.url, row.public_only or row.public), lambda: self._get_file(row, None, target, _CERTIFICATE_BYTES)
        )

    async def _get_file(self, row: Hop, listed: urls.Site | None, target: urls.Target, most: int) -> bytes | Failure:
        """The start of a robots.txt, or with no `listed` of a certificate, under the guards of a redirect."""
        hop = row
        for _ in range(1 + _FILE_REDIRECTS):
            public_only, headers = hop.public_only or hop.public, self._headers.to_send(target, listed)
            if objection := self._rules.objection(target, public_only=public_only):
                return objection
            attempt = Attempt(monotonic(), keep_alive=listed is not None)
            hop = Hop(
                target, headers, Body(self._bodies), attempt, public_only, self._options.attempt_seconds, True, most
            )
            # A certificate must not need another, which could lead back to itself.
            result = await (self._get if listed else self._client.get)(hop)
            data = hop.body.take()[:most]
            # This request used the row's turn, so the one after it needs another.
            await self._caps.wait_turn()
            if result is None:
                return data
            if isinstance(result, Failure):
                row.attempt.retry_after, row.attempt.looked_up = attempt.retry_after, attempt.looked_up
                row.attempt.status, row.attempt.replied = attempt.status, attempt.replied
                return result
            target = result
        return failures.REDIRECT_LOOP
