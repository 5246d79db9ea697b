"""Make one request with aiohttp, within the limits on time, size and bandwidth, and say what came of it."""

import asyncio
import contextlib
import os
import ssl
import traceback
from functools import partial
from time import monotonic
from typing import cast

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from img2shards.fetch import failures
from img2shards.fetch.caps import Rate
from img2shards.fetch.descriptors import Descriptors
from img2shards.fetch.failures import RowError
from img2shards.fetch.http import compression
from img2shards.fetch.http.connections import Connector, HopRequest
from img2shards.fetch.http.dns import Resolver
from img2shards.fetch.http.hop import MAX_HEAD, Hop
from img2shards.fetch.http.proxies import Proxies
from img2shards.fetch.http.tls import Contexts, failure_of_handshake
from img2shards.fetch.urls import Target, follow
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure
from img2shards.storage.retry import asked_wait, with_causes

_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError, ValueError)
"""What aiohttp raises for a bad URL, network or server."""
_REDIRECTS = frozenset({301, 302, 303, 307, 308})

_WORTH_READING = 32_000
"""Reading this much of a body that we do not need costs about as much as a new connection."""
_SLOW_SECONDS = 0.5
_MOST_CHECKS, _LONGEST_START = 200, 1_000_000
"""A JPEG's size can follow long metadata, which comes a few packets at a time."""


class Client:
    def __init__(self, options: FetchOptions, bandwidth: Rate | None, files: Descriptors) -> None:
        self._options, self._bandwidth, self._proxies = options, bandwidth, Proxies()
        self._running: set[Hop] = set()
        self.resolver = Resolver(options.dns_servers, min(options.timeout, options.attempt_seconds))
        self.contexts = Contexts(verify=not options.ignore_ssl_certificate)
        self.connector = Connector(self.resolver, self.contexts, files.max_idle, race=files.plenty)
        self._session = aiohttp.ClientSession(
            connector=self.connector,
            request_class=HopRequest,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            # Bytes pile up only while the cap on bandwidth holds us back. Otherwise a pause is wasted work.
            read_bufsize=64_000 if bandwidth else 1_000_000,
            max_line_size=MAX_HEAD,
            max_field_size=MAX_HEAD,
            max_headers=1024,
        )

    async def close(self) -> None:
        await self._session.close()
        await self.resolver.close()

    def reset(self) -> None:
        """Drop the idle connections and the names that were looked up."""
        self.resolver.forget()
        self.connector.close_idle()

    def end_overdue(self, now: float, lost: float) -> None:
        """One sweep is far cheaper than a timer for each read. Seconds that this process has `lost` do not count."""
        for hop in self._running:
            attempt = hop.attempt
            attempt.heard, attempt.deadline = min(now, attempt.heard + lost), attempt.deadline + lost
            overdue = now > attempt.deadline or now - attempt.heard > self._options.timeout
            if overdue and not attempt.holding and hop.task:
                hop.task.cancel()
                hop.task = None

    async def get(self, hop: Hop) -> Failure | Target | None:
        """None if the hop's body has been filled. A target is where a redirect leads."""
        attempt, site, task = hop.attempt, hop.target.site, asyncio.current_task()
        attempt.status, attempt.holding, attempt.heard = 0, False, monotonic()
        attempt.deadline, hop.task, hop.proxy = attempt.heard + hop.seconds, task, self._proxies.url_for(site)
        self._running.add(hop)
        try:
            response = await self._session.request(
                "HEAD" if attempt.probe else "GET",
                _exact(hop.target),
                headers=hop.headers,
                proxy=hop.proxy,
                ssl=site.scheme == "http" or self.contexts.for_host(site.host, hop.proxy),
                allow_redirects=False,
                middlewares=(partial(self._send_once, hop),),
            )
            async with response:
                return await self._read_reply(response, hop)
        except RowError as error:
            return error.failure
        except _ERRORS as error:
            return self._explain(error, hop)
        except asyncio.CancelledError:
            # Unless the run itself is being stopped, the row must get an outcome.
            if task and (task.cancelling() if hop.task else task.uncancel()) == 0:
                return _failure_of(TimeoutError(), hop)
            raise
        finally:
            self._running.remove(hop)
            self.connector.release(hop)
            self._charge(hop)

    async def _send_once(
        self, hop: Hop, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """aiohttp would repeat a dropped request in silence, outside our count of retries and our cap on their rate."""
        cast(HopRequest, request).hop = hop
        try:
            return await send(request)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            raise RowError(self._explain(error, hop)) from None

    def _explain(self, error: Exception, hop: Hop) -> Failure:
        """Give the row's failure, unless the error is a fault of the run."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals["__name__"].startswith("img2shards.") and not isinstance(
            error, aiohttp.ClientError | OSError
        ):
            raise error  # A bug, or a UsageError.
        if any(isinstance(cause, MemoryError) for cause in with_causes(error)):
            raise MemoryError from error  # aiohttp takes it for a bad reply.
        hop.attempt.hindered |= isinstance(error, OSError) and self.connector.no_route(error)
        return _failure_of(error, hop)

    async def _read_reply(self, response: aiohttp.ClientResponse, hop: Hop) -> Failure | Target | None:
        status, headers, attempt = response.status, response.headers, hop.attempt
        if hop.proxy and hop.target.site.scheme == "http" and status in (407, 502, 504):
            # These most likely come from the proxy itself, and then say nothing for the network beyond it.
            return Failure("proxy", f"The proxy answered {status}")
        attempt.status, attempt.replied, attempt.retry_after = (
            status,
            monotonic(),
            status >= 400 and asked_wait(headers),
        )
        if status < 400 and hop.check_headers and (objection := hop.check_headers(headers.items())):
            return objection
        if 200 <= status < 300:
            await self._read_body(response, hop)
            if status == 206 and not headers.get("Content-Range", "").endswith(f"/{hop.body.size}"):
                return Failure("bad_response", "The server sent only a part of the file")
            return await self._decompress(response, hop) if "Content-Encoding" in headers and hop.body.size else None
        if not response.content.is_eof() and 0 < (response.content_length or 0) <= _WORTH_READING:
            # A short wait for the rest of a small error page is cheaper than a new connection.
            with contextlib.suppress(*_ERRORS), hop.hold():
                await asyncio.wait_for(response.content.wait_eof(), 0.05)
        if status not in _REDIRECTS:
            return failures.for_status(status)
        hop.set_cookies, location = headers.getall("Set-Cookie", []), headers.get("Location", "")
        target = follow(hop.target, location.encode(errors="surrogateescape"))
        return target or Failure("bad_redirect", "Redirected to no valid http or https URL")

    async def _read_body(self, response: aiohttp.ClientResponse, hop: Hop) -> None:
        """Stop as soon as the body is known to be too large, or of no use."""
        attempt, body, content = hop.attempt, hop.body, response.content
        hop.content = content
        attempt.expected = expected = 0 if attempt.probe else response.content_length or 0
        check = None if "Content-Encoding" in response.headers else hop.check_start
        checks, slow_from = 0, attempt.heard + _SLOW_SECONDS
        while self._has_room(hop, max(body.size, 0 if hop.first_bytes else expected)) and not content.at_eof():
            # readany() would join the buffered chunks, which is one more copy.
            body.write((await content.readchunk())[0], slow=attempt.heard > slow_from)
            # A body of unknown length is taken to have as much to come as has come.
            if check and not content.is_eof() and (expected - body.size if expected else body.size) > _WORTH_READING:
                checks += 1
                verdict = checks > _MOST_CHECKS or body.size > _LONGEST_START or check(body.read())
                if isinstance(verdict, Failure):
                    raise RowError(verdict)
                check = None if verdict else check
            if self._bandwidth and (wait := self._charge(hop)):
                attempt.hindered |= wait > _SLOW_SECONDS
                with hop.hold():
                    await asyncio.sleep(wait)

    async def _decompress(self, response: aiohttp.ClientResponse, hop: Hop) -> Failure | None:
        try:
            for piece in compression.decompress(hop.body.take(), response.headers["Content-Encoding"]):
                hop.body.write(piece)
                if not self._has_room(hop, hop.body.size):
                    break
                await asyncio.sleep(0)
        except (EOFError, *compression.DAMAGED) as error:
            is_cut = isinstance(error, EOFError) and not response.content_length
            return failures.CUT_SHORT if is_cut else Failure("bad_response", "The body cannot be decompressed")
        return None

    def _has_room(self, hop: Hop, size: int) -> bool:
        """Whether to read on. Raises RowError for an image that is too large."""
        if hop.first_bytes is None and size > self._options.max_download_size:
            raise RowError(failures.TOO_LARGE)
        return hop.first_bytes is None or size < hop.first_bytes

    def _charge(self, hop: Hop) -> float:
        """Count what has come off the wire against the cap on bandwidth, and give the seconds to wait."""
        amount, hop.charged = hop.attempt.received - hop.charged, hop.attempt.received
        return self._bandwidth.take(amount, on_credit=True) if self._bandwidth and amount else 0.0


def _failure_of(error: Exception, hop: Hop) -> Failure:
    """No text of a server or a library gets into a message."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return failure_of_handshake(error.certificate_error)
        case aiohttp.ClientConnectorError(os_error=ssl.SSLError() | ConnectionResetError() | ConnectionAbortedError()):
            return failure_of_handshake(error.os_error)
        case OSError() if error.errno in failures.SHORTAGES and not hop.attempt.status:
            return failures.SHORT
        case aiohttp.ClientHttpProxyError():
            return Failure("proxy", f"The proxy answered {error.status}")
        case aiohttp.ClientProxyConnectionError():
            return failures.NO_PROXY
        case aiohttp.ClientConnectorError():
            return Failure("connect", "Cannot connect" + (f": {os.strerror(error.errno)}" if error.errno else ""))
        case aiohttp.ClientResponseError() | HttpProcessingError() | ValueError():
            return failures.INVALID_URL if isinstance(error, ValueError) and not hop.replies else failures.NOT_HTTP
        case TimeoutError() if hop.replies and hop.attempt.received and monotonic() > hop.attempt.deadline:
            return Failure("timeout", "The download took longer than total_timeout")
        case TimeoutError():
            return Failure("timeout", "The server did not answer in time" if hop.replies else "Connecting timed out")
    return failures.CUT_SHORT if hop.attempt.status else failures.NO_REPLY


def _exact(target: Target) -> URL:
    path, mark, query = target.path.partition("?")
    # yarl would drop the mark of an empty query.
    path += "" if query else mark
    return URL.build(scheme=target.site.scheme, authority=target.site.host, path=path, query_string=query, encoded=True)
