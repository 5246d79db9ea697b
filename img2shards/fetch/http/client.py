"""Make one request and say what came of it. Redirects and retries are for the caller."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

import aiohttp
from yarl import URL

from img2shards.fetch import failures
from img2shards.fetch.body import Body
from img2shards.fetch.http import errors
from img2shards.fetch.http.aiohttp_internals import never_resend
from img2shards.fetch.http.attempt import CURRENT, HttpAttempt
from img2shards.fetch.http.connector import Connector
from img2shards.fetch.http.cookies import Cookies
from img2shards.fetch.http.dns import Resolver
from img2shards.fetch.http.headers import PrivateHeaders, common_headers
from img2shards.fetch.http.protocol import MAX_HEAD
from img2shards.fetch.http.proxies import Proxies
from img2shards.fetch.http.reading import WORTH_READING, BodyReader
from img2shards.fetch.policy import addresses
from img2shards.fetch.policy.optout import OptOut
from img2shards.fetch.urls import Target, follow
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure

Result = Body | Failure | Target
"""A body, a failure, or where a redirect leads."""

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_PROXY_PASSWORD = Failure("proxy", "The proxy answered 407")
_PARTIAL = Failure("bad_response", "The server sent only a part of the file")


class Client:
    def __init__(
        self,
        options: FetchOptions,
        connector: Connector,
        resolver: Resolver,
        bodies: BodyReader,
        proxies: Proxies,
        on_reply: Callable[[HttpAttempt], None],
    ) -> None:
        self._options, self._resolver, self._bodies = options, resolver, bodies
        self._proxies, self._on_reply = proxies, on_reply
        self._private = PrivateHeaders(options)
        self._opt_out = OptOut(options)
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers=common_headers(options),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            read_bufsize=64 * 1024,
            max_line_size=MAX_HEAD,
            max_field_size=MAX_HEAD,
            max_headers=1024,
        )
        never_resend(self._session)

    async def close(self) -> None:
        await self._session.close()

    async def ask(self, attempt: HttpAttempt, method: str = "GET", *, first_bytes: int | None = None) -> Result:
        """With `first_bytes` the reply is no image: it is cut at that size, and no opt-out applies."""
        CURRENT.set(attempt)
        target = attempt.target
        proxy = self._proxies.url_for(target.site)
        attempt.proxied = proxy is not None
        try:
            if proxy and self._options.public_only and not target.site.is_address:
                await self._check_name(attempt)
            url, headers = _exact(target), self._private.to_send(target.site, attempt.first)
            if attempt.cookies:
                headers = attempt.cookies.add_to(headers or {}, target.url)
            response = await self._session.request(method, url, headers=headers, proxy=proxy, allow_redirects=False)
            try:
                return await self._read(response, attempt, first_bytes)
            finally:
                response.release()
        except failures.RowError as error:
            return error.failure
        except errors.ERRORS as error:
            if errors.is_our_fault(error):
                raise
            return errors.for_error(error, attempt)
        except asyncio.CancelledError:
            if attempt.expired and attempt.task and attempt.task.uncancel() == 0:
                return errors.for_timeout(attempt)
            raise
        finally:
            self._bodies.charge(attempt)

    async def _check_name(self, attempt: HttpAttempt) -> None:
        """The proxy picks the address, so our own lookup is the nearest thing to checking it."""
        with attempt.hold():
            found = await self._resolver.addresses(attempt.target.site.name)
        for address in found:
            if objection := addresses.objection(address, public_only=True):
                raise failures.RowError(objection)

    async def _read(self, response: aiohttp.ClientResponse, attempt: HttpAttempt, first_bytes: int | None) -> Result:
        status, headers = response.status, response.headers
        if attempt.proxied and attempt.target.site.scheme == "http" and status in (407, 502, 504):
            # These most likely come from the proxy itself, and then say nothing for the network beyond it.
            return _PROXY_PASSWORD if status == 407 else Failure("proxy", f"The proxy answered {status}")
        attempt.status = status
        self._on_reply(attempt)
        if 200 <= status < 300:
            if first_bytes is not None:
                return await self._bodies.read(response, attempt, first_bytes, cut=True)
            if objection := self._opt_out.objection(headers.items()):
                return objection
            body = await self._bodies.read(response, attempt, self._options.max_download_size)
            if status == 206 and not headers.get("Content-Range", "").endswith(f"/{body.size}"):
                body.close()
                return _PARTIAL
            return body
        attempt.retry_after = retry_after(headers)
        await _drain(response, attempt)
        if status not in _REDIRECTS:
            return failures.for_status(status)
        if "Set-Cookie" in headers:
            attempt.cookies = attempt.cookies or Cookies()
            attempt.cookies.store(headers.getall("Set-Cookie"), attempt.target.url)
        location = next((value for name, value in response.raw_headers if name.lower() == b"location"), b"")
        return follow(attempt.target, location) or failures.BAD_LOCATION


def retry_after(headers: Mapping[str, str]) -> float | None:
    text = headers.get("Retry-After", "").strip()
    if not text:
        return None
    if text.isascii() and text.replace(".", "", 1).isdigit():
        return float(text)
    if (then := _timestamp(text)) is None:
        return None
    # By the server's own clock if it gives it, since ours may differ.
    return max(0.0, then - (_timestamp(headers.get("Date", "")) or time.time()))


def _timestamp(text: str) -> float | None:
    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _exact(target: Target) -> URL:
    path, mark, query = target.path.partition("?")
    # yarl would drop the mark of an empty query.
    path += "" if query else mark
    return URL.build(scheme=target.site.scheme, authority=target.site.host, path=path, query_string=query, encoded=True)


async def _drain(response: aiohttp.ClientResponse, attempt: HttpAttempt) -> None:
    """A short wait for the rest of a small error page is cheaper than a new connection."""
    if not response.content.is_eof() and 0 < (response.content_length or 0) <= WORTH_READING:
        with contextlib.suppress(*errors.ERRORS), attempt.hold():
            async with asyncio.timeout(0.05):
                await response.content.wait_eof()
