"""Hugging Face's Trainer over a ShardStream. It builds its own loaders, and keeps no state of theirs.

Where it resumes has no public hook, so one private method is extended. If it is not called, resuming is refused.
"""

import warnings
from typing import Any

import transformers

from img2shards.errors import UsageError
from img2shards.torch.loader import ShardLoader
from img2shards.torch.stream import ShardStream

_STATE = "img2shards"
_KEPT_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "persistent_workers", "multiprocessing_context", "prefetch_factor"),
    "in_order",
)


class _Checkpointing(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the loader's state in a part of the Trainer's own that goes into trainer_state.json as it is."""

    def __init__(self, loader: ShardLoader) -> None:
        self._loader = loader

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if _STATE in state.stateful_callbacks:
            raise UsageError(
                f"ShardTrainer cannot resume its stream under transformers {transformers.__version__}. Upgrade "
                "img2shards, or install the transformers that wrote the checkpoint."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[_STATE] = self._loader.state_dict()


class ShardTrainer(transformers.Trainer):  # type: ignore[misc]
    """A Trainer that reads a ShardStream exactly, and resumes it from its checkpoints on any number of processes.

    With another kind of Trainer, derive from both: `class Mine(ShardTrainer, Seq2SeqTrainer)`.
    """

    def get_train_dataloader(self) -> Any:
        self._train_loader = self._own_loader(super().get_train_dataloader())
        self.remove_callback(_Checkpointing)
        if isinstance(self._train_loader, ShardLoader):
            self._train_loader.dataset._keep_shards()
            self.add_callback(_Checkpointing(self._train_loader))
        return self._train_loader

    def get_eval_dataloader(self, *arguments: Any, **keywords: Any) -> Any:
        return self._own_loader(super().get_eval_dataloader(*arguments, **keywords))

    def get_test_dataloader(self, *arguments: Any, **keywords: Any) -> Any:
        return self._own_loader(super().get_test_dataloader(*arguments, **keywords))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A ShardLoader is at its place already, where another loader must read its way there."""
        if isinstance(dataloader, ShardLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _own_loader(self, loader: Any) -> Any:
        # Accelerate may have wrapped the stream.
        stream = getattr(loader.dataset, "dataset", loader.dataset) if hasattr(loader, "dataset") else None
        if not isinstance(stream, ShardStream):
            return loader
        options = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
        own = ShardLoader(stream, loader.batch_size, drop_last=self.args.dataloader_drop_last, **options)
        return self.accelerator.prepare(own)

    def _init_training_state(self, max_steps: int, updates_per_epoch: int, *arguments: Any) -> tuple[int, int]:
        """Give the epoch, and the batches done in it, which the Trainer works out as if the processes never changed."""
        epoch, batches = super()._init_training_state(max_steps, updates_per_epoch, *arguments)
        loader, saved = self._train_loader, self.state.stateful_callbacks.pop(_STATE, None)
        if not isinstance(loader, ShardLoader):
            return epoch, batches
        if saved is None or self.args.ignore_data_skip:
            loader.set_epoch(epoch, step=batches)
            return epoch, batches
        loader.load_state_dict(saved)
        updates = loader.step // self.args.gradient_accumulation_steps
        if shift := self.state.global_step - (loader.epoch * updates_per_epoch + updates):
            if self.args.max_steps < 0:
                self.state.max_steps += shift
            warnings.warn(
                "The global batch size is not that of the checkpoint. The data goes on exactly, but the Trainer's "
                "learning rate schedule and max_steps count steps of the new size. To avoid that, keep the product of "
                "the processes, per_device_train_batch_size and gradient_accumulation_steps.",
                stacklevel=2,
            )
        return loader.epoch, updates * self.args.gradient_accumulation_steps
