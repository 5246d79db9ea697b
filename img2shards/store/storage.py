"""The few calls that a place for shards must offer, and the local disk's version of them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from img2shards.formats.files import member_names
from img2shards.storage import disk

PRIVATE = "_img2shards"


class Storage(Protocol):
    """Names are relative to the output folder."""

    location: str
    """Fit to show and to log."""

    def list(self, folder: str = "") -> dict[str, int | None]:
        """The size of each entry, None for a folder. Empty if the folder is missing."""

    def read(self, name: str) -> bytes | None:
        """A small file whole, or None if it is missing."""

    def open(self, name: str, *, sequential: bool = True) -> BinaryIO:
        """A seekable reader. Raises FileNotFoundError."""

    def publish(self, finished: Path, name: str, *, exclusive: bool = False) -> None:
        """Give a finished, synced local file its name, atomically and durably. May raise FileExistsError."""

    def remove(self, names: Iterable[str]) -> None:
        """Durably remove those of the names that exist."""

    def recover(self, name: str) -> None:
        """Finish or undo a `publish` of this name that was killed. Nothing that a person added is lost."""


class LocalStorage:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.location = str(root)

    def list(self, folder: str = "") -> dict[str, int | None]:
        sizes: dict[str, int | None] = {}
        with suppress(FileNotFoundError), os.scandir(self.root / folder) as entries:
            for entry in entries:
                # A running job may rename an entry away under us.
                with suppress(FileNotFoundError):
                    sizes[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return sizes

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
        added = set(os.listdir(aside)) - set(member_names(self, f"{PRIVATE}/{aside.name}"))
        for entry in sorted(added - set(os.listdir(target))):
            disk.rename(aside / entry, target / entry)
        if added:
            disk.sync(target)
        disk.remove(aside)

    def _aside(self, name: str) -> Path:
        return self.root / PRIVATE / f"{name}.old"
