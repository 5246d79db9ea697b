"""Read the formats that declare their columns' types: parquet, Arrow files and streams, and tables in memory."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from img2shards.errors import Img2ShardsError, ListError
from img2shards.lists.files.locate import format_by_name
from img2shards.lists.files.source import ByteSource, ListFile
from img2shards.lists.readers.arrays import string_array, texts_of
from img2shards.lists.readers.reader import Batches, ListReader, RowBatch, Wanted, rows_per_batch
from img2shards.options.lists import ListOptions
from img2shards.records import URL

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


def identify_table(reader: ListReader, url_column: str) -> ListFile:
    digest = hashlib.sha256()
    for batch in reader.batches([url_column]):
        # Without its brackets, so that where the batches end makes no difference.
        digest.update(json.dumps(texts_of(batch.columns[0]))[1:-1].encode() + b", ")
    return ListFile("<table>", reader.rows, digest.hexdigest(), None)


def as_table(options: ListOptions) -> pa.Table:
    try:
        return _convert(options.url_list, options.url_col or URL, options.columns)
    except ListError:
        raise
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ListError(f"url_list cannot be read as a table: {error}.") from error


def _convert(given: Any, url_name: str, names: Sequence[str]) -> pa.Table:
    """The libraries are known by their methods, so that none has to be imported."""
    if isinstance(given, pa.Table):
        return given
    if hasattr(given, "with_format") and isinstance(given, Mapping):
        raise ListError(f"url_list has splits: {', '.join(given)}. Pass one, as in dataset[{next(iter(given), '')!r}].")
    if hasattr(given, "with_format") and hasattr(given, "__len__"):
        # Its `data` would ignore a select, a filter or a shuffle.
        return given.with_format("arrow", columns=given.column_names)[:]
    if hasattr(given, "iloc"):
        columns = list(given.items()) if hasattr(given, "columns") else [(url_name, given)]
        return pa.table([_column(column) for _, column in columns], [str(name) for name, _ in columns])
    if isinstance(given, Mapping | pa.RecordBatch):
        return pa.table(given)
    if hasattr(given, "__arrow_c_stream__") or isinstance(given, pa.Array):
        cells = pa.chunked_array([given] if isinstance(given, pa.Array) else given)
        return pa.Table.from_struct_array(cells) if pa.types.is_struct(cells.type) else pa.table({url_name: cells})
    if isinstance(given, set | frozenset):
        return _from_rows(sorted(given), url_name, names)  # A set has another order in the next run.
    if isinstance(given, Iterable) and not isinstance(given, bytes) and not hasattr(given, "read"):
        return _from_rows(list(given), url_name, names)
    raise ListError(
        "url_list must be a path, a list of URLs or of records, a data frame, a Hugging Face dataset, or anything "
        f"with an Arrow stream, not {type(given).__name__}."
    )


def _from_rows(rows: Sequence[Any], url_name: str, names: Sequence[str]) -> pa.Table:
    def record(row: Any) -> Mapping[Any, Any]:
        if isinstance(row, tuple | list):
            own = names or getattr(row, "_fields", None) or [f"column_{index + 1}" for index in range(len(row))]
            return dict(zip(own, row, strict=True))
        return row if isinstance(row, Mapping) else {url_name: os.fspath(row) if isinstance(row, os.PathLike) else row}

    if (
        rows
        and all(isinstance(row, str | os.PathLike) and format_by_name(str(row)) for row in rows)
        and os.path.isfile(rows[0])
    ):
        raise ListError(f"url_list names list files, such as {rows[0]}, not images. Pass their folder, or a glob.")
    records = list(map(record, rows))
    keys = dict.fromkeys(key for each in records for key in each)
    return pa.table([_column([each.get(key) for each in records]) for key in keys], list(map(str, keys)))


def _column(cells: Any) -> pa.Array:
    """A column of mixed objects has no Arrow type, and must not stop a job that may not even use it."""
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        missing = cells.isna() if hasattr(cells, "isna") else [isinstance(c, float) and c != c for c in cells]
        return string_array(texts_of([None if gap else cell for cell, gap in zip(cells, missing, strict=True)]))
