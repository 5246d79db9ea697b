"""Accelerate splits and skips the batches of any IterableDataset, even one that has done so itself."""

import sys
from typing import Any

from img2shards.errors import UsageError


def loader_reading(stream: object, ranks: int, *, is_resumed: bool) -> Any:
    """The loader of Accelerate's that is reading this stream, if any. One that would lose samples is refused."""
    if "accelerate" not in sys.modules:
        return None
    from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
    from accelerate.state import GradientState

    loader = GradientState().active_dataloader
    dataset = getattr(loader, "dataset", None)
    if getattr(dataset, "dataset", dataset) is not stream:
        return None
    dispatches = isinstance(loader, DataLoaderDispatcher) and loader.state.num_processes > 1
    if ranks > 1 and (dispatches or isinstance(dataset, IterableDatasetShard)):
        raise UsageError(
            "Accelerate would split this ShardStream among the processes, and it has split itself already, so an "
            f"epoch would have only 1/{ranks} of the samples. Use img2shards.torch.ShardLoader in place of "
            "DataLoader or, with Hugging Face's Trainer, img2shards.torch.ShardTrainer in its place."
        )
    if loader.skip_batches and is_resumed:
        raise UsageError(
            "This ShardStream has been resumed already, so skip_first_batches would leave out batches that were "
            "never trained on. Remove that call."
        )
    return loader
