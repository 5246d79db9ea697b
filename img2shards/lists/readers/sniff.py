"""Work out a text table's separator, header and quoting from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from img2shards.lists.files.text import TextFile
from img2shards.lists.readers.fields import Dialect, Quoting, Record, Splitter
from img2shards.lists.readers.reader import fold
from img2shards.lists.urls import holds_address, url_columns
from img2shards.options.lists import ListOptions

_SEPARATORS = "\t,;|"
_TRIAL_LINES = 300
_URL_WORDS = re.compile(r"url|uri|link|href|src|path|file|image|img|photo", re.IGNORECASE)
_COLUMN_WORDS = {"id", "uid", "key", "caption", "text", "title", "alt", "description", "label", "name", "class"}
_NO_VALUE = {"null", "nan", "none", "na", "nil", "undefined", "\\n"}


@dataclass(frozen=True)
class TableLayout:
    """One reading of a text file's first lines as a table."""

    dialect: Dialect
    header: list[str] | None
    skipped: int
    """Lines above the first row: the header, and any title."""
    width: int
    rows: Sequence[Record]
    """The first records below the header."""
    url_indexes: Sequence[int]
    named: bool
    """The header has the very name that the URL column is expected under."""

    @property
    def header_tells_of_urls(self) -> bool:
        return any(_URL_WORDS.search(cell) for cell in self.header or ())

    def is_surely_headed(self, options: ListOptions) -> bool:
        """Otherwise the header may as well be a first row with a few words for a caption, and a bad URL."""
        names = {fold(cell) for cell in self.header or ()}
        columns = zip(*(row for _, row in self.rows if len(row) == self.width), strict=True)
        over_numbers = (
            all(map(_is_number, cells)) and not _is_number(name)
            for name, cells in zip(self.header or (), columns, strict=False)
        )
        known = not names.isdisjoint(_COLUMN_WORDS | set(map(fold, options.named_columns)))
        return self.named or self.header_tells_of_urls or known or any(over_numbers)

    @property
    def fit(self) -> float:
        """The share of the rows that have the right width and a URL."""
        sound = sum(
            len(row) == self.width and any(holds_address(row[i]) for i in self.url_indexes) for _, row in self.rows
        )
        return sound / max(len(self.rows), 1)


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"\s*-?\d[\d.,]*\s*", cell) is not None


def sniff(text: TextFile, options: ListOptions, likely: str) -> TableLayout:
    """The best reading of the file. `likely` is the separator that its name suggests. The width may be 1."""
    lines = text.sample
    start = 0
    separator = options.separator
    if lines and (hint := re.fullmatch(r'"?sep=([^"\r])"?[,;\t]*\r?', lines[0])):  # Excel's hint.
        start, separator = 1, separator or hint[1]
    base = Dialect(
        likely,
        "off" if options.quoting is False else "on",
        text.newline,
        trusted=bool(options.quoting),
    )
    first_lines = lines[: start + _TRIAL_LINES]
    candidates = separator or [each for each in _SEPARATORS if any(each in line for line in first_lines)] or likely
    trials = [_read(first_lines, start, replace(base, separator=each), options) for each in candidates]

    best = max(trials, key=lambda layout: _score(layout, options, likely))
    # Once the width and the URL's place are known, stray quotes can be told from real ones.
    url_index = best.url_indexes[0] if best.url_indexes else None
    dialect = replace(best.dialect, width=best.width, url_index=url_index)
    dialect = replace(dialect, padded=_is_padded(first_lines[max(best.skipped - 1, 0) :], dialect))
    if options.quoting is None and dialect.separator not in ",;":
        dialect = replace(dialect, quoting=_detect_quoting(lines, best, dialect))
    return replace(best, dialect=dialect, rows=_records(lines, best.skipped, dialect))


def _score(layout: TableLayout, options: ListOptions, likely: str) -> tuple[float, ...]:
    """The signs of the right separator, the surest first. A URL may hold any but a tab, so even rows prove little."""
    table, fit, separator = layout.width > 1, layout.fit, layout.dialect.separator
    urls = [row[i].strip() for _, row in layout.rows for i in layout.url_indexes if i < len(row)]
    return (
        table and layout.named,
        layout.width == len(options.columns),
        table and layout.header is not None and fit > 0.5,
        table and fit,
        separator == "\t",
        sum(" " in url for url in urls) < len(urls) / 2,
        separator == likely,
        separator != ",",
    )


def _records(lines: Sequence[str], start: int, dialect: Dialect) -> list[Record]:
    return list(Splitter(dialect, [lines[start:]], start).records())


def _read(lines: Sequence[str], start: int, dialect: Dialect, options: ListOptions) -> TableLayout:
    records = _records(lines, start, dialect)
    with_url = [index for index, (_, row) in enumerate(records) if any(map(holds_address, row))]
    widths = Counter(len(records[index][1]) for index in with_url or range(len(records)))
    width = min(widths, key=lambda each: (-widths[each], each), default=1)
    if len(options.columns) in widths:
        width = len(options.columns)
    # A title may quote a URL too, but it seldom has the table's width.
    first_row = next((index for index in with_url if len(records[index][1]) == width), len(records))
    url_indexes = _url_indexes(records[first_row:], width)

    wanted = {"url", fold(options.url_col or "url")}
    named = [
        index
        for index, (_, row) in enumerate(records[:50])
        if wanted & set(map(fold, row)) and not any("://" in cell for cell in row)
        if all(_filled(records[above][1]) == 1 < _filled(row) for above in with_url if first_row <= above < index)
    ]
    if named:
        # The first with several names, as a title can be the bare word too, and a comment can name the columns.
        position: int | None = max(named, key=lambda at: (_filled(row := records[at][1]) > 1, row[0][:1] != "#", -at))
    else:
        position = _likely_header(records[:first_row], width, url_indexes, options)
    if position is None:
        return TableLayout(dialect, None, start, width, records, url_indexes, named=False)

    number, header = records[position]
    if header[0].strip() == "#" and len(header) > width:  # It marks the line, and is no column's name.
        header = header[1:]
    if len(header) == width - 1 and _lacks_row_numbers(header, records[first_row:], url_indexes):
        header = ["", *header]
    if options.columns and len(options.columns) == width:
        header = [*header, *[""] * width][:width]
    rows, skipped = records[position + 1 :], number + sum(cell.count(dialect.newline) for cell in header)
    url_name = fold(options.url_col or "url")
    url_indexes = [i for i, cell in enumerate(header) if fold(cell) == url_name] or _url_indexes(rows, len(header))
    return TableLayout(dialect, header, skipped, len(header), rows, url_indexes, named=bool(named))


def _lacks_row_numbers(header: Sequence[str], rows: Sequence[Record], url_indexes: Sequence[int]) -> bool:
    """R gives that column no place in the header. A separator at the end of each row makes it one too long as well."""
    is_numbered = len({row[0] for _, row in rows if row[0].isdigit()}) == len(rows)
    is_shifted = all(index and _URL_WORDS.search(header[index - 1]) for index in url_indexes)
    return is_numbered and is_shifted and any(row[-1].strip() for _, row in rows)


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _url_indexes(records: Sequence[Record], width: int) -> list[int]:
    return url_columns(dict(enumerate(zip(*(row for _, row in records if len(row) == width), strict=True))))


def _likely_header(above: Sequence[Record], width: int, url_indexes: Sequence[int], options: ListOptions) -> int | None:
    """Which of the records above the first URL is the header, if any. The others are a title, or bad rows."""
    scores = {}
    for index, (_, row) in enumerate(above):
        over_urls = [row[i] for i in url_indexes if i < len(row)]
        if any("/" in cell for cell in over_urls) or any("://" in cell for cell in row):  # A broken URL, not a name.
            continue
        telling = any(_URL_WORDS.search(cell) and len(cell.split()) <= 3 for cell in over_urls)
        filled = _filled(row)
        # R and pandas leave the column of row numbers without a name.
        full = len(row) == width and filled + (not row[0]) >= min(width, 2) and all(cell.strip() for cell in over_urls)
        # Fewer names than fields: one name over URLs that hold commas, or a header that is wrong.
        short = len(row) < width and (len(row) > 1 or " " not in row[0].strip())
        terse = all(len(cell.split()) <= 3 for cell in row) and _NO_VALUE.isdisjoint(map(fold, over_urls))
        # A header would have the name that --url_col gives.
        if (telling and (full or short)) or (full and terse and not options.columns and not options.url_col):
            scores[index] = (full, telling, filled, -index)
    return max(scores, key=scores.__getitem__, default=None)


def _is_padded(lines: Sequence[str], dialect: Dialect) -> bool:
    unquoted = re.sub(r'"[^"]*"', "", "\n".join(lines))
    separator = re.escape(dialect.separator)
    followers = re.findall(rf"{separator}([^\r\n{separator}])", unquoted)
    return dialect.separator not in "\t " and len(followers) > 1 and set(followers) == {" "}


def _detect_quoting(lines: Sequence[str], layout: TableLayout, dialect: Dialect) -> Quoting:
    """Tell a CSV writer's quotes from those that are part of the text, as in a raw TSV file."""
    start = layout.skipped - (layout.header is not None)
    written = bare = 0
    commas: set[bool] = set()
    for number, row in _records(lines, start, dialect):
        raw = dialect.newline.join(lines[number - 1 : number + sum(cell.count(dialect.newline) for cell in row)])
        for index, cell in enumerate(row):
            quoted = any('"' + cell.replace('"', escape) + '"' in raw for escape in ('""', '\\"'))
            if "," in cell:
                commas.add(quoted)
            special = any(mark in cell for mark in ('"', "\n", "\r", dialect.separator))
            if quoted and cell and (special or index == dialect.url_index or number <= layout.skipped):
                written += 1
            elif '"' in cell:
                bare += 1
    # Excel quotes every cell that has a comma, even between tabs.
    if written > bare or (not bare and commas == {True} and layout.header is not None):
        return "on"
    return "off" if bare and not written else "where needed"
