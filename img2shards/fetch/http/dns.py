"""Look names up: one lookup in flight per name, a bounded cache, and no more at once than the resolver can take."""

import asyncio
import math
import os
import socket
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import aiodns
from aiodns import error as ares
from cachetools import TTLCache

from img2shards.fetch.clock import Clock
from img2shards.fetch.failures import SHORTAGES, RowError
from img2shards.records import Failure

NOT_FOUND = Failure("dns_not_found", "The host name does not exist")
TIMED_OUT = Failure("dns_timeout", "The name lookup timed out")
FAILED = Failure("dns_timeout", "The resolver failed or refused")

CACHE_SIZE = 4096
_CACHE_SECONDS = 300.0
_FEWEST, _FIRST, _MOST = 16, 64, 256
_SLOW, _REPEAT_EVERY = 0.6, 1.0
_CHANNEL_DESCRIPTORS = 6
_MISSING = frozenset({ares.ARES_ENOTFOUND, ares.ARES_ENODATA, ares.ARES_EBADNAME, ares.ARES_ENONAME})
_NO_SEARCH, _EDNS = 1 << 5, 1 << 8

Answer = tuple[str, ...] | Failure | OSError


@dataclass(slots=True, eq=False)
class _Lookup:
    name: str
    waiters: list["asyncio.Future[Answer]"]
    started: float = math.inf
    family: socket.AddressFamily = socket.AF_INET
    open: bool = True


class Resolver:
    def __init__(self, servers: tuple[str, ...], timeout: float, clock: Clock) -> None:
        self.answered_at = -1.0
        self.limit: float = _FIRST
        self._servers, self._timeout, self._clock = servers, timeout, clock
        self._cache: TTLCache[str, Answer] = TTLCache(CACHE_SIZE, _CACHE_SECONDS, clock.now)
        self._lookups: dict[str, _Lookup] = {}
        self._waiting: deque[_Lookup] = deque()
        self._in_slots: set[_Lookup] = set()
        self._channel: aiodns.DNSResolver | None = None
        self._channels: dict[aiodns.DNSResolver, dict[object, _Lookup]] = {}
        self._asked = 0
        self._usual = 0.05
        self._shrunk_at = self._repeated_at = -1.0
        # Asking for IPv6 addresses only where there is no IPv4 one halves the queries.
        self._family = socket.AF_INET
        self._has_ipv4 = False

    @property
    def behind(self) -> bool:
        """Many more names wait than can be looked up at once."""
        return len(self._waiting) > 2 * self.limit

    async def addresses(self, name: str) -> tuple[str, ...]:
        if (answer := self._cache.get(name)) is None:
            waiter: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
            if lookup := self._lookups.get(name):
                lookup.waiters.append(waiter)
            else:
                lookup = self._lookups[name] = _Lookup(name, [waiter])
                self._waiting.append(lookup)
                self._start_waiting()
            answer = await waiter
        if isinstance(answer, Failure):
            raise RowError(answer)
        if isinstance(answer, OSError):
            raise OSError(*answer.args)
        return answer

    def forget(self, names: Iterable[str] | None = None) -> None:
        """Make the next lookup of these names, or of all, go to the resolver."""
        for name in list(self._cache) if names is None else names:
            self._cache.pop(name, None)
        self._retire_channel()

    def no_route(self) -> None:
        """This machine may have IPv6 alone."""
        if self._family != socket.AF_UNSPEC and not self._has_ipv4:
            self._family = socket.AF_UNSPEC
            self.forget()

    def ipv4_works(self) -> None:
        self._family, self._has_ipv4 = socket.AF_INET, True

    async def tick(self) -> None:
        now = self._clock.now()
        slow = [lookup for lookup in self._lookups.values() if now - lookup.started > _SLOW]
        for lookup in slow:
            if now - lookup.started > self._timeout:
                self._finish(lookup, TIMED_OUT)
            elif lookup in self._in_slots:
                # It gives up its slot, so names that never resolve cannot block the others.
                self._in_slots.remove(lookup)
                self._shrink(lookup)
        if slow and now - self._repeated_at > _REPEAT_EVERY:
            self._repeated_at = now
            self._repeat([lookup for lookup in slow if lookup.name in self._lookups])
        self._start_waiting()
        for channel, queries in list(self._channels.items()):
            if channel is not self._channel and not any(lookup.open for lookup in queries.values()):
                del self._channels[channel]
                await channel.close()

    async def close(self) -> None:
        for lookup in self._lookups.values():
            lookup.open = False
        self._waiting.clear()
        self._lookups.clear()
        self._retire_channel()
        await self.tick()

    def _retire_channel(self) -> None:
        # c-ares keeps a cache of its own that has no bound and cannot be cleared.
        self._channel, self._asked = None, 0

    def _open_channel(self, timeout: float, tries: int) -> aiodns.DNSResolver:
        # ndots=1 spares every name a walk through the search domains, which Kubernetes sets up.
        flags = _EDNS | (_NO_SEARCH if self._servers else 0)
        channel = aiodns.DNSResolver(self._servers or None, timeout=timeout, tries=tries, ndots=1, flags=flags)
        self._channels[channel] = {}
        return channel

    def _start_waiting(self) -> None:
        while self._waiting and len(self._in_slots) < self.limit:
            lookup = self._waiting.popleft()
            if self._channel is None or self._asked >= CACHE_SIZE:
                if shortage := _shortage(_CHANNEL_DESCRIPTORS):
                    self._finish(lookup, shortage)
                    continue
                self._channel, self._asked = self._open_channel(timeout=0.5, tries=3), 0
            self._asked += 1
            lookup.started, lookup.family = self._clock.now(), self._family
            self._in_slots.add(lookup)
            self._ask(lookup, self._channel)

    def _repeat(self, lookups: list[_Lookup]) -> None:
        """After a few quick answers c-ares waits only 0.25 s and drops later ones. A new channel waits in full."""
        if lookups and not _shortage(2 * _CHANNEL_DESCRIPTORS):
            channel = self._open_channel(timeout=4.0, tries=1)
            for lookup in lookups:
                self._ask(lookup, channel)

    def _ask(self, lookup: _Lookup, channel: aiodns.DNSResolver) -> None:
        family, queries = lookup.family, self._channels[channel]
        # By the time that the answer is seen, a descriptor may have come free.
        shortage = _shortage(1)
        query = channel.getaddrinfo(lookup.name, family, type=socket.SOCK_STREAM)
        queries[query] = lookup

        def done(_: object) -> None:
            del queries[query]
            error = query.exception()
            code = error.args[0] if error else ares.ARES_ENODATA
            if not lookup.open or code in (ares.ARES_ETIMEOUT, ares.ARES_ECANCELLED, ares.ARES_EDESTRUCTION):
                return
            if not error and (nodes := query.result().nodes):
                self._finish(lookup, tuple(dict.fromkeys(os.fsdecode(node.addr[0]) for node in nodes)))
            elif code == ares.ARES_ENODATA and family == socket.AF_INET:
                lookup.family = socket.AF_INET6
                if channel in self._channels:
                    self._ask(lookup, channel)
            else:
                self._finish(
                    lookup, NOT_FOUND if code in _MISSING else shortage or _shortage(_CHANNEL_DESCRIPTORS) or FAILED
                )
            self._start_waiting()

        query.add_done_callback(done)

    def _finish(self, lookup: _Lookup, answer: Answer) -> None:
        now = self._clock.now()
        del self._lookups[lookup.name]
        lookup.open = False
        self._in_slots.discard(lookup)
        if isinstance(answer, tuple) or answer is NOT_FOUND:
            self.answered_at = now
            self._cache[lookup.name] = answer
            # c-ares repeats a dropped query by itself, so the delay is the only sign of one.
            took = now - lookup.started
            if took > 0.2 + 2 * self._usual:
                self._shrink(lookup)
            else:
                self.limit = min(_MOST, self.limit + 4 / self.limit)
            self._usual += 0.05 * (min(took, 2 * self._usual + 0.01) - self._usual)
        for waiter in lookup.waiters:
            if not waiter.done():
                waiter.set_result(answer)

    def _shrink(self, lookup: _Lookup) -> None:
        if lookup.started > self._shrunk_at:
            self._shrunk_at = self._clock.now()
            self.limit = max(_FEWEST, self.limit * 0.7)


def _shortage(descriptors: int) -> OSError | None:
    """c-ares reports a lack of descriptors as a resolver that cannot be reached."""
    opened = []
    try:
        for _ in range(descriptors):
            opened.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error if error.errno in SHORTAGES else None
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return None
