"""Find any one sample, keeping the entries of the shards that were used last."""

import bisect
import threading
from contextlib import suppress

import pyarrow as pa
from cachetools import LRUCache

from img2shards.dataset.read.entries import ROW
from img2shards.dataset.read.manifest import Manifest, locate
from img2shards.dataset.read.presentation import Presentation, Record
from img2shards.errors import DamageError, StorageError
from img2shards.formats.builtin.parquet import GROUP_ROWS
from img2shards.formats.samples import ignore_damage

# A sample takes about 45, and more with columns of metadata.
_MOST_BYTES = 180_000_000


def _with_ranges(manifest: Manifest, shard: int, rows: pa.Table) -> pa.Table:
    """Learn the byte ranges that img2dataset does not record, so that only the first look-up scans the file."""
    ranges = {}
    with suppress(DamageError, StorageError, OSError):
        for stored in manifest.job.format.read(manifest.folder.storage, manifest.stem(shard), ignore_damage):
            if stored.image is not None and stored.fields() is not None:
                ranges[stored.key] = (stored.offset, stored.size)
    found = [ranges.get(key, (None, None)) for key in rows["key"].to_pylist()]
    for position, name in enumerate(("sample_offset", "sample_size")):
        column = pa.array([pair[position] for pair in found], pa.int64())
        rows = rows.set_column(rows.column_names.index(name), name, column)
    return rows


class SampleLookup:
    """Reads samples by their number. Threads may share it, but a forked process needs its own."""

    def __init__(self, present: Presentation) -> None:
        self._present, self._manifest = present, present.manifest
        self._tables: LRUCache[int, pa.Table] = LRUCache(_MOST_BYTES, lambda rows: min(rows.nbytes, _MOST_BYTES))
        self._lock = threading.Lock()
        self._neighbours: dict[int, Record] = {}

    def sample(self, number: int) -> Record:
        if (record := self._neighbours.get(number)) is not None:
            return record
        manifest = self._manifest
        shard, index = locate(manifest.starts, number)
        rows = self._rows(shard)
        if manifest.job.format.name == "parquet":
            self._neighbours = neighbours = self._group(shard, index, rows)
            return neighbours[number]
        row = rows.slice(index, 1)
        try:
            [record] = self._present.records(shard, row)
        except DamageError:
            if not row["crc32"].null_count or row["sample_offset"].null_count:
                raise
            # The range was ours, and may itself have come from a short read.
            row = row.drop_columns("sample_offset").append_column("sample_offset", pa.nulls(1))
            [record] = self._present.records(shard, row)
        return record

    def _group(self, shard: int, index: int, rows: pa.Table) -> dict[int, Record]:
        """The rest of the sample's row group, which is read anyway, for a caller who is counting upwards."""
        first = self._manifest.starts[shard] + index
        count = 1
        if first - 1 in self._neighbours:
            places = rows[ROW].slice(index, GROUP_ROWS).to_pylist()
            count = bisect.bisect_left(places, places[0] - places[0] % GROUP_ROWS + GROUP_ROWS)
        group: dict[int, Record] = {}
        try:
            group.update(enumerate(self._present.records(shard, rows.slice(index, count)), first))
        except DamageError:
            # A damaged neighbour is an error only for whoever asks for it.
            if not group:
                raise
        return group

    def _rows(self, shard: int) -> pa.Table:
        with self._lock, suppress(KeyError):
            return self._tables[shard]
        rows = self._present.rows(shard).combine_chunks()
        if self._manifest.job.format.has_ranges and rows["sample_offset"].null_count:
            rows = _with_ranges(self._manifest, shard, rows)
        with self._lock:
            self._tables[shard] = rows
        return rows
