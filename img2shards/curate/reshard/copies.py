"""Local copies of a source's images, where one cannot be had with one local read. A shuffle then reads it only once.

A copy is a shard's chosen images, and then a record for each row of its parquet file, last row first.
"""

import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from img2shards.curate.reshard.sources import Sources
from img2shards.dataset.read.checked import images_of, read_samples
from img2shards.dataset.read.entries import entries_of, sample_rows
from img2shards.dataset.read.manifest import Manifest
from img2shards.errors import StorageError, UsageError
from img2shards.formats.samples import Entry
from img2shards.storage import disk
from img2shards.storage.atomic import atomic_write

_RECORD = struct.Struct("<QQI")
"""An image's offset, size and CRC."""


def needs_copy(manifest: Manifest, entry: Entry) -> bool:
    return manifest.folder.root is None or (manifest.job.format.suffix != "" and entry.offset is None)


@dataclass(frozen=True)
class ImageCopies:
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
