"""Pass between Python values and Arrow arrays, so that any cell can be kept as text with nothing lost."""

import json
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, cast

import pyarrow as pa


class FloatText(str):
    """A number as JSON spells it. As a caption, a float would round 0.1234567890123456789 and respell 1e5."""


def encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, as a caption cut within an emoji has; UTF-8 cannot."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def string_array(cells: Sequence[str | None]) -> pa.Array:
    """Built from buffers, since pa.array imports pandas wherever it is installed, which takes up to seconds."""
    validity, texts = None, cast(Sequence[str], cells)
    if None in cells:
        bits = "".join(["0" if cell is None else "1" for cell in reversed(cells)])
        validity = pa.py_buffer(int(bits, 2).to_bytes((len(cells) + 7) // 8, "little"))
        texts = [cell or "" for cell in cells]
    try:
        encoded = list(map(str.encode, texts))
    except UnicodeEncodeError:  # Looking for it first would slow every list.
        encoded = [encodable(text).encode() for text in texts]
    offsets = pa.py_buffer(array("i", accumulate(map(len, encoded), initial=0)))
    return pa.Array.from_buffers(pa.string(), len(cells), [validity, offsets, pa.py_buffer(b"".join(encoded))])


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type with dictionaries decoded, at any depth, since their codes differ from file to file."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(plain_type(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        make = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return make(kind.value_field.with_type(plain_type(kind.value_type)))
    return kind


def is_string(kind: pa.DataType) -> bool:
    return plain_type(kind) in (pa.string(), pa.large_string(), pa.string_view())


def is_binary(kind: pa.DataType) -> bool:
    kind = plain_type(kind)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def holds_urls(kind: pa.DataType) -> bool:
    """Whether a column of this type can: it is text, or lists of text. Older parquet writers store text as binary."""
    return holds_urls(kind.value_type) if is_list(kind) else is_string(kind) or is_binary(kind)


def texts_of(column: Any) -> Sequence[str | None]:
    """The cells of a column, of any type, as text. A byte that is not UTF-8 becomes U+FFFD."""
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        if set(map(type, column)) <= {str, type(None)}:
            return cast(Sequence[str | None], column)
        return [cell if isinstance(cell, str | None) else _json_text(cell) for cell in column]
    if is_string(column.type):
        with suppress(UnicodeDecodeError):
            return cast(list[str | None], column.to_pylist())
    if is_string(column.type) or is_binary(column.type):
        cells = column.cast(pa.large_binary()).to_pylist()
        return [None if cell is None else cell.decode(errors="replace") for cell in cells]
    # A column of nothing but missing values comes out of pandas as NaN.
    plain = (list, dict, bool, type(None))
    return texts_of([c if isinstance(c, plain) else None if c != c else str(c) for c in column.to_pylist()])


def _json_text(value: object) -> str:
    if isinstance(value, FloatText) or type(value) is int:
        return str(value)
    if isinstance(value, list):
        return "[" + ", ".join(map(_json_text, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json_text(key)}: {_json_text(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False, default=str)


def text_array(column: Any) -> pa.Array:
    """The same as an Arrow array. Sound Arrow strings pass without becoming Python objects."""
    if isinstance(column, pa.Array) and is_string(column.type):
        with suppress(pa.ArrowInvalid):  # Parquet readers do not check that strings are UTF-8.
            column.validate(full=True)
            return column if column.type == pa.string() else column.cast(pa.string())
    return string_array(texts_of(column))
