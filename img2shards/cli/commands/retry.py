"""img2shards retry"""

from typing import Any

import click

from img2shards.cli.flags import command
from img2shards.display.terminal import counted
from img2shards.machine import keep_arrow_small
from img2shards.options.commands import RetryOptions
from img2shards.options.job import RunOptions
from img2shards.options.settings import GROUPS, REFETCH, pick


@command(
    "retry",
    (RetryOptions, *GROUPS.values()),
    arguments=[click.Argument(["folder"])],
    only=("reasons", *REFETCH),
    examples=("img2shards retry cc3m", "img2shards retry cc3m --reasons timeout,http_403 --timeout 60"),
)
def retry(folder: str, **options: Any) -> int:
    """Fetch failed rows again, into the same shards under the same keys.

    It needs no list. Settings come from the folder, and the flags here override those of its last download.
    """
    reasons = frozenset(RetryOptions(options.pop("reasons", None) or ("transient",)).reasons)
    keep_arrow_small()
    from img2shards.display.progress import Display
    from img2shards.display.summary import tell_summary
    from img2shards.downloader.refetch import run_retry

    log_format = pick(RunOptions, options).log_format
    with Display(log_format) as display:
        summary = run_retry(folder, reasons, options, display)
    opening = (
        f"Recovered {counted(summary.recovered, 'image')}, and rewrote {counted(summary.shards_written, 'shard')}."
    )
    tell_summary(summary, log_format, opening)
    return summary.exit_code
