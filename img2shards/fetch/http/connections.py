"""Make connections for aiohttp: our resolver, the guard on addresses, TLS, and a bound on those that lie idle."""

import asyncio
import errno
import math
import random
import socket
import ssl
from contextlib import ExitStack, closing
from time import monotonic
from typing import Any, cast

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.connector import Connection

from img2shards.fetch.failures import NO_PROXY, RowError
from img2shards.fetch.http import dns, tls
from img2shards.fetch.http.hop import Hop, ReplyFilter
from img2shards.fetch.http.tls_transport import TlsTransport
from img2shards.fetch.policy import addresses
from img2shards.records import Failure

_SPARE = 32
"""Idle connections, beyond which only those are kept whose host has rows waiting."""
_IDLE_SECONDS = 5
"""An idle connection may lock other processes out of a host that takes few."""
_ADDRESSES_TRIED = 3
"""Of each IP version."""
_NO_DNS = 8
"""Behind a proxy, when this many lookups have failed and none has worked, only the proxy can look names up."""


class HopRequest(aiohttp.ClientRequest):
    """Carries a hop from the session to the connector."""

    hop: Hop

    def is_ssl(self) -> bool:
        """The connector adds TLS itself, except in a proxy's tunnel."""
        return self.proxy is not None and super().is_ssl()


class _Lookups(AbstractResolver):
    def __init__(self, resolver: dns.Resolver) -> None:
        self._resolver = resolver

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_INET) -> list[ResolveResult]:
        """The addresses of a site have just been cached and judged, so only a proxy's name can fail here."""
        if not isinstance(found := await self._resolver.addresses(host), tuple):
            raise found if isinstance(found, OSError) else RowError(NO_PROXY)
        found = tuple(random.sample(found, len(found)))
        tried = [a for six in (False, True) for a in [a for a in found if (":" in a) == six][:_ADDRESSES_TRIED]]
        return [ResolveResult(hostname=host, host=a, port=port, family=family, proto=0, flags=0) for a in tried]

    async def close(self) -> None:
        """The resolver's owner closes it."""


class Connector(aiohttp.TCPConnector):
    """It overrides only `connect`, and puts our layers under aiohttp's protocol by asyncio's own interfaces."""

    def __init__(self, resolver: dns.Resolver, contexts: tls.Contexts, max_idle: int, *, race: bool) -> None:
        super().__init__(
            limit=0,
            resolver=_Lookups(resolver),
            use_dns_cache=False,
            keepalive_timeout=_IDLE_SECONDS,
            happy_eyeballs_delay=0.5 if race else None,
        )
        self._names, self._contexts, self._max_idle = resolver, contexts, max_idle
        self._idle: dict[ReplyFilter, None] = {}
        self._failed_lookups = 0.0

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **named: Any) -> Connection:
        hop = cast(HopRequest, req).hop
        await self._judge_addresses(hop)
        while True:
            with ExitStack() as unless_taken:
                connection = unless_taken.enter_context(closing(await super().connect(req, *args, **named)))
                if await self._take(connection, hop):
                    unless_taken.pop_all()
                    return connection

    def release(self, hop: Hop) -> None:
        """The hop has ended. If its connection is open, and no other has taken it yet, it lies idle."""
        replies, hop.replies = hop.replies, None
        if replies and replies.hop is hop:
            replies.hop = None
            if not self._keeps(hop):
                replies.transport.abort()
            elif not replies.transport.is_closing():
                self._idle[replies] = None
                self.close_idle(leave=self._max_idle)
            elif hop.attempt.keep_alive and replies.tls and not replies.tls.session_reused:
                # Keeping a session costs most of what resuming it saves, so it must be sure to be needed.
                self._contexts.sessions[hop.target.site.host, replies.tls.context] = replies.tls.session

    def close_idle(self, leave: int = 0) -> None:
        while len(self._idle) > leave:
            del self._idle[oldest := next(iter(self._idle))]
            oldest.transport.abort()

    def no_route(self, error: OSError) -> bool:
        """Whether the error says that this machine has no way out. It may have IPv6 alone."""
        if error.errno == errno.ENETUNREACH and self._names.ipv4_works is None:
            self._names.ipv4_works = False
            self._names.forget()
        return error.errno in (errno.ENETUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL)

    def _keeps(self, hop: Hop) -> bool:
        return not hop.attempt.close and (hop.attempt.keep_alive or len(self._idle) < _SPARE)

    async def _judge_addresses(self, hop: Hop) -> None:
        """Raise RowError, before any socket is opened, unless the site has addresses that are allowed."""
        site, names = hop.target.site, self._names
        found: dns.Answer | None = (site.name,) if site.is_address else names.cache.kept.get(site.name)
        # A proxy picks the address, so our own lookup is the nearest thing to checking it.
        if found is None and (not hop.proxy or (hop.public_only and self._failed_lookups < _NO_DNS)):
            # A lookup has a time limit of its own, which starts once it is sent.
            with hop.hold():
                found = await names.addresses(site.name)
            hop.attempt.looked_up = dns.is_answer(found)
            self._failed_lookups += -math.inf if isinstance(found, tuple) else not dns.is_answer(found)
        if isinstance(found, OSError):
            raise OSError(*found.args)
        if isinstance(found, Failure) and not hop.proxy:
            raise RowError(found)
        hop.public = addresses.is_public(found[0]) if isinstance(found, tuple) else site.name != "localhost"
        if isinstance(found, tuple) and (objection := addresses.objection(found[0], hop.public_only)):
            raise RowError(objection)

    async def _take(self, connection: Connection, hop: Hop) -> bool:
        """Make a connection ready for the hop. False if it needs another."""
        transport = connection.transport
        if not transport or transport.is_closing() or not (peer := transport.get_extra_info("peername")):
            raise aiohttp.ServerDisconnectedError
        hop.attempt.connected = True
        # The name may have had another address when this connection was opened.
        if not hop.proxy and (objection := addresses.objection(peer[0], hop.public_only)):
            raise RowError(objection)
        above = cast(asyncio.Protocol, transport.get_protocol())
        if isinstance(above, ReplyFilter):
            if hop.fresh:
                return False
            replies, hop.attempt.reused = above, True
        else:
            if hop.public and ":" not in peer[0]:
                self._names.ipv4_works = True
            transport.set_protocol(replies := ReplyFilter(transport, above, self._idle))
            if hop.target.site.scheme == "https" and not await self._secure(replies, above, hop):
                return False
        replies.serve(hop, keep=self._keeps(hop))
        hop.replies, hop.attempt.heard = replies, monotonic()
        return True

    async def _secure(self, replies: ReplyFilter, above: asyncio.Protocol, hop: Hop) -> bool:
        """Shake hands, unless aiohttp has. False if the host has turned down the one curve that it was offered."""
        site, name = hop.target.site, hop.target.site.name.rstrip(".")
        if not (established := replies.transport.get_extra_info("ssl_object")):
            context, issuers = self._contexts.for_host(site.host), self._contexts.issuers.get(site.host)
            session = self._contexts.sessions.get((site.host, context))
            above.connection_made(secure := TlsTransport(replies.transport, replies, context, name, session))
            try:
                await secure.handshake()
            except OSError as error:
                if not isinstance(error, ssl.SSLCertVerificationError):
                    if self._contexts.fall_back(site.host, context):
                        return False
                elif error.verify_code in tls.ISSUER_MISSING:
                    hop.incomplete_chain = secure.certificates(verified=False)
                raise RowError(tls.failure_of_handshake(error)) from None
            # OpenSSL takes any self-signed certificate that it was given for a root, and a fetched one is none.
            if issuers and not secure.tls.session_reused and secure.certificates(verified=True)[-1] in issuers:
                raise RowError(Failure("tls", "The TLS certificate is from an unknown authority"))
            established = replies.tls = secure.tls
        if not tls.is_for(established, name):
            raise RowError(Failure("tls", "The TLS certificate is for another host name"))
        return True
