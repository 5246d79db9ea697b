"""Everything private that we use of aiohttp, behind names of our own.

aiohttp has no public way to see a connection's raw bytes, to bound its idle connections, or to supply the TLS layer.
"""

import asyncio
import inspect
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.client_reqrep import ConnectionKey
from aiohttp.connector import Connection

from img2shards.errors import UsageError

_LAST_TESTED = "3.14"
_PARAMETERS = {
    "_get": {"key", "traces"},
    "_release": {"key", "protocol", "should_close"},
    "_get_ssl_context": {"req"},
    "_wrap_create_connection": {"req", "kwargs"},
}

Opened = tuple[asyncio.Transport, ResponseHandler]


class BaseProtocol(ResponseHandler):
    """aiohttp's protocol for one connection, with three corrections."""

    pool_key: ConnectionKey

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # aiohttp would also set TCP_NODELAY, which both event loops have done already.
        self.transport = cast(asyncio.Transport, transport)

    def set_exception(self, exc: BaseException, *cause: Any, **named: Any) -> None:
        # aiohttp reports whatever its parser raises as a bad reply.
        exc = next((each for each in cause if isinstance(each, MemoryError)), exc)
        # It does not tell the body's reader of a bad chunk, which would wait until it timed out.
        if self._payload is not None and not self._payload.is_eof() and self._payload.exception() is None:
            self._payload.set_exception(exc)
        super().set_exception(exc, *cause, **named)

    def close(self) -> None:
        # A polite TLS goodbye costs CPU, and can keep the descriptor for 30 s.
        self.abort()


class BaseConnector(aiohttp.TCPConnector):
    """Turns the private steps of aiohttp's connector into methods for a subclass to write."""

    def __init__(self, protocol: type[BaseProtocol], **options: Any) -> None:
        super().__init__(**options)
        self._factory = partial(cast(type[ResponseHandler], protocol), loop=self._loop)

    def may_reuse(self) -> bool:
        raise NotImplementedError

    def released(self, protocol: BaseProtocol) -> None:
        """A request has ended. If its connection is still open, it is idle now."""
        raise NotImplementedError

    def tls_context(self, request: aiohttp.ClientRequest) -> ssl.SSLContext:
        raise NotImplementedError

    async def open_tls(
        self, request: aiohttp.ClientRequest, name: str, open_plain: Callable[[], Awaitable[Opened]]
    ) -> Opened:
        """Make a TLS connection that goes through no proxy."""
        raise NotImplementedError

    def drop_idle(self, protocol: BaseProtocol) -> None:
        protocol.close()
        if pool := self._conns.get(protocol.pool_key):
            for entry in pool:
                if entry[0] is protocol:
                    pool.remove(entry)
                    break
            if not pool:
                del self._conns[protocol.pool_key]

    async def _get(self, key: ConnectionKey, traces: Any) -> Connection | None:
        return await super()._get(key, traces) if self.may_reuse() else None

    def _release(self, key: ConnectionKey, protocol: ResponseHandler, *, should_close: bool = False) -> None:
        super()._release(key, protocol, should_close=should_close)
        ours = cast(BaseProtocol, protocol)
        ours.pool_key = key
        self.released(ours)

    def _get_ssl_context(self, req: aiohttp.ClientRequest) -> ssl.SSLContext | None:
        return self.tls_context(req) if req.is_ssl() else None

    async def _wrap_create_connection(self, *args: Any, req: aiohttp.ClientRequest, **named: Any) -> Opened:
        connect = partial(super()._wrap_create_connection, *args, req=req)
        if named["ssl"] is None or named.get("client_error") is aiohttp.ClientProxyConnectionError:
            return await connect(**named)
        name, _ = named.pop("server_hostname"), named.pop("ssl")
        return await self.open_tls(req, name, partial(connect, **named))


def never_resend(session: aiohttp.ClientSession) -> None:
    """aiohttp would repeat a dropped request in silence, outside our count of retries and our rate cap."""
    session._retry_connection = False


def check_aiohttp() -> None:
    """An override that aiohttp no longer calls would fail in silence, so a release that renames one is refused."""
    changed = [
        f"TCPConnector.{name}"
        for name, wanted in _PARAMETERS.items()
        if not wanted <= inspect.signature(getattr(aiohttp.TCPConnector, name, lambda: None)).parameters.keys()
    ]
    attributes: dict[type, tuple[str, ...]] = {
        aiohttp.BaseConnector: ("_factory", "_conns", "_loop"),
        aiohttp.ClientSession: ("_retry_connection",),
        ResponseHandler: ("_payload",),
    }
    for owner, names in attributes.items():
        assigned = inspect.unwrap(vars(owner)["__init__"]).__code__.co_names
        changed += [f"{owner.__name__}.{name}" for name in names if name not in assigned]
    if changed:
        raise UsageError(
            f"aiohttp {aiohttp.__version__} has changed {', '.join(changed)}, which img2shards relies on. "
            f'Upgrade img2shards, or run: pip install "aiohttp=={_LAST_TESTED}.*"'
        )
