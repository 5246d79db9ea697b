"""What a dry run prints."""

import dataclasses
from typing import TYPE_CHECKING

from img2shards.display.terminal import counted, err, out
from img2shards.records import PROBLEM, URL

if TYPE_CHECKING:
    from img2shards.downloader.preview import Preview

_VALUE_WIDTH = 100
_URL_IN_JSON = 4096
"""A data: URL holds a whole image."""


def _shortened(text: str) -> str:
    """The middle goes, since the end of a URL tells most about it."""
    return text if len(text) <= _VALUE_WIDTH else f"{text[: _VALUE_WIDTH - 33]}...{text[-30:]}"


def tell_preview(found: "Preview", log_format: str) -> None:
    if log_format == "json":
        rows = [row | {URL: row[URL] and row[URL][:_URL_IN_JSON]} for row in found.first_rows]
        err.record("dry_run", **dataclasses.asdict(found) | {"first_rows": rows})
    if log_format != "text":
        return
    for line in (found.description, *found.notices, f"Columns: {', '.join(found.columns)}"):
        out.line(line)
    for number, row in enumerate(found.first_rows, 1):
        out.line(f"Row {number}:")
        for name, value in row.items():
            text = " ".join(str(value).splitlines())
            if name != PROBLEM or value is not None:
                out.line(f"  {name.lstrip('_')}: {_shortened(text)}")
    about = "" if found.exact else "About "
    out.line(f"{about}{counted(found.rows, 'row')} would make {counted(found.shards, 'shard')}. Nothing was fetched.")
