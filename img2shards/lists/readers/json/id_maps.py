"""Recognise a JSON object that maps ids to URLs or to records, and turn its members into records."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from img2shards.lists.readers.reader import fold
from img2shards.lists.urls import holds_address, is_address

TELLING_MEMBERS = 20
"""So many members that are all alike are no record's fields, whatever their keys."""

_COLUMN_NAME = re.compile(r"(?:[a-z]*_)*(?:[a-z]*ur[li]|link|href|src|path|file|image|img|photo)s?(?:_[a-z]+)*")


def is_id_map(members: Mapping[str, Any], asked: Sequence[str]) -> bool:
    """From an object's first members. Otherwise it is a record, a set of columns, or a wrapper around the rows."""
    values = [value for value in members.values() if value is not None]
    rows = sum(_is_row(value, alone=len(members) == 1) for value in values)
    kinds = {dict if isinstance(value, dict) else list if _has_objects(value) else str for value in values}
    if kinds not in ({dict}, {str}) or rows <= len(values) / 2:
        return False
    if kinds == {dict} and len(values) > 1 and len(set().union(*values)) == sum(map(len, values)):
        return False  # Records have keys in common.
    names = set(map(fold, asked))
    return rows >= TELLING_MEMBERS or not any(key in names or _COLUMN_NAME.fullmatch(key) for key in map(fold, members))


def _has_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value[:10])


def _is_row(value: Any, *, alone: bool) -> bool:
    if not isinstance(value, dict):
        return is_address(value) if alone else holds_address(value)
    if any(key.isdigit() for key in value) or (alone and is_id_map(value, ())):
        return False
    # An object of nothing but arrays is a set of columns.
    described = not alone and any(isinstance(cell, str | int) for cell in value.values())
    inner = [each for cell in value.values() if isinstance(cell, dict) for each in cell.values()]
    return any(map(is_address, value.values())) or (described and any(map(holds_address, [*value.values(), *inner])))


def id_column(first: Sequence[Any]) -> str:
    taken = any(fold(key) == "id" for value in first if isinstance(value, dict) for key in value)
    return "map_key" if taken else "id"


def as_record(key: str, value: Any, id_name: str, url_name: str) -> dict[str, Any]:
    return {id_name: key, **value} if isinstance(value, dict) else {id_name: key, url_name: value}
