"""An output folder: its storage, and the local places where a run keeps its work."""

import hashlib
import os
import tempfile
import uuid
from pathlib import Path
from typing import Any

from img2shards.errors import OptionError
from img2shards.folder.names import PRIVATE
from img2shards.formats.builtin.files import member_names
from img2shards.options.job import StorageOptions
from img2shards.options.settings import with_absolute_paths
from img2shards.storage import disk, remote
from img2shards.storage.hub import HubStorage
from img2shards.storage.interface import Storage
from img2shards.storage.local import LocalStorage, StagedFile
from img2shards.storage.objects import ObjectStorage, S3Storage

_SPOOL_SUFFIX = ".spool"


class Folder:
    """A folder of shards, at a path or a URL. It may be forked and pickled: each process gets a client of its own."""

    def __init__(self, location: str | os.PathLike[str], options: StorageOptions | None = None) -> None:
        location = os.fspath(location)
        self.options = options = options or StorageOptions()
        path = remote.local_path(location)
        self.root = None if path is None else Path(os.path.abspath(path))
        self.url = location.rstrip("/") if self.root is None else str(self.root)
        self.name = remote.redact(location)
        """As the user wrote it, for messages."""
        base = Path(os.path.abspath(os.path.expanduser(options.work_dir))) if options.work_dir else machine_folder()
        self.identity = hashlib.sha256(os.fsencode(remote.redact(self.url).rstrip("/") or "/")).hexdigest()[:16]
        self.work = base / self.identity if self.root is None else self.root / PRIVATE
        """Locks, temporary files and the log."""
        self.spools = (base / self.identity if options.work_dir else self.work) / "spools"
        self.locks = self.work / "locks"
        self.shared_by_workers = machine_folder() / f"{self.identity}.limits"
        """On this machine's own disk, wherever the folder is."""
        self._temporaries = self.work / "tmp"
        self.storage = self._connect()
        self.known_writable = False
        """A refusal to write is no longer a mistake in the command, since writing has been seen to be allowed."""

    def _connect(self) -> Storage:
        protocol, settings = self.url.partition(":")[0], self.options.storage_options
        if self.root is not None:
            return LocalStorage(self.root, PRIVATE, member_names)
        if protocol == "memory":
            raise OptionError("memory:// is private to one process, and the workers are several. Use a real folder.")
        if protocol == "hf" and not self.url.startswith("hf://buckets/"):
            return HubStorage(self.url, settings, self.work / "outbox")
        return (S3Storage if protocol in ("s3", "s3a") else ObjectStorage)(self.url, settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.url, with_absolute_paths(self.options, "work_dir")), {"name": self.name}

    def prepare(self) -> None:
        for path in (self.spools, self.locks, self._temporaries):
            path.mkdir(parents=True, exist_ok=True)

    def spool_path(self, stem: str) -> Path:
        return self.spools / f"{stem}{_SPOOL_SUFFIX}"

    def spooled(self) -> list[str]:
        """The stems of the shards that have a spool."""
        return sorted(path.stem for path in self.spools.glob(f"*{_SPOOL_SUFFIX}"))

    def temporary(self, owner: str) -> Path:
        """A fresh name that no reader's glob matches. `owner` is a shard's stem, or a word."""
        return self._temporaries / f"{owner}.{uuid.uuid4().hex}.tmp"

    def sweep(self, owner: str = "*") -> None:
        """Remove what killed attempts left. The caller holds the owner's lock, or the whole folder's."""
        for path in self._temporaries.glob(f"{owner}.*.tmp"):
            disk.remove(path)

    def write(self, name: str, data: bytes, *, exclusive: bool = False, owner: str = "folder") -> None:
        """Publish a small file, whole or not at all."""
        with StagedFile(self.temporary(owner)) as file:
            file.write(data)
            file.finish()
            self.storage.publish(file.path, name, exclusive=exclusive)
        self.storage.flush()
        self.known_writable = True

    def check_writable(self) -> None:
        """Keys that can only read should fail now, not after a shard's worth of fetching."""
        if not self.known_writable:
            probe = f"{PRIVATE}/probe-{uuid.uuid4().hex}"
            self.write(probe, b"probe")
            self.storage.remove([probe])


def machine_folder() -> Path:
    """A place that all of this user's processes on this machine share."""
    return Path(tempfile.gettempdir()) / f"img2shards-{os.getuid()}"
