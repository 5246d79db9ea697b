"""Look names up: one lookup at a time for each name, a bounded cache, and not too many at once for the resolver."""

import asyncio
import contextlib
import os
import socket
import time
import weakref
from functools import lru_cache
from typing import Any

import aiodns
from aiodns import error as ares

from img2shards.fetch.policy import addresses
from img2shards.fetch.shared_cache import SharedCache
from img2shards.records import Failure

NOT_FOUND = Failure("dns_not_found", "The host name does not exist")
TIMED_OUT = Failure("dns_timeout", "The name lookup timed out")
FAILED = Failure("dns_timeout", "The resolver failed or refused")
CACHE_SIZE, _CACHE_SECONDS = 4096, 300.0
AT_ONCE, _REPEAT_SECONDS = 64, 1.0
"""A query that is dropped keeps its slot until it is repeated, which slows us down when the resolver is swamped."""
_CHANNEL_DESCRIPTORS, _CHANNELS_PER_CACHE = 6, 8
_ERRORS: dict[int, tuple[()] | Failure] = {
    ares.ARES_ENODATA: (),  # The name exists, and has no address of this family.
    **dict.fromkeys((ares.ARES_ENOTFOUND, ares.ARES_EBADNAME, ares.ARES_ENONAME), NOT_FOUND),
    **dict.fromkeys((ares.ARES_ETIMEOUT, ares.ARES_ECANCELLED, ares.ARES_EDESTRUCTION), TIMED_OUT),
}
_NO_SEARCH, _NO_SORT, _EDNS = 1 << 5, 1 << 7, 1 << 8
"""Flags of c-ares. To sort addresses, it would open a socket for each."""

Answer = tuple[str, ...] | Failure | OSError
"""A name's addresses, why it has none, or what this machine lacked to ask."""


class Resolver:
    def __init__(self, servers: tuple[str, ...], timeout: float) -> None:
        self._servers, self._timeout = servers, timeout
        self.cache = SharedCache[Answer](CACHE_SIZE, lambda answer: _CACHE_SECONDS if is_answer(answer) else 0)
        self.ipv4_works: bool | None = None
        """Asking for IPv6 addresses only where IPv4 is of no use halves the queries."""
        self.waiting = self._asked = 0
        self._slots = asyncio.Semaphore(AT_ONCE)
        # A channel that is pushed out of here closes itself once its last query has ended.
        self._channel = lru_cache(maxsize=3)(self._open_channel)
        self._open_channels = weakref.WeakSet[aiodns.DNSResolver]()

    async def addresses(self, name: str) -> Answer:
        return await self.cache.get(name, lambda: self._look_up(name))

    def forget(self, name: str | None = None) -> None:
        """Make the next lookup of this name, or of every name, go to the resolver."""
        self.cache.kept.pop(name, None) if name else self.cache.kept.clear()
        self._channel.cache_clear()

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._open_channels))

    async def _look_up(self, name: str) -> Answer:
        try:
            answer = await self._ask(name, socket.AF_UNSPEC if self.ipv4_works is False else socket.AF_INET)
            return answer or await self._ask(name, socket.AF_INET6) or NOT_FOUND
        except OSError as shortage:
            return shortage

    async def _ask(self, name: str, family: socket.AddressFamily) -> tuple[str, ...] | Failure:
        queries: list[asyncio.Future[Any]] = []

        async def send(channel: aiodns.DNSResolver) -> tuple[str, ...] | Failure:
            """One more query. Give the answer to any of them, or TIMED_OUT when it is time for the next."""
            _check_descriptors(1)
            query = channel.getaddrinfo(name, family, type=socket.SOCK_STREAM, flags=_NO_SORT)
            queries.append(asyncio.gather(query, return_exceptions=True))
            waiting = [each for each in queries if each is queries[-1] or not each.done()]
            await asyncio.wait(waiting, timeout=min(_REPEAT_SECONDS, self._timeout), return_when="FIRST_COMPLETED")
            answers = (_read_answer(*each.result()) for each in queries if each.done())
            return next((answer for answer in answers if answer is not TIMED_OUT), TIMED_OUT)

        self.waiting += 1
        async with self._slots:
            self.waiting, self._asked, deadline = self.waiting - 1, self._asked + 1, time.monotonic() + self._timeout
            # c-ares keeps a cache of its own, which has no bound and can be cleared only by a new channel.
            answer = await send(self._channel(self._asked * _CHANNELS_PER_CACHE // CACHE_SIZE, timeout=0.5, tries=3))
        # After a few quick answers it waits only 0.25 s, and drops later ones. A new channel waits in full.
        while answer is TIMED_OUT and time.monotonic() < deadline:
            answer = await send(self._channel(int(time.monotonic()), timeout=5.0, tries=1))
        return answer

    def _open_channel(self, generation: int, *, timeout: float, tries: int) -> aiodns.DNSResolver:
        _check_descriptors(_CHANNEL_DESCRIPTORS)
        # ndots=1 spares every name a walk through the search domains, which Kubernetes sets up.
        flags = _EDNS | (_NO_SEARCH if self._servers else 0)
        channel = aiodns.DNSResolver(self._servers or None, timeout=timeout, tries=tries, ndots=1, flags=flags)
        self._open_channels.add(channel)
        return channel


def is_answer(answer: Answer) -> bool:
    """Whether a resolver has spoken."""
    return isinstance(answer, tuple) or answer is NOT_FOUND


def _read_answer(result: Any) -> tuple[str, ...] | Failure:
    if not isinstance(result, BaseException):
        return addresses.most_public(os.fsdecode(node.addr[0]) for node in result.nodes)
    if (answer := _ERRORS.get(result.args[0], FAILED)) is FAILED:
        _check_descriptors(_CHANNEL_DESCRIPTORS)
    return answer


def _check_descriptors(count: int) -> None:
    """c-ares reports a lack of descriptors as a resolver that cannot be reached. This raises the true error."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
