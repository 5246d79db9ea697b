"""Find any one sample, keeping the entries of the shards that were used last."""

import bisect
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import pyarrow as pa

from img2shards.dataset.patience import READ_ERRORS
from img2shards.dataset.read.checked import overlook, read_samples
from img2shards.dataset.read.entries import ENTRY_COLUMNS, ROW, entries_of, sample_rows
from img2shards.dataset.read.manifest import Manifest, locate
from img2shards.errors import DamageError
from img2shards.formats.parquet import GROUP_ROWS
from img2shards.formats.samples import Stored

# About 45 bytes each.
_MOST_ENTRIES = 4_000_000


def _with_ranges(manifest: Manifest, shard: int, rows: pa.Table) -> pa.Table:
    """Learn the byte ranges that img2dataset does not record, so that only the first look-up scans the file."""
    ranges = {}
    with suppress(*READ_ERRORS):
        for stored in manifest.job.format.read(manifest.address.folder.storage, manifest.stem(shard), overlook):
            if stored.image is not None and stored.fields() is not None:
                ranges[stored.key] = (stored.offset, stored.size)
    found = [ranges.get(key, (None, None)) for key in rows["key"].to_pylist()]
    for position, name in enumerate(("sample_offset", "sample_size")):
        column = pa.array([pair[position] for pair in found], pa.int64())
        rows = rows.set_column(rows.column_names.index(name), name, column)
    return rows


class Lookup:
    """It has no lock for a fork to catch held. A race between threads costs at most a second read."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._tables: OrderedDict[int, pa.Table] = OrderedDict()
        self._capacity = max(1, _MOST_ENTRIES * len(manifest.shards) // max(manifest.total, 1))
        self._neighbours: dict[int, Stored] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self._manifest,)

    def sample(self, number: int) -> Stored:
        if (stored := self._neighbours.get(number)) is not None:
            return stored
        manifest = self._manifest
        shard, index = locate(manifest.starts, number)
        rows = self._rows(shard)
        if manifest.job.format.write is None:
            self._neighbours = neighbours = self._group(shard, index, rows)
            return neighbours[number]
        [entry] = entries_of(rows.slice(index, 1))
        try:
            [stored] = read_samples(manifest, shard, [entry])
        except DamageError:
            if entry.crc is not None or entry.offset is None:
                raise
            # The range was ours, and may itself have come from a short read.
            [stored] = read_samples(manifest, shard, [entry._replace(offset=None)])
        return stored

    def _group(self, shard: int, index: int, rows: pa.Table) -> dict[int, Stored]:
        """The rest of the sample's row group, which is read anyway, for a caller who is counting upwards."""
        first = self._manifest.starts[shard] + index
        count = 1
        if first - 1 in self._neighbours:
            places = rows[ROW].slice(index, GROUP_ROWS).to_pylist()
            count = bisect.bisect_left(places, places[0] - places[0] % GROUP_ROWS + GROUP_ROWS)
        group: dict[int, Stored] = {}
        try:
            group.update(enumerate(read_samples(self._manifest, shard, entries_of(rows.slice(index, count))), first))
        except DamageError:
            # A damaged neighbour is an error only for whoever asks for it.
            if not group:
                raise
        return group

    def _rows(self, shard: int) -> pa.Table:
        rows = self._tables.pop(shard, None)
        if rows is None:
            rows = sample_rows(self._manifest, shard).select(ENTRY_COLUMNS).combine_chunks()
            if self._manifest.job.format.scan is not None and rows["sample_offset"].null_count:
                rows = _with_ranges(self._manifest, shard, rows)
        self._tables[shard] = rows
        if len(self._tables) > self._capacity:
            self._tables.popitem(last=False)
        return rows
