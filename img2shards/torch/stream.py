"""The training stream: an IterableDataset that knows its rank, its epoch and its place in it."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch.distributed
import torch.utils.data

from img2shards.dataset.read.manifest import open_manifest
from img2shards.dataset.read.presentation import Presentation, Transform
from img2shards.dataset.read.reader import open_for_reading
from img2shards.errors import BusyError, UsageError
from img2shards.folder.job.classes import merged_classes
from img2shards.torch.accelerate import loader_reading
from img2shards.torch.rank import RankLookup, place_in_group
from img2shards.torch.shared_pass import SharedPass
from img2shards.train import plan as plans
from img2shards.train.epoch import ANY_SHAPE, LoaderShape, Position
from img2shards.train.plan import Bucketing, Plan, whole
from img2shards.train.source import SourceFolder


class ShardStream(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Reads folders of shards sequentially. Each sample comes once an epoch, and every rank gets as many.

    Samples, `split`, `decode`, `metadata`, `transform` and `storage_options` are those of `open_dataset`.

    Args:
        folder: A path or URL, a list of them, or a dict of each one's weight in a mix. With several, a sample's
            "source" is the number of its folder.
        batch_size: The loader's. The stream does not batch, but gives each worker whole batches, which makes
            `len(loader)` exact and resuming possible.
        shuffle: Shuffle the order of the shards, and then the samples in a buffer, anew each epoch.
        seed: The same on every rank.
        buffer_size: How many undecoded samples each worker holds for the shuffle.
        leftover: Where the ranks do not divide the samples, "drop" leaves fewer than `world_size` out of the epoch,
            and "repeat" gives fewer than `world_size` twice. They likewise drop or fill up each bucket's last, short
            batch. The default drops, but fills up a bucket that has no whole batch.
        rank, world_size: By default those of `torch.distributed`, or else the variables RANK and WORLD_SIZE.
        allow_partial: Read a folder that is not complete. Each epoch takes the shards that are finished when it
            starts, the same on every rank.
        where: Take only the samples that meet this SQL condition on their metadata. A dict gives one by folder.
        epoch_size: The samples of an epoch, over all ranks. By default as many as the folders have.
        buckets: (width, height) pairs. Each batch then holds the samples nearest to one of these aspect ratios, and
            a sample's "bucket" is that pair.
        resize_to_bucket: With `decode`, scale each image to cover its bucket, and crop it there at the centre.
        cache_dir, cache_size: Keep up to so many bytes of what is fetched in this local folder.
    """

    def __init__(
        self,
        folder: plans.Folders,
        *,
        split: str | None = None,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        buffer_size: int = 1000,
        leftover: Literal["drop", "repeat"] | None = None,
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
        resize_to_bucket: bool = False,
        cache_dir: plans.Location | None = None,
        cache_size: int | str = "50GB",
    ) -> None:
        if leftover not in (None, "drop", "repeat"):
            raise UsageError(f'leftover must be "drop" or "repeat", not {leftover!r}.')
        self._ranks = RankLookup.of(rank, world_size)
        if buckets is not None and batch_size is None:
            raise UsageError("To fill batches from buckets, ShardStream needs the loader's batch_size.")
        if resize_to_bucket and not (buckets and decode):
            raise UsageError("resize_to_bucket needs buckets and decode=True.")
        self.batch_size = None if batch_size is None else whole("batch_size", batch_size, 1)
        folders, weights = plans.weighted_folders(folder)
        conditions, cache = plans.conditions(where, folders), plans.open_cache(cache_dir, cache_size)
        manifests = [open_for_reading(each, allow_partial, storage_options, split) for each in folders]
        self.classes = merged_classes(manifest.job.classes for manifest in manifests)
        """The names that a sample's "label" is an index of, over all the folders. None if they have no labels."""
        shown = (Presentation(each, decode, metadata, transform, self.classes, resize_to_bucket) for each in manifests)
        self._opened = self._planned = Plan(
            [SourceFolder(present, condition, cache) for present, condition in zip(shown, conditions, strict=True)],
            weights,
            epoch_size=None if epoch_size is None else whole("epoch_size", epoch_size, 1),
            seed=whole("seed", seed, 0) if shuffle else None,
            buffer_size=whole("buffer_size", buffer_size, 1),
            repeat=None if leftover is None else leftover == "repeat",
            buckets=None if buckets is None else Bucketing(plans.sorted_buckets(buckets), self.batch_size or 1),
        )
        self._is_partial = self._grows = allow_partial
        self._shared = SharedPass()
        self._move(Position())
        self._before_loading = Position()
        self._epoch_is_chosen = False
        """`set_epoch` was called since the last pass or checkpoint, so a loader must not go on to the next."""
        self._moved_by_user = self._trainer_miscounts = False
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
        if step is None and getattr(self._accelerates_loader(), "iteration", None) == epoch:
            self._follow_trainer(epoch)
            return
        if step and self._is_partial:
            raise UsageError("With allow_partial, a step does not say which shards its epoch had. Use load_state_dict.")
        self._enter(epoch)
        if step is not None:
            samples = self._samples_in(whole("step", step, 0))
            if step > (steps := -(-len(self) // (self.batch_size or 1))):
                raise UsageError(
                    f"An epoch has {steps:,} steps here, so there is no step {step:,}. Count from its start."
                )
            self._move(self._planned.at_step(self._shared.start, min(samples, len(self))))
        self._epoch_is_chosen = self._moved_by_user = True

    def state_dict(self, *, step: int | None = None) -> dict[str, Any]:
        """Where training stands, as plain data that is the same on every rank.

        A plain DataLoader's workers run ahead of the loop. There, `step` says how many batches the loop has had since
        it last began to iterate.
        """
        plan = self._plan()
        if step is not None and self._shared.workers:
            position = plan.advanced(
                self._shared.start, self._shape(self._shared.workers), self._samples_in(whole("step", step, 0))
            )
        elif not self._shared.workers or self._progress is not None or _in_worker():
            position = self._position()
        else:
            raise UsageError(
                "The loader reads ahead, so the stream cannot tell how many batches the loop has had. Use "
                "img2shards.torch.ShardLoader in place of DataLoader, or call state_dict(step=batches)."
            )
        return position.to_state(plan.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, on any number of ranks and workers, with no sample repeated or missed."""
        # Only torchdata calls it in a worker, and it then loads the state of that worker's pass.
        if not _in_worker():
            self._before_loading = self._shared.start
            self._move(Position.from_state(state, self._plan_over(Position.shards_in(state)).identity))
            self._epoch_is_chosen, self._moved_by_user = False, True

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        return self._plan().per_rank(self._ranks.place()[1])

    def __iter__(self) -> Iterator[Any]:
        info, wrapper, plan = torch.utils.data.get_worker_info(), self._accelerates_loader(), self._plan()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        progress = PassProgress(plan, self._shared.start, self._shape(workers))
        self._shared.begin(workers)
        # Accelerate's loaders are a batch ahead of the loop, even with no workers.
        self._progress: PassProgress | None = progress if info is None and wrapper is None else None
        """Of the latest pass, where this process can tell what the training loop has had."""
        return _Pass(self, progress, worker)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned loader worker has neither Accelerate's state nor the process group.
        self._accelerates_loader()
        return vars(self) | {"_ranks": self._ranks.for_child()}

    def _move(self, position: Position) -> None:
        self._shared.move(position)
        self._progress = None

    def _position(self) -> Position:
        if (progress := self._progress) is None or not progress.samples:
            return self._shared.start
        return progress.plan.advanced(progress.start, progress.shape, progress.samples)

    def _shape(self, workers: int) -> LoaderShape:
        return self._opened.shape(self._ranks.place()[1], workers, self.batch_size or 1)

    def _plan(self) -> Plan:
        """The plan of the epoch that the next pass reads. With `allow_partial`, the first call chooses its shards."""
        start = self._shared.start
        if self._is_partial and start.shards is None and not start.phases:
            if not _in_worker():
                self._move(start := replace(start, shards=self._choose_shards(start.epoch)))
            elif self._ranks.place()[1] > 1:
                raise UsageError("With allow_partial and a plain DataLoader, call set_epoch before each epoch.")
        if (plan := self._plan_over(start.shards)).shards != start.shards:
            raise BusyError(
                f"A shard of epoch {start.epoch} was replaced or removed as the epoch began. Resume from your last "
                "checkpoint once the command that rewrites it has ended."
            )
        return plan

    def _plan_over(self, shards: tuple[str, ...] | None) -> Plan:
        if shards != self._planned.shards:
            self._planned = self._opened if shards is None else self._opened.over(shards)
        return self._planned

    def _choose_shards(self, epoch: int) -> tuple[str, ...]:
        """The first rank to reach an epoch chooses for all, through the group's store. No rank waits for another."""
        if not self._grows and self._planned.shards:
            return self._planned.shards
        store = None
        if self._ranks.place()[1] > 1 and place_in_group():
            store = torch.distributed.group.WORLD.get_group_store()
        elif self._ranks.place()[1] > 1:
            remedy = "call torch.distributed.init_process_group, through which the ranks agree on the finished shards"
            for folder in (source.manifest.folder for source in self._opened.sources):
                open_manifest(folder, folder.options, remedy=remedy)

        def agree(job: str, shards: str) -> str:
            key = f"img2shards/{job}/{self._opened.seed}/{epoch}"
            return shards if store is None else str(store.compare_set(key, "", shards).decode())

        return tuple(source.committed(agree) for source in self._opened.sources)

    def _enter(self, epoch: int) -> None:
        """A checkpoint holds for as long as its epoch does, and a step until a pass has begun from it."""
        start = self._shared.start
        used_up = self._shared.workers and any(phase.shape == ANY_SHAPE for phase in start.phases)
        self._move(start if epoch == start.epoch and not used_up else Position(epoch))
        self._plan()

    def _follow_trainer(self, epoch: int) -> None:
        """Accelerate and Fabric count epochs from 0 again after a restart, so their count goes on from the user's."""
        if self._moved_by_user:
            start = self._shared.start
            self._epochs_before_trainer = start.epoch + start.finished - epoch if start.epoch > epoch else 0
        self._enter(epoch + self._epochs_before_trainer)
        self._epoch_is_chosen, self._moved_by_user = True, False

    def _follow_sampler(self, epoch: int) -> None:
        """Lightning and Fabric announce each epoch to a loader's sampler."""
        position = self._position()
        if self._trainer_miscounts and len(position.phases) > 1 and not position.finished:
            raise UsageError(
                f"The trainer ended epoch {position.epoch} early, by the count of batches in a checkpoint of other "
                "ranks. Resume with the ranks, workers and batch size of that checkpoint until its epoch ends."
            )
        self._keep_shards()
        self._follow_trainer(epoch)

    def _keep_shards(self) -> None:
        """For a trainer that asks for the length once, and would cut a longer epoch short."""
        if self._grows and self._opened.epoch_size is None:
            self._grows = False
            warnings.warn(
                "This trainer fixes the length of an epoch, so the stream keeps the shards that it began with. To "
                "take in new shards with allow_partial, give the stream an epoch_size.",
                stacklevel=3,
            )

    def _samples_in(self, steps: int) -> int:
        if steps and self.batch_size is None:
            raise UsageError(
                "To resume at a step, ShardStream must know how many samples a step is. Give it the DataLoader's "
                "batch_size, or batch_size=1 if the loader does not batch."
            )
        return steps * (self.batch_size or 1)

    def _accelerates_loader(self) -> Any:
        return loader_reading(self, self._ranks.place()[1], is_resumed=bool(self._shared.start.phases))


@dataclass
class PassProgress:
    """One pass over the stream, and how many samples of it have been given out."""

    plan: Plan
    start: Position
    shape: LoaderShape
    samples: int = 0


class _Pass:
    """One worker's samples. torchdata's StatefulDataLoader saves and loads its state."""

    def __init__(self, stream: ShardStream, progress: PassProgress, worker: int) -> None:
        self._stream, self._progress, self._place = stream, progress, (stream._ranks.place()[0], worker)
        self._samples = progress.plan.read(progress.start, progress.shape, *self._place)

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        sample = next(self._samples)
        self._progress.samples += 1
        return sample

    def close(self) -> None:
        self._samples.close()

    def state_dict(self) -> dict[str, Any]:
        progress = self._progress
        start = progress.start.to_state(progress.plan.identity)
        return {"start": start, "layout": list(progress.shape), "samples": progress.samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stream, progress, shape, samples = self._stream, self._progress, LoaderShape(*state["layout"]), state["samples"]
        plan = stream._plan_over(Position.shards_in(state["start"]))
        start = Position.from_state(state["start"], plan.identity)
        if shape.workers == 1:
            # One worker knows how far its whole rank has come, so any shape can go on from there.
            start, samples = plan.advanced(start, shape, samples) if samples else start, 0
        elif shape != progress.shape:
            raise UsageError(
                f"StatefulDataLoader saved each of {shape.workers} workers apart, so it resumes only on "
                f"{shape.ranks} rank(s) with a batch_size as before. img2shards.torch.ShardLoader resumes on any."
            )
        if state["samples"] and state["start"]["stream"] != plan.identity:
            raise UsageError(
                "The checkpoint is of a stream with other folders or arguments. Resume with the same ones, or call "
                f"set_epoch({start.epoch + 1}) in place of loading it."
            )
        if not _in_worker():
            # torchdata has just loaded the stream's state too, after any `set_epoch`, and it must last for one pass.
            stream._move(stream._before_loading)
            stream._plan()
            stream._progress = progress
        progress.plan, progress.start, progress.samples = plan, start, samples
        self._samples = plan.read(start, progress.shape, *self._place, samples)


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None
