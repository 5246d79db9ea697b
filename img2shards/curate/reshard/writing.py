"""Write one new shard from its rows of metadata. Any process can, given the plan."""

import itertools
import os
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from img2shards.curate.reshard.resizing import Resizing
from img2shards.curate.selection.samples import Sources
from img2shards.dataset.read.entries import ENTRY_COLUMNS, entries_of, images_of, read_samples, sample_rows
from img2shards.dataset.read.manifest import Manifest
from img2shards.errors import StorageError, UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job
from img2shards.folder.locks import shard_lock
from img2shards.folder.shard.marker import Marker
from img2shards.folder.shard.rows import digest_rows, unpack_rows
from img2shards.folder.shard.seal import seal
from img2shards.formats.samples import Entry
from img2shards.images.exif import public_exif
from img2shards.images.privacy import without_private_metadata
from img2shards.images.rejection import Rejection
from img2shards.storage import disk
from img2shards.storage.local import atomic_write

SOURCE_SHARD = "_img2shards_shard"
STORED_KEY = "_img2shards_key"
PLACE_COLUMNS = [SOURCE_SHARD, STORED_KEY, *ENTRY_COLUMNS[1:]]
"""They say where a row's sample lies in the sources."""

_RECORD = struct.Struct("<QQI")
"""An image's offset, size and CRC."""


def needs_copy(manifest: Manifest, entry: Entry) -> bool:
    return manifest.folder.root is None or (manifest.job.format.suffix != "" and entry.offset is None)


@dataclass(frozen=True)
class ImageCopies:
    """Local copies of a source's images, where one cannot be had with one local read. A shuffle then reads it once.

    A copy is a shard's chosen images, and then a record for each row of its parquet file, last row first.
    """

    path: Path
    sources: Sources

    def file(self, shard: int) -> Path:
        return self.path / f"{shard}.copy"

    def write(self, task: tuple[int, bytes]) -> None:
        """The task is a source shard, and a byte for each of its samples that says whether it is chosen."""
        shard, chosen = task
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is missing. On a cluster, give a --work_dir that every node shares.")
        if self.file(shard).exists():
            return
        manifest, position = self.sources.locate(shard)
        entries = list(entries_of(sample_rows(manifest, position).filter(pa.array(map(bool, chosen)))))
        if not needs_copy(manifest, entries[0]):
            return
        records = [bytes(_RECORD.size)] * (entries[-1].row + 1)
        with disk.storage_errors(self.path), atomic_write(self.file(shard)) as file:
            for entry, image in zip(entries, images_of(read_samples(manifest, position, entries)), strict=True):
                records[entry.row] = _RECORD.pack(file.tell(), len(image), zlib.crc32(image))
                file.write(image)
            file.write(b"".join(reversed(records)))

    def image(self, shard: int, entry: Entry) -> bytes:
        try:
            with open(self.file(shard), "rb", buffering=0) as file:
                end = file.seek(0, os.SEEK_END)
                record = os.pread(file.fileno(), _RECORD.size, max(0, end - (entry.row + 1) * _RECORD.size))
                offset, size, crc = _RECORD.unpack(record)
                if 0 < size <= end - offset and zlib.crc32(image := os.pread(file.fileno(), size, offset)) == crc:
                    return image
        except (FileNotFoundError, struct.error):
            pass
        disk.remove(self.file(shard))
        manifest, position = self.sources.locate(shard)
        raise StorageError(f"The working copy of shard {manifest.stem(position)} in {self.path} was damaged.")


def key_digest(rows: pa.Table) -> str:
    return digest_rows(rows.select(["key"]))


def _has_no_private_exif(job: Job) -> bool:
    return job.settings.get("keep_private_exif") is False and not job.assumed


def _without_private_exif(rows: pa.Table, images: Iterator[bytes]) -> tuple[pa.Table, Iterator[bytes]]:
    def blanked(image: bytes) -> bytes:
        with suppress(Rejection):  # Earlier releases kept files that this one cannot read.
            return without_private_metadata(image)
        return image

    if "exif" in rows.column_names:
        texts = pa.array([text and public_exif(text) for text in rows["exif"].to_pylist()], pa.string())
        rows = rows.set_column(rows.column_names.index("exif"), "exif", texts)
    return rows, map(blanked, images)


@dataclass(frozen=True)
class SampleReader:
    """Gets the samples that some planned rows stand for, as they are to be written."""

    sources: Sources
    copies: ImageCopies | None
    """None where samples are written in the order in which they are stored."""
    resizing: Resizing | None
    keeps_private_exif: bool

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
        metadata, images = rows.drop_columns(PLACE_COLUMNS), self._stored(rows)
        jobs = [self.sources.locate(shard)[0].job for shard in rows[SOURCE_SHARD].to_pylist()]
        if not self.keeps_private_exif and not all(map(_has_no_private_exif, jobs)):
            metadata, images = _without_private_exif(metadata, images)
        if self.resizing is None:
            return nullcontext((metadata, images))
        return self.resizing.apply(metadata, images, jobs, work_dir)


@dataclass(frozen=True)
class ShardWriter:
    reader: SampleReader
    folder: Folder
    job: Job
    leftovers: frozenset[int]
    """New shards of which an earlier run left some file."""

    def write(self, task: tuple[int, bytearray]) -> None:
        shard, rows, folder, job = task[0], unpack_rows(task[1]), self.folder, self.job
        start_time, stem = time.time(), job.naming.stem(shard)
        # A repair has no source for a row that was taken down.
        present = rows[SOURCE_SHARD].is_valid()
        with shard_lock(folder, stem), self.reader.read(rows.filter(present), folder.spools) as (metadata, images):
            for name in job.format.file_names(stem):
                folder.storage.recover(name)
            every_row = metadata if len(metadata) == len(rows) else rows.drop_columns(PLACE_COLUMNS)
            or_none = (next(images) if is_present else None for is_present in present.to_pylist())
            marker = Marker(len(rows), len(rows), {}, digest=key_digest(rows))
            seal(
                folder, job, shard, every_row, or_none, marker, start_time=start_time, replacing=shard in self.leftovers
            )
