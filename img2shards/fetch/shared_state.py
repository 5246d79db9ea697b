"""Small files through which a job's workers on one machine share the link, the caps and what they know of hosts.

Only a cap on a rate waits for a lock, so without one nothing is serial and a frozen worker holds nobody up. A note
carries its time, and one that is torn, stale or lost is as good as none.
"""

import asyncio
import contextlib
import fcntl
import itertools
import os
import shutil
import struct
import tempfile
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from img2shards.errors import StorageError
from img2shards.fetch.scheduling.constants import NOTABLE_REST
from img2shards.fetch.scheduling.records import Wait
from img2shards.options.fetch import FetchOptions
from img2shards.storage.disk import storage_errors

_REPORT = struct.Struct("<ddd")
"""The time, bytes a second and transfers."""
_LIVE_SECONDS, _MOST_WORKERS = 2.0, 1024
_NOTE_HEAD = struct.Struct("<IIHd")
"""The checksums of the key and of the text, the text's length, and the time."""
_NOTE_BYTES, _NOTES = 2048, 8192
"""The file is sparse. A note overwrites any other that has its place."""


def remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError), (folder / "run").open("rb") as run:
        fcntl.flock(run, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


def try_lock(descriptor: int, place: int) -> bool:
    """Lock one byte of a file, unless another process has. The kernel frees the locks of a killed worker."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
    except (BlockingIOError, PermissionError):
        return False
    return True


class SharedState:
    """Implements the scheduler's `Peers`. Without a folder, this worker is alone.

    The folder is on the machine's own disk and goes when the job is done, so long waits are also added to `rests_file`.
    """

    def __init__(self, folder: Path | None, rests_file: Path | None = None) -> None:
        self._resources, self._rests_file = contextlib.ExitStack(), rests_file
        self._folder = folder or Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        self._rests = _read_rests(rests_file) if rests_file else {}
        with storage_errors(self._folder):
            # The notes hold URLs.
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._run_began = self._join()
            self._reports, self._notes = self.open("link"), self.open("notes")
            self._slot = next(slot for slot in itertools.count() if try_lock(self._reports, slot))

    def open(self, name: str) -> int:
        """Give a file that all the workers see, open until `close`."""
        with storage_errors(self._folder):
            descriptor = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        self._resources.callback(os.close, descriptor)
        return descriptor

    def close(self) -> None:
        self._resources.close()

    def add_up(self, rate: float, transfers: float) -> tuple[float, float]:
        now = time.monotonic()
        with contextlib.suppress(OSError):
            os.pwrite(self._reports, _REPORT.pack(now, rate, transfers), self._slot * _REPORT.size)
        for slot, report in enumerate(_REPORT.iter_unpack(os.pread(self._reports, _MOST_WORKERS * _REPORT.size, 0))):
            if slot != self._slot and abs(now - report[0]) < _LIVE_SECONDS:
                rate, transfers = rate + report[1], transfers + report[2]
        return rate, transfers

    def put(self, key: str, text: str) -> None:
        name, data = zlib.crc32(key.encode()), text.encode(errors="replace")
        if _NOTE_HEAD.size + len(data) <= _NOTE_BYTES:
            record = _NOTE_HEAD.pack(name, zlib.crc32(data), len(data), time.time()) + data
            with contextlib.suppress(OSError):
                os.pwrite(self._notes, record, name % _NOTES * _NOTE_BYTES)

    def get(self, key: str, *, any_run: bool = False) -> tuple[str, float] | None:
        name = zlib.crc32(key.encode())
        record = os.pread(self._notes, _NOTE_BYTES, name % _NOTES * _NOTE_BYTES).ljust(_NOTE_HEAD.size, b"\0")
        found, checksum, length, written = _NOTE_HEAD.unpack_from(record)
        if found != name or zlib.crc32(data := record[_NOTE_HEAD.size :][:length]) != checksum:
            return None
        return (data.decode(), time.time() - written) if any_run or written >= self._run_began else None

    def put_wait(self, host: str, seconds: float) -> None:
        self.put(f"wait {host}", str(seconds))
        if seconds > NOTABLE_REST:
            self._rests[host] = time.time() + seconds, seconds
            # Losing the line costs the host one early request, which is no reason to stop the run.
            with contextlib.suppress(OSError), open(self._rests_file or os.devnull, "a", encoding="utf-8") as file:
                file.write(f"{host} {self._rests[host][0]:.3f} {seconds:.0f}\n")

    def get_wait(self, host: str) -> float:
        note = self.get(f"wait {host}", any_run=True)
        kept = self._rests[host][0] - time.time() if host in self._rests else 0.0
        return max(0.0, kept, float(note[0]) - note[1] if note else 0.0)

    def waited_for(self, *, longer_than: float) -> set[str]:
        """Give the hosts for which an earlier run was told to wait this long, if that wait is over."""
        return {host for host, (until, seconds) in self._rests.items() if seconds > longer_than and until < time.time()}

    def _join(self) -> float:
        """Give the time when the first of the workers that are here now began. The locked file's time says so."""
        run = self.open("run")
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(run, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.utime(run)
        fcntl.flock(run, fcntl.LOCK_SH)
        return os.fstat(run).st_mtime


def _read_rests(path: Path) -> dict[str, tuple[float, float]]:
    """Give the end and the length of each host's last long wait."""
    rests = {}
    with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                host, until, seconds = line.split()
                rests[host] = float(until), float(seconds)
    return rests


_POLL, _RANGE = 0.02, 1 << 16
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


class Caps:
    """A host's places are the bytes of a range in an empty file, and taking one is locking it.

    The first byte is the one place that processes take in turns. The rest are those of --max_per_host.
    """

    def __init__(self, options: FetchOptions, shared: SharedState) -> None:
        requests, bandwidth = options.max_requests_per_second, options.max_bandwidth
        self._places, self._per_host = shared.open("hosts"), min(options.max_per_host or 0, _RANGE - 1)
        self._requests = Rate(shared.open("requests"), requests, 0.02) if requests else None
        self.bandwidth = Rate(shared.open("bandwidth"), bandwidth, 0.1) if bandwidth else None
        # A process can lock a byte twice, so it must remember its own.
        self._held: set[int] = set()
        self._awaited: list[str] = []

    def admit(self, host: str, *, take_turns: bool) -> Wait | tuple[int, ...]:
        """Unless it gives a wait, a request is counted, and what it gives must go to `give_back` at its end."""
        places: tuple[int, ...] = ()
        if take_turns and not (places := self._lock(host, range(1))):
            return Wait(_POLL, "host")
        if self._per_host:
            if host in self._awaited or not (place := self._lock(host, range(1, 1 + self._per_host))):
                self.give_back(places)
                return Wait(_POLL, "max_per_host")
            places += place
        for rate, count, flag in ((self.bandwidth, 0, "max_bandwidth"), (self._requests, 1, "max_requests_per_second")):
            if rate and (seconds := rate.take(count, on_credit=False)):
                self.give_back(places)
                return Wait(seconds, flag, whole_machine=True)
        return places

    def give_back(self, places: tuple[int, ...]) -> None:
        for place in places:
            self._held.remove(place)
            fcntl.lockf(self._places, fcntl.LOCK_UN, 1, place)

    async def wait_turn(self) -> None:
        """Count a request that is not a row's, ahead of the rows."""
        if self._requests:
            await asyncio.sleep(self._requests.take(1, on_credit=True))

    @asynccontextmanager
    async def turn(self, host: str) -> AsyncIterator[None]:
        """Do the same, with one of its host's places."""
        places: tuple[int, ...] = ()
        self._awaited.append(host)
        try:
            while self._per_host and not (places := self._lock(host, range(1, 1 + self._per_host))):
                await asyncio.sleep(_POLL)
            await self.wait_turn()
            yield
        finally:
            self._awaited.remove(host)
            self.give_back(places)

    def _lock(self, host: str, offsets: range) -> tuple[int, ...]:
        first = zlib.crc32(host.encode()) * _RANGE
        for place in (first + offset for offset in offsets):
            if place not in self._held and try_lock(self._places, place):
                self._held.add(place)
                return (place,)
        return ()
