"""Look names up: one lookup at a time for each name, a bounded cache, and not too many at once for the resolver."""

import asyncio
import contextlib
import math
import os
import socket
from collections import Counter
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
AT_ONCE, _SLOT_SECONDS = 64, 1.0
"""A query that is dropped keeps its slot this long, which slows us down when the resolver is swamped."""
_CHANNEL_DESCRIPTORS = 6
_MISSING = (ares.ARES_ENOTFOUND, ares.ARES_ENODATA, ares.ARES_EBADNAME, ares.ARES_ENONAME)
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
        self._channel: aiodns.DNSResolver | None = None
        self._users: Counter[aiodns.DNSResolver] = Counter()
        self._asked = 0

    async def addresses(self, name: str) -> Answer:
        return await self.cache.get(name, lambda: self._look_up(name))

    def forget(self, name: str | None = None) -> None:
        """Make the next lookup of this name, or of every name, go to the resolver."""
        for each in [name] if name else list(self.cache.kept):
            self.cache.kept.pop(each, None)
        # c-ares keeps a cache of its own, which has no bound and can be cleared only by a new channel.
        self._channel = None

    async def close(self) -> None:
        for channel in self._users:
            await channel.close()

    async def _look_up(self, name: str) -> Answer:
        try:
            answer = await self._ask(name, socket.AF_UNSPEC if self.ipv4_works is False else socket.AF_INET)
            return answer or await self._ask(name, socket.AF_INET6) or NOT_FOUND
        except OSError as shortage:
            return shortage

    async def _ask(self, name: str, family: socket.AddressFamily) -> tuple[str, ...] | Failure:
        self.waiting += 1
        async with self._slots:
            self.waiting -= 1
            channel = self._open_channel()
            query = channel.getaddrinfo(name, family, type=socket.SOCK_STREAM, flags=_NO_SORT)
            # An error that comes after we have given up would otherwise be logged.
            query.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._users[channel] += 1
            await asyncio.wait([query], timeout=min(_SLOT_SECONDS, self._timeout))
        # The wait is in steps, so that a process that was suspended does not time out as it wakes.
        for _ in range(math.ceil(self._timeout) - 1):
            if not query.done():
                await asyncio.wait([query], timeout=1)
        self._users[channel] -= 1
        answer = _read_answer(query) if query.done() else TIMED_OUT
        await self._close_old_channels()
        return answer

    def _open_channel(self) -> aiodns.DNSResolver:
        self._asked += 1
        if self._channel and self._asked % CACHE_SIZE:
            _check_descriptors(1)
            return self._channel
        _check_descriptors(_CHANNEL_DESCRIPTORS)
        # After quick answers c-ares waits only 0.25 s, doubling with each try, so slow names need many tries.
        # ndots=1 spares every name a walk through the search domains, which Kubernetes sets up.
        flags = _EDNS | (_NO_SEARCH if self._servers else 0)
        self._channel = aiodns.DNSResolver(self._servers or None, timeout=0.5, tries=7, ndots=1, flags=flags)
        return self._channel

    async def _close_old_channels(self) -> None:
        for channel in [each for each, users in self._users.items() if not users and each is not self._channel]:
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
    return TIMED_OUT if error.args[0] == ares.ARES_ETIMEOUT else FAILED


def _check_descriptors(count: int) -> None:
    """c-ares reports a lack of descriptors as a resolver that cannot be reached. This raises the true error."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
