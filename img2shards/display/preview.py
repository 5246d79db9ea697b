"""What a dry run prints."""

import dataclasses
from typing import TYPE_CHECKING

from img2shards.display.terminal import counted, err, out
from img2shards.records import PROBLEM

if TYPE_CHECKING:
    from img2shards.downloader.preview import Preview

_VALUE_WIDTH = 100


def tell_preview(found: "Preview", log_format: str) -> None:
    if log_format == "json":
        err.record("dry_run", **dataclasses.asdict(found))
    if log_format != "text":
        return
    for line in (found.description, *found.notices, f"Columns: {', '.join(found.columns)}"):
        out.line(line)
    for number, row in enumerate(found.first_rows, 1):
        out.line(f"Row {number}:")
        for name, value in row.items():
            text = " ".join(str(value).splitlines())
            if name != PROBLEM or value is not None:
                out.line(f"  {name.lstrip('_')}: {text[:_VALUE_WIDTH]}{'...' * (len(text) > _VALUE_WIDTH)}")
    about = "" if found.exact else "About "
    out.line(f"{about}{counted(found.rows, 'row')} would make {counted(found.shards, 'shard')}. Nothing was fetched.")
