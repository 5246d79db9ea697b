"""`img2shards.download`: the download command as a function."""

import inspect
from typing import Any

from img2shards.cli.commands.download import download_and_tell
from img2shards.options.settings import OPTIONS, POSITIONAL, Settings, with_positional
from img2shards.run.summary import Summary


def download(*args: Any, **options: Any) -> Summary:
    """Download a list of image URLs into shards, and return a summary.

    It takes every option of `img2shards download` as a keyword, and img2dataset's also by position. It needs no
    `__main__` guard and works inside a running event loop. `log_format="none"` keeps it quiet.

    Dead links are no error. It raises UsageError for bad options, a bad list or a folder made from another list, and
    TemporaryError when it stops for now (a full disk, no network, a folder in use). After that, or a
    KeyboardInterrupt, the same call resumes.
    """
    return download_and_tell(Settings.of(with_positional(args, options)))


download.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.Parameter(
            name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD if name in POSITIONAL else inspect.Parameter.KEYWORD_ONLY,
            default=OPTIONS[name].default,
        )
        for name in dict.fromkeys((*POSITIONAL, *OPTIONS))
    ],
    return_annotation=Summary,
)
