"""Make a source shard fit for random access, on local disk, so that a shuffle reads the source only once.

A spill is the shard's chosen rows as an Arrow file, which is mapped and not parsed. The images are copied too, unless
each can be had from the source with one local read.
"""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from img2shards.dataset.read.checked import images_of, read_samples
from img2shards.dataset.read.entries import entries_of
from img2shards.dataset.read.manifest import Manifest
from img2shards.errors import StorageError
from img2shards.formats.parquet import LOCATION_COLUMNS
from img2shards.formats.samples import Entry
from img2shards.storage import disk
from img2shards.storage.atomic import atomic_write

COPIED = "_img2shards_copied"
"""If true, the row's place columns point into the spill's images."""


def _write(path: Path, pieces: Iterable[bytes]) -> list[tuple[int, int, int]]:
    """Gives each piece's CRC, offset and size."""
    places, offset = [], 0
    with atomic_write(path) as file:
        for piece in pieces:
            places.append((zlib.crc32(piece), offset, len(piece)))
            offset += file.write(piece)
    return places


class Spills:
    def __init__(self, path: Path, source: Manifest) -> None:
        self.path, self._source = path, source

    def has(self, shard: int) -> bool:
        return (self.path / f"{shard}.arrow").exists()

    def write(self, shard: int, rows: pa.Table) -> None:
        source = self._source
        addressable = source.job.format.suffix == "" or rows["sample_offset"].null_count == 0
        copied = not (addressable and source.folder.root)
        if copied:
            places = _write(self.path / f"{shard}.images", images_of(read_samples(source, shard, entries_of(rows))))
            for name, values in zip(LOCATION_COLUMNS, zip(*places, strict=True), strict=True):
                rows = rows.set_column(rows.column_names.index(name), name, pa.array(values, pa.int64()))
        rows = rows.append_column(COPIED, pa.repeat(copied, rows.num_rows)).combine_chunks()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, rows.schema, options=pa.ipc.IpcWriteOptions(unify_dictionaries=True)) as writer:
            writer.write_table(rows)
        _write(self.path / f"{shard}.arrow", [sink.getvalue().to_pybytes()])

    def rows(self, shard: int, indexes: list[int]) -> pa.Table:
        try:
            with pa.memory_map(str(self.path / f"{shard}.arrow")) as file:
                return pa.ipc.open_file(file).read_all().take(indexes)
        except pa.ArrowInvalid as error:
            raise self._discard(shard) from error

    def image(self, shard: int, entry: Entry, copied: bool) -> bytes:
        if not copied:
            [image] = images_of(read_samples(self._source, shard, [entry]))
            return image
        try:
            with open(self.path / f"{shard}.images", "rb", buffering=0) as file:
                image = os.pread(file.fileno(), entry.size or 0, entry.offset or 0)
        except FileNotFoundError as error:
            raise self._discard(shard) from error
        if len(image) != entry.size or zlib.crc32(image) != entry.crc:
            raise self._discard(shard)
        return image

    def _discard(self, shard: int) -> StorageError:
        disk.remove(self.path / f"{shard}.arrow")
        return StorageError(f"The working copy of shard {self._source.stem(shard)} in {self.path} was damaged.")
