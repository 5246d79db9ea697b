"""Read the table that --keep, --drop or --join names: parquet, Arrow, CSV, or a NumPy array of ids."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa

from img2shards.dataset.schema import without_views
from img2shards.errors import ListError, OptionError
from img2shards.lists.files.locate import locate
from img2shards.lists.files.source import ByteSource
from img2shards.lists.files.text import LINE_LIMIT, TextFile
from img2shards.lists.readers.arrays import plain_type
from img2shards.lists.readers.arrow import FILE_SIGNATURE, STREAM_SIGNATURE, read_arrow
from img2shards.lists.readers.parquet import read_parquet
from img2shards.lists.readers.reader import BATCH_ROWS, ListReader

_UID = np.dtype("u8,u8")
"""How DataComp saves a uid: its first and its last 16 hex digits, as two numbers."""


@dataclass(frozen=True)
class TableFile:
    """One file of a table. It can be read once."""

    label: str
    schema: pa.Schema
    read: Callable[[Sequence[str]], Iterator[pa.Table]]
    """From the names of some columns to their rows."""
    typed: bool = True


def files_at(location: str, storage_options: Mapping[str, Any] | None) -> list[ByteSource]:
    return list(itertools.chain.from_iterable(locate(location, None, storage_options, None)))


@contextmanager
def file_errors(flag: str) -> Iterator[None]:
    """Word the errors in reading a file for this flag."""
    try:
        yield
    except ListError as error:
        # The remedies are for --url_list, and name flags that reshard does not have.
        cause = re.split(r"\. (?=[A-Z])", str(error))[0].rstrip(".")
        text = "" if flag == "join" else ", a .npy file of ids, or text with one key, URL or hash a line"
        raise OptionError(f"{cause}. --{flag} takes parquet, CSV with a header{text}.") from error


def open_file(source: ByteSource, array_name: str) -> TableFile | TextFile:
    """Text is left as it is, since it may be no table. `array_name` names the one column of a NumPy array."""
    start = source.start()
    if start.startswith(b"PAR1"):
        return _columnar(read_parquet(source))
    if start.startswith((FILE_SIGNATURE, STREAM_SIGNATURE)):
        return _columnar(read_arrow(source))
    return _array(source, array_name) if start.startswith(np.lib.format.MAGIC_PREFIX) else TextFile(source)


def _columnar(reader: ListReader) -> TableFile:
    schema = without_views(pa.schema([(field.name, plain_type(field.type)) for field in reader.schema or ()]))

    def read(names: Sequence[str]) -> Iterator[pa.Table]:
        wanted = pa.schema(map(schema.field, names))
        return (pa.Table.from_arrays(batch.columns, schema=wanted) for batch in reader.batches(names))

    return TableFile(reader.label, schema, read)


def _array_header(stream: IO[bytes], label: str) -> tuple[int, Any]:
    try:
        old = np.lib.format.read_magic(stream) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)
    except ValueError as error:
        raise ListError(f"{label} is a damaged .npy file.") from error
    if len(shape) != 1 or not (dtype == _UID or dtype.kind in "USiu"):
        raise ListError(f"{label} holds {dtype} in the shape {shape}, and not one row of uids, texts or whole numbers.")
    return shape[0], dtype


def _array(source: ByteSource, name: str) -> TableFile:
    def read(names: Sequence[str]) -> Iterator[pa.Table]:
        source.start_last_pass()
        with source.open() as stream:
            count, dtype = _array_header(stream, source.label)
            for start in range(0, count, BATCH_ROWS):
                data = stream.read(size := min(BATCH_ROWS, count - start) * dtype.itemsize)
                if len(data) != size:
                    raise ListError(f"{source.label} is cut short.")
                values = np.frombuffer(data, dtype)
                if dtype == _UID:
                    values = np.frombuffer(values.astype(">u8,>u8").tobytes().hex().encode(), "S32")
                yield pa.table({name: pa.array(values).cast(pa.string())})

    return TableFile(source.label, pa.schema([(name, pa.string())]), read)


def first_line(text: TextFile) -> tuple[int, str]:
    """The position and the text of the first line that is not blank, a comment, or Excel's hint of a separator."""
    filled = (pair for pair in enumerate(text.sample) if not re.match(r'#|"?sep=|[\s,;]*$', pair[1]))
    return next(filled, (0, ""))


def read_csv(text: TextFile) -> TableFile:
    """The first line names the columns. Every cell is text, or null where it is empty."""
    skipped, header = first_line(text)
    separator = max(",\t;|", key=header.count)
    names = [name.strip() for name in next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])]
    width = max((position + 1 for position, name in enumerate(names) if name), default=0)
    csv.field_size_limit(max(csv.field_size_limit(), LINE_LIMIT))

    def rows() -> Iterator[list[str]]:
        text.source.start_last_pass()
        everything = itertools.chain.from_iterable(text.lines())
        lines = (f"{line}\n" for line in itertools.islice(everything, skipped + 1, None))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row in (row for row in reader if "".join(row).strip()):
                if len(row) < width or "".join(row[len(names) :]).strip():
                    raise csv.Error(f"it has {len(row)} fields, and the header {width}")
                yield row
        except csv.Error as error:
            raise ListError(f"Line {skipped + 1 + reader.line_num} of {text.label} is not CSV: {error}.") from error

    def read(wanted: Sequence[str]) -> Iterator[pa.Table]:
        remaining, places = rows(), {name: names.index(name) for name in wanted}
        while batch := list(itertools.islice(remaining, BATCH_ROWS)):
            yield pa.table({name: pa.array([row[at] or None for row in batch], "str") for name, at in places.items()})

    return TableFile(text.label, pa.schema([(name, pa.string()) for name in names if name]), read, typed=False)
