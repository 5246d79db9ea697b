"""Look names up: one lookup at a time for each name, a bounded cache, and not too many at once for the resolver."""

import asyncio
import contextlib
import math
import os
import socket
import time
from collections import Counter
from functools import partial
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
_CHANNEL_DESCRIPTORS = 6
_MISSING = (ares.ARES_ENOTFOUND, ares.ARES_ENODATA, ares.ARES_EBADNAME, ares.ARES_ENONAME)
_UNANSWERED = (ares.ARES_ETIMEOUT, ares.ARES_ECANCELLED, ares.ARES_EDESTRUCTION)
_NO_SEARCH, _EDNS = 1 << 5, 1 << 8
_NO_SORT = 1 << 7
"""To sort addresses, c-ares would open a socket for each."""

Answer = tuple[str, ...] | Failure | OSError
"""A name's addresses, why it has none, or what this machine lacked to ask."""


class Resolver:
    def __init__(self, servers: tuple[str, ...], timeout: float) -> None:
        self._servers, self._timeout = servers, timeout
        self.cache = SharedCache[Answer](CACHE_SIZE, lambda answer: _CACHE_SECONDS if is_answer(answer) else 0)
        self.ipv4_works: bool | None = None
        """Asking for IPv6 addresses only where IPv4 is of no use halves the queries."""
        self.waiting = 0
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._current: dict[str, tuple[int, aiodns.DNSResolver]] = {}
        self._users: Counter[aiodns.DNSResolver] = Counter()
        self._asked = 0

    async def addresses(self, name: str) -> Answer:
        return await self.cache.get(name, lambda: self._look_up(name))

    def forget(self, name: str | None = None) -> None:
        """Make the next lookup of this name, or of every name, go to the resolver."""
        for each in [name] if name else list(self.cache.kept):
            self.cache.kept.pop(each, None)
        # c-ares keeps a cache of its own, which has no bound and can be cleared only by a new channel.
        self._current.clear()

    async def close(self) -> None:
        for channel in list(self._users):
            await channel.close()

    async def _look_up(self, name: str) -> Answer:
        try:
            answer = await self._ask(name, socket.AF_UNSPEC if self.ipv4_works is False else socket.AF_INET)
            return answer or await self._ask(name, socket.AF_INET6) or NOT_FOUND
        except OSError as shortage:
            return shortage

    async def _ask(self, name: str, family: socket.AddressFamily) -> tuple[str, ...] | Failure:
        answered: asyncio.Future[asyncio.Future[Any]] = asyncio.get_running_loop().create_future()

        def ended(channel: aiodns.DNSResolver, query: "asyncio.Future[Any]") -> None:
            self._users[channel] -= 1
            error = None if query.cancelled() else query.exception()
            if not answered.done() and not query.cancelled() and not (error and error.args[0] in _UNANSWERED):
                answered.set_result(query)

        async def send(channel: aiodns.DNSResolver) -> None:
            self._users[channel] += 1
            query = channel.getaddrinfo(name, family, type=socket.SOCK_STREAM, flags=_NO_SORT)
            query.add_done_callback(partial(ended, channel))
            await asyncio.wait([answered], timeout=min(_REPEAT_SECONDS, self._timeout))

        self.waiting += 1
        async with self._slots:
            self.waiting -= 1
            self._asked += 1
            await send(self._channel("first", self._asked // CACHE_SIZE, timeout=0.5, tries=3))
        # After a few quick answers c-ares waits only 0.25 s and drops later ones. A new channel waits in full.
        for _ in range(math.ceil(self._timeout / _REPEAT_SECONDS) - 1):
            if not answered.done():
                await send(self._channel("repeat", int(time.monotonic()), timeout=5.0, tries=1))
        await self._close_old_channels()
        return _read_answer(answered.result()) if answered.done() else TIMED_OUT

    def _channel(self, use: str, generation: int, *, timeout: float, tries: int) -> aiodns.DNSResolver:
        """The channel for a use, which is made anew when its generation changes."""
        new = use not in self._current or self._current[use][0] != generation
        _check_descriptors(_CHANNEL_DESCRIPTORS if new else 1)
        if new:
            # ndots=1 spares every name a walk through the search domains, which Kubernetes sets up.
            flags = _EDNS | (_NO_SEARCH if self._servers else 0)
            channel = aiodns.DNSResolver(self._servers or None, timeout=timeout, tries=tries, ndots=1, flags=flags)
            self._current[use] = generation, channel
        return self._current[use][1]

    async def _close_old_channels(self) -> None:
        current = [channel for _, channel in self._current.values()]
        for channel in [each for each, users in self._users.items() if not users and each not in current]:
            if self._users.pop(channel, None) is not None:
                await channel.close()


def is_answer(answer: Answer) -> bool:
    """Whether a resolver has spoken."""
    return isinstance(answer, tuple) or answer is NOT_FOUND


def _read_answer(query: "asyncio.Future[Any]") -> tuple[str, ...] | Failure:
    """Empty if the name exists, but has no address of the family that was asked for."""
    if not (error := query.exception()):
        return addresses.most_public(os.fsdecode(node.addr[0]) for node in query.result().nodes)
    if error.args[0] in _MISSING:
        return () if error.args[0] == ares.ARES_ENODATA else NOT_FOUND
    _check_descriptors(_CHANNEL_DESCRIPTORS)
    return FAILED


def _check_descriptors(count: int) -> None:
    """c-ares reports a lack of descriptors as a resolver that cannot be reached. This raises the true error."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
