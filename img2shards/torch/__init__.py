"""Exact epochs for PyTorch and its trainers, over any number of ranks and loader workers."""

from typing import TYPE_CHECKING, Any

from img2shards.torch.loader import ShardLoader
from img2shards.torch.stream import ShardStream

if TYPE_CHECKING:
    from img2shards.torch.trainer import ShardTrainer as ShardTrainer

# ShardTrainer is public too, but `import *` must not need transformers.
__all__ = ["ShardLoader", "ShardStream"]


def __getattr__(name: str) -> Any:
    if name != "ShardTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from img2shards.torch.trainer import ShardTrainer

    return ShardTrainer
