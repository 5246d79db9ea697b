"""A dry run: what a download would read, with nothing fetched and nothing written."""

import math
from dataclasses import dataclass
from typing import Any

from img2shards.downloader.checks import check_download, open_download
from img2shards.downloader.plan import DownloadPlan
from img2shards.downloader.tally import DownloadObserver, Tally
from img2shards.folder.job.sharding import split_list
from img2shards.folder.shard.rows import redact_rows
from img2shards.formats.plain import plain_rows
from img2shards.options.settings import Settings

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


def preview(settings: Settings, observer: DownloadObserver) -> Preview:
    with open_download(settings, observer) as (engine, filled, whole_list):
        admission, url_list = check_download(engine, filled, whole_list)
        job, segments, tally = admission.job, admission.segments, Tally(observer, engine)
        DownloadPlan(engine, job, segments, url_list, tally)
        rows_per_shard = job.setting("number_sample_per_shard")
        first_rows: list[dict[str, Any]] = []
        rows, shards, exact = 0, 0, True
        for part in split_list(url_list, segments, rows_per_shard):
            first_rows += plain_rows(redact_rows(part.rows.slice(0, _FIRST_ROWS - len(first_rows))))
            rows, shards = rows + part.rows.num_rows, shards + 1
            if rows > _ROWS_TO_COUNT and url_list.estimated_rows:
                rows, files, exact = max(rows, url_list.estimated_rows), len(url_list.files), False
                shards = files * math.ceil(rows / files / rows_per_shard)
                break
    notices = [*url_list.notices, *admission.notices]
    notices += [f"{tally.rows:,} of the rows are committed already."] * bool(tally.rows)
    return Preview(url_list.description, tuple(notices), url_list.column_names, first_rows, rows, shards, exact)
