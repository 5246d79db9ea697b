"""A shard's parquet file, which has the metadata of every row in every format."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from img2shards.errors import DamageError
from img2shards.formats.samples import IMAGE_EXTENSIONS, Destination, Location
from img2shards.storage.interface import Storage

LOCATION_COLUMNS = ("crc32", "sample_offset", "sample_size")


def open_writer(to: Destination, schema: pa.Schema) -> pq.ParquetWriter:
    plain = [name for name in schema.names if name not in IMAGE_EXTENSIONS]
    images_inside = len(plain) < len(schema.names)
    return pq.ParquetWriter(
        to.file(".parquet"),
        schema,
        write_page_checksum=True,
        use_dictionary=plain if images_inside else True,
        write_statistics=plain if images_inside else True,
        compression=dict.fromkeys(plain, "snappy") if images_inside else "snappy",
    )


def with_locations(table: pa.Table, locations: Sequence[Location | None], has_ranges: bool) -> pa.Table:
    for position, name in enumerate(LOCATION_COLUMNS if has_ranges else LOCATION_COLUMNS[:1]):
        table = table.append_column(name, pa.array([each and each[position] for each in locations], pa.int64()))
    return table


def write_metadata(table: pa.Table, locations: Sequence[Location | None], has_ranges: bool, to: Destination) -> None:
    table = with_locations(table, locations, has_ranges).combine_chunks()
    with open_writer(to, table.schema) as writer:
        writer.write_table(table)


@contextmanager
def damage_errors(name: str) -> Iterator[None]:
    """Turn Arrow's complaints of bad bytes into DamageError."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow reports bad bytes as an OSError with no errno. One with an errno is a fault of the disk.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise DamageError(f"{name} is not whole parquet ({str(error).strip().splitlines()[0]})") from error


@contextmanager
def open_file(storage: Storage, stem: str, *, sequential: bool = False) -> Iterator[pq.ParquetFile]:
    """Raises DamageError for bad bytes, met on opening or in the body."""
    name = f"{stem}.parquet"
    with storage.open(name, sequential=sequential) as file, damage_errors(name):
        yield pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)


def read_metadata(storage: Storage, stem: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Those of the columns that the file has, or all but the images."""
    with open_file(storage, stem) as file:
        present = [name for name in file.schema_arrow.names if name not in IMAGE_EXTENSIONS]
        wanted = present if columns is None else [name for name in columns if name in present]
        table = file.read(wanted, use_threads=False)
        table.validate(full=True)
        return table.replace_schema_metadata(None)
