"""What Accelerate, Lightning and torchdata do to a dataset without telling it, as the call stack shows it.

None of them has a public way to ask. tests/slow/test_trainers.py fails when one changes.
"""

import inspect
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from img2shards.errors import UsageError

_USE_OURS = (
    "Use img2shards.torch.ShardLoader in place of DataLoader or, with Hugging Face's Trainer, "
    "img2shards.torch.ShardTrainer in its place."
)


def _callers(module: str) -> list[Any]:
    """The objects of a module or package whose methods are running. A forked worker has its parent's stack."""
    found, frame = [], inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(module) and "self" in frame.f_code.co_varnames:
            found.append(frame.f_locals.get("self"))
        frame = frame.f_back
    return found


def called_by_torchdata() -> bool:
    return bool(_callers("torchdata.stateful_dataloader"))


def called_by_accelerate() -> bool:
    return bool(_callers("accelerate.data_loader"))


def refuse_accelerates_mistakes(world_size: int, resumed: bool) -> None:
    """Accelerate splits and skips the batches of any IterableDataset, even one that has done so itself."""
    for wrapper in _callers("accelerate.data_loader"):
        # `__class__` pretends that each wrapper is a DataLoader.
        kinds = {type(each).__name__ for each in (wrapper, getattr(wrapper, "dataset", None))}
        dispatches = "DataLoaderDispatcher" in kinds and wrapper.state.num_processes > 1
        if world_size > 1 and (dispatches or "IterableDatasetShard" in kinds):
            raise UsageError(
                "Accelerate would split this ShardStream among the processes, and it has split itself already, so an "
                f"epoch would have only 1/{world_size} of the samples. {_USE_OURS}"
            )
        if resumed and getattr(wrapper, "skip_batches", None):
            raise UsageError(
                "This ShardStream has been resumed already, so skip_first_batches would leave out batches that were "
                "never trained on. Remove that call."
            )


def as_accelerate_would(batches: Iterable[Any], count: int) -> Iterator[Any]:
    """Move each batch to the device, and announce the last, on which gradient accumulation ends."""
    from accelerate.state import GradientState, PartialState
    from accelerate.utils import send_to_device

    gradients, active = GradientState(), _ActiveLoader(end_of_dataloader=False, remainder=-1)
    gradients._add_dataloader(active)
    try:
        for number, batch in enumerate(batches, 1):
            active.end_of_dataloader = number == count
            yield send_to_device(batch, PartialState().device)
    finally:
        gradients._remove_dataloader(active)


class _ActiveLoader(SimpleNamespace):
    """Accelerate keeps a weak reference to it, and compares it with others."""

    __eq__, __ne__ = object.__eq__, object.__ne__


def tell_lightning(loader: Any, steps_done: int) -> None:
    """Lightning ends a resumed epoch by the count of batches in its checkpoint, which other ranks have outdated."""
    for loop in _callers("lightning.pytorch.loops.fit_loop") + _callers("pytorch_lightning.loops.fit_loop"):
        if loop._combined_loader.flattened == [loader]:
            counts = loop.epoch_loop.batch_progress.current
            shift = steps_done - counts.ready
            for name in ("ready", "started", "processed", "completed"):
                setattr(counts, name, max(0, getattr(counts, name) + shift))
