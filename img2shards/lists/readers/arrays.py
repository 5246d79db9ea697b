"""Pass between Python strings and Arrow arrays."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, cast

import pyarrow as pa

from img2shards.lists.readers.json.values import JsonColumn, as_text, encodable


def string_array(cells: Sequence[str | None]) -> pa.Array:
    """Built from buffers, since pa.array imports pandas wherever it is installed, which takes up to seconds."""
    validity = None
    texts = cast(Sequence[str], cells)
    if None in cells:
        bits = "".join(["0" if cell is None else "1" for cell in reversed(cells)])
        validity = pa.py_buffer(int(bits, 2).to_bytes((len(cells) + 7) // 8, "little"))
        texts = [cell or "" for cell in cells]
    joined = "".join(texts)
    if joined.isascii():
        data, lengths = joined.encode(), map(len, texts)
    else:
        try:
            encoded = list(map(str.encode, texts))
        except UnicodeEncodeError:  # Looking for it first would slow every list.
            encoded = [encodable(text).encode() for text in texts]
        data, lengths = b"".join(encoded), map(len, encoded)
    offsets = array("i", accumulate(lengths, initial=0))
    return pa.Array.from_buffers(pa.string(), len(cells), [validity, pa.py_buffer(offsets), pa.py_buffer(data)])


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


def holds_text(kind: pa.DataType) -> bool:
    """Older parquet writers store text as binary."""
    return is_string(kind) or is_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def holds_urls(kind: pa.DataType) -> bool:
    """Whether a column of this type can: it is text, or lists of text."""
    return holds_urls(kind.value_type) if is_list(kind) else holds_text(kind)


def texts_of(column: Any, errors: str = "strict") -> Sequence[str | None]:
    """The cells of a batch's column, of any type, as text. `errors` is for bytes that are not UTF-8."""
    if isinstance(column, JsonColumn):
        return column if set(map(type, column)) <= {str, type(None)} else list(map(as_text, column))
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        return cast(Sequence[str | None], column)
    if is_string(column.type) and errors == "strict":
        return cast(list[str | None], column.to_pylist())
    if holds_text(column.type):
        # A view needs no import of pyarrow.compute, as a cast does.
        viewable = isinstance(column, pa.Array) and column.type == pa.string()
        cells = (column.view(pa.binary()) if viewable else column.cast(pa.large_binary())).to_pylist()
        return [None if cell is None else cell.decode(errors=errors) for cell in cells]
    # A column of nothing but missing values comes out of pandas as NaN.
    plain = (list, dict, bool, type(None))
    cells = column.to_pylist()
    return [as_text(cell) if isinstance(cell, plain) else None if cell != cell else str(cell) for cell in cells]


def text_array(column: Any, errors: str) -> pa.Array:
    """The same as an Arrow array. Sound Arrow strings pass without becoming Python objects."""
    if isinstance(column, pa.Array) and is_string(column.type):
        with suppress(pa.ArrowInvalid):  # Parquet readers do not check that strings are UTF-8.
            column.validate(full=True)
            return column if column.type == pa.string() else column.cast(pa.string())
    return string_array(texts_of(column, errors))


def first_texts(column: Any) -> Sequence[str | None]:
    """For detection, which must not fail on a column that the job never uses."""
    return texts_of(column.slice(0, 1000), "replace")
