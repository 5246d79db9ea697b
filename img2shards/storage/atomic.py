"""Write a file under a temporary name, so that it appears under its real one whole or not at all."""

import io
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from img2shards.storage import disk

_BUFFER = 1 << 20
_MOST_PARTS = 512  # One writev takes at most 1,024.


def discard(temporary: Path) -> None:
    """Free a temporary file's space without hiding the error that led here."""
    with suppress(OSError):
        if temporary.exists():
            disk.remove(temporary)


class StagedFile(io.RawIOBase):
    """A temporary file that is being written. Leaving the `with` block removes it, unless it has been renamed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._parts: list[bytes] = []
        self._size = self._buffered = 0
        self._descriptor = disk.create(path)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        self._parts.append(part := bytes(data))
        self._size += len(part)
        self._buffered += len(part)
        if self._buffered >= _BUFFER or len(self._parts) == _MOST_PARTS:
            self._write_buffer()
        return len(part)

    def finish(self, *, sync: bool = True) -> None:
        self._write_buffer()
        if sync:
            disk.sync(self.path)

    def __exit__(self, *details: object) -> None:
        os.close(self._descriptor)
        # A writer that failed may write again when it is collected, and by then the number is another file's.
        self._descriptor = -1
        discard(self.path)

    def _write_buffer(self) -> None:
        parts, self._parts, self._buffered = self._parts, [], 0
        # Arrow would drop the errno of an OSError that passed through its writer.
        with disk.storage_errors(self.path.parent):
            disk.write(self._descriptor, *parts)


@contextmanager
def atomic_write(path: Path, *, sync: bool = True) -> Iterator[StagedFile]:
    """Create or replace a local file. A killed process leaves a `.*.tmp` file beside it."""
    with StagedFile(path.with_name(f".{uuid.uuid4().hex}.tmp")) as file:
        yield file
        file.finish(sync=sync)
        disk.rename(file.path, path)
        if sync:
            disk.sync(path.parent)
