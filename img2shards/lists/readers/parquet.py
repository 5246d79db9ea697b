"""Read a parquet file, a few pages at a time."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from img2shards.lists.files.source import ByteSource
from img2shards.lists.readers.columnar import columnar_reader, damage_reported
from img2shards.lists.readers.reader import ListReader, rows_per_batch

_PROBE_ROWS = 100


@contextmanager
def _opened(source: ByteSource) -> Iterator[pq.ParquetFile]:
    # Without these settings a whole row group, which may be the whole file, is held in memory.
    with (
        damage_reported(source, "parquet"),
        source.open() as stream,
        pq.ParquetFile(stream, pre_buffer=False, buffer_size=source.read_size, page_checksum_verification=True) as file,
    ):
        yield file


def _row_bytes(file: pq.ParquetFile, names: Sequence[str]) -> float:
    """From the first rows as decoded, since on disk a repeated value takes next to no room."""
    groups = [group for group in range(file.num_row_groups) if file.metadata.row_group(group).num_rows][:1]
    first = next(file.iter_batches(_PROBE_ROWS, groups, columns=list(names), use_threads=False), None)
    return first.get_total_buffer_size() / len(first) if first else 0


def read_parquet(source: ByteSource) -> ListReader:
    source.make_seekable()
    with _opened(source) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows

    def record_batches(names: Sequence[str]) -> Generator[pa.RecordBatch, None, None]:
        count = 0
        with _opened(source) as file:
            size = rows_per_batch(_row_bytes(file, names))
            # One group at a time: pyarrow cannot join the dictionaries of two in a nested column.
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(size, [group], columns=list(names), use_threads=False):
                    yield batch
                    count += len(batch)
            if count != rows:
                raise OSError(f"it holds {count} of its {rows} rows")

    return columnar_reader(source.label, "parquet", schema, rows, record_batches)
