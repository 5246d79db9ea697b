"""Exact epochs for PyTorch, over any number of ranks and loader workers."""

import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
import torch.distributed
import torch.utils.data

from img2shards.dataset.read import epoch as _epoch
from img2shards.dataset.read import reader as _reader
from img2shards.errors import UsageError

__all__ = ["ShardStream"]


def _whole(name: str, value: Any, least: int) -> int:
    try:
        if (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _checked_place(rank: Any, world_size: Any) -> tuple[int, int]:
    place = _whole("rank", rank, 0), _whole("world_size", world_size, 1)
    if place[0] >= place[1]:
        raise UsageError(f"rank {rank} needs a world_size above it: ranks count from 0 to world_size - 1.")
    return place


def _place_in_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _place_in_environment() -> tuple[int, int]:
    words = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return _checked_place(*map(int, words)) if all(map(str.isdecimal, words)) else (0, 1)


class ShardStream(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Reads a folder of shards sequentially. Each sample comes once an epoch, and every rank gets as many.

    Samples, `decode`, `metadata`, `transform`, `allow_partial` and `storage_options` are those of `open_dataset`.

    Args:
        batch_size: The DataLoader's. The stream does not batch, but gives each worker whole batches, which makes
            `len(loader)` exact and resuming possible.
        shuffle: Shuffle the order of the shards, and then the samples in a buffer, anew each epoch.
        seed: The same on every rank.
        buffer_size: How many undecoded samples each worker holds for the shuffle.
        leftover: Where the ranks do not divide the samples, "drop" leaves fewer than `world_size` out of the epoch,
            and "repeat" gives fewer than `world_size` twice.
        rank, world_size: By default those of `torch.distributed`, or else the variables RANK and WORLD_SIZE.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        buffer_size: int = 1000,
        leftover: Literal["drop", "repeat"] = "drop",
        rank: int | None = None,
        world_size: int | None = None,
        decode: bool = False,
        metadata: bool = False,
        transform: _reader.Transform | None = None,
        allow_partial: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if leftover not in ("drop", "repeat"):
            raise UsageError(f'leftover must be "drop" or "repeat", not {leftover!r}.')
        if (rank is None) != (world_size is None):
            raise UsageError("Give both rank and world_size, or neither, to take them from torch.distributed.")
        self._given_place = None if rank is None else _checked_place(rank, world_size)
        self._inherited_place: tuple[int, int] | None = None
        self._batch_size = None if batch_size is None else _whole("batch_size", batch_size, 1)
        self._shuffle, self._seed = shuffle, _whole("seed", seed, 0)
        self._buffer_size, self._repeat = _whole("buffer_size", buffer_size, 1), leftover == "repeat"
        self._manifest = _reader.open_for_reading(folder, allow_partial, storage_options)
        self._present = _reader.Presentation(self._manifest, decode, metadata, transform)
        # Epoch and step. Persistent workers keep their first copy of the stream, and would miss `set_epoch`.
        self._position = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()

    def set_epoch(self, epoch: int, *, step: int = 0) -> None:
        """Choose the epoch that iteration gives from now on. `step` leaves out the batches that this rank has had.

        A resumed epoch goes on exactly as it would have, given the same arguments and as many ranks and workers.
        """
        epoch, step = _whole("epoch", epoch, 0), _whole("step", step, 0)
        if step and self._batch_size is None:
            raise UsageError(
                "To resume at a step, ShardStream must know how many samples a step is. Give it the DataLoader's "
                "batch_size, or batch_size=1 if the loader does not batch."
            )
        if step > (steps := -(-len(self) // (self._batch_size or 1))):
            raise UsageError(f"An epoch has {steps:,} steps here, so there is no step {step:,}. Count from its start.")
        self._position[0], self._position[1] = epoch, step

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        return _epoch.samples_per_rank(self._manifest.total, self._place()[1], self._repeat)

    def __iter__(self) -> Iterator[Any]:
        epoch, step = self._position.tolist()
        info = torch.utils.data.get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        share = _epoch.worker_share(len(self), self._place()[0], worker, workers, self._batch_size or 1, step)
        shuffle = f"{self._seed}/{epoch}" if self._shuffle else None
        return (
            self._present(stored) for stored in _epoch.read_share(self._manifest, share, shuffle, self._buffer_size)
        )

    def __getstate__(self) -> dict[str, Any]:
        # A spawned loader worker is in no process group.
        return vars(self) | {"_inherited_place": _place_in_group() or self._inherited_place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not self._position.is_shared():
            self._position = self._position.clone().share_memory_()

    def _place(self) -> tuple[int, int]:
        """Looked up late, since a stream may be made before `init_process_group`."""
        return self._given_place or _place_in_group() or self._inherited_place or _place_in_environment()
