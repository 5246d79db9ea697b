"""Files that appear on a local or network disk whole or not at all, and a folder of them as a `Storage`."""

import io
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from img2shards.storage import disk
from img2shards.storage.interface import Listing, Storage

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


class LocalStorage(Storage):
    """A subfolder that `publish` replaces waits in `aside`, and whatever `own_files` does not name is moved back."""

    def __init__(self, root: Path, aside: str, own_files: Callable[[Storage, str], Iterable[str]]) -> None:
        self.root = root
        self.location = str(root)
        self._aside_folder, self._own_files = aside, own_files

    def list(self, folder: str = "") -> Listing:
        sizes: Listing = {}
        with suppress(FileNotFoundError), os.scandir(self.root / folder) as entries:
            for entry in entries:
                # A running job may rename an entry away under us.
                with suppress(FileNotFoundError):
                    sizes[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return sizes

    def exists(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def read(self, name: str) -> bytes | None:
        try:
            with open(os.path.join(self.location, name), "rb", buffering=0) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def open(self, name: str, *, sequential: bool = True) -> BinaryIO:
        return open(os.path.join(self.location, name), "rb", buffering=1 << 18 if sequential else -1)

    def publish(self, finished: Path, name: str, *, exclusive: bool = False) -> None:
        target = self.root / name
        # The caller's lock makes the check and the rename one step.
        if exclusive and target.exists():
            raise FileExistsError(name)
        target.parent.mkdir(exist_ok=True)
        replaces_folder = target.is_dir()
        if replaces_folder:
            disk.rename(target, self._aside(name))
            disk.sync(self._aside(name).parent)
        disk.rename(finished, target)
        disk.sync(target.parent)
        if replaces_folder:
            self.recover(name)

    def remove(self, names: Iterable[str]) -> None:
        paths = [path for name in names if os.path.lexists(path := self.root / name)]
        for path in paths:
            disk.remove(path)
        for parent in {path.parent for path in paths}:
            if parent.exists():
                disk.sync(parent)

    def recover(self, name: str) -> None:
        aside, target = self._aside(name), self.root / name
        if not aside.exists():
            return
        if not target.exists():
            disk.rename(aside, target)
            disk.sync(self.root)
            return
        added = set(os.listdir(aside)) - set(self._own_files(self, f"{self._aside_folder}/{aside.name}"))
        for entry in sorted(added - set(os.listdir(target))):
            disk.rename(aside / entry, target / entry)
        if added:
            disk.sync(target)
        disk.remove(aside)

    def _aside(self, name: str) -> Path:
        return self.root / self._aside_folder / f"{name}.old"
