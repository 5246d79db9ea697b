"""A folder on an object store. It has no rename, so only finished files are ever uploaded."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from img2shards.errors import UsageError
from img2shards.storage import remote
from img2shards.storage.interface import Listing, Storage
from img2shards.storage.retry import retrying
from img2shards.threads import ordered_map

T = TypeVar("T")

_REMOVALS_AT_ONCE = 10


class ObjectStorage(Storage):
    """Works through the calls that every fsspec file system has."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self.location = remote.redact(url).rstrip("/")
        self._connect = partial(remote.connect, url, storage_options)
        filesystem, root = self._connect()
        self._filesystems = {os.getpid(): filesystem}
        self._root = root.rstrip("/")
        self._allowed_verbs: set[str] = set()

    @property
    def _filesystem(self) -> Any:
        """A forked child gets its own."""
        if os.getpid() not in self._filesystems:
            self._filesystems[os.getpid()], _ = self._connect()
        return self._filesystems[os.getpid()]

    def list(self, folder: str = "") -> Listing:
        try:
            return self._list(folder)
        except FileNotFoundError:
            return {}

    def exists(self, name: str) -> bool:
        try:
            self._size(name)
        except FileNotFoundError:
            return False
        return True

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._request("read", name, lambda: self._filesystem.cat_file(self._path(name))))
        except FileNotFoundError:
            return None

    def open(self, name: str, *, sequential: bool = True) -> BinaryIO:
        label, buffer_size = f"{self.location}/{name}", 8 << 20 if sequential else 64 << 10
        return remote.open_object(self._filesystem, self._path(name), self._size(name), label, buffer_size)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self._request("read", name, lambda: remote.whole_range(self._filesystem, self._path(name), start, stop))

    def publish(self, finished: Path, name: str, *, exclusive: bool = False) -> None:
        try:
            # Some stores ignore a conditional write, so look first.
            if exclusive and self.exists(name):
                raise FileExistsError(name)
            self._request("write", name, lambda: self._upload(finished, self._path(name), exclusive))
        except FileExistsError:
            # An earlier attempt of ours may have landed while its reply was lost.
            with self.open(name) as theirs, finished.open("rb") as ours:
                if _sha256(theirs) != _sha256(ours):
                    raise
        except FileNotFoundError as error:
            raise UsageError(f"Cannot write {self.location}/{name}: {error}. Create the bucket first.") from error

    def remove(self, names: Iterable[str]) -> None:
        deque(ordered_map(self._remove, names, _REMOVALS_AT_ONCE), maxlen=0)

    def recover(self, name: str) -> None:
        pass

    def _list(self, folder: str) -> Listing:
        path = self._path(folder)
        self._filesystem.invalidate_cache()
        return {
            name.rpartition("/")[2]: None if entry["type"] == "directory" else int(entry["size"])
            for entry in self._request("list", folder, lambda: self._filesystem.ls(path, detail=True))
            if (name := entry["name"].rstrip("/")).strip("/") != path.strip("/")
        }

    def _size(self, name: str) -> int:
        self._filesystem.invalidate_cache(self._path(name))
        return int(self._request("read", name, lambda: self._filesystem.size(self._path(name))))

    def _upload(self, finished: Path, path: str, exclusive: bool) -> None:
        self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        # fsspec's conditional write holds the file in memory, which is too much for a tar.
        if exclusive and finished.stat().st_size < 16 << 20:
            self._filesystem.pipe_file(path, finished.read_bytes(), mode="create")
        else:
            self._filesystem.put_file(str(finished), path)

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request("remove", name, lambda: self._filesystem.rm_file(self._path(name)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _request(self, verb: str, name: str, call: Callable[[], T]) -> T:
        result = retrying(call, f"{verb} {self.location}/{name}", allowed_before=verb in self._allowed_verbs)
        self._allowed_verbs.add(verb)
        return result


def _sha256(file: Any) -> bytes:
    return hashlib.file_digest(file, "sha256").digest()
