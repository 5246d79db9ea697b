"""Read an .xlsx workbook. openpyxl gives a sheet's cells, and the CSV reader finds its title, header and columns."""

import csv
import io
import shlex
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, time
from itertools import chain, islice
from typing import Any

import openpyxl

from img2shards.errors import ListError
from img2shards.lists.files.archives import UnpackedFile, opened_zip, unpack_limit
from img2shards.lists.files.source import ByteSource, reading, temporary_file
from img2shards.lists.files.text import TextFile
from img2shards.lists.readers.delimited.table import read_delimited
from img2shards.lists.readers.reader import ListReader, ReadRequest
from img2shards.lists.urls import holds_address

_FIRST_ROWS = 1000
"""They decide whether a sheet has URLs, and how wide it is."""


def read_spreadsheet(source: ByteSource, request: ReadRequest) -> ListReader:
    with opened_zip(source), source.open() as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and extensions, which do not matter here.
        try:
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            sheet = _choose_sheet(workbook, source.label, request.options.records_key)
            text = TextFile(_as_csv(sheet, source), "none", "utf-8")
        except ListError:
            raise
        except (LookupError, OSError, SyntaxError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ListError(f"{source.label} is a damaged workbook: {error}. Save it again, or as CSV.") from error
    reader = read_delimited(text, replace(request.options, input_format=None, separator=",", quoting=True), "csv")
    header = [trait for trait in reader.traits if "header" in trait]
    return replace(reader, traits=["xlsx", f'sheet "{sheet.title}"', *header])


def _choose_sheet(workbook: Any, label: str, wanted: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if wanted is not None:
        if wanted not in sheets:
            raise ListError(f'{label} has no sheet "{wanted}". Give --records_key one of: {", ".join(sheets)}.')
        return sheets[wanted]
    titles = [
        title
        for title, sheet in sheets.items()
        if any(holds_address(cell) for row in islice(_rows(sheet), _FIRST_ROWS) for cell in row)
    ]
    if len(titles) > 1:
        raise ListError(
            f"{label} has URLs on several sheets: {', '.join(titles)}. "
            f"Choose one, as in --records_key {shlex.quote(titles[0])}."
        )
    return sheets[titles[0]] if titles else workbook.worksheets[0]


def _rows(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # Some writers declare too small a sheet, and openpyxl would cut it to that.
    rows: Iterator[Sequence[Any]] = sheet.iter_rows(values_only=True)
    return rows


def _as_csv(sheet: Any, source: ByteSource) -> ByteSource:
    rows = _rows(sheet)
    first = list(islice(rows, _FIRST_ROWS))
    width = max((index + 1 for row in first for index, cell in enumerate(row) if cell is not None), default=1)
    copy, limit = temporary_file(source), unpack_limit(source)
    for batch in chain([first], iter(lambda: list(islice(rows, _FIRST_ROWS)), [])):
        cells = ([*map(_text, row[:width]), *[""] * (width - len(row))] for row in batch)
        # A list of one column is read line by line, so its cells must have no line breaks.
        csv.writer(text := io.StringIO()).writerows(
            cells if width > 1 else ([" ".join(row[0].splitlines())] if row[0] else [] for row in cells)
        )
        with reading(f"{source.label} into a temporary file"):
            copy.write(text.getvalue().encode())
            copy.flush()
        limit(copy.tell())
    return UnpackedFile(source, source.label, copy, 0, copy.tell())


def _text(cell: object) -> str:
    """A workbook stores 7 as a float and a day as its midnight."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    if isinstance(cell, datetime) and cell.time() == time():
        return cell.date().isoformat()
    return "" if cell is None else str(cell)
