"""Small files through which a job's workers on one machine share what they know of the link and of hosts.

Nothing here waits for a lock, so nothing is serial and a frozen worker holds nobody up. Two workers that change one
number at once lose one change, which the next requests make up for.
"""

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import shutil
import struct
import tempfile
import time
import zlib
from pathlib import Path

from img2shards.fetch.scheduling.constants import NOTABLE_REST
from img2shards.fetch.scheduling.window import HostState
from img2shards.storage.disk import storage_errors

SHARED_HOSTS = 4096
_MOST_WORKERS, _LIVE_SECONDS = 512, 2.0
_NOTE_HEAD = struct.Struct("<IH")
"""The checksum of the key and the text, and the text's length."""
_NOTE_BYTES, _NOTES = 2048, 8192
"""The file is sparse. A note overwrites any other that has its place."""


class _Table(ctypes.Structure):
    _fields_ = (
        ("network", HostState),
        ("hosts", HostState * SHARED_HOSTS),
        ("reports", ctypes.c_double * 3 * _MOST_WORKERS),  # Each worker's time, bytes a second and transfers.
        ("loads", ctypes.c_uint8 * SHARED_HOSTS * _MOST_WORKERS),
    )


def remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError), (folder / "run").open("rb") as run:
        fcntl.flock(run, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


def _try_lock(descriptor: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


class SharedState:
    """Implements the scheduler's `Peers`. Without a folder, this worker is alone.

    The folder is on the machine's own disk and goes when the job is done, so long waits are added to `rests_file`.
    """

    def __init__(self, folder: Path | None, rests_file: Path | None = None) -> None:
        self._resources, self._rests_file = contextlib.ExitStack(), rests_file or Path(os.devnull)
        self._folder = folder or Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        self._rests = _read_rests(self._rests_file)
        with storage_errors(self._folder):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # The notes hold URLs.
            self._notes = self.open("notes")
            self._table = _Table.from_buffer(self._join())
            self._worker = next(filter(self._take_number, itertools.count())) % _MOST_WORKERS
        self.network: HostState = self._table.network
        self._hosts = self._table.hosts  # Each access would make a view, which every host would then keep.
        self._loads, self._others = self._table.loads[self._worker], list[ctypes.Array[ctypes.c_uint8]]()
        ctypes.memset(self._loads, 0, SHARED_HOSTS)

    def open(self, name: str) -> int:
        """Give a file that all the workers see, open until `close`."""
        with storage_errors(self._folder):
            descriptor = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        self._resources.callback(os.close, descriptor)
        return descriptor

    def close(self) -> None:
        self._resources.close()

    def host_state(self, number: int) -> HostState:
        return self._hosts[number % SHARED_HOSTS]  # type: ignore[no-any-return]

    def set_load(self, number: int, requests: int) -> None:
        self._loads[number % SHARED_HOSTS] = min(requests, 255)

    def load(self, number: int) -> int:
        return sum([loads[number % SHARED_HOSTS] for loads in self._others])

    def add_up(self, rate: float, transfers: float) -> tuple[float, float]:
        now, reports = time.monotonic(), self._table.reports
        reports[self._worker][:] = now, rate, transfers
        live = [
            at for at, seen in enumerate(memoryview(reports).cast("B").cast("d")[::3]) if now - seen < _LIVE_SECONDS
        ]
        self._others = [self._table.loads[at] for at in live if at != self._worker]
        return sum(reports[at][1] for at in live), sum(reports[at][2] for at in live)

    def put(self, key: str, text: str) -> None:
        name, data = zlib.crc32(key.encode()), text.encode(errors="replace")
        record = _NOTE_HEAD.pack(zlib.crc32(data, name), min(len(data), _NOTE_BYTES)) + data
        with contextlib.suppress(OSError):
            os.pwrite(self._notes, record[:_NOTE_BYTES], name % _NOTES * _NOTE_BYTES)

    def get(self, key: str) -> str | None:
        name = zlib.crc32(key.encode())
        record = os.pread(self._notes, _NOTE_BYTES, name % _NOTES * _NOTE_BYTES).ljust(_NOTE_HEAD.size, b"\0")
        checksum, length = _NOTE_HEAD.unpack_from(record)
        return data.decode() if zlib.crc32(data := record[_NOTE_HEAD.size :][:length], name) == checksum else None

    def put_wait(self, host: str, seconds: float) -> None:
        if seconds > NOTABLE_REST:
            self._rests[host] = time.time() + seconds, seconds
            # Losing the line costs the host one early request, which is no reason to stop the run.
            with contextlib.suppress(OSError), self._rests_file.open("a", encoding="utf-8") as file:
                file.write(f"{host} {self._rests[host][0]:.3f} {seconds:.0f}\n")

    def get_wait(self, host: str) -> float:
        return max(0.0, self._rests[host][0] - time.time()) if host in self._rests else 0.0

    def waited_for(self, *, longer_than: float) -> set[str]:
        """Give the hosts for which an earlier run was told to wait this long, if that wait is over."""
        return {host for host, (until, seconds) in self._rests.items() if seconds > longer_than and until < time.time()}

    def _join(self) -> mmap.mmap:
        """The first worker of a run writes the whole table, since a full disk kills whoever fills a hole in it."""
        run, table, size = self.open("run"), self.open("table"), ctypes.sizeof(_Table)
        if _try_lock(run):
            for descriptor in (self._notes, table):
                os.ftruncate(descriptor, 0)
            with contextlib.suppress(OSError):
                os.write(table, bytes(size))
        fcntl.flock(run, fcntl.LOCK_SH)
        return mmap.mmap(table if os.fstat(table).st_size == size else -1, size)

    def _take_number(self, number: int) -> bool:
        if is_free := _try_lock(
            descriptor := os.open(self._folder / f"worker-{number}", os.O_RDWR | os.O_CREAT, 0o600)
        ):
            self._resources.callback(os.close, descriptor)
        else:
            os.close(descriptor)
        return is_free


def _read_rests(path: Path) -> dict[str, tuple[float, float]]:
    """Give the end and the length of each host's last long wait."""
    rests = {}
    with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                host, until, seconds = line.split()
                rests[host] = float(until), float(seconds)
    return rests
