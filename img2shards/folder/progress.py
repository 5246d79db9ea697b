"""A running job's own count of its progress, which it keeps beside its lock for `status` to read."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from img2shards.errors import Img2ShardsError
from img2shards.folder.folder import Folder
from img2shards.storage.atomic import atomic_write

_FRESH_SECONDS = 30.0


@dataclass(frozen=True)
class LiveProgress:
    """How far a running download has got, with the rows of its open shards."""

    rows: int
    total_rows: int | None
    saved: int
    images_per_second: float
    seconds_left: float | None
    limited_by: str | None
    remedy: str | None


def _path(folder: Folder, rank: object) -> Path:
    return folder.locks / f"{rank}.progress"


def write_progress(folder: Folder, rank: int, progress: LiveProgress) -> None:
    # A full disk is reported by the writes that matter.
    with suppress(Img2ShardsError, OSError), atomic_write(_path(folder, rank), sync=False) as file:
        file.write(json.dumps(asdict(progress)).encode())


def remove_progress(folder: Folder, rank: int) -> None:
    with suppress(OSError):
        _path(folder, rank).unlink()


def read_progress(folder: Folder) -> LiveProgress | None:
    """Of all the ranks that are running, together. The slowest gives the time left and the limit."""
    ranks = []
    for path in folder.locks.glob(_path(folder, "*").name):
        with suppress(FileNotFoundError, ValueError, TypeError):
            if time.time() - path.stat().st_mtime < _FRESH_SECONDS:
                ranks.append(LiveProgress(**json.loads(path.read_bytes())))
    if not ranks:
        return None
    slowest = max(ranks, key=lambda each: each.seconds_left or 0)
    return LiveProgress(
        rows=sum(each.rows for each in ranks),
        total_rows=sum(each.total_rows or 0 for each in ranks) if all(each.total_rows for each in ranks) else None,
        saved=sum(each.saved for each in ranks),
        images_per_second=sum(each.images_per_second for each in ranks),
        seconds_left=slowest.seconds_left,
        limited_by=slowest.limited_by,
        remedy=slowest.remedy,
    )
