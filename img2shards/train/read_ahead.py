"""Fetch the blocks of shards before they are read, several at once and across the borders of shards."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, cast

from img2shards.storage.interface import Storage
from img2shards.storage.remote import Cursor
from img2shards.train.cache import DiskCache

BLOCK = 2 << 20
"""Blocks lie at fixed places, so the cache serves any later epoch, however that one is divided."""


@dataclass(frozen=True, eq=False)
class ShardFile:
    """One visit to a shard's file of samples."""

    storage: Storage
    name: str
    size: int
    cache: DiskCache | None
    version: str
    """Tells these contents from any others in the cache."""

    @property
    def blocks(self) -> range:
        return range(-(-self.size // BLOCK))

    def blocks_of(self, byte_ranges: Iterable[tuple[int, int]]) -> list[int]:
        spanned = (self.blocks[start // BLOCK : -(-stop // BLOCK)] for start, stop in byte_ranges)
        return sorted(set(itertools.chain.from_iterable(spanned)))

    def fetch(self, block: int) -> bytes:
        read = partial(self.storage.read_range, self.name, block * BLOCK, min((block + 1) * BLOCK, self.size))
        return read() if self.cache is None else self.cache.get(self._key(block), read)

    def forget(self) -> None:
        if self.cache is not None:
            for block in self.blocks:
                self.cache.forget(self._key(block))

    def _key(self, block: int) -> str:
        return f"{self.version}/{self.name}/{BLOCK}/{block}"


class BlockQueue:
    """Keeps the next few blocks of a plan on their way. A block that the plan lacks is fetched when it is asked for."""

    def __init__(self, plan: Iterator[tuple[ShardFile, int]], ahead: int) -> None:
        self._plan, self._ahead = plan, ahead
        self._pool = ThreadPoolExecutor(ahead)
        self._pending: dict[tuple[ShardFile, int], Future[bytes]] = {}

    def take(self, file: ShardFile, block: int) -> bytes:
        # The last block is no sign of progress, since a parquet file is read from its footer.
        if block != file.blocks[-1]:
            self._drop(file, block)
        self._fill()
        future = self._pending.get((file, block))
        return file.fetch(block) if future is None else future.result()

    def finish(self, file: ShardFile) -> None:
        self._drop(file, len(file.blocks))
        while self._fill() and self._drop(file, len(file.blocks)):
            pass

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _fill(self) -> bool:
        for file, block in itertools.islice(self._plan, self._ahead - len(self._pending)):
            self._pending[file, block] = self._pool.submit(file.fetch, block)
        return bool(self._pending)

    def _drop(self, file: ShardFile, before: int) -> bool:
        passed = [key for key in self._pending if key[0] is file and key[1] < before]
        for key in passed:
            self._pending.pop(key).cancel()
        return bool(passed)


class _BlockReader(Cursor):
    def __init__(self, file: ShardFile, queue: BlockQueue) -> None:
        super().__init__(file.size)
        self._file, self._queue = file, queue
        self._block, self._data = -1, b""

    def read(self, size: int | None = -1) -> bytes:
        parts, stop = [], self._size if size is None or size < 0 else min(self._size, self._position + size)
        while self._position < stop:
            block, start = divmod(self._position, BLOCK)
            if block != self._block:
                self._block, self._data = block, self._queue.take(self._file, block)
            if not (part := self._data[start : start + stop - self._position]):
                break
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)


class PrefetchedStorage:
    """Stands in for a folder's storage while one file is read, and serves that file from the queue.

    A reader opens a file again only after bad bytes, and then goes to the store itself.
    """

    def __init__(self, file: ShardFile, queue: BlockQueue) -> None:
        self._file, self._queue, self._opened = file, queue, False

    def open(self, name: str, *, sequential: bool = True) -> BinaryIO:
        if name == self._file.name:
            if not self._opened:
                self._opened = True
                return cast(BinaryIO, _BlockReader(self._file, self._queue))
            self._file.forget()
        return self._file.storage.open(name, sequential=sequential)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file.storage, name)
