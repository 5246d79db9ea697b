"""Small files through which a job's workers on one machine share the link, the caps and what they know of hosts.

Only a cap on a rate waits for a lock, so without one nothing is serial and a frozen worker holds nobody up. A note
carries its time, and one that is torn, stale or lost is as good as none.
"""

import contextlib
import fcntl
import itertools
import os
import shutil
import struct
import tempfile
import time
import zlib
from pathlib import Path

from img2shards.fetch.scheduling.constants import NOTABLE_REST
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
