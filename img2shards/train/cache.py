"""A cache on disk, of bounded size, that any number of processes and threads may share."""

import errno
import fcntl
import hashlib
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from img2shards.errors import AccessError

_CRC_BYTES = 4
_SUFFIX = ".cached"
# An eviction lists the whole cache, so it makes room for many entries.
_KEPT_BY_EVICTION = 0.9


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CRC_BYTES)


class DiskCache:
    """An entry is a file that begins with its CRC, so one that a crash tore is only a miss. Readers take no lock."""

    def __init__(self, folder: str | os.PathLike[str], size: int) -> None:
        self._folder, self._size = Path(folder).expanduser().absolute() / "img2shards-cache", size
        try:
            with self._locked():
                pass
        except OSError as error:
            raise AccessError(f"Cannot keep a cache in {folder}: {error.strerror}. Give another cache_dir.") from error

    def get(self, key: str, fetch: Callable[[], bytes]) -> bytes:
        path = self._path(key)
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            if file.read(_CRC_BYTES) == _crc(data := file.read()):
                os.utime(path)
                return data
        data = fetch()
        try:
            self._store(path, data)
        except OSError as error:
            # The cache only saves time, so a full disk must not end a training run.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        return data

    def forget(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / (hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32] + _SUFFIX)

    def _store(self, path: Path, data: bytes) -> None:
        if (needed := _CRC_BYTES + len(data)) > self._size:
            return
        with self._locked() as ledger:
            # The ledger is written first, so it may overstate what is used, and never understates it.
            used = int.from_bytes(os.pread(ledger, 8, 0))
            if not used or used + needed > self._size:
                used = self._evict(needed)
            os.pwrite(ledger, (used + needed).to_bytes(8), 0)
            with path.open("wb") as file:
                file.writelines((_crc(data), data))

    def _evict(self, needed: int) -> int:
        """Make room if there is none, the least recently used first, and give the bytes that are still in use."""
        entries = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):
                entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries) if used + needed > self._size else ():
            if used + needed <= self._size * _KEPT_BY_EVICTION:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self._folder.mkdir(parents=True, exist_ok=True)
        ledger = os.open(self._folder / "bytes-used", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            # Closing would not be enough, where a fork has copied the descriptor meanwhile.
            fcntl.flock(ledger, fcntl.LOCK_UN)
            os.close(ledger)
