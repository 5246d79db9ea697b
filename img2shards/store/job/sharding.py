"""Split a list into shards. Row i of a file always lands in the same shard, and each file starts a new one."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from img2shards.lists import UrlList
from img2shards.store.job.record import Segment


@dataclass(frozen=True)
class ShardRows:
    """The rows of a list that make one shard, and the stamp of the file that they came from."""

    shard: int
    rows: pa.Table
    stamp: str | None


def list_settings(url_list: UrlList) -> dict[str, object]:
    values = vars(url_list.options) | {"url_list": None}
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if value or value is False
    }


def list_stamps(url_list: UrlList) -> list[str | None]:
    """For each file, a text that changes whenever its rows may have. None where nothing would show a change."""
    settings = list_settings(url_list)
    return [
        file.version
        and hashlib.sha256(json.dumps([file.fingerprint, file.version, settings]).encode()).hexdigest()[:16]
        for file in url_list.files
    ]


def split_list(
    url_list: UrlList,
    segment: Segment,
    rows_per_shard: int,
    needs_reading: Callable[[range], bool] = lambda shards: True,
) -> Iterator[ShardRows]:
    """Notes in the segment each file's rows, and at the end the shard count.

    A file whose length is known is read only if `needs_reading` says so of its shards.
    """
    shard, remaining = segment.first_shard, url_list.options.limit or math.inf
    for position, (entry, stamp) in enumerate(zip(segment.files, list_stamps(url_list), strict=True)):
        if remaining == 0:
            break
        if entry.rows is not None:
            shards = range(shard, shard + math.ceil(entry.rows / rows_per_shard))
            if not needs_reading(shards):
                shard, remaining = shards.stop, remaining - entry.rows
                continue
        taken = 0
        for chunk in url_list.chunks(position, int(min(rows_per_shard, url_list.options.limit or math.inf))):
            rows = chunk if chunk.num_rows <= remaining else chunk.slice(0, int(remaining))
            yield ShardRows(shard, rows, stamp)
            shard, taken, remaining = shard + 1, taken + rows.num_rows, remaining - rows.num_rows
            if remaining == 0:
                break
        entry.rows = taken
    segment.shard_count = shard - segment.first_shard
