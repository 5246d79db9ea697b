"""Stage a shard's files under temporary names, then make them visible in the order that survives a crash."""

import hashlib
import os
from pathlib import Path
from types import TracebackType

from img2shards.errors import BusyError
from img2shards.formats.files import member_names
from img2shards.formats.table import Format
from img2shards.storage import disk
from img2shards.store.folder import Folder
from img2shards.store.names import ADOPTED, DALI_SUFFIX, FOLDER_INDEXES, MARKER_SUFFIX
from img2shards.store.shard.marker import FileRecord

_BUFFER = 1 << 20
_MOST_PARTS = 512
"""One writev takes at most 1,024."""


class _Measure:
    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._size = 0

    def add(self, data: bytes | bytearray) -> None:
        self._digest.update(data)
        self._size += len(data)

    def add_member(self, name: str, data: bytes) -> None:
        self._digest.update(f"{name} {len(data)}\n".encode())
        self.add(data)

    def record(self) -> FileRecord:
        return FileRecord(self._size, self._digest.hexdigest())


def measure(folder: Folder, name: str) -> FileRecord:
    """Read a shard's file, or its folder of files, through."""
    result = _Measure()
    if "." in name:
        with folder.storage.open(name) as file:
            while chunk := file.read(_BUFFER):
                result.add(chunk)
    else:
        for member in member_names(folder.storage, name):
            result.add_member(member, folder.storage.read(f"{name}/{member}") or b"")
    return result.record()


class _StagedFile:
    def __init__(self, path: Path) -> None:
        self.measure = _Measure()
        self.descriptor, self._folder = disk.create(path), path.parent
        self._parts: list[bytes] = []
        self._buffered = 0

    def write(self, data: bytes) -> None:
        self._parts.append(bytes(data))
        self._buffered += len(data)
        self.measure.add(data)
        if self._buffered >= _BUFFER or len(self._parts) == _MOST_PARTS:
            self.flush()

    def flush(self) -> None:
        parts, self._parts, self._buffered = self._parts, [], 0
        with disk.storage_errors(self._folder):
            disk.write(self.descriptor, *parts)


class Staging:
    """The destination of a format's writer. Whatever is not committed is removed on leaving."""

    def __init__(self, folder: Folder, format: Format, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._paths = {name: folder.temporary(stem) for name in format.file_names(stem)}
        self._files: dict[str, _StagedFile] = {}
        self._members = _Measure()

    def __enter__(self) -> "Staging":
        if self._stem in self._paths:
            self._paths[self._stem].mkdir()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for file in self._files.values():
            os.close(file.descriptor)
        for path in self._paths.values():
            self._folder.discard(path)

    def file(self, suffix: str) -> _StagedFile:
        name = self._stem + suffix
        self._files[name] = _StagedFile(self._paths[name])
        return self._files[name]

    def add_to_folder(self, name: str, data: bytes) -> None:
        descriptor = disk.create(self._paths[self._stem] / name)
        try:
            disk.write(descriptor, data)
        finally:
            os.close(descriptor)
        self._members.add_member(name, data)

    def finish(self) -> dict[str, FileRecord]:
        """Sync the files, and give what the marker records of them."""
        records = {}
        for name, path in self._paths.items():
            if name == self._stem:
                disk.sync_tree(path)
                records[name] = self._members.record()
                continue
            self._files[name].flush()
            if self._folder.root is not None:
                disk.sync(path)
            records[name] = self._files[name].measure.record()
        return records

    def commit(self, marker: bytes, *, replacing: bool) -> None:
        """Data first, then metadata, the marker last. Old data is only ever replaced, never deleted ahead."""
        storage, marker_name = self._folder.storage, self._stem + MARKER_SUFFIX
        if replacing:
            storage.remove([*FOLDER_INDEXES, self._stem + DALI_SUFFIX])
            storage.remove([marker_name, f"{ADOPTED}/{marker_name}"])
        for name, path in self._paths.items():
            storage.publish(path, name)
        try:
            self._folder.write(marker_name, marker, exclusive=True, owner=self._stem)
        except FileExistsError:
            raise BusyError(
                f"Another run committed shard {self._stem} of {self._folder.name} at the same time. Give each run "
                "its own --rank, and check the folder with img2shards verify."
            ) from None
