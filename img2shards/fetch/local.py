"""Rows that name a file on this machine."""

import asyncio
import errno
import os
import re
import stat
from urllib.parse import unquote

from img2shards.errors import StorageError
from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.failures import SHORTAGES, TOO_LARGE
from img2shards.records import Failure

_FILE_URL = re.compile(r"file:(?://(?:localhost)?(?=/)|(?=/[^/]))(.*)", re.IGNORECASE | re.DOTALL)
_OTHER_URL = re.compile(r"[a-z][a-z0-9+.-]*://|data:|https?:|//", re.IGNORECASE)
_PIECE = 1 << 20
_FAULTS_OF_THE_PATH = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)
_NOT_REGULAR = Failure("file_unreadable", "Cannot read the file: not a regular file")


def local_path(text: str) -> str | None:
    if match := _FILE_URL.match(text):
        return unquote(match[1], errors="surrogateescape")
    return None if not text.strip() or "\0" in text or _OTHER_URL.match(text.strip()) else text


async def read(path: str, cap: int, store: BodyStore) -> Body | Failure:
    """Raises OSError if the machine is short of descriptors or memory."""
    body = Body(store)
    try:
        # Looking before opening keeps us away from pipes and devices, whose opening can block or act.
        status = await asyncio.to_thread(os.stat, path)
        if not stat.S_ISREG(status.st_mode):
            return _NOT_REGULAR
        if status.st_size > cap:
            return TOO_LARGE
        for offset in range(0, status.st_size, _PIECE):
            body.write(await asyncio.to_thread(_read_piece, path, offset))
    except (OSError, UnicodeError) as error:
        body.close()
        number, cause = getattr(error, "errno", None), getattr(error, "strerror", "not a valid path")
        if number in SHORTAGES:
            raise
        if number and number not in _FAULTS_OF_THE_PATH:
            raise StorageError(f"Could not read {path}: {cause}. Check its disk or mount.") from error
        return Failure("file_unreadable", f"Cannot read the file: {cause}")
    return body


def _read_piece(path: str, offset: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.pread(descriptor, _PIECE, offset)
    finally:
        os.close(descriptor)
