"""img2shards estimate"""

import dataclasses
import itertools
import json
from typing import TYPE_CHECKING, Any

import click

from img2shards import api
from img2shards.cli.flags import command, with_words
from img2shards.display.summary import failure_lines
from img2shards.display.terminal import counted, duration_text, out, size_text
from img2shards.options.commands import EstimateOptions

if TYPE_CHECKING:
    from img2shards.downloader.estimate.result import Estimate

EXAMPLES = (
    "img2shards estimate cc3m.tsv --image_size 512",
    "img2shards estimate --config job.toml --sample_size 10000 --json",
)
_MOST_REASONS = 6


def _tell(found: "Estimate") -> None:
    low, high = found.success_interval
    out.line(f"From a sample of {found.sampled:,} of {counted(found.rows, 'row')}, expect:")
    doubt = f" (95% interval: {low:.1%} to {high:.1%})" if low < high else ""
    out.line(f"Images:   {found.images:,}, or {found.success_rate:.1%}{doubt}")
    out.line(f"Download: {size_text(found.download_bytes)}")
    out.line(f"Disk:     {size_text(found.disk_bytes)}")
    limit = f", limited by {found.limited_by}" if found.limited_by else ""
    interval = " to ".join(map(duration_text, found.seconds_interval))
    out.line(f"Time:     {duration_text(found.seconds)} ({interval}) on this machine{limit}")
    if found.least_seconds < found.seconds_interval[0]:
        out.line(f"          {duration_text(found.least_seconds)} if the link and the hosts could keep up with it")
    out.line(f"Failures: {found.rows - found.images:,}")
    for line in failure_lines(dict(itertools.islice(found.reasons.items(), _MOST_REASONS))):
        out.line(line)
    if found.hosts:
        out.line("Hosts with the most rows:")
    for each in found.hosts:
        saved = f" ({each.saved:,} of {each.sampled:,} saved)" if each.sampled and each.saved is not None else ""
        out.line(f"  {each.share:>6.1%}  {each.host}{saved}")


@command("estimate", [click.Argument(["words"], nargs=-1, metavar="[LIST]")], examples=EXAMPLES)
def estimate(words: tuple[str, ...], **options: Any) -> int:
    """Foretell a download's yield, size and time from a random sample.

    It takes the flags of download, and keeps nothing.
    """
    as_json = EstimateOptions(json=options.pop("json", False)).json
    found = api.estimate(**with_words(words, options))
    if as_json:
        out.write(json.dumps(dataclasses.asdict(found)) + "\n")
    else:
        _tell(found)
    return found.exit_code
