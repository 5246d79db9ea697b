"""One folder of a stream: which of its samples take part, and how they are read."""

import hashlib
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, cast

import pyarrow as pa

from img2shards.dataset.read.entries import ROW, sample_rows
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.read.presentation import Presentation, Record
from img2shards.errors import UsageError
from img2shards.storage.interface import Storage
from img2shards.storage.retry import reread
from img2shards.threads import ordered_map, reading_threads
from img2shards.train.buckets import Size, nearest_buckets
from img2shards.train.cache import DiskCache
from img2shards.train.lines import Visit
from img2shards.train.read_ahead import BlockQueue, PrefetchedStorage, ShardFile

_SHARDS_AT_ONCE = 2


class _Located(NamedTuple):
    shard: int
    rows: pa.Table
    file: ShardFile
    blocks: list[int]


@dataclass(frozen=True)
class Source:
    """A folder, less the samples that fail `where`."""

    present: Presentation
    selected: Sequence[pa.BooleanArray] | None
    """For each shard, a bit for each sample."""
    cache: DiskCache | None

    @classmethod
    def select(cls, present: Presentation, where: str | None, cache: DiskCache | None) -> "Source":
        if where is None:
            return cls(present, None, cache)
        from img2shards.dataset.query.samples import matching

        for gap in present.manifest.sidecars.gaps():
            warnings.warn(f"where sees nulls in {present.manifest.folder.name}. {gap}", stacklevel=4)
        source = cls(present, matching(present.manifest, where, "where"), cache)
        if not any(source.counts()):
            raise UsageError(f"None of the samples of {present.manifest.folder.name} meets where={where!r}.")
        return source

    @property
    def manifest(self) -> Manifest:
        return self.present.manifest

    def counts(self) -> list[int]:
        if self.selected is None:
            return list(map(self.manifest.count, self.manifest.shards))
        return [mask.true_count for mask in self.selected]

    def identity(self) -> str:
        """Changes with the samples that take part, and not with the wording of the condition."""
        digest = hashlib.sha256(self.manifest.identity.encode())
        for mask in self.selected or ():
            digest.update(mask.cast(pa.uint8()).buffers()[1][: len(mask)] if len(mask) else b"")
        return digest.hexdigest()[:16]

    def bucket_members(self, buckets: Sequence[Size]) -> list[bytes]:
        def members(shard: int) -> bytes:
            rows = self._only_selected(shard, sample_rows(self.manifest, shard, ("width", "height")))
            if any(name not in rows.column_names or rows[name].null_count for name in ("width", "height")):
                raise UsageError(
                    f"Shard {self.manifest.stem(shard)} of {self.manifest.folder.name} has samples of no recorded "
                    'size, and buckets need it. Leave them out with where="width IS NOT NULL".'
                )
            return nearest_buckets(rows["width"], rows["height"], buckets)

        return list(ordered_map(members, self.manifest.shards, reading_threads(remote=not self.manifest.folder.root)))

    def read(self, visits: Iterator[Visit], blocks_ahead: int) -> Iterator[Record]:
        # The kernel reads a local file ahead. The files format has no large file to cut into blocks.
        if (self.manifest.folder.root and self.cache is None) or not self.manifest.job.format.suffix:
            for shard, numbers in visits:
                yield from self.present.records(shard, self._visited(self.present.rows(shard), shard, numbers))
            return
        with closing(ordered_map(self._locate, visits, _SHARDS_AT_ONCE)) as located:
            current, coming = itertools.tee(located)
            plan = ((each.file, block) for each in coming for block in each.blocks)
            with closing(BlockQueue(plan, blocks_ahead)) as queue:
                for shard, rows, file, _ in current:
                    yield from self.present.records(shard, rows, cast(Storage, PrefetchedStorage(file, queue)))
                    queue.finish(file)

    def _only_selected(self, shard: int, rows: pa.Table) -> pa.Table:
        return rows if self.selected is None else rows.filter(self.selected[shard])

    def _visited(self, rows: pa.Table, shard: int, numbers: Sequence[int]) -> pa.Table:
        return self._only_selected(shard, rows).take(pa.array(numbers, pa.int64()))

    def _locate(self, visit: Visit) -> _Located:
        manifest, storage, stem = self.manifest, self.manifest.folder.storage, self.manifest.stem(visit.shard)
        name = f"{stem}{manifest.job.format.suffix}"

        def measure() -> int:
            with storage.open(name, sequential=False) as file:
                return file.seek(0, os.SEEK_END)

        def index() -> bytes:
            size = reread(measure, f"{manifest.folder.name}/{name}")
            rows, sink = (
                self.present.rows(visit.shard).replace_schema_metadata({"size": str(size)}),
                pa.BufferOutputStream(),
            )
            with pa.ipc.new_stream(sink, rows.schema) as writer:
                writer.write_table(rows)
            return bytes(sink.getvalue())

        key = f"{manifest.identity}/{name}/{self.present.columns}/{manifest.sidecars.of(visit.shard, stem)}"
        every_row = pa.ipc.open_stream(index() if self.cache is None else self.cache.get(key, index)).read_all()
        file = ShardFile(storage, name, int(every_row.schema.metadata[b"size"]), self.cache, manifest.identity)
        rows = self._visited(every_row, *visit)
        return _Located(visit.shard, rows, file, file.blocks_of(self._byte_ranges(rows, every_row, file.size)))

    def _byte_ranges(self, rows: pa.Table, every_row: pa.Table, size: int) -> list[tuple[int, int]]:
        """Where the samples lie. Without recorded offsets it is a guess, which takes all rows to be of one size."""
        if not rows["sample_offset"].null_count:
            places = zip(rows["sample_offset"].to_pylist(), rows["sample_size"].to_pylist(), strict=True)
            return [(offset, offset + length) for offset, length in places]
        row_size = size / (every_row[ROW][-1].as_py() + 1)
        # img2dataset's archives are read from their start.
        first = 0 if self.manifest.job.format.has_ranges else rows[ROW][0].as_py()
        return [(int(first * row_size), int((rows[ROW][-1].as_py() + 1) * row_size) + 1)]
