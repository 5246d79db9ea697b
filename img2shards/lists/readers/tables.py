"""Read a list that is already in memory: an Arrow table or a data frame."""

import hashlib
import json
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.files.source import ListFile
from img2shards.lists.readers.arrays import first_texts, holds_text, texts_of
from img2shards.lists.readers.json.values import as_text
from img2shards.lists.readers.reader import ListReader, RowBatch, rows_per_batch

_LOCATION = "<table>"


def read_table(given: Any) -> ListReader:
    table = _to_arrow(given)

    def batches(names: Sequence[str]) -> Generator[RowBatch, None, None]:
        count, wanted = 0, table.select(list(names))
        for batch in wanted.to_batches(rows_per_batch(wanted.nbytes / max(len(wanted), 1))):
            yield RowBatch(batch.columns, range(count + 1, count + len(batch) + 1))
            count += len(batch)

    def sample() -> Mapping[str, Sequence[object]]:
        columns = zip(table.column_names, table.columns, strict=True)
        return {name: first_texts(column) for name, column in columns if holds_text(column.type)}

    return ListReader("The table", ["table"], "row", table.column_names, len(table), sample, batches, table.schema)


def identify_table(reader: ListReader, url_column: str) -> ListFile:
    digest = hashlib.sha256()
    for batch in reader.batches([url_column]):
        if len(batch.numbers):
            # Without its brackets, so that where the batches end makes no difference.
            digest.update(json.dumps(texts_of(batch.columns[0]))[1:-1].encode() + b", ")
    return ListFile(_LOCATION, reader.rows, digest.hexdigest(), None)


def _to_arrow(given: Any) -> pa.Table:
    if hasattr(given, "iloc") and hasattr(given, "columns"):
        return pa.table([_from_pandas(column) for _, column in given.items()], [str(name) for name in given.columns])
    if isinstance(given, Mapping | pa.RecordBatch) or hasattr(given, "__arrow_c_stream__"):
        try:
            return given if isinstance(given, pa.Table) else pa.table(given)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise ListError(f"url_list cannot be read as a table: {error}.") from error
    raise ListError(
        f"url_list must be a path, a URL, an Arrow table or a data frame, not {type(given).__name__}. "
        'For a list of URLs, pass pyarrow.table({"url": urls}).'
    )


def _from_pandas(column: Any) -> Any:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # A column of mixed objects has no Arrow type, and must not stop a job that may not even use it.
        cells = zip(column, column.isna(), strict=True)
        return pa.array([None if missing else as_text(cell) for cell, missing in cells], pa.string())
