"""An output folder: its storage, and the local places where a run keeps its work."""

import hashlib
import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from img2shards.errors import OptionError
from img2shards.options.job import StorageOptions
from img2shards.storage import disk, remote
from img2shards.store.objects import ObjectStorage
from img2shards.store.storage import PRIVATE, LocalStorage, Storage

_SPOOL_SUFFIX = ".spool"


class Folder:
    """Holds a client for a remote store, so it must not cross a fork: make another from `url` and `options`."""

    def __init__(self, location: str | os.PathLike[str], options: StorageOptions | None = None) -> None:
        location = os.fspath(location)
        self.options = options = options or StorageOptions()
        path = remote.local_path(location)
        self.root = None if path is None else Path(os.path.abspath(path))
        self.url = location.rstrip("/") if self.root is None else str(self.root)
        self.name = remote.redact(location)
        """As the user wrote it, for messages."""
        self.storage: Storage
        if self.root is not None:
            self.storage = LocalStorage(self.root)
        elif location.startswith("memory://"):
            raise OptionError("memory:// is private to one process, and the workers are several. Use a real folder.")
        else:
            self.storage = ObjectStorage(location, options.storage_options)

        base = Path(os.path.abspath(os.path.expanduser(options.work_dir))) if options.work_dir else machine_folder()
        self.identity = hashlib.sha256(os.fsencode(self.storage.location)).hexdigest()[:16]
        self.work = base / self.identity if self.root is None else self.root / PRIVATE
        """Locks, temporary files and the log."""
        self.spools = (base / self.identity if options.work_dir else self.work) / "spools"
        self.locks = self.work / "locks"
        self._temporaries = self.work / "tmp"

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
        path = self.temporary(owner)
        try:
            descriptor = disk.create(path)
            try:
                disk.write(descriptor, data)
            finally:
                os.close(descriptor)
            disk.sync(path)
            self.storage.publish(path, name, exclusive=exclusive)
        finally:
            self.discard(path)

    @staticmethod
    def discard(temporary: Path) -> None:
        """Free a temporary file's space without hiding the error that led here."""
        with suppress(OSError):
            if temporary.exists():
                disk.remove(temporary)


def machine_folder() -> Path:
    """A place that all of this user's processes on this machine share."""
    return Path(tempfile.gettempdir()) / f"img2shards-{os.getuid()}"
