"""The DataLoader for a ShardStream. It counts batches where the training loop takes them, not where workers read."""

import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.utils.data

from img2shards.errors import UsageError
from img2shards.torch.stream import PassProgress, ShardStream
from img2shards.train.epoch import Position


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
        if dataset._opened.buckets and batch_size not in (None, dataset.batch_size):
            raise UsageError(
                f"The stream fills batches of {dataset.batch_size} from its buckets, and the loader would cut them "
                f"into batches of {batch_size}. Give both the same batch_size."
            )
        super().__init__(dataset, (dataset.batch_size or 1) if batch_size is None else batch_size, **options)
        dataset.batch_size = self.batch_size
        self.sampler.set_epoch = dataset._follow_sampler
        self._under_accelerate = self._is_exhausted = False

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` leaves a loader as it is if this is true, and then sets it.

        It has no public way to be told. Should this one end, Accelerate wraps the stream, which refuses to be split.
        """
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
        identity = self.dataset._plan().identity
        return self.dataset._position().to_state(identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, with no sample repeated or missed."""
        self.dataset.load_state_dict(state)
        position, self._is_exhausted = self.dataset._position(), False
        if position.phases and not _tell_lightning(self, len(self) - self._steps_after(position)):
            self.dataset._trainer_miscounts = position.phases[-1].shape != self.dataset._shape(self.num_workers)

    def __len__(self) -> int:
        # A progress bar asks before the next pass begins, and that epoch may have more shards.
        if self._is_exhausted and self.dataset._grows:
            self._leave_finished_epoch()
        return int(super().__len__())

    def __iter__(self) -> Iterator[Any]:
        # As a generator it starts at the first batch. Lightning announces the epoch only after it has called `iter`.
        stream = self.dataset
        stream.batch_size = self.batch_size
        self._leave_finished_epoch()
        stream._epoch_is_chosen = self._is_exhausted = False
        len(self)  # This chooses the shards. DataLoader would warn of a pass that is longer than the last length.
        progress = PassProgress(stream._plan(), stream._shared.start, stream._shape(self.num_workers))
        steps, samples = self._steps_after(progress.start), progress.plan.remaining(progress.start, progress.shape)
        batches = super().__iter__()
        stream._progress, progress.samples = progress, 0 if steps else samples
        for step, batch in enumerate(_as_accelerate_would(batches, steps) if self._under_accelerate else batches, 1):
            # With `drop_last`, the last step ends the epoch although samples are left.
            progress.samples = samples if step == steps else step * self.batch_size
            yield batch
        self._is_exhausted = True

    def _leave_finished_epoch(self) -> None:
        if self.dataset._position().finished and not self.dataset._epoch_is_chosen:
            self.dataset._move(Position(self.dataset.epoch))

    def _steps_after(self, position: Position) -> int:
        samples = self.dataset._plan().remaining(position, self.dataset._shape(self.num_workers))
        return int(samples // self.batch_size if self.drop_last else -(-samples // self.batch_size))


def _as_accelerate_would(batches: Iterable[Any], count: int) -> Iterator[Any]:
    """Move each batch to the device, and announce the last, on which gradient accumulation ends."""
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.state import GradientState, PartialState
    from accelerate.utils import send_to_device

    active = DataLoaderStateMixin()
    active.gradient_state = GradientState()
    active.begin()
    try:
        for number, batch in enumerate(batches, 1):
            active.end_of_dataloader = number == count
            yield send_to_device(batch, PartialState().device)
    finally:
        active.end()


def _tell_lightning(loader: ShardLoader, steps_done: int) -> bool:
    """Lightning ends a resumed epoch by the count of batches in its checkpoint, which other ranks have outdated.

    It gives a loader no hook, so its Trainer is found among the callers. Should that fail, the stream notices.
    """
    for frame, _ in traceback.walk_stack(None):
        trainer: Any = frame.f_locals.get("self") if "lightning" in str(frame.f_globals.get("__name__")) else None
        if hasattr(trainer, "fit_loop") and trainer.train_dataloader in (loader, [loader]):
            counts = trainer.fit_loop.epoch_loop.batch_progress.current
            shift = steps_done - counts.ready
            for name in ("ready", "started", "processed", "completed"):
                setattr(counts, name, max(0, getattr(counts, name) + shift))
            return True
    return False
