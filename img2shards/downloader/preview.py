"""A dry run: what a download would read, with nothing fetched and nothing written."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from img2shards.downloader.fetching import check_files_named_by
from img2shards.downloader.open_list import open_url_list
from img2shards.formats.plain import plain_rows
from img2shards.options.settings import Settings
from img2shards.store.folder import Folder
from img2shards.store.job.record import ListEntry, Segment
from img2shards.store.job.sharding import split_list

_FIRST_ROWS = 5
_ROWS_TO_COUNT = 1_000_000


@dataclass(frozen=True)
class Preview:
    description: str
    notices: tuple[str, ...]
    columns: tuple[str, ...]
    first_rows: list[dict[str, Any]]
    rows: int
    shards: int
    exact: bool
    """A long list is not read to its end, so its counts are estimates."""


def preview(settings: Settings, notify: Callable[[str], None]) -> Preview:
    check_files_named_by(settings)
    url_list = open_url_list(settings, Folder(settings.output.output_folder, settings.storage), notify)
    rows_per_shard = settings.output.number_sample_per_shard
    segment = Segment(0, [ListEntry(file.location, file.size, file.fingerprint) for file in url_list.files], {})
    first_rows: list[dict[str, Any]] = []
    rows = 0
    for part in split_list(url_list, segment, rows_per_shard):
        first_rows += plain_rows(part.rows.slice(0, _FIRST_ROWS - len(first_rows)))
        rows += part.rows.num_rows
        if rows > _ROWS_TO_COUNT and url_list.estimated_rows:
            rows = max(rows, url_list.estimated_rows)
            break
    files = len(url_list.files)
    shards = files * math.ceil(rows / files / rows_per_shard) if segment.shard_count is None else segment.shard_count
    details = (url_list.description, url_list.notices, url_list.column_names)
    return Preview(*details, first_rows, rows, shards, exact=segment.shard_count is not None)
