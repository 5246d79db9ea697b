"""Rows that need no network: a file on this machine, or a data: URL, which holds the image itself."""

import asyncio
import base64
import errno
import os
import re
import stat
from urllib.parse import unquote, unquote_to_bytes

from img2shards.errors import StorageError
from img2shards.fetch.body import Body
from img2shards.fetch.failures import SHORTAGES, TOO_LARGE, RowError
from img2shards.records import Failure

DATA_URL = re.compile(r"\s*data:", re.IGNORECASE)

_FILE_URL = re.compile(r"file:(?://(?:localhost)?(?=/)|(?=/[^/]))(.*)", re.IGNORECASE | re.DOTALL)
_OTHER_URL = re.compile(r"[a-z][a-z0-9+.-]*://|data:|https?:|//|www\.[^/]+\.[^/]+/", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PIECE = 1 << 20
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG)


def local_path(text: str) -> str | None:
    if match := _FILE_URL.match(text):
        return unquote(match[1], errors="surrogateescape")
    return None if not text.strip() or "\0" in text or _OTHER_URL.match(text.strip()) else text


async def read_file(path: str, body: Body, most: int) -> None:
    """Raises OSError if the machine is short of descriptors or memory."""
    try:
        # Looking before opening keeps us away from pipes and devices, whose opening can block or act.
        status = await asyncio.to_thread(os.stat, path)
        if not stat.S_ISREG(status.st_mode):
            raise RowError(Failure("file_unreadable", "Cannot read the file: not a regular file"))
        if status.st_size > most:
            raise RowError(TOO_LARGE)
        for offset in range(0, status.st_size, _PIECE):
            body.write(await asyncio.to_thread(_read_piece, path, offset))
    except (OSError, UnicodeError) as error:
        number, cause = getattr(error, "errno", None), getattr(error, "strerror", "not a valid path")
        if number in SHORTAGES:
            raise
        if number and number not in _BAD_PATH:
            raise StorageError(f"Could not read {path}: {cause}. Check its disk or mount.") from error
        raise RowError(Failure("file_unreadable", f"Cannot read the file: {cause}")) from None


def read_data_url(url: str, body: Body, most: int) -> None:
    try:
        kind, text = url.partition("#")[0].split(",", 1)
        data = unquote_to_bytes(text)
        if kind.rpartition(";")[2].strip().lower() == "base64":
            # Browsers allow line breaks, and padding that is left out.
            digits = b"".join(data.split()).rstrip(b"=")
            data = base64.b64decode(digits.translate(_FROM_URL_SAFE) + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise RowError(Failure("invalid_url", "Not a valid data: URL")) from None
    if len(data) > most:
        raise RowError(TOO_LARGE)
    body.write(data)


def _read_piece(path: str, offset: int) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        return os.pread(file.fileno(), _PIECE, offset)
