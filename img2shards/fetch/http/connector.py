"""Connections: our resolver, the address guard, and a bounded pool of idle ones."""

import socket
import ssl
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, cast

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.connector import Connection

from img2shards.fetch.failures import NO_PROXY, SHORTAGES, RowError
from img2shards.fetch.http.aiohttp_internals import BaseConnector, BaseProtocol, Opened
from img2shards.fetch.http.attempt import CURRENT
from img2shards.fetch.http.dns import Resolver
from img2shards.fetch.http.errors import ISSUER_MISSING, UNKNOWN_AUTHORITY
from img2shards.fetch.http.protocol import Protocol
from img2shards.fetch.http.tls import Contexts
from img2shards.fetch.http.tls_transport import TlsTransport
from img2shards.fetch.policy import addresses

_SPARE = 32
"""Idle connections to hosts for which no row is known to wait."""
_ADDRESSES_TRIED = 3


def guarded_socket(info: aiohttp.AddrInfoType) -> socket.socket:
    """Every connection starts here, whether its address was written out, looked up or redirected to."""
    family, kind, protocol, _, address = info
    attempt = CURRENT.get()
    if not attempt.proxied and (objection := addresses.objection(address[0], attempt.public_only)):
        attempt.objection = objection
        raise PermissionError(objection.message)
    try:
        return socket.socket(family, kind, protocol)
    except OSError as error:
        # The errors of several addresses are merged into one that has no number.
        if error.errno in SHORTAGES:
            attempt.errno = error.errno
        raise


class _Lookups(AbstractResolver):
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._turn = 0

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_INET) -> list[ResolveResult]:
        attempt = CURRENT.get()
        try:
            # A lookup has a time limit of its own, which starts once it is sent.
            with attempt.hold():
                found = await self._resolver.addresses(host)
        except RowError:
            if attempt.proxied:
                raise RowError(NO_PROXY) from None
            raise
        self._turn += 1
        turn = self._turn % len(found)
        found = found[turn:] + found[:turn]
        found = (
            *[address for address in found if ":" not in address][:_ADDRESSES_TRIED],
            *[address for address in found if ":" in address][:_ADDRESSES_TRIED],
        )
        return [ResolveResult(hostname=host, host=a, port=port, family=family, proto=0, flags=0) for a in found]

    async def close(self) -> None:
        """The resolver's owner closes it."""


class Connector(BaseConnector):
    def __init__(self, resolver: Resolver, *, verify: bool, max_idle: int, race_addresses: bool) -> None:
        super().__init__(
            Protocol,
            limit=0,
            resolver=_Lookups(resolver),
            use_dns_cache=False,
            socket_factory=guarded_socket,
            happy_eyeballs_delay=0.5 if race_addresses else None,
        )
        self._names = resolver
        self.contexts = Contexts(verify=verify)
        self._max_idle = max_idle
        self._wanted: OrderedDict[BaseProtocol, None] = OrderedDict()
        self._spare: OrderedDict[BaseProtocol, None] = OrderedDict()

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout) -> Connection:
        attempt = CURRENT.get()
        connection = await super().connect(req, traces, timeout)
        protocol = cast(Protocol, connection.protocol)
        attempt.reused = bool(protocol.address)
        if attempt.reused:
            self._wanted.pop(protocol, None)
            self._spare.pop(protocol, None)
        else:
            peer = protocol.transport.get_extra_info("peername") if protocol.transport else None
            if not peer:
                connection.close()
                raise aiohttp.ServerDisconnectedError
            protocol.address = peer[0]
            if ":" not in protocol.address and addresses.is_public(protocol.address):
                self._names.ipv4_works()
        if attempt.proxied:
            site = attempt.target.site
            attempt.public = addresses.is_public(site.name) if site.is_address else site.name != "localhost"
        else:
            attempt.public = addresses.is_public(protocol.address)
            # An idle connection may have been opened for a row that was allowed a private address.
            if attempt.public_only and not attempt.public:
                connection.release()
                raise RowError(addresses.NOT_PUBLIC)
        protocol.serve(attempt)
        attempt.connected = True
        attempt.heard = attempt.clock.now()
        return connection

    def close_idle(self) -> None:
        for idle in (self._spare, self._wanted):
            while idle:
                self.drop_idle(idle.popitem()[0])

    def may_reuse(self) -> bool:
        return not CURRENT.get().fresh

    def released(self, protocol: BaseProtocol) -> None:
        ours = cast(Protocol, protocol)
        attempt, ours.attempt = ours.attempt, None
        if protocol.is_connected():
            (self._wanted if attempt and attempt.more_to_come else self._spare)[protocol] = None
            if len(self._spare) > _SPARE or len(self._spare) + len(self._wanted) > self._max_idle:
                self.drop_idle((self._spare or self._wanted).popitem(last=False)[0])

    def tls_context(self, request: aiohttp.ClientRequest) -> ssl.SSLContext:
        attempt = CURRENT.get()
        return self.contexts.general if attempt.proxied else self.contexts.for_host(attempt.target.site.host)

    async def open_tls(
        self, request: aiohttp.ClientRequest, name: str, open_plain: Callable[[], Awaitable[Opened]]
    ) -> Opened:
        attempt, secure = CURRENT.get(), None
        host = attempt.target.site.host
        context, issuers = self.tls_context(request), self.contexts.issuers.get(host, ())
        plain, protocol = await open_plain()
        peer = plain.get_extra_info("peername")
        try:
            if plain.is_closing():
                raise ConnectionResetError
            protocol.transport = secure = TlsTransport(plain, protocol, context, name)
            await secure.handshake()
            # OpenSSL takes any self-signed certificate that it was given for a root, and a fetched one is none.
            if issuers and secure.certificates(verified=True)[-1] in issuers:
                raise RowError(UNKNOWN_AUTHORITY)
        except BaseException as error:
            plain.abort()
            if not isinstance(error, OSError):
                raise
            if secure and isinstance(error, ssl.SSLCertVerificationError):
                if error.verify_code in ISSUER_MISSING:
                    attempt.incomplete_chain, attempt.added_issuers = secure.certificates(verified=False), issuers
                    attempt.public = not peer or addresses.is_public(peer[0])
            elif self.contexts.fall_back(host, context):
                return await self.open_tls(request, name, open_plain)
            # As this type, it makes aiohttp try the host's next address.
            raise aiohttp.ClientConnectorError(request.connection_key, error) from None
        return secure, protocol
