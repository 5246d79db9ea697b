"""Turn a reader's batches into tables of the job's schema and of an exact size."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.columns import ChosenColumns
from img2shards.lists.files.text import CELL_LIMIT, TOO_LONG_PROBLEM
from img2shards.lists.inference import TypeMismatch, typed_array
from img2shards.lists.readers.arrays import is_binary, string_array, text_array, texts_of
from img2shards.lists.readers.reader import ListReader, RowBatch, rows_per_batch
from img2shards.lists.urls import is_url, split_cells
from img2shards.records import URL

SHARD_LIMIT = 500_000_000
"""Bytes in the rows of one shard, which are held in memory several times over on their way to a worker."""
_WHOLE_FLOAT = re.compile(r"-?[0-9]+\.0")


def to_table(
    batch: RowBatch, reader: ListReader, chosen: ChosenColumns, extras: Sequence[str], schema: pa.Schema
) -> pa.Table:
    """`batch` holds the columns of `chosen.names`, and `extras` is this file's name for each extra column."""
    columns = dict(zip(chosen.names, batch.columns, strict=True))
    arrays = [_typed(columns[name], own.type, name, reader) for name, own in zip(extras, schema, strict=False)]
    for name, convert in ((chosen.caption, text_array), (chosen.label, _class_names), (chosen.hash, _hashes)):
        arrays += [convert(columns[name])] if name else []
    arrays.append(text_array(columns[chosen.url]))
    for name, array in zip(schema.names, arrays, strict=False):
        for index in range(len(array)) if array.get_total_buffer_size() > CELL_LIMIT < array.nbytes else ():
            if array.slice(index, 1).nbytes > CELL_LIMIT:
                raise ListError(
                    f'In {reader.unit} {batch.numbers[index]} of {reader.label}, "{name}" {TOO_LONG_PROBLEM}, the '
                    "limit. Shorten it, or leave that row or column out."
                )
    return pa.Table.from_arrays([*arrays, pa.nulls(len(batch.numbers), pa.string())], schema=schema)


def row_for_each_url(
    table: pa.Table,
    batch: RowBatch,
    unit: str,
    on_split: Callable[[], None] | None,
    place: Callable[[str], str] | None,
) -> Iterator[pa.Table]:
    """Unless `on_split` is None, each URL in a cell becomes a row. `place` gives a local path its folder."""
    cells = texts_of(table[URL].chunk(0))
    urls = [(cell and cell.strip()) or None for cell in cells]
    held = split_cells(urls) if on_split else {}
    if not (held or batch.kept or place or None in urls or urls != cells):
        yield table
        return
    if on_split and any(len(found) > 1 for found in held.values()):
        on_split()
    rows = [
        (index, place(url) if url and place and not is_url(url) else url)
        for index, kept in enumerate(batch.kept or [True] * len(urls))
        for url in (held.get(index, [urls[index]]) or [None] if kept else ())
    ]
    # A bounded number at a time, since one cell may hold thousands.
    size = rows_per_batch(table.nbytes / len(table))
    for part in (rows[start : start + size] for start in range(0, len(rows), size)):
        indexes, found = zip(*part, strict=True)
        problems = [
            None if url else f"{unit} {batch.numbers[index]} {batch.problems.get(index, 'has no URL')}"
            for index, url in part
        ]
        others = take_rows(table.select(range(table.num_columns - 2)), indexes)
        yield pa.Table.from_arrays([*others.columns, string_array(found), string_array(problems)], schema=table.schema)


def beside_list(list_folder: str, working_folder: str, path: str) -> str:
    """A relative path counts from the list's folder if it is not found from the working one."""
    there = os.path.join(list_folder, path)
    return there if not os.path.exists(os.path.join(working_folder, path)) and os.path.exists(there) else path


def take_rows(table: pa.Table, indexes: Sequence[int]) -> pa.Table:
    """Taking a run of rows needs no import of pyarrow.compute, which is slow."""
    if not table.num_columns or not indexes or list(indexes) == list(range(indexes[0], indexes[0] + len(indexes))):
        return table.slice(indexes[0] if indexes else 0, len(indexes))
    try:
        return table.take(pa.array(indexes, pa.int64()))
    except pa.ArrowNotImplementedError:  # For string views, which polars gives.
        return _join([table.slice(index, 1) for index in indexes])


def masked(tables: Iterable[pa.Table], mask: pa.ChunkedArray) -> Iterator[pa.Table]:
    """The rows for which the mask is true. They end with the mask."""
    for table in tables if len(mask) else ():
        yield take_rows(table, [index for index, kept in enumerate(mask[: len(table)].to_pylist()) if kept])
        if not len(mask := mask[len(table) :]):
            return


def _typed(column: Any, kind: pa.DataType, name: str, reader: ListReader) -> pa.Array:
    try:
        if reader.is_json and kind != pa.string():
            return typed_array(column, kind)
        array = column if isinstance(column, pa.Array) and kind != pa.string() else text_array(column)
        return array if array.type == kind else array.cast(kind)
    except (pa.ArrowException, TypeMismatch) as error:
        raise ListError(
            f'The column "{name}" of {reader.label} does not fit {kind}, its type in the other files or rows: '
            f"{str(error) or 'a value is of another kind'}. Give it one type, or leave it out of "
            "--save_additional_columns."
        ) from error


def _class_names(column: Any) -> pa.Array:
    """Each fits on a line of classes.txt. pandas writes 3 as 3.0 once its column has a gap."""
    names = (" ".join((cell or "").split()) for cell in texts_of(column))
    return string_array([name[:-2] if _WHOLE_FLOAT.fullmatch(name) else name or None for name in names])


def _hashes(column: Any) -> pa.Array:
    """Bytes are the hash itself, unless they spell it in hex."""
    if not (isinstance(column, pa.Array) and is_binary(column.type)):
        return text_array(column)
    spelled = re.compile(rb"[0-9a-fA-F]{32,}").fullmatch
    return string_array([None if b is None else b.decode() if spelled(b) else b.hex() for b in column.to_pylist()])


class RowStream:
    """The rows of some tables, taken in any numbers. Rows that take more than `most_bytes` together are refused."""

    def __init__(self, tables: Iterable[pa.Table], most_bytes: int | None = None) -> None:
        self._tables, self._most_bytes = filter(len, tables), most_bytes
        self._rest: pa.Table | None = None
        self.position = 0

    def take(self, rows: int) -> pa.Table | None:
        """Fewer rows only at the end, and None after it."""
        parts, size, start = [], 0, self.position
        for part in self._parts(self.position + rows):
            parts.append(part)
            if self._most_bytes and (size := size + part.nbytes) > self._most_bytes:
                raise ListError(
                    f"{self.position - start:,} rows of the list take more than {self._most_bytes // 10**6} MB, the "
                    "limit for a shard. Save fewer columns, or begin the job again with a lower "
                    "--number_sample_per_shard."
                )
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
