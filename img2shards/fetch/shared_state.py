"""Small files through which a job's workers on one machine share the link and what they know of hosts.

No write waits for a lock, so a frozen worker holds nobody up. A record carries a checksum and its time, and one that
is torn, stale or lost is as good as none.
"""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
import struct
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

from img2shards.fetch.scheduling.peers import LinkReport, Note
from img2shards.storage.disk import storage_errors

_REPORT = struct.Struct(f"<d{len(LinkReport._fields)}d")
_LIVE_SECONDS = 2.0
_NOTE_HEAD = struct.Struct("<IIHd")
"""The checksums of the key and of the text, the text's length, and the time."""
_NOTE_BYTES, _NOTES = 1024, 2048


def remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError), (folder / "run").open("rb") as run:
        fcntl.flock(run, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


class SharedState:
    """Implements the scheduler's `Peers`. Without a folder, this worker is alone."""

    def __init__(self, folder: Path | None) -> None:
        self._resources = contextlib.ExitStack()
        self._folder = folder or Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        with storage_errors(self._folder):
            # The notes hold URLs.
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._run_began = self._join()
            self._reports, self._notes = self.open("link"), self.open("notes")
            self._slot = next(slot for slot in itertools.count() if self._claim(slot))

    def open(self, name: str) -> int:
        """A file that all the workers see, open until `close`."""
        with storage_errors(self._folder):
            descriptor = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        self._resources.callback(os.close, descriptor)
        return descriptor

    def close(self) -> None:
        self._resources.close()

    def exchange(self, report: LinkReport) -> tuple[list[LinkReport], bool]:
        now = time.monotonic()
        with contextlib.suppress(OSError):
            os.pwrite(self._reports, _REPORT.pack(now, *report), self._slot * _REPORT.size)
        rows = _REPORT.iter_unpack(os.pread(self._reports, 1024 * _REPORT.size, 0))
        live = {slot: LinkReport(*row[1:]) for slot, row in enumerate(rows) if abs(now - row[0]) < _LIVE_SECONDS}
        live[self._slot] = report
        return list(live.values()), next(iter(live)) == self._slot

    def put(self, key: str, value: Any) -> None:
        name, text = zlib.crc32(key.encode()), json.dumps(value).encode()
        if _NOTE_HEAD.size + len(text) <= _NOTE_BYTES:
            record = _NOTE_HEAD.pack(name, zlib.crc32(text), len(text), time.time()) + text
            with contextlib.suppress(OSError):
                os.pwrite(self._notes, record, name % _NOTES * _NOTE_BYTES)

    def get(self, key: str) -> Note | None:
        name = zlib.crc32(key.encode())
        record = os.pread(self._notes, _NOTE_BYTES, name % _NOTES * _NOTE_BYTES)
        if len(record) < _NOTE_HEAD.size:
            return None
        found, checksum, length, written = _NOTE_HEAD.unpack_from(record)
        if found != name or zlib.crc32(text := record[_NOTE_HEAD.size :][:length]) != checksum:
            return None
        return Note(json.loads(text), time.time() - written, written >= self._run_began)

    def _join(self) -> float:
        """When the first of the workers that are here now began. The file's time says so while any holds its lock."""
        run = self.open("run")
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(run, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.utime(run)
            os.ftruncate(self.open("link"), 0)
        fcntl.flock(run, fcntl.LOCK_SH)
        return os.fstat(run).st_mtime

    def _claim(self, slot: int) -> bool:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context((self._folder / f"worker-{slot}").open("ab"))
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._resources.push(stack.pop_all())
                return True
        return False
