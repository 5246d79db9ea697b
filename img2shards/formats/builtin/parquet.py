"""The parquet format: the images are one more column of the shard's parquet file."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from img2shards.errors import DamageError
from img2shards.formats.parquet import damage_errors, open_file, open_writer, with_locations
from img2shards.formats.plain import plain_rows
from img2shards.formats.protocol import Format, Found
from img2shards.formats.samples import IMAGE_EXTENSIONS, Destination, Entry, Location, OnDamage, StoredSample, checksum
from img2shards.storage.interface import Storage

# Small row groups keep memory flat for writer and reader, and bound what one damaged page costs.
GROUP_ROWS = 100
_GROUP_BYTES = 32 << 20


def _read_group(file: pq.ParquetFile, group: int) -> list[StoredSample]:
    table = file.read_row_group(group, use_threads=False)
    extension = next((name for name in IMAGE_EXTENSIONS if name in table.column_names), None)
    if extension is None or "key" not in table.column_names:
        raise pa.ArrowInvalid("it has no key or no image column")
    rows = plain_rows(table.drop_columns([extension]))
    return [
        StoredSample(row["key"], {extension: image}, columns=row)
        for row, image in zip(rows, table[extension].to_pylist(), strict=True)
        if image is not None
    ]


class ParquetFormat(Format):
    name = "parquet"
    suffix = ".parquet"

    def write(self, metadata: pa.Table, images: Iterable[bytes | None], extension: str, to: Destination) -> None:
        table = metadata.combine_chunks()

        def group(start: int, batch: list[bytes | None]) -> pa.Table:
            locations = [None if image is None else Location(checksum({extension: image})) for image in batch]
            rows = with_locations(table.slice(start, len(batch)), locations, has_ranges=False)
            return rows.append_column(extension, pa.array(batch, pa.binary()))

        with open_writer(to, group(0, []).schema) as writer:
            start = size = 0
            batch: list[bytes | None] = []
            for image in images:
                batch.append(image)
                size += len(image or b"")
                if len(batch) == GROUP_ROWS or size >= _GROUP_BYTES or start + len(batch) == table.num_rows:
                    writer.write_table(group(start, batch))
                    start, size, batch = start + len(batch), 0, []

    def read(self, storage: Storage, stem: str, on_damage: OnDamage) -> Iterator[StoredSample]:
        try:
            with open_file(storage, stem, sequential=True) as file:
                for group in range(file.num_row_groups):
                    try:
                        with damage_errors("it"):
                            samples = _read_group(file, group)
                    except DamageError:
                        on_damage(f"has a damaged row group, number {group}")
                    else:
                        yield from samples
        except DamageError:
            on_damage("is not whole parquet")

    def find(self, storage: Storage, stem: str, entries: Sequence[Entry], extension: str) -> Found:
        # Arrow asks for a group's images in one piece, which needs no read-ahead.
        with open_file(storage, stem) as file:
            sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
            ends = enumerate(itertools.accumulate(sizes))
            samples: dict[str, StoredSample] = {}
            end = 0
            for entry in entries:
                if entry.row >= end:
                    group, end = next(((group, end) for group, end in ends if entry.row < end), (-1, 0))
                    samples = {stored.key: stored for stored in _read_group(file, group)} if end else {}
                yield samples.get(entry.key)


FORMAT = ParquetFormat()
