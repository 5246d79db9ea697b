"""Hold bodies while they arrive and while they wait for the CPU: in memory, or on disk if large, slow or many."""

import io
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from img2shards.fetch.failures import SHORTAGES
from img2shards.records import Failure
from img2shards.storage.disk import storage_errors

PIECE = 1 << 20
"""Files and objects are read this much at a time, so that a large one goes to disk as it comes."""
_SMALL, _LARGE, _HUGE = 32_000, 256_000, 8_000_000
_MOST_ON_DISK = 4_000_000_000

StartCheck = Callable[[bytes], Failure | bool]
"""Given a body's first bytes: the failure that they make certain, True to read it all, or False to be shown more."""
ReplyCheck = Callable[[str, str, "Body | None"], Awaitable[Failure | None]]
"""The failure, if any, that a reply stands for. It is given the row's URL, the URL that this led to, and its body.

Without the body, it is asked about a redirect that has not been followed yet.
"""


class BodyStore:
    """Counts the bytes that are really held. It is used on one thread."""

    def __init__(self, memory: int, folder: Path | None, workers: int = 1) -> None:
        self.in_memory = self.on_disk = self.files = 0
        self.memory, self.folder = memory, folder or Path(tempfile.gettempdir())
        self.disk = min(_MOST_ON_DISK, shutil.disk_usage(self.folder).free // (4 * workers))

    def count(self, size: int, *, on_disk: bool) -> None:
        self.on_disk += size if on_disk else 0
        self.in_memory += 0 if on_disk else size


class Body:
    """The bytes of one reply. Close it on the store's thread; any thread may read it before that."""

    def __init__(self, store: BodyStore, hosts: tuple[str, ...] = ()) -> None:
        self.size = 0
        self.hosts = hosts
        """The names of the hosts that redirects led through, in order."""
        self._store, self._memory = store, io.BytesIO()
        self._file: BinaryIO | None = None

    def write(self, piece: bytes, *, slow: bool = False) -> None:
        store = self._store
        most = _SMALL if store.in_memory > store.memory else _LARGE if slow else _HUGE
        with storage_errors(store.folder):
            if not self._file and self.size + len(piece) > most and (file := _temporary_file(store.folder)):
                piece = self.take() + piece
                self._file, store.files = file, store.files + 1
            self.size += (self._file or self._memory).write(piece)
        store.count(len(piece), on_disk=bool(self._file))

    def read(self) -> bytes:
        if not self._file:
            return self._memory.getvalue()
        with storage_errors(self._store.folder):
            self._file.seek(0)
            return self._file.read(self.size)

    def take(self) -> bytes:
        """Read it, and leave it empty."""
        with closing(self):
            return self.read()

    def close(self) -> None:
        self._store.count(-self.size, on_disk=bool(file := self._file))
        self.size, self._memory, self._file = 0, io.BytesIO(), None
        if file:
            self._store.files -= 1
            with storage_errors(self._store.folder):
                file.close()


def _temporary_file(folder: Path) -> BinaryIO | None:
    """With no descriptor to spare no further request starts either, so a body can stay in memory."""
    try:
        return tempfile.TemporaryFile(dir=folder)
    except OSError as error:
        if error.errno not in SHORTAGES:
            raise
        return None
