"""The DataLoader for a ShardStream. It counts batches where the training loop takes them, not where workers read."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch.utils.data

from img2shards.errors import UsageError
from img2shards.torch import caller_internals
from img2shards.torch.stream import Progress, ShardStream
from img2shards.train.position import Position


class ShardLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """A DataLoader whose checkpoint resumes on any number of ranks and workers. Each whole pass is the next epoch.

    Lightning and Accelerate save and load its state with their own checkpoints, and Accelerate does not split it.

    Args:
        dataset: The stream.
        batch_size: By default the stream's, or else 1. The stream need not be told of it.
        options: Those of DataLoader.
    """

    dataset: ShardStream
    use_stateful_dataloader = True
    """Has Accelerate's `save_state` include this loader."""

    def __init__(self, dataset: ShardStream, batch_size: int | None = None, **options: Any) -> None:
        if not isinstance(dataset, ShardStream):
            raise UsageError(f"ShardLoader takes a ShardStream, not a {type(dataset).__name__}.")
        if not options.get("in_order", True):
            raise UsageError("With in_order=False no checkpoint could say which batches are done. Leave it out.")
        if dataset._plan.buckets and batch_size not in (None, dataset.batch_size):
            raise UsageError(
                f"The stream fills batches of {dataset.batch_size} from its buckets, and the loader would cut them "
                f"into batches of {batch_size}. Give both the same batch_size."
            )
        super().__init__(dataset, (dataset.batch_size or 1) if batch_size is None else batch_size, **options)
        dataset.batch_size = self.batch_size
        # Lightning and Fabric announce the epoch to a loader's sampler.
        self.sampler.set_epoch = dataset._follow_trainer
        self._under_accelerate = False

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` leaves a loader as it is if this is true, and then sets it."""
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        self._under_accelerate = value

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one if that has been read to its end."""
        return self.dataset.epoch

    @property
    def step(self) -> int:
        """How many of `len(loader)` steps of that epoch are done, in batches of this loader."""
        position = self.dataset._position()
        return 0 if position.finished else max(0, len(self) - self._steps_after(position))

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """The stream's `set_epoch`."""
        self.dataset.set_epoch(epoch, step=step)

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands, as plain data that is the same on every rank."""
        return self.dataset._position().to_state(self.dataset._plan.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, with no sample repeated or missed."""
        self.dataset.load_state_dict(state)
        if (position := self.dataset._position()).phases:
            caller_internals.tell_lightning(self, len(self) - self._steps_after(position))

    def __iter__(self) -> Iterator[Any]:
        # As a generator it starts at the first batch. Lightning announces the epoch only after it has called `iter`.
        stream = self.dataset
        stream.batch_size = self.batch_size
        if stream._position().finished and not stream._epoch_is_chosen:
            stream._move(Position(stream.epoch))
        stream._epoch_is_chosen = False
        start, layout = stream._start.get(), stream._layout(self.num_workers)
        steps, samples = self._steps_after(start), stream._plan.remaining(start, layout)
        batches = super().__iter__()
        if self._under_accelerate:
            batches = caller_internals.as_accelerate_would(batches, steps)
        stream._progress = progress = Progress(start, layout, 0 if steps else samples)
        for step, batch in enumerate(batches, 1):
            # With `drop_last`, the last step ends the epoch although samples are left.
            progress.samples = samples if step == steps else step * self.batch_size
            yield batch

    def _steps_after(self, position: Position) -> int:
        samples = self.dataset._plan.remaining(position, self.dataset._layout(self.num_workers))
        return int(samples // self.batch_size if self.drop_last else -(-samples // self.batch_size))
