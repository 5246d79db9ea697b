"""Which rows a worker's threads are busy with, in memory that its supervisor can read after a crash or a freeze."""

import mmap
import struct
from typing import NamedTuple

MAX_THREADS = 16
_ENTRY = struct.Struct("<QQQ")
SIZE = MAX_THREADS * _ENTRY.size


class BusyRow(NamedTuple):
    turn: int
    """Counts a thread's rows from 1, so that a stuck one shows. An idle thread has 0."""
    shard: int
    row: int


class Activity:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, SIZE)

    def enter(self, thread: int, turn: int, shard: int, row: int) -> None:
        _ENTRY.pack_into(self._memory, thread * _ENTRY.size, turn, shard, row)

    def leave(self, thread: int) -> None:
        _ENTRY.pack_into(self._memory, thread * _ENTRY.size, 0, 0, 0)

    def busy_rows(self) -> list[BusyRow]:
        return [BusyRow(*values) for values in _ENTRY.iter_unpack(self._memory[:]) if values[0]]

    def close(self) -> None:
        self._memory.close()
