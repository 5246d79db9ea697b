"""img2shards status"""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

import click

from img2shards.cli.flags import command
from img2shards.display.terminal import counted, out, size_text
from img2shards.machine import keep_arrow_small
from img2shards.options.dataset import StatusOptions
from img2shards.options.job import StorageOptions
from img2shards.options.settings import pick

if TYPE_CHECKING:
    from img2shards.dataset.status import Status


def _tell(status: "Status", *, remote: bool, has_storage_options: bool) -> None:
    from img2shards.display.summary import failure_lines

    state = "running" if status.running else "complete" if status.complete else "unfinished"
    total = "an as yet unknown number" if status.shards is None else f"{status.shards:,}"
    damaged = f", {status.shards_damaged:,} damaged" if status.shards_damaged else ""
    share = f" ({status.samples / status.rows:.1%})" if status.rows else ""
    size = "size not recorded" if status.bytes is None else size_text(status.bytes)
    # An object store has no locks, so only the runs that share our work folder can be seen.
    nobody = "none on this machine" if remote else "none"
    out.line(f"{status.folder}: {status.format}, {state}")
    out.line(f"Shards:   {status.shards_done:,} done of {total}, {status.shards_open:,} open{damaged}")
    out.line(f"Samples:  {status.samples:,} of {counted(status.rows, 'row')}{share}, {size}")
    for run in status.runs or [nobody]:
        out.line(f"Running:  {run}")
    out.line(f"Failures: {status.rows - status.samples:,}")
    for line in failure_lines(status.reasons):
        out.line(line)
    out.line(f"Next: {status.advice}" + " Add your --storage_options." * has_storage_options)
    if status.next_command:
        out.line(f"  {status.next_command}")


@command(
    "status",
    (StatusOptions, StorageOptions),
    arguments=[click.Argument(["folder"])],
    examples=("img2shards status cc3m", "img2shards status --json s3://bucket/cc3m"),
)
def status(folder: str, **options: Any) -> int:
    """Show how far a folder has got, and what to type next.

    It reads only the markers and changes nothing, so it is safe during a run.
    """
    chosen, storage = pick(StatusOptions, options), pick(StorageOptions, options)
    keep_arrow_small()
    from img2shards.dataset.status import read_status
    from img2shards.storage.disk import storage_errors
    from img2shards.store.folder import Folder
    from img2shards.store.inventory import Inventory

    place = Folder(folder, storage)
    with storage_errors(place.name):
        found = read_status(Inventory.open(place))
    if chosen.json:
        out.write(json.dumps(dataclasses.asdict(found)) + "\n")
    else:
        _tell(found, remote=place.root is None, has_storage_options=bool(storage.storage_options))
    return 0
