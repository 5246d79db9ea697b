"""Write one new shard from its rows of metadata. Any process can, given the plan."""

import itertools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from img2shards.curate.reshard.copies import ImageCopies, needs_copy
from img2shards.curate.reshard.layout import Layout
from img2shards.curate.reshard.resizing import Resizing
from img2shards.curate.reshard.sources import Sources
from img2shards.dataset.read.checked import images_of, read_samples
from img2shards.dataset.read.entries import ENTRY_COLUMNS, entries_of
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job
from img2shards.folder.locks import shard_lock
from img2shards.folder.shard.marker import Marker
from img2shards.folder.shard.rows import digest_rows, unpack_rows
from img2shards.folder.shard.seal import seal

SOURCE_SHARD = "_img2shards_shard"
STORED_KEY = "_img2shards_key"
"""With those of ENTRY_COLUMNS, these columns say where a row's sample lies in the sources."""


def key_digest(rows: pa.Table) -> str:
    return digest_rows(rows.select(["key"]))


@dataclass(frozen=True)
class SampleReader:
    """Gets the samples that some planned rows stand for, as they are to be written."""

    sources: Sources
    copies: ImageCopies | None
    """None where samples are written in the order in which they are stored."""
    resizing: Resizing | None

    def _stored(self, rows: pa.Table) -> Iterator[bytes]:
        entries = entries_of(rows.select([STORED_KEY, *ENTRY_COLUMNS[1:]]).rename_columns(ENTRY_COLUMNS))
        pairs = zip(rows[SOURCE_SHARD].to_pylist(), entries, strict=True)
        for shard, group in itertools.groupby(pairs, lambda pair: pair[0]):
            manifest, position = self.sources.locate(shard)
            if self.copies is None:
                yield from images_of(read_samples(manifest, position, (entry for _, entry in group)))
                continue
            for _, entry in group:
                if needs_copy(manifest, entry):
                    yield self.copies.image(shard, entry)
                else:
                    yield from images_of(read_samples(manifest, position, [entry]))

    def read(self, rows: pa.Table, work_dir: Path) -> AbstractContextManager[tuple[pa.Table, Iterator[bytes]]]:
        """Their metadata and their images."""
        metadata, images = rows.drop_columns([SOURCE_SHARD, STORED_KEY, *ENTRY_COLUMNS[1:]]), self._stored(rows)
        if self.resizing is None:
            return nullcontext((metadata, images))
        jobs = [self.sources.locate(shard)[0].job for shard in rows[SOURCE_SHARD].to_pylist()]
        return self.resizing.apply(metadata, images, jobs, work_dir)


@dataclass(frozen=True)
class ShardWriter:
    reader: SampleReader
    layout: Layout
    folder: Folder
    job: Job
    leftovers: frozenset[int]
    """New shards of which an earlier run left some file."""

    def write(self, task: tuple[int, bytearray]) -> None:
        shard, rows, folder, job = task[0], unpack_rows(task[1]), self.folder, self.job
        start_time, stem, count = time.time(), job.naming.stem(shard), len(self.layout.positions(shard))
        with shard_lock(folder, stem), self.reader.read(rows, folder.spools) as (metadata, images):
            for name in job.format.file_names(stem):
                folder.storage.recover(name)
            marker = Marker(count, count, {}, digest=key_digest(rows))
            seal(folder, job, shard, metadata, images, marker, start_time=start_time, replacing=shard in self.leftovers)
