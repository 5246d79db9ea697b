"""What every format's reader gives: a file's column names, and its cells in batches.

A file also has columns indirectly: the fields nested in its own, and the values in the names of its folders.
"""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from img2shards.lists.files.locate import PARTITION
from img2shards.lists.readers.arrays import holds_urls, is_list, plain_type, texts_of

BATCH_ROWS = 4096
BATCH_BYTES = 4 << 20
"""A batch ends at whichever comes first, so that wide rows cost no more memory than narrow ones."""
SAMPLE_ROWS = 1000
DEEPEST = 8
"""Levels of nesting that are looked into."""

Wanted = Callable[[int], Sequence[range]]
"""From a number of rows that come next to the positions, among those, of the ones that are needed."""
FieldPath = tuple[str, ...]

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MOST_FIELDS = 1000


def everything(count: int) -> Sequence[range]:
    return [range(count)]


@dataclass(frozen=True)
class RowBatch:
    """Some consecutive rows of a file, by column."""

    columns: Sequence[Any]
    """The columns asked for, each an Arrow array or a list of values. Rows that were passed over have none."""
    numbers: Sequence[int]
    """Where each row is in the file, counted from 1."""
    problems: Mapping[int, str] = field(default_factory=dict)
    """By position in the batch, the end of a sentence: "has 5 fields, expected 2"."""
    kept: Sequence[bool] | None = None
    """Which rows meet --where, if there is one."""


Batches = Generator[RowBatch, None, None]


@dataclass(frozen=True)
class ListReader:
    """One file of a list, with its layout detected."""

    label: str
    traits: Sequence[str]
    """What was detected, the format first."""
    unit: str
    """What `RowBatch.numbers` counts: line, record or row."""
    names: Sequence[str]
    rows: int | None
    """An estimate, but 0 only if the file surely has no row."""
    read: Callable[[Sequence[str], Wanted], Batches]
    """Gives the file's own columns. It may pass over rows that are not wanted, where it can count them unread."""
    schema: pa.Schema | None = None
    """None if the file declares no types."""
    named: bool = True
    """The file itself names its columns."""
    first_records: Sequence[Any] | None = None
    """Of a JSON list."""

    @property
    def is_json(self) -> bool:
        return self.first_records is not None

    @cached_property
    def nested(self) -> dict[str, tuple[FieldPath, pa.DataType | None]]:
        """The fields within columns, by dotted name. A column of the file itself wins over one of the same name."""
        if self.schema is None:
            found = [(path, None) for path in islice(json_fields(self.first_records or ()), _MOST_FIELDS)]
        else:
            found = list(_arrow_fields((), plain_type(pa.struct(list(self.schema)))))
        own = set(map(fold, self.names))
        return {name: (path, kind) for path, kind in found if path[1:] and fold(name := ".".join(path)) not in own}

    @cached_property
    def partitions(self) -> dict[str, str | None]:
        """The values that folders named key=value give to every row."""
        folders = filter(None, map(PARTITION.fullmatch, self.label.split("/")[:-1]))
        values = {unquote(each[1]): None if each[2] == _NULL_PARTITION else unquote(each[2]) for each in folders}
        return {name: value for name, value in values.items() if fold(name) not in map(fold, self.names)}

    @property
    def all_names(self) -> list[str]:
        return [*self.names, *self.nested, *self.partitions]

    def type_of(self, name: str) -> pa.DataType:
        """Text, where the file declares none."""
        if self.schema is None or name in self.partitions:
            return pa.string()
        return self.nested[name][1] if name in self.nested else plain_type(self.schema[self.names.index(name)].type)

    def batches(self, names: Sequence[str], wanted: Wanted = everything) -> Batches:
        """Takes any of `all_names`."""
        tops = {name: self.nested[name][0][0] if name in self.nested else name for name in names}
        stored = list(dict.fromkeys(top for top in tops.values() if top not in self.partitions)) or self.names[:1]

        def column(name: str, batch: RowBatch) -> Any:
            if name in self.partitions:
                return [self.partitions[name]] * len(batch.numbers)
            cells = batch.columns[stored.index(tops[name])]
            return _field(cells, *self.nested[name]) if name in self.nested else cells

        with closing(self.read(stored, wanted)) as stream:
            for batch in (batch for batch in stream if batch.numbers):
                yield replace(batch, columns=[column(name, batch) for name in names if batch.columns])

    @cached_property
    def sample(self) -> dict[str, Sequence[object]]:
        """The first cells of every column that could hold URLs."""
        unique = [name for name in self.all_names if self.names.count(name) < 2][: 2 * _MOST_FIELDS]
        if self.first_records is not None:
            paths = {name: self.nested.get(name, [(name,)])[0] for name in unique}
            return {name: [pick(record, path) for record in self.first_records] for name, path in paths.items()}
        names = [name for name in unique if holds_urls(self.type_of(name))]
        with closing(self.batches(names)) as stream:
            first = next(stream, None) if names else None
        return (
            {n: texts_of(cells[:SAMPLE_ROWS]) for n, cells in zip(names, first.columns, strict=True)} if first else {}
        )


def rows_per_batch(row_bytes: float) -> int:
    return max(1, min(BATCH_ROWS, int(BATCH_BYTES / max(row_bytes, 1))))


def fold(name: str) -> str:
    """A column's name without what people vary: case, stray spaces, the sign between words, a # before a header."""
    return re.sub(r"[\s_-]+", "_", name.lstrip("# ").strip().casefold())


def _arrow_fields(path: FieldPath, kind: pa.DataType) -> Iterator[tuple[FieldPath, pa.DataType]]:
    if is_list(kind):
        yield from ((inner, pa.list_(each)) for inner, each in _arrow_fields(path, kind.value_type))
    for member in kind if pa.types.is_struct(kind) else ():
        yield (*path, member.name), member.type
        yield from _arrow_fields((*path, member.name), member.type)


def json_fields(cells: Iterable[Any], path: FieldPath = ()) -> Iterator[FieldPath]:
    """The fields that some values have, at any depth."""
    members: dict[str, list[Any]] = {}
    for item in (item for cell in cells for item in (cell[:10] if isinstance(cell, list) else [cell])):
        for key, value in item.items() if isinstance(item, dict) and len(path) < DEEPEST else ():
            members.setdefault(key, []).append(value)
    for key, values in members.items():
        yield (*path, key)
        yield from islice(json_fields(values, (*path, key)), _MOST_FIELDS)


def _field(column: Any, path: FieldPath, kind: pa.DataType | None) -> Any:
    keys = path[1:]
    if isinstance(column, list):
        return [pick(cell, keys) for cell in column]
    while keys and pa.types.is_struct(column.type):
        # Unlike field(), flatten() makes a value null where its parent is.
        column, keys = column.flatten()[column.type.get_field_index(keys[0])], keys[1:]
    return pa.array([pick(cell, keys) for cell in column.to_pylist()], kind) if keys else column


def pick(value: Any, keys: FieldPath) -> Any:
    """Within a list of objects, a field is the list of its values."""
    if keys and isinstance(value, list):
        return [pick(item, keys) for item in value]
    return (pick(value.get(keys[0]), keys[1:]) if isinstance(value, dict) else None) if keys else value
