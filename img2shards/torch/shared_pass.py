"""What a stream and its loader's workers must agree on. Persistent workers keep their own copy of all else."""

import pickle
from typing import Any

import torch

from img2shards.train.epoch import Position

_SHARED_BYTES = 1 << 19
"""Room for a position that names two million shards."""
_COUNT_BYTES = 4


class SharedPass:
    """Where the next pass starts, and how many workers have begun it, in shared memory."""

    def __init__(self) -> None:
        self._bytes = torch.zeros(_SHARED_BYTES, dtype=torch.uint8, device="cpu").share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._bytes = state["_bytes"] if state["_bytes"].is_shared() else state["_bytes"].clone().share_memory_()

    @property
    def start(self) -> Position:
        start: Position = pickle.loads(self._bytes[_COUNT_BYTES:].numpy())
        return start

    @property
    def workers(self) -> int:
        return int(self._bytes[:_COUNT_BYTES].view(torch.int32))

    def move(self, start: Position) -> None:
        data = bytearray(_COUNT_BYTES) + pickle.dumps(start)
        self._bytes[: len(data)] = torch.frombuffer(data, dtype=torch.uint8)

    def begin(self, workers: int) -> None:
        self._bytes[:_COUNT_BYTES].view(torch.int32)[0] = workers
