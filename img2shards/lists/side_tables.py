"""Read a table, or a file of lines, that is no list of URLs, such as those of reshard's --keep and --join."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from img2shards.errors import ListError
from img2shards.lists.files.locate import locate, no_list_in
from img2shards.lists.files.source import ByteSource
from img2shards.lists.files.text import TextFile
from img2shards.lists.inference import infer_types, spelled_value, typed_array
from img2shards.lists.readers.arrays import string_array, texts_of
from img2shards.lists.readers.detect import binary_format, open_reader
from img2shards.options.lists import ListOptions
from img2shards.options.side_files import values
from img2shards.storage.remote import redact


@dataclass(frozen=True)
class TableFile:
    """One file of a table."""

    label: str
    schema: pa.Schema
    read: Callable[[Sequence[str]], Iterator[pa.Table]]
    """From the names of some columns to their rows. A malformed row raises ListError."""
    typed: bool = True
    """Otherwise every cell is text, or null where it is empty."""


def files_at(location: str, storage_options: Mapping[str, Any] | None) -> list[ByteSource]:
    """The files at a path, a glob or a URL, or standard input for "-"."""
    if not (sources := locate(location, None, storage_options, lambda name: False)):
        raise no_list_in(redact(location))
    return sources


def read_lines(source: ByteSource, headers: Collection[str] = ()) -> Iterator[tuple[int, str]]:
    """Each line's value with its number, without quotes, comments, or a first value that is among `headers`."""
    source.make_seekable()
    return values(itertools.chain.from_iterable(TextFile(source).lines()), headers)


def read_table(source: ByteSource, is_header: Callable[[list[str]], bool] = bool) -> TableFile | None:
    """None for text whose first line, given as its filled cells, is no header."""
    source.make_seekable()
    anchor = None
    if not binary_format(source.start()):
        line = next((line for _, line in read_lines(source) if not line.startswith("sep=")), "")
        if not is_header(cells := [name for cell in re.split(r"[,;\t|]", line) if (name := cell.strip(' "'))]):
            return None
        anchor = None if line.startswith(("{", "[")) else cells[0]
    # The reader knows a header by the name that it is given for the URLs.
    reader = open_reader(source, ListOptions(url_col=anchor))
    named = (name for number, name in enumerate(reader.names, 1) if reader.schema or name != f"column_{number}")
    schema = pa.schema((name, reader.type_of(name)) for name in named)

    def read(names: Sequence[str]) -> Iterator[pa.Table]:
        for batch in reader.batches(names):
            for index, problem in batch.problems.items():
                raise ListError(f"{reader.unit.title()} {batch.numbers[index]} of {reader.label} {problem}.")
            texts = (string_array([cell or None for cell in texts_of(column)]) for column in batch.columns)
            yield pa.table(list(batch.columns if reader.schema else texts), schema=pa.schema(map(schema.field, names)))

    return TableFile(reader.label, schema, read, typed=reader.schema is not None)


def with_types(files: Sequence[TableFile], names: Sequence[str]) -> list[TableFile]:
    """The files with these columns of text as numbers or truth values, where every cell in every file is one."""

    def spelled(rows: pa.Table, name: str) -> list[Any]:
        return list(map(spelled_value, rows[name].to_pylist()))

    def read(file: TableFile, wanted: Sequence[str]) -> Iterator[pa.Table]:
        for rows in file.read(wanted):
            yield pa.table({n: typed_array(spelled(rows, n), kinds[n]) if n in kinds else rows[n] for n in wanted})

    def retyped(file: TableFile) -> TableFile:
        schema = pa.schema((field.name, kinds.get(field.name, field.type)) for field in file.schema)
        return replace(file, schema=schema, read=partial(read, file), typed=True)

    tables = (rows for file in files if names and not file.typed for rows in file.read(names))
    inferred = infer_types(([spelled(rows, name) for name in names] for rows in tables), [pa.null()] * len(names))
    kinds = {name: kind for name, kind in zip(names, inferred, strict=True) if kind != pa.string()}
    return [file if file.typed else retyped(file) for file in files]
