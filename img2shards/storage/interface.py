"""The calls that a place for shards must offer."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, Protocol

Listing = dict[str, int | None]
"""The size of each entry of a folder by its name, and None for a subfolder."""


class Storage(Protocol):
    """A folder on a disk or in an object store. Every name is relative to it."""

    location: str
    """Its path or URL, with no secret in it."""
    most_entries: int | None = None
    """How many files a folder may hold, where there is a limit."""

    def list(self, folder: str = "") -> Listing:
        """List one level. A missing folder is empty."""

    def exists(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes | None:
        """Read a small file whole, or give None if it is missing."""

    def open(self, name: str, *, sequential: bool = True) -> BinaryIO:
        """Give a seekable reader, or raise FileNotFoundError."""

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Read bytes that the file is known to have. In an object store that is one request."""
        with self.open(name, sequential=False) as file:
            file.seek(start)
            return file.read(stop - start)

    def publish(self, finished: Path, name: str, *, exclusive: bool = False) -> None:
        """Give a finished local file its name, atomically. If `exclusive`, a taken name raises FileExistsError."""

    def remove(self, names: Iterable[str]) -> None:
        """Durably remove those of the names that exist."""

    def recover(self, name: str) -> None:
        """Finish or undo a `publish` of this name that was killed. Nothing that a person added is lost."""
        return

    def flush(self) -> None:
        """Send the changes that a store holds back to batch them, unless a run on this machine will send them."""
        return

    def batch(self, writers: int) -> AbstractContextManager[bool]:
        """Surround one of so many runs that write here at once. It gives whether we are known to be allowed to."""
        return nullcontext(False)
