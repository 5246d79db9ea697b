"""img2shards annotate"""

from typing import Any

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.terminal import counted, err, out


@command(
    "annotate",
    ["folder"],
    examples=("img2shards annotate cc3m --step measures", "img2shards annotate cc3m --step my_module:score"),
)
def annotate(folder: str, **options: Any) -> int:
    """Add columns to a folder's samples: hashes and measures, or your own scores.

    The columns go into one small file beside each shard, and query, reshard and report see them. The shards are only
    read. The same command resumes, and catches up with shards that have changed.
    """
    result = api.annotate(folder, **options)
    if result.removed is not None:
        out.line(f"Removed the columns of {result.step} from {counted(result.removed, 'shard')}.")
        return 0
    if result.undecodable:
        err.line(f"Could not decode {counted(result.undecodable, 'image')}, whose columns are null.")
    if result.shards_written:
        samples, shards = counted(result.samples, "sample"), counted(result.shards_written, "shard")
        out.line(f"Ran {result.step} on {samples} in {shards}. Columns: {', '.join(result.columns) or 'none'}.")
    if result.shards_skipped or not result.shards_written:
        out.line(f"{counted(result.shards_skipped, 'shard')} had the columns of {result.step} already.")
    return 0
