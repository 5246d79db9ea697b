"""`img2shards.download`: the download command as a function."""

import inspect
from typing import Any

from img2shards.display.preview import tell_preview
from img2shards.display.progress import Display
from img2shards.display.summary import tell_summary
from img2shards.display.wandb_log import wandb_log
from img2shards.downloader.summary import Summary
from img2shards.options.settings import OPTIONS, POSITIONAL, Settings, with_positional


def download(*args: Any, **options: Any) -> Summary:
    """Download a list of image URLs into shards, and return a summary.

    It takes every option of `img2shards download` as a keyword, and img2dataset's also by position. It needs no
    `__main__` guard and works inside a running event loop. `log_format="none"` keeps it quiet.

    Dead links are no error. It raises UsageError for bad options, a bad list or a folder made from another list, and
    TemporaryError when it stops for now (a full disk, no network, a folder in use). After that, or a
    KeyboardInterrupt, the same call resumes.
    """
    from img2shards.downloader.download import run_download
    from img2shards.downloader.preview import preview

    settings = Settings.of(with_positional(args, options))
    log_format = settings.run.log_format
    if settings.download.dry_run:
        found = preview(settings, Display(log_format).notice)
        tell_preview(found, log_format)
        return Summary(output_folder=settings.output.output_folder, shards=found.shards, rows=found.rows)
    with wandb_log(settings) as log, Display(log_format, log) as display:
        summary = run_download(settings, display)
    tell_summary(summary, log_format)
    return summary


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
