"""Turn lists of image URLs into training shards.

The names in `__all__`, `img2shards.main` and those of `img2shards.torch` are the whole public API.
"""

import importlib
from typing import TYPE_CHECKING, Any

from img2shards.errors import DamageError, Img2ShardsError, TemporaryError, UsageError
from img2shards.version import __version__

if TYPE_CHECKING:
    from img2shards.api import (
        annotate,
        download,
        estimate,
        index,
        query,
        rebuild,
        report,
        reshard,
        resume,
        retry,
        share,
        status,
        takedown,
        verify,
    )
    from img2shards.curate.annotate.run import AnnotateResult
    from img2shards.curate.report.page import ReportResult
    from img2shards.curate.reshard.run import ReshardResult
    from img2shards.curate.share import ShareResult
    from img2shards.curate.takedown import TakedownResult
    from img2shards.dataset.index import IndexResult
    from img2shards.dataset.query.run import QueryResult
    from img2shards.dataset.read.reader import open_dataset
    from img2shards.dataset.status import Status
    from img2shards.dataset.verify import VerifyResult
    from img2shards.downloader.estimate.result import Estimate
    from img2shards.downloader.retry import RepairResult
    from img2shards.downloader.summary import Summary

__all__ = [
    "AnnotateResult",
    "DamageError",
    "Estimate",
    "Img2ShardsError",
    "IndexResult",
    "QueryResult",
    "RepairResult",
    "ReportResult",
    "ReshardResult",
    "ShareResult",
    "Status",
    "Summary",
    "TakedownResult",
    "TemporaryError",
    "UsageError",
    "VerifyResult",
    "__version__",
    "annotate",
    "download",
    "estimate",
    "index",
    "open_dataset",
    "query",
    "rebuild",
    "report",
    "reshard",
    "resume",
    "retry",
    "share",
    "status",
    "takedown",
    "verify",
]

# No module of this package may share a name with one of these: importing it would take the name's place.
_LAZY = dict.fromkeys(filter(str.islower, __all__), "api") | {
    "AnnotateResult": "curate.annotate.run",
    "Estimate": "downloader.estimate.result",
    "IndexResult": "dataset.index",
    "QueryResult": "dataset.query.run",
    "RepairResult": "downloader.retry",
    "ReportResult": "curate.report.page",
    "ReshardResult": "curate.reshard.run",
    "ShareResult": "curate.share",
    "Status": "dataset.status",
    "Summary": "downloader.summary",
    "TakedownResult": "curate.takedown",
    "VerifyResult": "dataset.verify",
    "open_dataset": "dataset.read.reader",
}


def __getattr__(name: str) -> Any:
    if name == "main":
        return importlib.import_module(f"{__name__}.main")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
