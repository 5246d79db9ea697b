"""Small files through which a job's workers on one machine share what they know of the link and of hosts.

Nothing here waits for a lock, so nothing is serial and a frozen worker holds nobody up. Two workers that change one
number at once lose one change, which the next requests make up for.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

from img2shards.fetch.scheduling.constants import NOTABLE_REST
from img2shards.fetch.scheduling.state import Health, HostState
from img2shards.storage.disk import storage_errors

SHARED_HOSTS = 4096
_MOST_WORKERS, _LIVE_SECONDS = 512, 2.0
_NOTE_BYTES, _NOTES = 2048, 8192
"""The file is sparse. A note overwrites any other that has its place."""


class _Table(ctypes.Structure):
    _fields_ = (
        ("network", Health),
        ("hosts", HostState * SHARED_HOSTS),
        ("reports", ctypes.c_double * 3 * _MOST_WORKERS),  # Each worker's time, bytes a second and transfers.
        ("loads", ctypes.c_uint8 * SHARED_HOSTS * _MOST_WORKERS),
    )


def remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError), (folder / "run").open("rb") as run:
        fcntl.flock(run, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


def lock_first_free(descriptor: int, places: Iterable[int]) -> int | None:
    """Lock one of these bytes of a file against other processes. The kernel frees the locks of a killed worker."""
    for place in places:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
            return place
    return None


class SharedState:
    """All that the scheduler knows of its peers. Without a folder, this worker is alone.

    The folder is on the machine's own disk and goes when the job is done, so long waits are added to `rests_file`.
    """

    def __init__(self, workers: int, folder: Path | None, rests_file: Path | None = None) -> None:
        self.resources, self._rests_file = contextlib.ExitStack(), rests_file or Path(os.devnull)
        self._folder = folder or Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        self.workers, self.waits = workers, _read_rests(self._rests_file)
        with storage_errors(self._folder):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # The notes hold URLs.
            self._notes = self.open("notes")
            self._table = _Table.from_buffer(self._join())
            self._worker = lock_first_free(self._notes, range(_MOST_WORKERS)) or 0
        self.network: Health = self._table.network
        self._hosts = self._table.hosts  # Each access would make a view, which every host would then keep.
        self._loads, self._others = self._table.loads[self._worker], list[ctypes.Array[ctypes.c_uint8]]()
        ctypes.memset(self._loads, 0, SHARED_HOSTS)

    def open(self, name: str) -> int:
        """Give a file that all the workers see, open as long as `resources`."""
        with storage_errors(self._folder):
            descriptor = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        self.resources.callback(os.close, descriptor)
        return descriptor

    def host_state(self, number: int) -> HostState:
        """The place in the shared memory for this number. Several numbers have the same place."""
        return self._hosts[number % SHARED_HOSTS]  # type: ignore[no-any-return]

    def set_load(self, number: int, requests: int) -> None:
        """Publish this worker's requests at the host that has the place."""
        self._loads[number % SHARED_HOSTS] = min(requests, 255)

    def load(self, number: int) -> int:
        """Give the sum of those of the others."""
        return sum([loads[number % SHARED_HOSTS] for loads in self._others])

    def add_up(self, rate: float, transfers: float) -> tuple[float, float]:
        """Publish this worker's bytes a second and transfers, and give the machine's."""
        now, reports = time.monotonic(), self._table.reports
        reports[self._worker][:] = now, rate, transfers
        live = [
            at for at, seen in enumerate(memoryview(reports).cast("B").cast("d")[::3]) if now - seen < _LIVE_SECONDS
        ]
        self._others = [self._table.loads[at] for at in live if at != self._worker]
        return sum(reports[at][1] for at in live), sum(reports[at][2] for at in live)

    def put(self, key: str, text: str) -> None:
        """Leave a note for the others. It may be lost. Its key stands at both ends, so that half a note is none."""
        with contextlib.suppress(OSError):
            os.pwrite(self._notes, f"{key}\0{text}\0{key}\0".encode(errors="replace")[:_NOTE_BYTES], _note_offset(key))

    def get(self, key: str) -> str | None:
        parts = os.pread(self._notes, _NOTE_BYTES, _note_offset(key)).split(b"\0", 3)
        return parts[1].decode(errors="replace") if parts[:4:2] == [key.encode()] * 2 else None

    def put_wait(self, host: str, seconds: float) -> None:
        """Record a Retry-After, also for later runs."""
        if seconds > NOTABLE_REST:
            self.waits[host] = time.monotonic() + seconds, seconds
            # Losing the line costs the host one early request, which is no reason to stop the run.
            with contextlib.suppress(OSError), self._rests_file.open("a", encoding="utf-8") as file:
                file.write(f"{host} {time.time() + seconds:.3f} {seconds:.0f}\n")

    def _join(self) -> mmap.mmap:
        """The first worker of a run writes the whole table, since a full disk kills whoever fills a hole in it."""
        run, table, size = self.open("run"), self.open("table"), ctypes.sizeof(_Table)
        with contextlib.suppress(OSError):
            fcntl.flock(run, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for descriptor in (self._notes, table):
                os.ftruncate(descriptor, 0)
            os.write(table, bytes(size))
        fcntl.flock(run, fcntl.LOCK_SH)
        return mmap.mmap(table if os.fstat(table).st_size == size else -1, size)


def _note_offset(key: str) -> int:
    return zlib.crc32(key.encode()) % _NOTES * _NOTE_BYTES


def _read_rests(path: Path) -> dict[str, tuple[float, float]]:
    """Give the end, by the scheduler's clock, and the length of each host's last long wait."""
    rests = {}
    with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                host, until, seconds = line.split()
                rests[host] = float(until) - time.time() + time.monotonic(), float(seconds)
    return rests
