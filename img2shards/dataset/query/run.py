"""The query command: one SELECT, whose rows are returned or streamed into a file."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from img2shards.dataset.query.samples import run_query
from img2shards.dataset.saving import output_file
from img2shards.dataset.schema import reading_set
from img2shards.errors import OptionError
from img2shards.folder.folder import Folder
from img2shards.formats.plain import plain_values
from img2shards.lists import RowStream
from img2shards.options.dataset import QueryOptions

_GROUP_ROWS = 100_000


@dataclass(frozen=True)
class QueryResult:
    """What `query` found."""

    rows: int
    """How many the query gave."""
    table: pa.Table
    """Those rows, up to `max_rows`. It has none if they went to `output`."""
    notes: list[str]
    """A sentence for each step whose columns are null in some shards."""


def cells_of(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Numbers, truth values, text and None. A list or a struct becomes JSON text."""
    values = column.to_pylist() if pa.types.is_decimal(column.type) else plain_values(column)
    return [json.dumps(each, ensure_ascii=False) if isinstance(each, list | dict) else each for each in values]


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, even in quotes, but not after an apostrophe."""
    is_formula = isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@")))
    return f"'{cell}" if is_formula else cell


def _csv_lines(rows: Any) -> bytes:
    text = io.StringIO()
    # All text is quoted, since some spreadsheets split at semicolons.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue().encode()


def _write_csv(schema: pa.Schema, batches: Iterator[pa.RecordBatch], file: BinaryIO) -> None:
    file.write(_csv_lines([schema.names]))
    for batch in batches:
        file.write(_csv_lines(zip(*map(cells_of, batch.columns), strict=True)))


def _write_parquet(schema: pa.Schema, batches: Iterator[pa.RecordBatch], file: BinaryIO) -> None:
    if len(set(schema.names)) < len(schema.names):
        raise OptionError("The query gives two columns of one name, which parquet readers refuse. Rename one with AS.")
    stream = RowStream(pa.table(batch) for batch in batches)
    with pq.ParquetWriter(file, schema) as writer:
        while rows := stream.take(_GROUP_ROWS):
            writer.write_table(rows)


def answer(folder: Folder, sql: str, options: QueryOptions) -> QueryResult:
    rows, kept = 0, list[pa.RecordBatch]()
    remedy = None if options.allow_partial else "pass --allow_partial to query the finished shards"
    with reading_set(folder, remedy=remedy) as manifests, run_query(folder, manifests, sql) as (schema, result):

        def batches() -> Iterator[pa.RecordBatch]:
            nonlocal rows
            for batch in result:
                rows += len(batch)
                yield batch

        if options.output is None:
            kept = [each for each in batches() if options.max_rows is None or rows - len(each) < options.max_rows]
        else:
            with output_file(options.output, folder.options) as file:
                (_write_parquet if options.output.lower().endswith(".parquet") else _write_csv)(schema, batches(), file)
    gaps = [gap for each in manifests.values() for gap in each.sidecars.gaps()]
    return QueryResult(rows, pa.Table.from_batches(kept, schema).slice(0, options.max_rows), gaps)
