"""One writer per shard, and no rewrite under a reader. Beside its lock, a run keeps its progress for `status`.

The kernel frees these locks when their holder dies, so none needs removing by hand.
"""

import errno
import fcntl
import json
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from img2shards.errors import AccessError, BusyError, Img2ShardsError, StorageError, UsageError
from img2shards.folder import packing
from img2shards.folder.folder import Folder, machine_folder
from img2shards.storage.disk import storage_errors
from img2shards.storage.local import atomic_write

# `status` holds a run's lock for an instant, to see whether it is free.
_RUN_TIMEOUT = 0.3
# The workers of a killed run may outlive it for a moment.
_SHARD_TIMEOUT = 6.0
_JOB_TIMEOUT = 120.0
_STALE_TIMEOUT = 10.0
_FRESH_SECONDS = 30.0


def _try_lock(descriptor: int, mode: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK):
            raise
        raise UsageError(
            f"The file system of {path.parent} has no locks, so a second run could not be kept out. "
            "Mount it with flock support, or write to another place."
        ) from error
    return True


def _open_locked(path: Path, mode: int) -> int | None:
    # The last holder may remove the file that we open, or its folder.
    with ExitStack() as stack, suppress(FileNotFoundError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        stack.callback(os.close, descriptor)
        if _try_lock(descriptor, mode, path) and os.path.samestat(os.fstat(descriptor), path.stat()):
            stack.pop_all()
            return descriptor
    return None


def _acquire(path: Path, mode: int, timeout: float) -> int | None:
    start = time.monotonic()
    while True:
        try:
            descriptor = _open_locked(path, mode)
            if descriptor is not None or time.monotonic() - start >= timeout:
                return descriptor
        except OSError as error:
            # On NFS, that removal shows as a stale handle.
            if error.errno != errno.ESTALE or time.monotonic() - start >= _STALE_TIMEOUT:
                raise
        time.sleep(0.02)


@contextmanager
def _holding(folder: Folder, name: str, timeout: float, *, shared: bool = False) -> Iterator[int]:
    path = folder.locks / f"{name}.lock"
    descriptor = _acquire(path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, timeout)
    if descriptor is None:
        holders = "; ".join(live_runs(folder)) or "a process that left no name"
        subject = f"Shard {name} of {folder.name}" if name.isdigit() else folder.name
        raise BusyError(f"{subject} is in use by another run ({holders}). Wait for it to end, or stop it.")
    try:
        yield descriptor
    finally:
        if name != "folder":
            with suppress(OSError):
                path.unlink()
        os.close(descriptor)


def live_runs(folder: Folder, kind: str = "run") -> list[str]:
    """A description of each run that holds the folder now."""
    runs = []
    for path in sorted(folder.locks.glob(f"{kind}-*.lock")):
        try:
            with path.open("rb") as file:
                if not _try_lock(file.fileno(), fcntl.LOCK_SH, path):
                    runs.append(file.read().decode(errors="replace") or "a run that is starting")
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):  # The run has just ended.
                raise
    return runs


@contextmanager
def _writing(folder: Folder, writers: int) -> Iterator[None]:
    """Once writing is known to be allowed, a refusal stops the run only for now: credentials lapse, disks remount."""
    try:
        with storage_errors(folder.name), folder.storage.batch(writers) as allowed:
            folder.known_writable |= allowed or folder.root is not None
            yield
    except AccessError as error:
        if not folder.known_writable:
            raise
        raise StorageError(f"Access was lost during the run. {error}") from error


def _pack_if_last(folder: Folder) -> None:
    # Nothing is lost if it fails, and the next run tries again.
    with suppress(OSError, Img2ShardsError):
        if packing.should_pack(folder):
            with _holding(folder, "folder", 0):
                packing.pack(folder)


@contextmanager
def run_lock(folder: Folder, command: str, rank: int = 0, world_size: int = 1) -> Iterator[None]:
    """Surround a run that writes. Ranks share the folder with other ranks, and any other run has it alone."""
    with ExitStack() as stack:
        stack.callback(_pack_if_last, folder)
        stack.enter_context(_holding(folder, "folder", _RUN_TIMEOUT, shared=world_size > 1))
        descriptor = stack.enter_context(_holding(folder, f"run-{rank}-of-{world_size}", _RUN_TIMEOUT))
        who = command if world_size == 1 else f"{command}, rank {rank} of {world_size}"
        since = time.strftime("%Y-%m-%d %H:%M:%S")
        with suppress(OSError):  # A full disk is reported by the first write that matters.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"{who}, process {os.getpid()} on {socket.gethostname()}, since {since}".encode())
        folder.prepare()
        if world_size == 1:
            folder.sweep("folder")
        with job_lock(folder):
            packing.unpack(folder)
        with _writing(folder, world_size):
            yield


@contextmanager
def shard_lock(folder: Folder, stem: str) -> Iterator[None]:
    with _holding(folder, stem, _SHARD_TIMEOUT):
        folder.sweep(stem)
        yield


@contextmanager
def job_lock(folder: Folder) -> Iterator[None]:
    """Held for a change to job.json, which ranks share."""
    with _holding(folder, "job", _JOB_TIMEOUT):
        yield


@contextmanager
def _directory_lock(folder: Folder, mode: int) -> Iterator[bool]:
    """Readers lock the directory itself, since they may not write in it. Gives False if the lock is taken."""
    if (path := folder.root) is None:
        (path := machine_folder() / folder.identity).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        is_free, deadline = True, time.monotonic() + _RUN_TIMEOUT
        # A folder that is missing is reported by what reads it, and one without locks has no run that could rewrite it.
        with suppress(OSError, UsageError):
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            while not (is_free := _try_lock(descriptor, mode, path)) and time.monotonic() < deadline:
                time.sleep(0.02)
        yield is_free


@contextmanager
def reading(folder: Folder) -> Iterator[None]:
    """Keep the committed shards as they are. Other readers, and a download that only adds shards, are not held up."""
    with _directory_lock(folder, fcntl.LOCK_SH) as is_free:
        if not is_free or live_runs(folder, "rewrite"):
            holders = "; ".join(live_runs(folder))
            raise BusyError(f"{folder.name} is being rewritten by another run ({holders}). Wait for it to end.")
        yield


@contextmanager
def rewriting(folder: Folder) -> Iterator[None]:
    """Surround what replaces or deletes committed shards, within a run's lock. Several ranks may do so at once."""
    # Each side shows its own lock before it looks for the other's, so they cannot both get in.
    with _holding(folder, f"rewrite-{uuid.uuid4().hex}", _RUN_TIMEOUT):
        with _directory_lock(folder, fcntl.LOCK_EX) as is_free:
            if not is_free:
                raise BusyError(
                    f"{folder.name} is being read by another command, such as reshard or a download with --reuse, so "
                    "its shards cannot be rewritten now. Wait for that to end."
                )
        yield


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


def _progress_path(folder: Folder, rank: object) -> Path:
    return folder.locks / f"{rank}.progress"


def write_progress(folder: Folder, rank: int, progress: LiveProgress) -> None:
    # A full disk is reported by the writes that matter.
    with suppress(Img2ShardsError, OSError), atomic_write(_progress_path(folder, rank), sync=False) as file:
        file.write(json.dumps(asdict(progress)).encode())


def remove_progress(folder: Folder, rank: int) -> None:
    with suppress(OSError):
        _progress_path(folder, rank).unlink()


def read_progress(folder: Folder) -> LiveProgress | None:
    """Of all the ranks that are running, together. The slowest gives the time left and the limit."""
    ranks = []
    for path in folder.locks.glob(_progress_path(folder, "*").name):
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
