"""Find this process's rank, and the number of ranks."""

import os
from typing import Any, NamedTuple

import torch.distributed

from img2shards.errors import UsageError
from img2shards.train.arguments import whole


class Place(NamedTuple):
    rank: int
    world_size: int


def checked_place(rank: Any, world_size: Any) -> Place:
    place = Place(whole("rank", rank, 0), whole("world_size", world_size, 1))
    if place.rank >= place.world_size:
        raise UsageError(f"rank {rank} needs a world_size above it: ranks count from 0 to world_size - 1.")
    return place


def place_in_group() -> Place | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Place(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def place_in_environment() -> Place:
    words = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return checked_place(*map(int, words)) if all(map(str.isdecimal, words)) else Place(0, 1)
