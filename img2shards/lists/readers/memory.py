"""Read a list that is already in memory: a Python list, a data frame, a Hugging Face dataset or an Arrow table."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.files.locate import format_by_name
from img2shards.lists.files.source import ListFile
from img2shards.lists.readers.arrays import string_array, texts_of
from img2shards.lists.readers.reader import ListReader
from img2shards.options.lists import ListOptions
from img2shards.records import URL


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
        return from_rows(sorted(given), url_name, names)  # A set has another order in the next run.
    if isinstance(given, Iterable) and not isinstance(given, bytes) and not hasattr(given, "read"):
        return from_rows(list(given), url_name, names)
    raise ListError(
        "url_list must be a path, a list of URLs or of records, a data frame, a Hugging Face dataset, or anything "
        f"with an Arrow stream, not {type(given).__name__}."
    )


def from_rows(rows: Sequence[Any], url_name: str, names: Sequence[str]) -> pa.Table:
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
