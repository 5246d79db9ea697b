"""Give each column the one type that holds its values in all of a list's files. A column of mixed values is text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.columns import find
from img2shards.lists.readers.arrays import FloatText, encodable
from img2shards.lists.readers.reader import DEEPEST, ListReader

_MOST_KEYS = 200
"""An object with more is a mapping, whose keys are data."""
_LONG = pa.uint64()
"""Stands for whole numbers that a double would round, until the type is settled."""
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), FloatText: pa.float64(), str: pa.string()}
_WIDER = {frozenset({pa.int64(), wider}): wider for wider in (_LONG, pa.float64())}

_WORDS = dict.fromkeys(("", "nan", "na", "n/a", "#n/a", "null", "none")) | {"true": True, "false": False}
_NUMBER = re.compile(
    r"([-+]?(?:0|[1-9][0-9]{0,17}))|[-+]?(((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?|inf(inity)?)"
)
"""With leading zeros, or more digits than 64 bits hold, it is an id."""


class TypeMismatch(Exception):
    """No Arrow type holds a column's values, or a value does not fit the type of its column."""


def spelled_value(cell: str | None) -> Any:
    """The number, truth value or null that a cell of text spells, or else the cell."""
    text = (cell or "").strip().lower()
    if number := _NUMBER.fullmatch(text):
        return int(text) if number[1] else float(text)
    return _WORDS.get(text, cell)


def _widen(kind: pa.DataType, values: Sequence[Any], depth: int = 0) -> pa.DataType:
    """The type that also holds these values."""
    values = [value for value in values if value is not None]
    found, unknown = set(map(type, values)), pa.types.is_null(kind)
    if not values:
        return kind
    if found == {list} and depth < DEEPEST and (unknown or pa.types.is_list(kind)):
        items = [item for value in values for item in value]
        return pa.list_(_widen(kind if unknown else kind.value_type, items, depth + 1))
    if found == {dict} and depth < DEEPEST and (unknown or pa.types.is_struct(kind)):
        known = {} if unknown else {field.name: field.type for field in kind}
        members = known | {key: known.get(key, pa.null()) for value in values for key in value}
        if len(members) <= _MOST_KEYS and all(encodable(key) == key for key in members):
            return pa.struct({k: _widen(each, [v.get(k) for v in values], depth + 1) for k, each in members.items()})
    kinds = {_SCALARS.get(each) for each in found} | (set() if unknown else {kind})
    if int in found and (largest := max(max(each, ~each) for each in values if type(each) is int)) > 2**53:
        kinds.add(_LONG if largest < 2**63 else None)
    if (wider := kinds.pop() if len(kinds) == 1 else _WIDER.get(frozenset(kinds))) is None:
        raise TypeMismatch
    return wider


def _settled(kind: pa.DataType) -> pa.DataType:
    """The type as it can be stored."""
    if pa.types.is_list(kind):
        return pa.list_(_settled(kind.value_type))
    if pa.types.is_struct(kind):
        if not kind.num_fields:
            raise TypeMismatch
        return pa.struct({field.name: _settled(field.type) for field in kind})
    return {pa.null(): pa.string(), _LONG: pa.int64()}.get(kind, kind)


def _or_text(change: Any, *arguments: Any) -> pa.DataType:
    try:
        return change(*arguments)
    except TypeMismatch:
        return pa.string()


def infer_types(batches: Iterable[Sequence[Sequence[Any]]], start: Sequence[pa.DataType]) -> list[pa.DataType]:
    """Widen each column's type from `start`, which may be null, until it holds every value in the batches."""
    kinds = list(start)
    for columns in batches:
        kinds = [_or_text(_widen, kind, column) for kind, column in zip(kinds, columns, strict=True)]
        # A text column takes any value, so the rest cannot change it.
        if set(kinds) == {pa.string()}:
            break
    return [_or_text(_settled, kind) for kind in kinds]


def typed_array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Raises TypeMismatch where Arrow would round a value, or drop a key, without a word."""
    if _settled(_widen(kind, values)) != kind:
        raise TypeMismatch
    return pa.array(_plain(values), kind)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(float if set(map(type, value)) == {FloatText} else _plain, value))
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    return float(value) if isinstance(value, FloatText) else encodable(value) if isinstance(value, str) else value


def declared_type(readers: Sequence[ListReader], column: str, flag: str = "save_additional_columns") -> pa.DataType:
    """The widest of the types that the files declare."""
    merged = pa.null()
    for reader in readers:
        kind = reader.type_of(find(reader, column, flag))
        try:
            schemas = [pa.schema([(column, each)]) for each in (merged, kind)]
            merged = pa.unify_schemas(schemas, promote_options="permissive")[0].type if merged != kind else kind
        except pa.ArrowException:
            raise ListError(
                f'The column "{column}" is {kind} in {reader.label}, but {merged} in the files before it. '
                f"Give it one type, or leave it out of --{flag}."
            ) from None
    return merged
