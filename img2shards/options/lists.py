"""Options for reading the URL list."""

import codecs
from dataclasses import dataclass
from typing import Any

from img2shards.options.declare import Group, option
from img2shards.options.parsers import BOOLEAN, TEXT, TEXTS, Kind, choice, integer

_TEXT_FORMATS = ("txt", "csv", "tsv", "json", "jsonl")
_FORMATS = choice(*_TEXT_FORMATS, *(f"{name}.gz" for name in _TEXT_FORMATS), "parquet", "arrow", "xlsx")
_SEPARATOR_WORDS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


def _separator(value: object) -> str:
    separator = _SEPARATOR_WORDS.get(str(value).lower(), str(value))
    if len(separator) != 1 or separator in '"\r\n':
        raise ValueError("one character, such as , ; or |, or the word tab")
    return separator


def _encoding(value: object) -> str:
    try:
        b"a".decode(str(value), "replace")
    except (LookupError, ValueError):
        raise ValueError("the name of a text encoding, such as utf-8, utf-16 or windows-1251") from None
    return codecs.lookup(str(value)).name


@dataclass(frozen=True)
class ListOptions(Group):
    title = "The list"

    url_list: Any = option(
        None,
        Kind("PATH", lambda source: source),
        "A file, archive, folder, glob or fsspec URL, or - for standard input. In Python also a list or a table.",
        once=True,
    )
    input_format: str | None = option(
        None,
        Kind("FORMAT", _FORMATS.parse),
        "txt, csv, tsv, json, jsonl (each also with .gz), parquet, arrow or xlsx. Detected by default.",
    )
    url_col: str | None = option(
        None,
        TEXT,
        'The column of URLs, or a field such as file.url. By default "url", or else detected.',
        "The column of URLs. Detected by default.",
        shapes=True,
    )
    fallback_url_col: tuple[str, ...] = option(
        (), TEXTS, "Columns of mirrors, tried in order when a row's URL fails.", shapes=True, once=True
    )
    caption_col: str | None = option(
        None,
        Kind("TEXT", lambda name: name if name == "" else TEXT.parse(name)),
        'The column of captions. By default the one named "caption" or "text"; \'\' saves none.',
        "The column of captions. Found by default.",
        shapes=True,
    )
    label_col: str | None = option(
        None, TEXT, "The column of class names or numbers, for classes.txt and the tars' .cls members.", shapes=True
    )
    bbox_col: str | None = option(
        None, TEXT, "The column of boxes to blur, each [x_min, y_min, x_max, y_max] from 0 to 1.", shapes=True
    )
    save_additional_columns: tuple[str, ...] = option(
        (),
        TEXTS,
        "More columns to keep as metadata, or all.",
        "More columns to keep, such as a,b or all.",
        shapes=True,
        once=True,
    )
    limit: int | None = option(
        None,
        integer(1),
        "Take only the first N rows. A later run may raise it.",
        "Take only the first N rows.",
        shapes=True,
    )
    where: str | None = option(
        None,
        Kind("SQL", TEXT.parse),
        'Take only the rows that meet this condition on the list\'s columns, such as "width >= 256".',
        shapes=True,
        once=True,
    )
    drop_duplicate_urls: bool | None = option(
        None, BOOLEAN, "Take only the first row of each URL in the whole list.", shapes=True
    )
    split_urls: bool | None = option(
        None,
        BOOLEAN,
        "Whether each URL that a cell holds becomes a row. False takes every cell for one URL.",
        shapes=True,
    )
    skip_existing_urls: bool | None = option(
        None,
        BOOLEAN,
        "Extend the folder with only those rows whose URL it lacks. False adds every row, with no look at the folder.",
    )
    columns: tuple[str, ...] = option((), TEXTS, "Names for the columns of a file that has no header.")
    separator: str | None = option(
        None, Kind("CHAR", _separator), "The field separator: , ; |, tab or space. Detected by default."
    )
    quoting: bool | None = option(None, BOOLEAN, 'Whether " quotes fields. Detected by default.')
    encoding: str | None = option(None, Kind("NAME", _encoding), "The text encoding. Detected by default.")
    compression: str | None = option(None, choice("none", "gz", "zstd", "bz2", "xz"), "Detected by default.")
    records_key: str | None = option(
        None, TEXT, "The key of a JSON object, or the sheet of a workbook, that holds the records."
    )
    json_as_text: bool = option(
        False, BOOLEAN, "Save a JSON list's additional columns as text, with no pass to learn their types."
    )

    @property
    def rows_read(self) -> int | None:
        """The most rows that are read from the files. --limit counts only those that the filters leave."""
        return None if self.where or self.drop_duplicate_urls else self.limit

    @property
    def named_columns(self) -> list[str]:
        """The columns that the options ask for by name."""
        names = (self.url_col, self.caption_col, self.label_col, self.bbox_col, *self.save_additional_columns)
        return [name for name in (*names, *self.fallback_url_col) if name and name != "all"]

    @property
    def given_format(self) -> str | None:
        return self.input_format and self.input_format.removesuffix(".gz")
