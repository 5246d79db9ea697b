"""Read an .xlsx workbook. openpyxl gives a sheet's cells, and the CSV reader finds its title, header and columns."""

import csv
import io
import re
import shlex
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, time
from itertools import chain, islice
from typing import Any
from xml.etree.ElementTree import iterparse

from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import coordinate_to_tuple
from openpyxl.xml.constants import MAX_ROW, REL_NS

from img2shards.errors import ListError
from img2shards.lists.files.archives import blocks, check_unpacked, opened_zip
from img2shards.lists.files.source import ByteSource, CopiedFile, TemporaryCopy
from img2shards.lists.files.text import TextFile
from img2shards.lists.readers.delimited import read_delimited
from img2shards.lists.readers.reader import SAMPLE_ROWS, ListReader
from img2shards.lists.urls import holds_address, is_url, names_an_image
from img2shards.options.lists import ListOptions

_MOST_EMPTY_CELLS = 5_000_000
_SPARE_COLUMNS = 50
_EMPTY_CELL = re.compile(rb"<(?:\w+:)?c\b[^<>]*(?:/>|></)")
_LINK_SIGNS = re.compile(rb"hyperlink |IMAGE\(|HYPERLINK\(")
_LINK_FORMULA = re.compile(r'(?:IMAGE|HYPERLINK)\(\s*"([^"]+)"\s*[,;)]')


def read_spreadsheet(source: ByteSource, options: ListOptions) -> ListReader:
    with opened_zip(source) as archive, source.open() as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and extensions, which do not matter here.
        try:
            linked = [
                name for name in archive.namelist() if name.endswith(".xml") and _has_links(source, archive, name)
            ]
            (book := ExcelReader(stream, read_only=True, data_only=True, keep_links=False)).read()
            paths = {sheet.name: relation.target for sheet, relation in book.parser.find_sheets()}
            sheets = {
                sheet.title: _rows(
                    source, sheet, _links(archive, path) if (path := paths[sheet.title]) in linked else {}
                )
                for sheet in book.wb.worksheets
            }
            title, rows = _choose_sheet(sheets, source.label, options.records_key)
            text = TextFile(_as_csv(rows, source), "none", "utf-8")
        except ListError:
            raise
        except (LookupError, OSError, SyntaxError, TypeError, ValueError) as error:
            raise ListError(f"{source.label} is a damaged workbook: {error}. Save it again, or as CSV.") from error
    reader = read_delimited(text, replace(options, input_format=None, separator=",", quoting=True), "csv")
    return replace(reader, traits=["xlsx", f'sheet "{title}"', *(each for each in reader.traits if "header" in each)])


def _has_links(source: ByteSource, archive: zipfile.ZipFile, name: str) -> bool:
    """This pass over the bare bytes is also where a flood of empty cells is refused, before any is parsed."""
    empty, found, last = 0, False, b""
    with archive.open(name) as stream:
        for block in blocks(source, "none", stream):
            found, last = found or bool(_LINK_SIGNS.search(last + block)), block[-20:]
            _check_empty_cells(source, empty := empty + len(_EMPTY_CELL.findall(block)))
    return found


def _check_empty_cells(source: ByteSource, count: int) -> None:
    if count > _MOST_EMPTY_CELLS:
        raise ListError(f"{source.label} has over {_MOST_EMPTY_CELLS:,} empty cells, the limit. Save it as CSV.")


def _links(archive: zipfile.ZipFile, path: str) -> dict[tuple[int, int], str]:
    """By row and column, where a sheet's hyperlinks and IMAGE formulas point. openpyxl streams neither with values."""
    related = get_dependents(archive, rels) if (rels := get_rels_path(path)) in archive.namelist() else ()
    targets, links = {each.Id: each.Target for each in related}, {}
    with archive.open(path) as stream:
        for _, element in iterparse(stream):
            formula = _LINK_FORMULA.search(element.findtext("{*}f") or "") if element.get("r") else None
            if is_url(url := formula[1] if formula else targets.get(element.get(f"{{{REL_NS}}}id"), "")):
                links[coordinate_to_tuple(element.get("ref", element.get("r", "")).partition(":")[0])] = url
            if element.tag.endswith("}row"):
                element.clear()
    return links


def _likeness(cells: Iterable[object]) -> int:
    """2 if any cell is the URL of an image, 1 if any holds a URL, or else 0."""
    return max((1 + names_an_image(str(cell)) for cell in cells if holds_address(cell)), default=0)


def _rows(source: ByteSource, sheet: Any, links: dict[tuple[int, int], str]) -> Iterator[list[str]]:
    """A link takes its cell's place only if it is more like an image's URL than any that the sheet shows."""
    sheet.reset_dimensions()  # Some writers declare too small a sheet, and openpyxl would cut it to that.
    first = list(islice(sheet.iter_rows(values_only=True), SAMPLE_ROWS))
    shown, best = _likeness(filter(None, chain.from_iterable(first))), _likeness(links.values())
    columns = {column for (_, column), url in links.items() if shown < _likeness([url]) == best}
    width = max([1, *columns, *(at for row in first for at, cell in enumerate(row, 1) if cell is not None)])
    empty = 0
    for number, row in enumerate(sheet.iter_rows(values_only=True, max_col=width), 1):
        # One cell far to the right makes every row that wide.
        _check_empty_cells(source, empty := empty + max(row.count(None) - _SPARE_COLUMNS, 0))
        if number > MAX_ROW:
            raise ListError(f"{source.label} has a row beyond {MAX_ROW:,}, the last of a sheet. Save it as CSV.")
        cells = list(map(_text, row)) if row.count(None) < len(row) or columns else []
        for column in columns:
            cells[column - 1] = links.get((number, column), cells[column - 1])
        # A list of one column is read line by line, so its cells must have no line breaks.
        yield cells if width > 1 else [" ".join(cell.splitlines()) for cell in cells if cell]


def _choose_sheet(
    sheets: dict[str, Iterator[list[str]]], label: str, wanted: str | None
) -> tuple[str, Iterator[list[str]]]:
    if wanted is not None and wanted not in sheets:
        raise ListError(f'{label} has no sheet "{wanted}". Give --records_key one of: {", ".join(sheets)}.')
    firsts = {title: list(islice(rows, SAMPLE_ROWS)) for title, rows in sheets.items() if wanted in (None, title)}
    title, *others = [
        title for title, rows in firsts.items() if _likeness(filter(None, chain.from_iterable(rows)))
    ] or [*firsts][:1]
    if others:
        raise ListError(
            f"{label} has URLs on several sheets: {', '.join([title, *others])}. "
            f"Choose one, as in --records_key {shlex.quote(title)}."
        )
    return title, chain(firsts[title], sheets[title])


def _as_csv(rows: Iterator[Sequence[str]], source: ByteSource) -> ByteSource:
    copy = TemporaryCopy(source.label)
    while batch := list(islice(rows, 100)):
        csv.writer(text := io.StringIO()).writerows(batch)
        copy.append(text.getvalue().encode())
        check_unpacked(source, copy.size, source.size)
    return CopiedFile(source, "", copy, 0, copy.size)


def _text(cell: object) -> str:
    """A workbook stores 7 as a float and a day as its midnight."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    if isinstance(cell, datetime) and cell.time() == time():
        return cell.date().isoformat()
    return "" if cell is None else str(cell)
