"""What the readers of typed columns share: parquet, Arrow files, and tables in memory."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

import pyarrow as pa

from img2shards.errors import Img2ShardsError, ListError
from img2shards.lists.files.source import ByteSource
from img2shards.lists.readers.arrays import first_texts, holds_text
from img2shards.lists.readers.reader import ListReader, RowBatch, rows_per_batch

RecordBatches = Callable[[Sequence[str]], Generator[pa.RecordBatch, None, None]]
"""From the names of some columns to their batches."""


def columnar_reader(label: str, format: str, schema: pa.Schema, rows: int, record_batches: RecordBatches) -> ListReader:
    def batches(names: Sequence[str]) -> Generator[RowBatch, None, None]:
        count = 0
        with closing(record_batches(names)) as stream:
            for batch in filter(len, stream):
                yield RowBatch([batch.column(name) for name in names], range(count + 1, count + len(batch) + 1))
                count += len(batch)

    def sample() -> Mapping[str, Sequence[object]]:
        names = [field.name for field in schema if holds_text(field.type) and schema.names.count(field.name) == 1]
        with closing(batches(names)) as stream:
            return dict(zip(names, map(first_texts, next(stream).columns), strict=True)) if names else {}

    return ListReader(label, [format], "row", schema.names, rows, sample, batches, schema)


def slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    size = rows_per_batch(batch.nbytes / max(len(batch), 1))
    return (batch.slice(start, size) for start in range(0, len(batch), size))


@contextmanager
def damage_reported(source: ByteSource, format: str) -> Iterator[None]:
    """A source raises only our own errors, so an OSError here is Arrow's word for bad data."""
    try:
        yield
    except (Img2ShardsError, MemoryError):
        raise
    except (OSError, pa.ArrowException) as error:
        raise ListError(
            f"{source.label} is cut short or damaged, or is not {format}: {str(error).strip().rstrip('.')}. "
            "Copy or download it again, or check --input_format."
        ) from error
