"""Stage a shard's files under temporary names, then make them visible in the order that survives a crash."""

import hashlib
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, cast

from img2shards.errors import BusyError
from img2shards.folder.folder import Folder
from img2shards.folder.names import ADOPTED, DALI_SUFFIX, FOLDER_INDEXES, MARKER_SUFFIX
from img2shards.folder.shard.marker import FileRecord
from img2shards.formats.builtin.files import member_names
from img2shards.formats.protocol import Format
from img2shards.storage import disk
from img2shards.storage.atomic import StagedFile, discard


class _RunningHash:
    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._size = 0

    def add(self, data: bytes) -> None:
        self._digest.update(data)
        self._size += len(data)

    def add_member(self, name: str, data: bytes) -> None:
        self._digest.update(f"{name} {len(data)}\n".encode())
        self.add(data)

    def record(self) -> FileRecord:
        return FileRecord(self._size, self._digest.hexdigest())


def measure(folder: Folder, name: str) -> FileRecord:
    """Read a shard's file, or its folder of files, for its size and hash."""
    result = _RunningHash()
    if "." in name:
        with folder.storage.open(name) as file:
            while chunk := file.read(1 << 20):
                result.add(chunk)
    else:
        for member in member_names(folder.storage, name):
            result.add_member(member, folder.storage.read(f"{name}/{member}") or b"")
    return result.record()


def second_writer(folder: Folder, stem: str) -> BusyError:
    return BusyError(
        f"Another run wrote shard {stem} of {folder.name} at the same time. Give each run its own --rank, and check "
        "the folder with img2shards verify."
    )


class _HashedFile(StagedFile):
    def __init__(self, path: Path, running_hash: _RunningHash) -> None:
        super().__init__(path)
        self._hash = running_hash

    def write(self, data: Any) -> int:
        self._hash.add(data := bytes(data))
        return super().write(data)


class Staging(ExitStack):
    """The destination of a format's writer. Whatever is not committed is removed on leaving the `with` block."""

    def __init__(self, folder: Folder, format: Format, stem: str) -> None:
        super().__init__()
        self._folder, self._stem = folder, stem
        self._paths = {name: folder.temporary(stem) for name in format.file_names(stem)}
        self._hashes = {name: _RunningHash() for name in self._paths}
        self._files: list[StagedFile] = []
        if stem in self._paths:
            self._paths[stem].mkdir()
            self.callback(discard, self._paths[stem])

    def file(self, suffix: str) -> BinaryIO:
        name = self._stem + suffix
        self._files.append(self.enter_context(_HashedFile(self._paths[name], self._hashes[name])))
        return cast(BinaryIO, self._files[-1])

    def add_to_folder(self, name: str, data: bytes) -> None:
        descriptor = disk.create(self._paths[self._stem] / name)
        try:
            disk.write(descriptor, data)
        finally:
            os.close(descriptor)
        self._hashes[self._stem].add_member(name, data)

    def finish(self) -> dict[str, FileRecord]:
        """Sync the files, and give what the marker records of them."""
        if self._stem in self._paths:
            disk.sync_tree(self._paths[self._stem])
        for file in self._files:
            file.finish(sync=self._folder.root is not None)
        return {name: running_hash.record() for name, running_hash in self._hashes.items()}

    def commit(self, marker: bytes, *, replacing: bool) -> None:
        """Data first, then metadata, the marker last. Old data is only ever replaced, never deleted ahead."""
        storage, marker_name = self._folder.storage, self._stem + MARKER_SUFFIX
        if replacing:
            storage.remove([*FOLDER_INDEXES, self._stem + DALI_SUFFIX])
            storage.remove([marker_name, f"{ADOPTED}/{marker_name}"])
        try:
            for name, path in self._paths.items():
                # An object store has no lock to keep a second writer out.
                storage.publish(path, name, exclusive=not replacing and self._folder.root is None)
            self._folder.write(marker_name, marker, exclusive=True, owner=self._stem)
        except FileExistsError:
            raise second_writer(self._folder, self._stem) from None
