"""Write, sync, rename and remove local files. Stored data goes through these calls, so tests can fail each."""

import ctypes
import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from img2shards.errors import AccessError, StorageError

_FULL = (errno.ENOSPC, errno.EDQUOT)
_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


@contextmanager
def storage_errors(place: object) -> Iterator[None]:
    """Turn an OSError met at `place` into a fault of the run, with its remedy."""
    try:
        yield
    except OSError as error:
        where, cause = error.filename or place, error.strerror or error
        if error.errno in _FULL:
            raise StorageError(f"The disk that holds {where} is full ({cause}). Make room.") from error
        if error.errno in _FORBIDDEN:
            raise AccessError(f"Cannot use {where}: {cause}. Check the path and its permissions.") from error
        raise StorageError(f"Could not read or write {where}: {cause}.") from error


def create(path: Path) -> int:
    """Open a file, new or not, for appending and reading."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)


def write(descriptor: int, *parts: bytes | bytearray) -> None:
    written = os.writev(descriptor, parts)
    if written < sum(map(len, parts)):
        rest = memoryview(b"".join(parts))[written:]
        while rest:
            rest = rest[os.write(descriptor, rest) :]


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    """Sync a folder and its files. One syncfs is far cheaper than 30,000 fsyncs."""
    if sys.platform == "linux":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if ctypes.CDLL(None).syncfs(descriptor) == 0:
                return
        finally:
            os.close(descriptor)
    for path in (*folder.iterdir(), folder):
        sync(path)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)


def remove(path: Path) -> None:
    """Remove a file, or a folder of files, if it is there."""
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            for child in path.iterdir():
                remove(child)
            path.rmdir()
        else:
            path.unlink()
