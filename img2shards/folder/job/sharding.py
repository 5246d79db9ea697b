"""Split a list into shards. Row i of a file always lands in the same shard, and each file starts a new one."""

import hashlib
import json
import math
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from img2shards.errors import MismatchError
from img2shards.folder.job.record import ListEntry, Segment
from img2shards.lists import RowStream, UrlList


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
    settings = list_settings(url_list) | {"rules": url_list.rules, "kept": zlib.crc32(url_list.first_kept)}
    if url_list.options.drop_duplicate_urls:  # Then any file has a say in the rows of the others.
        versions = json.dumps([(file.fingerprint, file.version) for file in url_list.files])
        settings["files"] = hashlib.sha256(versions.encode()).hexdigest()
    return [
        file.version
        and hashlib.sha256(json.dumps([file.fingerprint, file.version, settings]).encode()).hexdigest()[:16]
        for file in url_list.files
    ]


def list_entries(url_list: UrlList) -> list[ListEntry]:
    return [ListEntry(file.location, file.size, file.fingerprint) for file in url_list.files]


def find_files(segment: Segment, url_list: UrlList) -> list[int] | None:
    """Where each of the segment's entries is among the list's files, or None if the list lacks one."""
    copies: dict[str, list[int]] = defaultdict(list)
    for position, file in enumerate(url_list.files):
        copies[file.fingerprint].append(position)
    found = {}
    for location, fingerprint in dict.fromkeys((entry.location, entry.fingerprint) for entry in segment.files):
        if not copies[fingerprint]:
            return None
        found[location, fingerprint] = copies[fingerprint].pop(0)
    return [found[entry.location, entry.fingerprint] for entry in segment.files]


def split_list(
    url_list: UrlList,
    segments: Sequence[Segment],
    rows_per_shard: int,
    needs_reading: Callable[[range], bool] = lambda shards: True,
) -> Iterator[ShardRows]:
    """Gives the shards of which `needs_reading` says so. The rows of the others are only counted, where that is safe.

    Notes in the list's segments each entry's rows, and at the end of each its shard count.
    """

    def share(first_shard: int, start: int, rows: range) -> list[range]:
        """Of an entry that has this first shard, and starts at this row."""
        numbers = range(max(rows.start - start, 0) // rows_per_shard, math.ceil((rows.stop - start) / rows_per_shard))
        needed = (n for n in numbers if needs_reading(range(first_shard + n, first_shard + n + 1)))
        firsts = (start + number * rows_per_shard for number in needed)
        return [range(max(first, rows.start), min(first + rows_per_shard, rows.stop)) for first in firsts]

    remaining, stamps = url_list.options.limit or sys.maxsize, list_stamps(url_list)
    reading, stream = None, RowStream(())
    for segment in segments:
        shard = segment.first_shard
        for entry, position in zip(segment.files, find_files(segment, url_list) or (), strict=True):
            if remaining == 0:
                break
            if entry.rows is not None:
                shards = range(shard, shard + math.ceil(entry.rows / rows_per_shard))
                if not needs_reading(shards):
                    shard, remaining = shards.stop, remaining - entry.rows
                    continue
            if position != reading or stream.position > entry.start or url_list.can_skip:
                reading, stream = position, url_list.rows(position, partial(share, shard, entry.start))
            stream.skip_to(entry.start)
            end = entry.start + remaining if entry.stop is None else entry.stop
            while (start := stream.position) < end:
                if not needs_reading(range(shard, shard + 1)):
                    stream.skip_to(min(start + rows_per_shard, end))
                elif rows := stream.take(min(rows_per_shard, end - start)):
                    yield ShardRows(shard, rows, stamps[position])
                if stream.position == start:
                    break
                shard += 1
            if stream.position < (entry.stop or entry.start):
                raise MismatchError(
                    f"{entry.location} has fewer rows than when its download began. Use the first list."
                )
            if segment.list_rules != url_list.rules and entry.rows not in (None, stream.position - entry.start):
                raise read_differently(entry.location)
            entry.rows = stream.position - entry.start
            remaining -= entry.rows
        segment.shard_count = shard - segment.first_shard


def read_differently(location: str) -> MismatchError:
    return MismatchError(
        f"An earlier release began this job, and {location} no longer gives the rows that it gave then. Either the "
        "list has changed, or this release reads it better. The saved shards stay usable. To download the list as it "
        "reads now, give a new --output_folder, and the old one as --reuse so that saved images are not fetched again."
    )
