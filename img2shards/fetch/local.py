"""Rows that need no network: a file on this machine, or a data: URL, which holds the image itself."""

import asyncio
import base64
import errno
import os
import re
import stat
from urllib.parse import unquote, unquote_to_bytes

from img2shards.errors import StorageError
from img2shards.fetch.body import PIECE, Body
from img2shards.fetch.failures import SHORT, SHORTAGES, TOO_LARGE
from img2shards.records import Failure

DATA_URL = re.compile(r"\s*data:", re.IGNORECASE)

_FILE_URL = re.compile(r"file:(?://(?:localhost)?(?=/)|(?=/[^/]))(.*)", re.IGNORECASE | re.DOTALL)
_OTHER_URL = re.compile(r"[a-z][a-z0-9+.-]*://|data:|https?:|//|www\.[^/]+\.[^/]+/", re.IGNORECASE)
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG)


def local_path(text: str) -> str | None:
    if match := _FILE_URL.match(text):
        return unquote(match[1], errors="surrogateescape")
    return None if not text.strip() or "\0" in text or _OTHER_URL.match(text.strip()) else text


async def read(url: str, body: Body, most: int) -> Failure | None:
    if path := local_path(url):
        return await _read_file(path, body, most)
    try:
        data = _decode(url)
    except ValueError:
        return Failure("invalid_url", "Not a valid data: URL")
    body.write(data)
    return TOO_LARGE if len(data) > most else None


async def _read_file(path: str, body: Body, most: int) -> Failure | None:
    try:
        # Looking before opening keeps us away from pipes and devices, whose opening can block or act.
        if not stat.S_ISREG((status := await asyncio.to_thread(os.stat, path)).st_mode):
            return Failure("file_unreadable", "Cannot read the file: not a regular file")
        if status.st_size > most:
            return TOO_LARGE
        with await asyncio.to_thread(open, path, "rb") as file:
            for _ in range(0, status.st_size, PIECE):
                body.write(await asyncio.to_thread(file.read, PIECE))
        return None
    except (OSError, UnicodeError) as error:
        number, cause = getattr(error, "errno", None), getattr(error, "strerror", "not a valid path")
        if number and number not in (*_BAD_PATH, *SHORTAGES):
            raise StorageError(f"Could not read {path}: {cause}. Check its disk or mount.") from error
        return SHORT if number in SHORTAGES else Failure("file_unreadable", f"Cannot read the file: {cause}")


def _decode(url: str) -> bytes:
    kind, text = url.partition("#")[0].split(",", 1)
    if kind.rpartition(";")[2].strip().lower() != "base64":
        return unquote_to_bytes(text)
    # Browsers allow line breaks, and padding that is left out.
    digits = b"".join(unquote_to_bytes(text).split()).rstrip(b"=")
    return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
