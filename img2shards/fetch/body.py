"""Hold bodies while they arrive and while they wait for the CPU: in memory, or on disk if large, slow or many."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from img2shards.fetch.failures import SHORTAGES
from img2shards.records import Failure
from img2shards.storage.disk import storage_errors

_SMALL, _LARGE, _HUGE = 32_000, 256_000, 8_000_000
_MOST_PIECES = 256
_MOST_ON_DISK = 4_000_000_000

StartCheck = Callable[[bytes], Failure | bool]
"""Given a body's first bytes: the failure that they make certain, True to read it all, or False to be shown more."""


class BodyStore:
    """Counts the bytes that are really held. It is used on one thread."""

    def __init__(self, memory: int, folder: Path | None, workers: int = 1) -> None:
        self.in_memory = self.on_disk = self.files = 0
        self.memory, self.folder = memory, folder or Path(tempfile.gettempdir())
        self._disk = min(_MOST_ON_DISK, shutil.disk_usage(self.folder).free // (4 * workers))

    @property
    def disk_full(self) -> bool:
        return self.on_disk > self._disk


class Body:
    """The bytes of one reply. Close it on the store's thread; any thread may read it before that."""

    __slots__ = ("_file", "_pieces", "_store", "hosts", "size")

    def __init__(self, store: BodyStore) -> None:
        self.size = 0
        self.hosts: tuple[str, ...] = ()
        """The names of the hosts that redirects led through, in order."""
        self._store = store
        self._pieces: list[bytes] = []
        self._file: BinaryIO | None = None

    def write(self, piece: bytes, *, slow: bool = False) -> None:
        store = self._store
        self.size += len(piece)
        if self._file:
            store.on_disk += len(piece)
            with storage_errors(store.folder):
                self._file.write(piece)
            return
        store.in_memory += len(piece)
        self._pieces.append(piece)
        if self.size > (_SMALL if store.in_memory > store.memory else _LARGE if slow else _HUGE):
            self._move_to_disk()
        elif len(self._pieces) > _MOST_PIECES:
            # Tiny pieces weigh more than their bytes.
            self._pieces = [b"".join(self._pieces)]

    def read(self) -> bytes:
        if self._file is None:
            self._pieces = [b"".join(self._pieces)]
            return self._pieces[0]
        with storage_errors(self._store.folder):
            self._file.seek(0, os.SEEK_SET)
            return self._file.read(self.size)

    def __enter__(self) -> "Body":
        """For filling it: it is closed if that fails."""
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind:
            self.close()

    def close(self) -> None:
        store, file = self._store, self._file
        if file:
            store.on_disk, store.files = store.on_disk - self.size, store.files - 1
            with storage_errors(store.folder):
                file.close()
        else:
            store.in_memory -= self.size
        self.size, self._file, self._pieces = 0, None, []

    def _move_to_disk(self) -> None:
        store = self._store
        with storage_errors(store.folder):
            try:
                self._file = tempfile.TemporaryFile(dir=store.folder)  # noqa: SIM115
            except OSError as error:
                # With no descriptor to spare no further request starts either, so it can stay where it is.
                if error.errno in SHORTAGES:
                    return
                raise
            store.in_memory, store.on_disk = store.in_memory - self.size, store.on_disk + self.size
            store.files += 1
            self._file.writelines(self._pieces)
            self._pieces = []
