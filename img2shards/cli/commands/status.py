"""img2shards status"""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.summary import failure_lines
from img2shards.display.terminal import counted, duration_text, out, size_text
from img2shards.options.dataset import StatusOptions

if TYPE_CHECKING:
    from img2shards.dataset.status import Status


def _tell(status: "Status", *, remote: bool, has_storage_options: bool) -> None:
    state = "running" if status.running else "complete" if status.complete else "unfinished"
    total = "an as yet unknown number" if status.shards is None else f"{status.shards:,}"
    damaged = f", {status.shards_damaged:,} damaged" if status.shards_damaged else ""
    share = f" ({status.samples / status.rows:.1%})" if status.rows else ""
    size = "size not recorded" if status.bytes is None else size_text(status.bytes)
    # An object store has no locks, so only the runs that share our work folder can be seen.
    nobody = "none on this machine" if remote else "none"
    out.line(f"{status.folder}: {status.format}, {state}")
    out.line(f"Shards:   {status.shards_done:,} done of {total}, {status.shards_open:,} open{damaged}")
    committed = " in committed shards" if status.progress else ""
    out.line(f"Samples:  {status.samples:,} of {counted(status.rows, 'row')}{share}{committed}, {size}")
    for run in status.runs or [nobody]:
        out.line(f"Running:  {run}")
    if live := status.progress:
        of = f" of {live.total_rows:,} ({live.rows / live.total_rows:.0%})" if live.total_rows else ""
        left = "" if live.seconds_left is None else f", {duration_text(live.seconds_left)} left"
        out.line(
            f"Progress: {live.rows:,}{of} rows, {live.saved:,} saved, {live.images_per_second:,.0f} images/s{left}"
        )
        if live.limited_by:
            out.line(f"Limit:    {live.limited_by}. {live.remedy}")
    out.line(f"Failures: {status.rows - status.samples:,}")
    for line in failure_lines(status.reasons):
        out.line(line)
    out.line(f"Next: {status.advice}" + " Add your --storage_options." * has_storage_options)
    if status.next_command:
        out.line(f"  {status.next_command}")


@command(
    "status",
    ["folder"],
    examples=("img2shards status cc3m", "img2shards status --json s3://bucket/cc3m"),
)
def status(folder: str, **options: Any) -> int:
    """Show how far a folder has got, and what to type next.

    It reads no samples and changes nothing, so it is safe during a run.
    """
    as_json = StatusOptions(options.pop("json", False)).json
    found = api.status(folder, **options)
    if as_json:
        out.write(json.dumps(dataclasses.asdict(found)) + "\n")
    else:
        from img2shards.storage.remote import local_path

        _tell(found, remote=local_path(folder) is None, has_storage_options=bool(options.get("storage_options")))
    return 0
