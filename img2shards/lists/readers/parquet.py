"""Read a parquet file a few pages at a time, and decode no page whose rows are not wanted."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from operator import sub
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from img2shards.errors import ListError
from img2shards.lists.files.remote import RemoteFile
from img2shards.lists.files.source import ByteSource
from img2shards.lists.files.text import CELL_LIMIT
from img2shards.lists.readers.arrays import is_list, is_string
from img2shards.lists.readers.columnar import columnar_reader, damage_reported
from img2shards.lists.readers.reader import BATCH_BYTES, ListReader, Wanted, rows_per_batch

_PAGE_LIMIT = 200_000_000
_WIDE_ROW = 10_000
"""Decoding a page takes three times its size. Some writers put millions of short rows in one, and those are read."""
_SPARSE_BATCH = 512
_SPARSE = 8
"""Below one row in so many, it pays to open the file again with a reader that can pass over pages."""


@contextmanager
def _opened(source: ByteSource, **settings: Any) -> Iterator[pq.ParquetFile]:
    # Without these settings a whole row group, which may be the whole file, is held in memory.
    settings |= {"pre_buffer": False, "buffer_size": source.read_size, "page_checksum_verification": True}
    with damage_reported(source, "parquet"), source.open() as stream, pq.ParquetFile(stream, **settings) as file:
        yield file


def read_parquet(source: ByteSource) -> ListReader:
    source.make_seekable()
    with _opened(source) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows

    def parts(names: Sequence[str], wanted: Wanted) -> Iterator[pa.RecordBatch | int]:
        start = 0
        with _opened(source) as file:
            # One group at a time: pyarrow cannot join the dictionaries of two in a nested column.
            for group in range(file.num_row_groups):
                count, done = file.metadata.row_group(group).num_rows, 0
                spans = wanted(count)
                if sum(map(len, spans)) * _SPARSE < count:
                    for at, batch in _sparse_rows(source, pa.schema(map(schema.field, names)), start, spans):
                        yield from (at - done, batch)
                        done = at + len(batch)
                if spans and done < spans[-1].stop:
                    size, position = _batch_rows(source, file.metadata, group, names), 0
                    for batch in file.iter_batches(size, [group], columns=list(names), use_threads=False):
                        part, position = batch.slice(min(max(done - position, 0), len(batch))), position + len(batch)
                        yield part if wanted(len(part)) else len(part)
                    start += position
                else:
                    yield count - done
                    start += count
            if start != rows:
                raise OSError(f"it holds {start} of its {rows} rows")

    return columnar_reader(source.label, "parquet", schema, rows, parts)


def _batch_rows(source: ByteSource, metadata: pq.FileMetaData, group: int, names: Sequence[str]) -> int:
    """On disk, a value that rows share takes its room only once, so the longest in each dictionary counts too."""
    stored = metadata.row_group(group)
    chunks = [chunk for chunk in map(stored.column, range(stored.num_columns)) if _column_of(chunk, names)]
    large = [chunk for chunk in chunks if chunk.total_uncompressed_size * stored.num_rows > 16 * BATCH_BYTES]
    with source.open() as stream:
        for chunk in (chunk for chunk in large if chunk.total_uncompressed_size > _WIDE_ROW * stored.num_rows):
            if _page_size(stream, chunk.dictionary_page_offset or chunk.data_page_offset) > _PAGE_LIMIT:
                raise ListError(
                    f'"{chunk.path_in_schema}" in {source.label} has a page of over {_PAGE_LIMIT:,} bytes, the limit. '
                    f"Write the list again with smaller pages, and no cell of over {CELL_LIMIT:,} characters."
                )
    row_bytes = sum(chunk.total_uncompressed_size for chunk in chunks) / stored.num_rows
    coded = [c.path_in_schema for c in large if c.has_dictionary_page and c.physical_type == "BYTE_ARRAY"]
    with _opened(source, metadata=metadata, read_dictionary=coded) as file:
        first = next(file.iter_batches(1, [group], columns=coded, use_threads=False), None) if coded else None
    for column in first.columns if first else ():
        while is_list(column.type):
            column = column.values  # noqa: PLW2901
        if pa.types.is_dictionary(column.type) and column.type.value_type in (pa.string(), pa.binary()):
            offsets = memoryview(column.dictionary.buffers()[1]).cast("i")[: len(column.dictionary) + 1]
            # One long value among many is common, and must not make every batch small.
            row_bytes += max(map(sub, offsets[1:], offsets), default=0) / 16
    return rows_per_batch(row_bytes)


def _column_of(chunk: pq.ColumnChunkMetaData, names: Sequence[str]) -> bool:
    return any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in names)


def _page_size(stream: IO[bytes], offset: int) -> int:
    """A page's header starts with its type and its unpacked size, each as a tag and one of Thrift's varints."""
    stream.seek(offset + 3)
    digits = stream.read(5)
    last = next((at for at, byte in enumerate(digits) if byte < 128), 4)
    return sum((byte & 127) << 7 * at for at, byte in enumerate(digits[: last + 1])) >> 1


def _is_simple(kind: pa.DataType) -> bool:
    """Whether values of this type are sure to come out of DuckDB as they do out of Arrow."""
    if is_list(kind):
        return _is_simple(kind.value_type)
    return is_string(kind) or pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64(), pa.bool_(), pa.binary())


def _sparse_rows(
    source: ByteSource, schema: pa.Schema, start: int, spans: Sequence[range]
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The spans' rows with their positions, counted from `start`. At any trouble it leaves the rest to pyarrow.

    pyarrow decodes whole row groups, which often hold a million rows. DuckDB passes over the pages before a row.
    """
    if not spans or not all(map(_is_simple, schema.types)):
        return
    import duckdb
    import fsspec

    class ListFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
        protocol, cachable = "list", False

        def info(self, path: str, **_: Any) -> dict[str, Any]:
            return {"name": path, "size": source.size, "type": "file"}

        def modified(self, path: str) -> datetime:
            return datetime.fromtimestamp(0, UTC)

        def _open(self, path: str, *_: Any, **__: Any) -> IO[bytes]:
            # In a bucket, a request for each page's header would take longer than reading the pages.
            return (
                io.BufferedReader(cast(io.RawIOBase, source.open()), source.read_size) if is_remote else source.open()
            )

    is_remote = isinstance(source, RemoteFile)
    columns = ", ".join('"' + name.replace('"', '""') + '"' for name in schema.names)
    query = f"SELECT {columns} FROM read_parquet('list://file', file_row_number = true) WHERE file_row_number "
    config: dict[str, Any] = {"threads": 1, "autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with suppress(duckdb.Error, pa.ArrowException), duckdb.connect(config=config) as database:
        database.register_filesystem(ListFileSystem())
        database.execute("SET enable_progress_bar = false; SET disable_parquet_prefetching = true")
        database.execute("SET parquet_metadata_cache = true; SET enable_external_file_cache = false")
        for span in spans:
            at, rows = span.start, database.sql(f"{query} BETWEEN {start + span.start} AND {start + span.stop - 1}")
            # DuckDB takes names in any case, so it may have given a namesake.
            for batch in rows.to_arrow_reader(_SPARSE_BATCH) if rows.columns == schema.names else ():
                yield at, batch if batch.schema.types == schema.types else batch.cast(schema)
                at += len(batch)
            if at != span.stop:
                return
