"""Find out which rank a process is, and how many there are."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed

from img2shards.errors import UsageError
from img2shards.train.plan import whole


@dataclass(frozen=True)
class RankLookup:
    given: tuple[int, int] | None
    inherited: tuple[int, int] | None = None

    @classmethod
    def of(cls, rank: int | None, world_size: int | None) -> "RankLookup":
        if (rank is None) != (world_size is None):
            raise UsageError("Give both rank and world_size, or neither, to take them from torch.distributed.")
        return cls(None if rank is None else _checked_place(rank, world_size))

    def place(self) -> tuple[int, int]:
        """The rank and the number of ranks. They are looked up late, since a stream may be older than the group."""
        words = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        if place := self.given or place_in_group() or self.inherited:
            return place
        return _checked_place(*map(int, words)) if all(map(str.isdecimal, words)) else (0, 1)

    def for_child(self) -> "RankLookup":
        """A spawned process is in no process group."""
        return replace(self, inherited=place_in_group() or self.inherited)


def place_in_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _checked_place(rank: Any, world_size: Any) -> tuple[int, int]:
    if whole("rank", rank, 0) >= whole("world_size", world_size, 1):
        raise UsageError(f"rank {rank} needs a world_size above it: ranks count from 0 to world_size - 1.")
    return int(rank), int(world_size)
