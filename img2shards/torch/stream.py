"""The training stream: an IterableDataset that knows its rank, its epoch and its place in it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.utils.data

from img2shards.dataset.read.presentation import Presentation, Transform
from img2shards.dataset.read.reader import open_for_reading
from img2shards.errors import UsageError
from img2shards.folder.job.classes import merged_classes
from img2shards.torch import caller_internals, ranks
from img2shards.train import arguments
from img2shards.train.arguments import whole
from img2shards.train.epoch import Layout
from img2shards.train.plan import Buckets, Plan
from img2shards.train.position import ANY_LAYOUT, MOST_PHASES, Position
from img2shards.train.source import Source


@dataclass
class Progress:
    """One pass over the stream, and how many samples of it have been given out."""

    start: Position
    layout: Layout
    samples: int = 0


class SharedStart:
    """Where the next pass starts. It is in shared memory, since persistent workers keep their copy of a stream."""

    def __init__(self) -> None:
        self._numbers = torch.zeros(4 + 4 * MOST_PHASES, dtype=torch.int64, device="cpu").share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        numbers = state["_numbers"]
        self._numbers = numbers if numbers.is_shared() else numbers.clone().share_memory_()

    def get(self) -> Position:
        return Position.from_numbers(self._numbers[1:].tolist())

    def set(self, position: Position) -> None:
        numbers = [0, *position.to_numbers()]
        self._numbers[: len(numbers)] = torch.tensor(numbers, device="cpu")

    @property
    def workers(self) -> int:
        """How many workers have begun a pass from it: 0 for none yet."""
        return int(self._numbers[0])

    @workers.setter
    def workers(self, count: int) -> None:
        self._numbers[0] = count


class ShardStream(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Reads folders of shards sequentially. Each sample comes once an epoch, and every rank gets as many.

    Samples, `decode`, `metadata`, `transform`, `allow_partial` and `storage_options` are those of `open_dataset`.

    Args:
        folder: A path or URL, a list of them, or a dict of each one's weight in a mix. With several, a sample's
            "source" is the number of its folder.
        batch_size: The loader's. The stream does not batch, but gives each worker whole batches, which makes
            `len(loader)` exact and resuming possible.
        shuffle: Shuffle the order of the shards, and then the samples in a buffer, anew each epoch.
        seed: The same on every rank.
        buffer_size: How many undecoded samples each worker holds for the shuffle.
        leftover: Where the ranks do not divide the samples, "drop" leaves fewer than `world_size` out of the epoch,
            and "repeat" gives fewer than `world_size` twice. It also settles each bucket's last, short batch.
        rank, world_size: By default those of `torch.distributed`, or else the variables RANK and WORLD_SIZE.
        where: Take only the samples that meet this SQL condition on their metadata. A dict gives one by folder.
        epoch_size: The samples of an epoch, over all ranks. By default as many as the folders have.
        buckets: (width, height) pairs. Each batch then holds the samples nearest to one of these aspect ratios, and
            a sample's "bucket" is that pair.
        cache_dir, cache_size: Keep up to so many bytes of what is fetched in this local folder.
    """

    def __init__(
        self,
        folder: arguments.Folders,
        *,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        buffer_size: int = 1000,
        leftover: Literal["drop", "repeat"] = "drop",
        rank: int | None = None,
        world_size: int | None = None,
        decode: bool = False,
        metadata: bool | Sequence[str] = False,
        transform: Transform | None = None,
        allow_partial: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        where: str | Mapping[Any, str] | None = None,
        epoch_size: int | None = None,
        buckets: Sequence[tuple[int, int]] | None = None,
        cache_dir: arguments.Location | None = None,
        cache_size: int | str = "50GB",
    ) -> None:
        if leftover not in ("drop", "repeat"):
            raise UsageError(f'leftover must be "drop" or "repeat", not {leftover!r}.')
        if (rank is None) != (world_size is None):
            raise UsageError("Give both rank and world_size, or neither, to take them from torch.distributed.")
        if buckets is not None and batch_size is None:
            raise UsageError("To fill batches from buckets, ShardStream needs the loader's batch_size.")
        self._given_place = None if rank is None else ranks.checked_place(rank, world_size)
        self._inherited_place: ranks.Place | None = None
        self.batch_size = None if batch_size is None else whole("batch_size", batch_size, 1)
        seed, buffer_size = whole("seed", seed, 0), whole("buffer_size", buffer_size, 1)
        epoch_size = None if epoch_size is None else whole("epoch_size", epoch_size, 1)
        bucketing = None if buckets is None else Buckets(arguments.sorted_buckets(buckets), self.batch_size or 1)
        folders, weights = arguments.weighted_folders(folder)
        conditions, cache = arguments.conditions(where, folders), arguments.open_cache(cache_dir, cache_size)
        manifests = [open_for_reading(each, allow_partial, storage_options) for each in folders]
        self.classes = merged_classes(manifest.job.classes for manifest in manifests)
        """The names that a sample's "label" is an index of, over all the folders. None if they have no labels."""
        sources = [
            Source.select(Presentation(manifest, decode, metadata, transform, self.classes), condition, cache)
            for manifest, condition in zip(manifests, conditions, strict=True)
        ]
        self._plan = Plan(
            sources,
            weights,
            epoch_size=epoch_size,
            seed=seed if shuffle else None,
            buffer_size=buffer_size,
            repeat=leftover == "repeat",
            buckets=bucketing,
        )
        self._start = SharedStart()
        self._progress: Progress | None = None
        """Of the latest pass, where this process can tell what the training loop has had."""
        self._epoch_is_chosen = False
        """`set_epoch` was called since the last pass or checkpoint, so a loader must not go on to the next."""
        self._moved_by_user = False
        self._epochs_before_trainer = 0

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one if that has been read to its end."""
        position = self._position()
        return position.epoch + position.finished

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Choose the epoch that iteration gives from now on. `step` leaves out the batches that this rank has had.

        That needs the same numbers of ranks and workers, which `load_state_dict` does not. A call with no `step` does
        not undo either way of resuming that epoch, and `step=0` does.
        """
        epoch = whole("epoch", epoch, 0)
        if step is not None:
            self._move(self._at_step(epoch, whole("step", step, 0)))
        elif caller_internals.called_by_accelerate():
            self._check_caller()
            self._follow_trainer(epoch)
            return
        else:
            self._enter(epoch)
        self._epoch_is_chosen = self._moved_by_user = True

    def state_dict(self, *, step: int | None = None) -> dict[str, Any]:
        """Where training stands, as plain data that is the same on every rank.

        A plain DataLoader's workers run ahead of the loop. There, `step` says how many batches the loop has had since
        it last began to iterate.
        """
        start, workers = self._start.get(), self._start.workers
        if step is not None and workers:
            samples = self._samples_in(whole("step", step, 0))
            position = self._plan.advanced(start, self._layout(workers), samples)
        elif not workers or self._progress is not None or self._is_torchdatas():
            position = self._position()
        else:
            raise UsageError(
                "The loader reads ahead, so the stream cannot tell how many batches the loop has had. Use "
                "img2shards.torch.ShardLoader in place of DataLoader, or call state_dict(step=batches)."
            )
        return position.to_state(self._plan.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, on any number of ranks and workers, with no sample repeated or missed."""
        # StatefulDataLoader loads only as it starts a pass, after any `set_epoch`. The pass has a state of its own.
        if not self._is_torchdatas():
            self._move(Position.from_state(state, self._plan.identity))
            self._epoch_is_chosen, self._moved_by_user = False, True

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        return self._plan.per_rank(self._place().world_size)

    def __iter__(self) -> Iterator[Any]:
        self._check_caller()
        info = torch.utils.data.get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        progress = Progress(self._start.get(), self._layout(workers))
        self._start.workers = workers
        # Accelerate's loaders are a batch ahead of the loop, even with no workers.
        self._progress = progress if info is None and not caller_internals.called_by_accelerate() else None
        return _Pass(self._plan, progress, self._place().rank, worker)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned loader worker has neither its parent's stack nor its process group.
        self._check_caller()
        return vars(self) | {"_inherited_place": ranks.place_in_group() or self._inherited_place}

    def _place(self) -> ranks.Place:
        """Looked up late, since a stream may be made before `init_process_group`."""
        return self._given_place or ranks.place_in_group() or self._inherited_place or ranks.place_in_environment()

    def _layout(self, workers: int) -> Layout:
        return self._plan.layout(self._place().world_size, workers, self.batch_size or 1)

    def _position(self) -> Position:
        if (progress := self._progress) is None or not progress.samples:
            return self._start.get()
        return self._plan.advanced(progress.start, progress.layout, progress.samples)

    def _move(self, position: Position) -> None:
        self._start.set(position)
        self._progress = None

    def _enter(self, epoch: int) -> None:
        """A checkpoint holds for as long as its epoch does, and a step until a pass has begun from it."""
        start = self._start.get()
        used_up = self._start.workers and any(phase.layout == ANY_LAYOUT for phase in start.phases)
        self._move(start if epoch == start.epoch and not used_up else Position(epoch))

    def _follow_trainer(self, epoch: int) -> None:
        """Accelerate and Fabric count epochs from 0 again after a restart, so their count goes on from the user's."""
        if self._moved_by_user:
            start = self._start.get()
            self._epochs_before_trainer = start.epoch + start.finished - epoch if start.epoch > epoch else 0
        self._enter(epoch + self._epochs_before_trainer)
        self._epoch_is_chosen, self._moved_by_user = True, False

    def _samples_in(self, steps: int) -> int:
        if steps and self.batch_size is None:
            raise UsageError(
                "To resume at a step, ShardStream must know how many samples a step is. Give it the DataLoader's "
                "batch_size, or batch_size=1 if the loader does not batch."
            )
        return steps * (self.batch_size or 1)

    def _at_step(self, epoch: int, step: int) -> Position:
        samples = self._samples_in(step)
        if step > (steps := -(-len(self) // (self.batch_size or 1))):
            raise UsageError(f"An epoch has {steps:,} steps here, so there is no step {step:,}. Count from its start.")
        return self._plan.at_step(epoch, min(samples, len(self)))

    def _check_caller(self) -> None:
        caller_internals.refuse_accelerates_mistakes(self._place().world_size, bool(self._start.get().phases))

    @staticmethod
    def _is_torchdatas() -> bool:
        return torch.utils.data.get_worker_info() is not None or caller_internals.called_by_torchdata()


class _Pass:
    """One worker's samples. torchdata's StatefulDataLoader saves and loads its state."""

    def __init__(self, plan: Plan, progress: Progress, rank: int, worker: int) -> None:
        self._plan, self._progress, self._rank, self._worker = plan, progress, rank, worker
        self._samples = plan.read(progress.start, progress.layout, rank, worker)

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        sample = next(self._samples)
        self._progress.samples += 1
        return sample

    def close(self) -> None:
        self._samples.close()

    def state_dict(self) -> dict[str, Any]:
        start, layout, samples = self._progress.start, self._progress.layout, self._progress.samples
        return {"start": start.to_state(self._plan.identity), "layout": list(layout), "samples": samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        plan, progress, layout, samples = self._plan, self._progress, Layout(*state["layout"]), state["samples"]
        start = Position.from_state(state["start"], plan.identity)
        if layout.workers == 1:
            # One worker knows how far its whole rank has come, so any layout can go on from there.
            start, samples = plan.advanced(start, layout, samples) if samples else start, 0
        elif layout != progress.layout:
            raise UsageError(
                f"StatefulDataLoader saved each of {layout.workers} workers apart, so it resumes only on "
                f"{layout.ranks} rank(s) with a batch_size as before. img2shards.torch.ShardLoader resumes on any."
            )
        if state["samples"] and state["start"]["stream"] != plan.identity:
            raise UsageError(
                "The checkpoint is of a stream with other folders or arguments. Resume with the same ones, or call "
                f"set_epoch({start.epoch + 1}) in place of loading it."
            )
        progress.start, progress.samples = start, samples
        self._samples = plan.read(start, progress.layout, self._rank, self._worker, samples)
