"""Give a JSON list's extra columns the Arrow types that hold all their values. A column of mixed values is text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from img2shards.lists.readers.json.values import FloatText, JsonColumn, encodable
from img2shards.lists.readers.reader import ListReader, RowBatch

_MOST_KEYS = 200
"""An object with more is a mapping, whose keys are data."""
_DEEPEST = 8
_EXACT_IN_DOUBLE = range(-(2**53), 2**53 + 1)
_INT64 = range(-(2**63), 2**63)

Shape = str | list["Shape"] | dict[str, "Shape"] | None
"""A scalar's name, a list of the one shape of its items, the shapes of an object's members, or None for nulls alone."""

_MIXED = "mixed"
_SCALARS = {
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "long": pa.int64(),
    "fraction": pa.float64(),
    "string": pa.string(),
}
_WIDER = {frozenset({"integer", "long"}): "long", frozenset({"integer", "fraction"}): "fraction"}


class TypeMismatch(Exception):
    """No Arrow type holds a column's values, or a value does not fit the type of its column."""


def _scalar(value: object) -> str:
    if type(value) is int:
        return "integer" if value in _EXACT_IN_DOUBLE else "long" if value in _INT64 else _MIXED
    if isinstance(value, FloatText | float):
        return "fraction"
    return "boolean" if isinstance(value, bool) else "string" if isinstance(value, str) else _MIXED


def _widen(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The shape that also holds this value."""
    if value is None:
        return shape
    if isinstance(value, list) and isinstance(shape, list | None) and depth < _DEEPEST:
        return [_widen_all(shape[0] if shape else None, value, depth + 1)]
    if isinstance(value, dict) and isinstance(shape, dict | None) and depth < _DEEPEST:
        members = shape or {}
        for key, item in value.items():
            members[key] = _widen(members.get(key), item, depth + 1)
        return members if len(members) <= _MOST_KEYS else _MIXED
    if not isinstance(shape, str | None):
        return _MIXED
    name = _scalar(value)
    return name if shape in (None, name) else _WIDER.get(frozenset({shape, name}), _MIXED)


def _widen_all(shape: Shape, values: Sequence[Any], depth: int = 0) -> Shape:
    # Among floats or strings one stands for all, so an embedding is not walked value by value.
    for value in values[:1] if set(map(type, values)) in ({FloatText}, {str}) else values:
        shape = _widen(shape, value, depth)
    return shape


def _shape_of(kind: pa.DataType) -> Shape:
    if pa.types.is_list(kind):
        return [_shape_of(kind.value_type)]
    if pa.types.is_struct(kind):
        return {field.name: _shape_of(field.type) for field in kind}
    return next((name for name, scalar in _SCALARS.items() if scalar == kind), _MIXED)


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if shape and isinstance(shape, dict) and all(encodable(key) == key for key in shape):
        return pa.struct([(key, _arrow_type(member)) for key, member in shape.items()])
    if isinstance(shape, dict) or shape == _MIXED:
        raise TypeMismatch
    return _SCALARS[shape or "string"]


def _type_or_text(shape: Shape) -> pa.DataType:
    try:
        return _arrow_type(shape)
    except TypeMismatch:
        return pa.string()


def first_rows(batches: Iterable[RowBatch], limit: int | None) -> Iterator[RowBatch]:
    """Of one JSON file. What lies past --limit has no say in the types, so it must not be converted either."""
    for batch in batches:
        if limit is not None and (limit := limit - len(batch.numbers)) <= 0:
            end = len(batch.numbers) + limit
            yield RowBatch([JsonColumn(column[:end]) for column in batch.columns], batch.numbers[:end], batch.problems)
            return
        yield batch


def infer_types(
    files: Iterable[tuple[ListReader, Sequence[str]]], start: Sequence[pa.DataType | None], limit: int | None
) -> list[pa.DataType]:
    """Widen each column's type from `start` until it holds every value. A file comes with its own names for them."""
    shapes = [None if kind is None else _shape_of(kind) for kind in start]
    rows = 0
    for reader, names in files:
        if not reader.is_json:
            return [pa.string()] * len(shapes)
        with closing(reader.batches(names)) as batches:
            for batch in first_rows(batches, limit):
                rows += len(batch.numbers)
                for position, column in enumerate(batch.columns):
                    shapes[position] = _widen_all(shapes[position], column)
                # A text column takes any value, so the rest of the list cannot change it.
                if all(shape in ("string", _MIXED) for shape in shapes):
                    return [pa.string()] * len(shapes)
        if limit and rows >= limit:
            break
    return list(map(_type_or_text, shapes))


def typed_array(column: JsonColumn, kind: pa.DataType) -> pa.Array:
    """Raises TypeMismatch where Arrow would round a value, or drop a key, without a word."""
    if _arrow_type(_widen_all(_shape_of(kind), column)) != kind:
        raise TypeMismatch
    return pa.array(_plain(column), kind)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(float if set(map(type, value)) == {FloatText} else _plain, value))
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    return float(value) if isinstance(value, FloatText) else encodable(value) if isinstance(value, str) else value
