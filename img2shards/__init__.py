"""Turn lists of image URLs into training shards.

The names in `__all__`, and `img2shards.torch.ShardStream`, are the whole public API.
"""

import importlib
from typing import TYPE_CHECKING, Any

from img2shards.errors import DamageError, Img2ShardsError, TemporaryError, UsageError
from img2shards.version import __version__

if TYPE_CHECKING:
    from img2shards.api import download
    from img2shards.dataset.read.reader import open_dataset
    from img2shards.downloader.summary import Summary

__all__ = [
    "DamageError",
    "Img2ShardsError",
    "Summary",
    "TemporaryError",
    "UsageError",
    "__version__",
    "download",
    "open_dataset",
]

_LAZY = {"download": "api", "open_dataset": "dataset.read.reader", "Summary": "downloader.summary"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
