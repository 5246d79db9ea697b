"""Add the columns that a file has only indirectly: fields nested in its columns, and values in its folders' names."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from img2shards.lists.files.names import PARTITION
from img2shards.lists.readers.arrays import first_texts, holds_urls, is_list, plain_type
from img2shards.lists.readers.json.values import JsonColumn
from img2shards.lists.readers.reader import ListReader, RowBatch, fold

FieldPath = tuple[str, ...]

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_DEEPEST, _MOST_FIELDS = 8, 1000


def with_derived_columns(reader: ListReader) -> ListReader:
    """A column of the file itself wins over a derived one of the same name."""
    own = set(map(fold, reader.names))
    types = _nested_types(reader)
    paths = {name: path for path in types if fold(name := ".".join(path)) not in own}
    folders = filter(None, map(PARTITION.fullmatch, reader.label.split("/")[:-1]))
    partitions = {
        name: None if match[2] == _NULL_PARTITION else unquote(match[2])
        for match in folders
        if fold(name := unquote(match[1])) not in own
    }
    schema = reader.schema
    if schema is not None:
        added = [(name, types[path]) for name, path in paths.items()] + [(name, pa.string()) for name in partitions]
        schema = pa.schema([*schema, *added])

    def stored(names: Sequence[str]) -> list[str]:
        tops = [paths[name][0] if name in paths else name for name in names if name not in partitions]
        return list(dict.fromkeys(tops or reader.names[:1]))

    def column(name: str, cells: Mapping[str, Any], rows: int) -> Any:
        if name in partitions:
            return JsonColumn([partitions[name]] * rows)
        return _field(cells[paths[name][0]], paths[name][1:], types[paths[name]]) if name in paths else cells[name]

    def batches(names: Sequence[str]) -> Generator[RowBatch, None, None]:
        with closing(reader.batches(tops := stored(names))) as stream:
            for batch in stream:
                cells = dict(zip(tops, batch.columns, strict=True))
                yield replace(batch, columns=[column(name, cells, len(batch.numbers)) for name in names])

    def deep_sample() -> Mapping[str, Sequence[object]]:
        if schema is None:
            first = reader.sample()
            return {name: _field(JsonColumn(first[path[0]]), path[1:], None) for name, path in paths.items()}
        names = [each.name for each in schema if holds_urls(each.type) and (each.name in paths or is_list(each.type))]
        with closing(batches(names)) as stream:
            return dict(zip(names, map(first_texts, next(stream).columns), strict=True)) if names else {}

    return replace(
        reader,
        batches=batches,
        check=lambda names: reader.check(stored(names)),
        schema=schema,
        nested=list(paths),
        partitions=list(partitions),
        deep_sample=deep_sample,
    )


def _nested_types(reader: ListReader) -> dict[FieldPath, pa.DataType | None]:
    """A JSON list's fields are those of its first records, and have no declared type."""
    if reader.schema is not None:
        return dict(each for field in reader.schema for each in _arrow_fields((field.name,), plain_type(field.type)))
    columns = reader.sample().items() if reader.is_json else ()
    return dict.fromkeys(path for name, cells in columns for path in islice(_json_fields((name,), cells), _MOST_FIELDS))


def _arrow_fields(path: FieldPath, kind: pa.DataType) -> Iterator[tuple[FieldPath, pa.DataType]]:
    if is_list(kind):
        yield from ((inner, pa.list_(each)) for inner, each in _arrow_fields(path, kind.value_type))
    elif pa.types.is_struct(kind):
        for field in kind:
            yield (*path, field.name), field.type
            yield from _arrow_fields((*path, field.name), field.type)


def _json_fields(path: FieldPath, cells: Iterable[Any]) -> Iterator[FieldPath]:
    members: dict[str, list[Any]] = {}
    for cell in cells:
        for item in cell[:10] if isinstance(cell, list) else [cell]:
            for key, value in item.items() if isinstance(item, dict) and len(path) < _DEEPEST else ():
                members.setdefault(key, []).append(value)
    for key, values in members.items():
        yield (*path, key)
        yield from _json_fields((*path, key), values)


def _field(column: Any, keys: FieldPath, kind: pa.DataType | None) -> Any:
    """Within a list of objects, a field is the list of its values."""
    if isinstance(column, JsonColumn):
        return JsonColumn(_pick(cell, keys) for cell in column)
    while keys and pa.types.is_struct(column.type):
        # Unlike field(), flatten() makes a value null where its parent is.
        column, keys = column.flatten()[column.type.get_field_index(keys[0])], keys[1:]
    return pa.array([_pick(cell, keys) for cell in column.to_pylist()], kind) if keys else column


def _pick(value: Any, keys: FieldPath) -> Any:
    if not keys:
        return value
    if isinstance(value, list):
        return [_pick(item, keys) for item in value]
    return _pick(value.get(keys[0]), keys[1:]) if isinstance(value, dict) else None
