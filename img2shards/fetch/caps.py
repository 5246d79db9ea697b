"""The caps that a user sets on requests and bandwidth. They hold for all of a job's processes on one machine."""

import asyncio
import fcntl
import os
import struct
import time
import zlib
from contextlib import ExitStack

from img2shards.fetch.scheduling.records import Wait
from img2shards.fetch.shared_state import SharedState, lock_first_free
from img2shards.options.fetch import FetchOptions
from img2shards.storage.disk import storage_errors

_POLL, _RANGE = 0.02, 1 << 16
_STATE = struct.Struct("dd")


class Rate:
    """A token bucket, stored as the time at which all that was taken is paid for."""

    def __init__(self, descriptor: int, per_second: float, burst_seconds: float) -> None:
        self._descriptor, self._per_second, self._burst = descriptor, per_second, burst_seconds

    def take(self, amount: float, *, on_credit: bool) -> float:
        """The seconds to wait. Without credit, nothing is taken unless that is 0."""
        with storage_errors("the file of a shared rate limit"), ExitStack() as stack:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.lockf, self._descriptor, fcntl.LOCK_UN)
            now = time.monotonic()
            written, paid = _STATE.unpack(os.pread(self._descriptor, _STATE.size, 0).ljust(_STATE.size, b"\0"))
            # A file written "later" than now is from before a reboot.
            paid = now if written > now else max(paid, now)
            if not on_credit and paid - self._burst > now:
                return paid - self._burst - now
            paid += amount / self._per_second
            os.pwrite(self._descriptor, _STATE.pack(now, paid), 0)
            return max(0.0, paid - self._burst - now) if on_credit else 0.0


class Caps:
    """The places of --max_per_host are bytes of an empty file, and taking one is locking it."""

    def __init__(self, options: FetchOptions, shared: SharedState) -> None:
        requests, bandwidth = options.max_requests_per_second, options.max_bandwidth
        self._places, self._per_host = shared.open("hosts"), min(options.max_per_host or 0, _RANGE - 1)
        self._requests = Rate(shared.open("requests"), requests, 0.02) if requests else None
        self.bandwidth = Rate(shared.open("bandwidth"), bandwidth, 0.1) if bandwidth else None
        # A process can lock a byte twice, so it must remember its own.
        self._held: set[int | None] = set()
        self._awaited: list[str] = []

    def admit(self, host: str) -> Wait | int | None:
        """Unless it gives a wait, a request is counted, and what it gives must go to `give_back` at its end."""
        place = None
        if self._per_host and (host in self._awaited or (place := self._lock(host)) is None):
            return Wait(_POLL, "max_per_host")
        for rate, count, flag in ((self.bandwidth, 0, "max_bandwidth"), (self._requests, 1, "max_requests_per_second")):
            if rate and (seconds := rate.take(count, on_credit=False)):
                self.give_back(place)
                return Wait(seconds, flag)
        return place

    def give_back(self, place: int | None) -> None:
        if place is not None:
            self._held.remove(place)
            fcntl.lockf(self._places, fcntl.LOCK_UN, 1, place)

    async def wait_turn(self) -> None:
        """Count a request that is not a row's, ahead of the rows."""
        if self._requests:
            await asyncio.sleep(self._requests.take(1, on_credit=True))

    async def wait_place(self, host: str) -> int | None:
        """Do the same, and take one of its host's places for `give_back`."""
        self._awaited.append(host)
        while (place := self._lock(host)) is None and self._per_host:
            await asyncio.sleep(_POLL)
        self._awaited.remove(host)
        await self.wait_turn()
        return place

    def _lock(self, host: str) -> int | None:
        first = zlib.crc32(host.encode()) * _RANGE
        places = (each for each in range(first, first + self._per_host) if each not in self._held)
        self._held.add(place := lock_first_free(self._places, places))
        return place
