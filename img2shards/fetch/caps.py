"""The caps that all workers of a machine share, kept in files. The kernel frees the locks of a killed worker."""

import asyncio
import fcntl
import hashlib
import os
import struct
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from img2shards.errors import StorageError
from img2shards.fetch.scheduling.driver import Wait
from img2shards.fetch.shared_state import SharedState
from img2shards.options.fetch import FetchOptions

_SLOT_POLL = 0.02
_STATE = struct.Struct("dd")


class Rate:
    """A token bucket, stored as the time at which all that was taken is paid for."""

    def __init__(self, descriptor: int, per_second: float, burst_seconds: float) -> None:
        self._descriptor, self._per_second, self._burst = descriptor, per_second, burst_seconds

    def take(self, amount: float, *, on_credit: bool) -> float:
        """The seconds to wait. Without credit, nothing is taken unless that is 0."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            now = time.monotonic()
            written, paid = _STATE.unpack(os.pread(self._descriptor, _STATE.size, 0).ljust(_STATE.size, b"\0"))
            # A file written "later" than now is from before a reboot.
            paid = now if written > now else max(paid, now)
            if not on_credit and paid - self._burst > now:
                return paid - self._burst - now
            paid += amount / self._per_second
            os.pwrite(self._descriptor, _STATE.pack(now, paid), 0)
            return max(0.0, paid - self._burst - now) if on_credit else 0.0
        except OSError as error:
            raise StorageError(f"Cannot update the file of a shared rate limit: {error.strerror}.") from error
        finally:
            with suppress(OSError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


class HostSlots:
    """A host's slots are the bytes of a range in an empty file, and taking one is locking it."""

    def __init__(self, descriptor: int, per_host: int) -> None:
        self._descriptor, self._per_host = descriptor, min(per_host, 1 << 16)
        # A process can lock a byte twice, so it must remember its own.
        self._held: set[int] = set()
        self._awaited: Counter[str] = Counter()

    def take(self, host: str) -> int | None:
        return None if host in self._awaited else self._lock(host)

    async def wait(self, host: str) -> int:
        """Take a slot ahead of this process's rows."""
        self._awaited[host] += 1
        try:
            while (slot := self._lock(host)) is None:
                await asyncio.sleep(_SLOT_POLL)
            return slot
        finally:
            self._awaited -= Counter([host])

    def give_back(self, slot: int) -> None:
        self._held.remove(slot)
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, slot)

    def _lock(self, host: str) -> int | None:
        first = int.from_bytes(hashlib.blake2b(host.encode(), digest_size=5).digest()) << 16
        for slot in range(first, first + self._per_host):
            if slot not in self._held:
                try:
                    fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
                except (BlockingIOError, PermissionError):
                    continue
                self._held.add(slot)
                return slot
        return None


class Caps:
    def __init__(self, options: FetchOptions, shared: SharedState) -> None:
        per_host, requests, bandwidth = options.max_per_host, options.max_requests_per_second, options.max_bandwidth
        self._slots = HostSlots(shared.open("hosts"), per_host) if per_host else None
        self._requests = Rate(shared.open("requests"), requests, 0.02) if requests else None
        self.bandwidth = Rate(shared.open("bandwidth"), bandwidth, 0.1) if bandwidth else None

    def admit(self, host: str) -> Wait | int | None:
        """Unless it gives a wait, a request is counted, and what it gives must go to `give_back` at its end."""
        slot = None
        if self._slots and (slot := self._slots.take(host)) is None:
            return Wait(_SLOT_POLL, "max_per_host", host_only=True)
        for rate, amount, flag in (
            (self.bandwidth, 0, "max_bandwidth"),
            (self._requests, 1, "max_requests_per_second"),
        ):
            if rate and (seconds := rate.take(amount, on_credit=False)):
                self.give_back(slot)
                return Wait(seconds, flag)
        return slot

    def give_back(self, slot: int | None) -> None:
        if self._slots and slot is not None:
            self._slots.give_back(slot)

    async def wait_turn(self) -> None:
        """Count a request that is not a row's, ahead of the rows."""
        if self._requests:
            await asyncio.sleep(self._requests.take(1, on_credit=True))

    @asynccontextmanager
    async def turn(self, host: str) -> AsyncIterator[None]:
        """The same, with one of its host's slots."""
        slot = await self._slots.wait(host) if self._slots else None
        try:
            await self.wait_turn()
            yield
        finally:
            self.give_back(slot)
