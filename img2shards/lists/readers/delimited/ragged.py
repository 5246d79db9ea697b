"""Lists whose rows differ in their number of fields: a URL with any number of labels, or with words around it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from img2shards.lists.files.text import COMMENT_STARTS
from img2shards.lists.readers.delimited.sniff import TableLayout
from img2shards.lists.readers.reader import fold
from img2shards.lists.urls import holds_address, is_url, names_an_image
from img2shards.options.lists import ListOptions

_EVEN_SHARE = 0.9
"""If fewer rows than this have the commonest width, the others are no accidents."""


def is_spaced(lines: Sequence[str]) -> bool:
    """Whether most lines have both a URL and other words."""
    lines = [line for line in lines if not line.startswith(COMMENT_STARTS)]
    rows = [words for line in lines if (words := [word for word in line.split() if word.strip(",;|")])]
    return sum(0 < sum(map(is_url, row)) < len(row) for row in rows) > len(rows) / 2


def cuts_urls(layout: TableLayout) -> bool:
    """Whether the separator is really a character within the URLs, which are all that the file has."""
    rows = [row for _, row in layout.rows if len(row) > 1]
    cut = sum(is_url(row[0]) and _is_cut(row, 0, layout.dialect.separator) for row in rows)
    return layout.header is None and cut > len(rows) / 2


def as_ragged(layout: TableLayout, options: ListOptions) -> TableLayout | None:
    """The layout with as many columns as its rows are to be fitted to, or None if it is an even table."""
    separator = layout.dialect.separator
    widths = Counter(len(row) for _, row in layout.rows if any(map(holds_address, row)))
    if layout.header is not None or len(layout.url_indexes) != 1 or not widths:
        return layout if separator == " " and layout.width > 1 and layout.url_indexes else None
    even = widths[layout.width] >= _EVEN_SHARE * widths.total()
    if separator != " " and (even or (layout.width == 1 and separator != "\t")):
        return None
    captioned = options.caption_col is not None and not options.caption_col.startswith("column_")
    width = len(options.columns) or (2 if captioned else max(widths))
    names = list(map(fold, options.columns))
    url_name = fold(options.url_col or "url")
    url_index = names.index(url_name) if url_name in names else min(layout.url_indexes[0], width - 1)
    return replace(layout, width=width, url_indexes=[url_index]) if width > 1 else None


def fit_row(row: list[str], width: int, url_index: int, separator: str) -> list[str] | None:
    """Put the URL in its column and the other fields around it, the last taking all that remain. None if no URL."""
    in_place = url_index < len(row) and is_url(row[url_index])
    found = (index for test in (is_url, holds_address) for index, cell in enumerate(row) if test(cell))
    at = url_index if in_place else next(found, None)
    if at is None or _is_cut(row, at, separator):
        return None
    others = [*row[:at], *row[at + 1 :]]
    fitted = [*(others + [""] * width)[: width - 2], separator.join(others[width - 2 :])]
    fitted.insert(url_index, row[at])
    return fitted


def _is_cut(row: Sequence[str], at: int, separator: str) -> bool:
    """An image's extension further on, and none here, shows that a separator fell within the URL."""
    if separator == "\t" or names_an_image(row[at]):
        return False
    rest = row[at + 1 :]
    return any(map(names_an_image, rest)) and not any(is_url(cell) or " " in cell for cell in rest)
