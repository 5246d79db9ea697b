"""Changes to a remote folder that wait on local disk, so that many can be sent at once."""

import enum
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

from img2shards.storage import disk


class Change(enum.Enum):
    """If a kill leaves two changes to one name, the later one in this order counts."""

    REMOVE = ".remove"
    REPLACE = ".replace"
    CREATE = ".create"


class Outbox:
    """A folder with one file for each changed name. The processes of a machine share it, and it outlasts them."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def file(self, name: str, change: Change) -> Path:
        return self._path / (quote(name, safe="") + change.value)

    def change_to(self, name: str) -> Change | None:
        return next((change for change in reversed(Change) if self.file(name, change).exists()), None)

    def changes(self) -> dict[str, Change]:
        return {unquote(file.stem): change for change in Change for file in sorted(self._path.glob(f"*{change.value}"))}

    def add(self, name: str, change: Change, contents: Path | None = None) -> None:
        """The caller holds `lock`, as for `drop`."""
        if contents is None:
            self.file(name, change).touch()
        else:
            disk.sync(contents)
            disk.rename(contents, self.file(name, change))
        self.drop(name, keep=change)
        disk.sync(self._path)

    def drop(self, name: str, keep: Change | None = None) -> None:
        for change in Change:
            if change is not keep:
                disk.remove(self.file(name, change))

    @contextmanager
    def lock(self, name: str = "lock", mode: int = fcntl.LOCK_EX) -> Iterator[None]:
        self._path.mkdir(parents=True, exist_ok=True)
        with (self._path / name).open("a") as file:
            fcntl.flock(file, mode)
            yield

    @contextmanager
    def collecting(self, seconds: float) -> Iterator[None]:
        """Let changes wait this long. The caller sends what is left at the end."""
        with self.lock("collector", fcntl.LOCK_SH):
            with self.lock():
                (self._path / "seconds").write_text(str(seconds))
            yield

    def is_collecting(self) -> bool:
        try:
            with (self._path / "collector").open() as file, self.lock("probe"):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def is_due(self) -> bool:
        with suppress(FileNotFoundError):
            return time.time() - os.stat(self._path / "sent").st_mtime >= float((self._path / "seconds").read_text())
        return True

    def note_sent(self) -> None:
        (self._path / "sent").touch()
