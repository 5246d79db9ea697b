"""Turn a reader's batches into tables of the job's schema and of an exact size."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.columns import ChosenColumns
from img2shards.lists.first_release import FIRST_RULES
from img2shards.lists.readers.arrays import is_binary, string_array, text_array, texts_of
from img2shards.lists.readers.json.types import TypeMismatch, typed_array
from img2shards.lists.readers.json.values import JsonColumn
from img2shards.lists.readers.reader import ListReader, RowBatch, rows_per_batch
from img2shards.lists.urls import split_cells
from img2shards.records import URL

_WHOLE_FLOAT = re.compile(r"-?[0-9]+\.0")


def to_tables(
    batch: RowBatch,
    reader: ListReader,
    chosen: ChosenColumns,
    extras: Sequence[str],
    schema: pa.Schema,
    rules: int,
    on_split: Callable[[], None] | None,
) -> Iterator[pa.Table]:
    """`batch` holds the columns of `chosen.names`, and `extras` is this file's name for each extra column.

    Unless `on_split` is None, a cell with several URLs becomes a row for each, and `on_split` is told.
    """
    columns = dict(zip(chosen.names, batch.columns, strict=True))
    arrays = [_typed(columns[name], field.type, name, reader) for name, field in zip(extras, schema, strict=False)]
    errors = "replace" if rules == FIRST_RULES else "strict"
    try:
        if chosen.caption is not None:
            arrays.append(text_array(columns[chosen.caption], errors))
        if chosen.label is not None:
            arrays.append(string_array(list(map(_class_name, texts_of(columns[chosen.label], errors)))))
        if chosen.hash is not None:
            arrays.append(string_array(_hashes(columns[chosen.hash], errors)))
        urls = [(url and url.strip()) or None for url in texts_of(columns[chosen.url], errors)]
    except UnicodeDecodeError as error:
        raise ListError(
            f"{reader.label} has text that is not UTF-8 in rows {batch.numbers[0]} to {batch.numbers[-1]}: "
            f"{error.object[max(error.start - 40, 0) : error.end + 40]!r}. Write the list again with that corrected."
        ) from error
    several = split_cells(urls) if on_split else {}
    for index in [index for index, found in several.items() if len(found) < 2]:
        urls[index] = next(iter(several.pop(index)), None)
    if None in urls:
        problems = string_array(
            [
                None if url else f"{reader.unit} {number} {batch.problems.get(index, 'has no URL')}"
                for index, (url, number) in enumerate(zip(urls, batch.numbers, strict=True))
            ]
        )
    else:
        problems = pa.nulls(len(urls), pa.string())
    table = pa.Table.from_arrays([*arrays, string_array(urls), problems], schema=schema)
    if on_split and several:
        on_split()
    if several or batch.kept:
        found = enumerate(zip(urls, batch.kept or [True] * len(urls), strict=True))
        yield from _row_for_each(table, [several.get(index, (url,)) if kept else () for index, (url, kept) in found])
    else:
        yield table


def _class_name(cell: str | None) -> str | None:
    """It fits on a line of classes.txt. pandas writes 3 as 3.0 once its column has a gap."""
    name = " ".join((cell or "").split())
    return name[:-2] if _WHOLE_FLOAT.fullmatch(name) else name or None


def _row_for_each(table: pa.Table, urls: Sequence[Sequence[str | None]]) -> Iterator[pa.Table]:
    """Repeat each row for each of its URLs, a bounded number at a time, since one cell may hold thousands."""
    pairs = [(index, url) for index, found in enumerate(urls) for url in found]
    position = table.schema.get_field_index(URL)
    others = table.remove_column(position)
    size = rows_per_batch(others.nbytes / len(table))
    for start in range(0, len(pairs), size):
        indexes, cells = zip(*pairs[start : start + size], strict=True)
        yield take_rows(others, indexes).add_column(position, URL, string_array(cells))


def take_rows(table: pa.Table, indexes: Sequence[int]) -> pa.Table:
    try:
        return table.take(pa.array(indexes, pa.int64()))
    except pa.ArrowNotImplementedError:  # For string views, which polars gives.
        return _join([table.slice(0, 0), *(table.slice(index, 1) for index in indexes)])


def masked(tables: Iterable[pa.Table], mask: pa.ChunkedArray) -> Iterator[pa.Table]:
    """The rows for which the mask is true. They end with the mask."""
    for table in tables if len(mask) else ():
        yield take_rows(table, [index for index, kept in enumerate(mask[: len(table)].to_pylist()) if kept])
        if not len(mask := mask[len(table) :]):
            return


def _typed(column: Any, kind: pa.DataType, name: str, reader: ListReader) -> pa.Array:
    try:
        if isinstance(column, JsonColumn) and kind != pa.string():
            return typed_array(column, kind)
        array = column if isinstance(column, pa.Array) else string_array(texts_of(column))
        return array if array.type == kind else array.cast(kind)
    except (pa.ArrowException, TypeMismatch) as error:
        raise ListError(
            f'The column "{name}" of {reader.label} does not fit {kind}, its type in the other files or rows: '
            f"{str(error) or 'a value is of another kind'}. Give it one type, or leave it out of "
            "--save_additional_columns."
        ) from error


def _hashes(column: Any, errors: str) -> Sequence[str | None]:
    if isinstance(column, pa.Array) and is_binary(column.type):
        return [None if digest is None else _hex(digest) for digest in column.to_pylist()]
    return texts_of(column, errors)


def _hex(digest: bytes) -> str:
    spelled_out = len(digest) >= 32 and not digest.strip(b"0123456789abcdefABCDEF")
    return digest.decode() if spelled_out else digest.hex()


class RowStream:
    """The rows of some tables, taken in any numbers."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        self._tables = filter(len, tables)
        self._rest: pa.Table | None = None
        self.position = 0

    def take(self, rows: int) -> pa.Table | None:
        """Fewer rows only at the end, and None after it."""
        parts = list(self._parts(self.position + rows))
        return _join(parts) if parts else None

    def skip_to(self, position: int) -> None:
        deque(self._parts(position), maxlen=0)

    def _parts(self, end: int) -> Iterator[pa.Table]:
        while self.position < end and (table := self._rest or next(self._tables, None)):
            part = table.slice(0, end - self.position)
            self._rest, self.position = table.slice(len(part)) or None, self.position + len(part)
            yield part


def _join(parts: list[pa.Table]) -> pa.Table:
    """Empty `parts` into one table. It is a copy, since a slice takes its whole parent along to another process."""
    table = pa.concat_tables(parts)
    parts.clear()
    try:
        return pa.Table.from_arrays([pa.concat_arrays(column.chunks) for column in table.columns], schema=table.schema)
    except (pa.ArrowInvalid, pa.ArrowCapacityError):  # More than the 2 GiB that one array holds.
        return table
