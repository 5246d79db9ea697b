"""Read the formats that declare their columns' types: parquet, Arrow files and streams, and tables in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from img2shards.errors import Img2ShardsError, ListError
from img2shards.lists.files.source import ByteSource
from img2shards.lists.readers.reader import Batches, ListReader, RowBatch, Wanted, rows_per_batch

FILE_SIGNATURE, STREAM_SIGNATURE = b"ARROW1", b"\xff\xff\xff\xff"


def columnar_reader(
    label: str,
    format: str,
    schema: pa.Schema,
    rows: int,
    parts: Callable[[Sequence[str], Wanted], Iterable[pa.RecordBatch | int]],
) -> ListReader:
    """`parts` gives some columns in batches of any size, and the number of rows wherever it passes over some."""

    def read(names: Sequence[str], wanted: Wanted) -> Batches:
        count = 0
        for part in parts(names, wanted):
            if isinstance(part, int):
                yield RowBatch([], range(count + 1, (count := count + part) + 1))
                continue
            size = rows_per_batch(_decoded_bytes(part) / max(len(part), 1))
            for piece in (part.slice(start, size) for start in range(0, len(part), size)):
                yield RowBatch(list(map(piece.column, names)), range(count + 1, (count := count + len(piece)) + 1))

    return ListReader(label, [format], "row", schema.names, rows, read, schema)


def _decoded_bytes(batch: pa.RecordBatch) -> float:
    """In a dictionary, a value takes its room only once."""
    coded = (column.dictionary for column in batch.columns if pa.types.is_dictionary(column.type))
    return float(batch.nbytes + len(batch) * sum(values.nbytes / max(len(values), 1) for values in coded))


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


def read_arrow(source: ByteSource) -> ListReader:
    """Feather, and what Hugging Face's save_to_disk writes."""
    source.make_seekable()

    def parts(names: Sequence[str] | None, wanted: Wanted | None) -> Iterator[pa.RecordBatch]:
        with damage_reported(source, "Arrow"), source.open() as stream:
            if is_file := source.start().startswith(FILE_SIGNATURE):
                batches = map((file := pa.ipc.open_file(stream)).get_batch, range(file.num_record_batches))
            else:
                batches = pa.ipc.open_stream(stream)
            for batch in batches if names is None else (each.select(list(names)) for each in batches):
                batch.validate(full=bool(names))  # Nothing else checks its offsets.
                yield batch
            # A stream that was cut between two batches reads without an error.
            stream.seek(-8, 2)
            if not is_file and stream.read() != STREAM_SIGNATURE + bytes(4):
                raise OSError("its end marker is missing")

    first = next(filter(len, parts(None, None)), pa.record_batch([]))
    rows = max(len(first), len(first) * source.size // max(first.get_total_buffer_size(), 1))
    return columnar_reader(source.label, "arrow", first.schema, rows, parts)


def read_table(table: pa.Table, label: str = "The table", format: str = "table") -> ListReader:
    return columnar_reader(label, format, table.schema, len(table), lambda names, _: table.select(names).to_batches())
