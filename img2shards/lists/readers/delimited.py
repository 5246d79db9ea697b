"""Read a text list with one row a line: a CSV or TSV table, URLs with words or labels around them, or bare URLs."""

import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from img2shards.errors import ListError
from img2shards.lists.files.text import COMMENT_STARTS, TOO_LONG, TOO_LONG_PROBLEM, TextFile
from img2shards.lists.readers.fields import Splitter
from img2shards.lists.readers.reader import Batches, ListReader, RowBatch, Wanted, fold
from img2shards.lists.readers.sniff import TableLayout, sniff
from img2shards.lists.urls import holds_address, is_image_path, is_url, names_an_image
from img2shards.options.lists import ListOptions

ONE_URL_A_LINE = "one URL a line"

_SEPARATOR_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar", " ": "space"}
_EVEN_SHARE = 0.9
"""If fewer rows than this have the commonest width, the others are no accidents."""


def read_delimited(text: TextFile, options: ListOptions, format: str | None) -> ListReader:
    """`format` is csv or tsv, or else txt or None for a file that is a table only if it clearly looks like one."""
    if options.given_format == "txt" and not options.separator:
        return _read_urls(text, options, None)
    layout, declared = sniff(text, options, "\t" if format == "tsv" else ","), format in ("csv", "tsv")
    reader = _read_if_table(text, options, layout, declared=declared)
    if reader is None and not options.separator and _is_spaced(text.sample):
        reader = _read_if_table(text, options, sniff(text, replace(options, separator=" "), " "), declared=True)
    return reader or _read_urls(text, options, layout if declared and layout.width == 1 else None)


def _is_spaced(lines: Sequence[str]) -> bool:
    """Whether most lines have both a URL and other words."""
    lines = [line for line in lines if not line.startswith(COMMENT_STARTS)]
    rows = [words for line in lines if (words := [word.strip('"') for word in line.split() if word.strip(",;|")])]
    return sum(0 < sum(map(is_url, row)) < len(row) for row in rows) > len(rows) / 2


def _read_if_table(text: TextFile, options: ListOptions, layout: TableLayout, *, declared: bool) -> ListReader | None:
    separator, parted = layout.dialect.separator, [row for _, row in layout.rows if len(row) > 1]
    cut = sum(is_url(row[0]) and _is_cut(row, 0, separator) for row in parted)
    if layout.header is None and cut > len(parted) / 2 and not options.separator and len(options.columns) < 2:
        return None
    declared = declared or (separator == "," and 2 * sum(map(_starts_with_whole_url, parted)) > len(layout.rows))
    ragged = _as_ragged(layout, options, parted)
    if ragged and (declared or separator == "\t" or options.separator or 0 not in ragged.url_indexes):
        return _read_table(text, options, ragged, ragged=True)
    # No URL holds a tab, so a lone name above such rows is a header that does not fit.
    tabbed = separator == "\t" and not layout.fit and parted
    is_table = (layout.width > 1 or tabbed) and (declared or _is_clearly_a_table(layout, options))
    return _read_table(text, options, layout, ragged=False) if is_table else None


def _starts_with_whole_url(row: Sequence[str]) -> bool:
    """In a query, or before another file name, an image's extension does not end a URL."""
    goes_on = any(is_url(cell) or (names_an_image(cell) and " " not in cell) for cell in row[1:])
    return is_image_path(row[0]) and "?" not in row[0] and not goes_on


def _is_clearly_a_table(layout: TableLayout, options: ListOptions) -> bool:
    # URLs have commas, but few have spaces after them. Some wrap another URL, but none starts with a caption.
    wordy = sum(" " in "".join(row[1:]).strip() for _, row in layout.rows) > len(layout.rows) / 2
    signs = layout.header_tells_of_urls, layout.dialect.separator == "\t", 0 not in layout.url_indexes, wordy
    likely = layout.fit > 0.5 and (any(signs) or options.caption_col or options.label_col)
    return bool(likely or layout.named or options.separator or len(options.columns) > 1)


def _as_ragged(layout: TableLayout, options: ListOptions, parted: Sequence[list[str]]) -> TableLayout | None:
    """The layout with as many columns as its rows are to be fitted to, or None if they need no fitting."""
    separator = layout.dialect.separator
    widths = Counter(len(row) for _, row in layout.rows if any(map(holds_address, row)))
    if layout.header is not None or len(layout.url_indexes) != 1 or not widths:
        return layout if separator == " " and layout.width > 1 and layout.url_indexes else None
    even = widths[layout.width] >= _EVEN_SHARE * widths.total()
    if layout.width == 1 and separator != "\t":
        # Among bare URLs, a separator is part of its URL, unless that has ended in an image's extension.
        even = 2 * sum(map(_starts_with_whole_url, parted)) <= len(parted)
    captioned = options.caption_col and not options.caption_col.startswith("column_")
    width = len(options.columns) or (2 if captioned else max(widths))
    names, url_name = list(map(fold, options.columns)), fold(options.url_col or "url")
    url_index = names.index(url_name) if url_name in names else min(layout.url_indexes[0], width - 1)
    return (
        replace(layout, width=width, url_indexes=[url_index]) if width > 1 and (separator == " " or not even) else None
    )


def _fit_row(row: list[str], layout: TableLayout) -> list[str] | None:
    """Put the URL in its column and the other fields around it, the last taking all that remain. None if no URL."""
    width, url_index, separator = layout.width, layout.url_indexes[0], layout.dialect.separator
    found = (index for test in (is_url, holds_address) for index, cell in enumerate(row) if test(cell))
    at = url_index if url_index < len(row) and is_url(row[url_index]) else next(found, None)
    if at is None or _is_cut(row, at, separator):
        return None
    others = [*row[:at], *row[at + 1 :]]
    fitted = [*(others + [""] * width)[: width - 2], separator.join(others[width - 2 :])]
    return [*fitted[:url_index], row[at], *fitted[url_index:]]


def _is_cut(row: Sequence[str], at: int, separator: str) -> bool:
    """An image's extension further on, and none here, shows that a separator fell within the URL."""
    rest = () if separator == "\t" or names_an_image(row[at]) else row[at + 1 :]
    return any(map(names_an_image, rest)) and not any(is_url(cell) or " " in cell for cell in rest)


def _read_urls(text: TextFile, options: ListOptions, layout: TableLayout | None) -> ListReader:
    """Each line is one cell, commas and all. With a layout, the file is a table of one column."""
    name, skipped = options.url_col or "url", 0
    if layout is not None:
        name, skipped = (layout.header[0].strip() if layout.header else name), layout.skipped
    elif text.sample and fold(text.sample[0].strip('"\r')) in ("url", "urls", "image_url", fold(name)):
        skipped = 1
    unquote = layout is not None and options.quoting is not False

    def read(names: Sequence[str], wanted: Wanted) -> Batches:
        with closing(text.filled_lines(skipped)) as batches:
            for numbers, lines in batches:
                if not wanted(len(lines)):
                    yield RowBatch([], numbers)
                    continue
                cells = [c[1:-1].replace('""', '"') if c[0] == '"' == c[-1] else c for c in lines] if unquote else lines
                problems = {index: TOO_LONG_PROBLEM for index, cell in enumerate(cells) if cell == TOO_LONG}
                yield RowBatch(
                    [[None if c == TOO_LONG else c for c in cells] if problems else cells], numbers, problems
                )

    sampled = sum(bool(line.strip(' \t\r"')) and not line.startswith(COMMENT_STARTS) for line in text.sample[skipped:])
    traits = ["txt" if layout is None else "csv", *text.traits, ONE_URL_A_LINE, *["a header"][:skipped]]
    names, rows = _given_names(text, options, 1) or [name], _rows(text, sampled, skipped)
    return ListReader(text.label, traits, "line", names, rows, read, named=bool(layout and layout.header))


def _read_table(text: TextFile, options: ListOptions, layout: TableLayout, *, ragged: bool) -> ListReader:
    if layout.header is not None and layout.url_indexes and not layout.is_surely_headed(options):
        over_urls = layout.header[layout.url_indexes[0]].strip()
        raise ListError(
            f"Line {layout.skipped} of {text.label} may be a header, or a row whose URL is {over_urls!r}. For a "
            f"header, pass --url_col {shlex.quote(over_urls)}. For a row, name the columns with --columns."
        )
    width, dialect = layout.width, layout.dialect
    is_pair = layout.header is None and width == 2 and layout.url_indexes == [0]
    all_names = _given_names(text, options, width) or _names(options, layout)
    # Spreadsheets add nameless empty columns on the right, which a row is free to leave out.
    header = () if options.columns else layout.header or ()
    least = max((index + 1 for index, cell in enumerate(header) if cell.strip()), default=width)

    def fits(row: list[str]) -> bool:
        return len(row) >= least and not "".join(row[width:]).strip()

    if not ragged and len(layout.rows) > 2 and not any(fits(row) for _, row in layout.rows):
        raise ListError(
            f"The header of {text.label} has {_fields(width)}, but no row has: line {layout.rows[0][0]} has "
            f"{len(layout.rows[0][1])}. Name the columns with --columns, or check --separator and --quoting."
        )

    def batch(splitter: Splitter, indexes: Sequence[int]) -> RowBatch:
        rows: list[Sequence[str | None]] = []
        numbers, problems = list[int](), dict[int, str]()
        # Without a header, the other fields of a row need not add up if only its URL is wanted.
        lenient = ragged or (layout.header is None and indexes == layout.url_indexes)
        for number, row in splitter.records():
            if row[0][:1] in "#/`" and _is_comment(row, layout):
                continue
            if len(row) == width and not ragged:
                rows.append(row)
            elif (lenient or (is_pair and _starts_with_whole_url(row))) and (fitted := _fit_row(row, layout)):
                rows.append(fitted)
            elif fits(row) and row != [TOO_LONG]:
                rows.append(row + [""] * width)
            else:
                misfit = f"has {_fields(len(row))}, expected {width}"
                problems[len(rows)] = TOO_LONG_PROBLEM if row == [TOO_LONG] else misfit
                rows.append([None] * width)
            numbers.append(number)
        return RowBatch([[row[index] for row in rows] for index in indexes], numbers, problems)

    def read(names: Sequence[str], wanted: Wanted) -> Batches:
        with closing(text.lines(layout.skipped)) as blocks:
            splitter, indexes = Splitter(dialect, blocks, layout.skipped), list(map(all_names.index, names))
            while lines := splitter.upcoming():
                unread = not wanted(len(lines)) and splitter.has_a_row_a_line()
                yield RowBatch([], splitter.pass_over()) if unread else batch(splitter, indexes)

    traits = [
        "tsv" if dialect.separator == "\t" else "csv",
        *text.traits,
        f"{_SEPARATOR_NAMES.get(dialect.separator, repr(dialect.separator))}-separated",
        f"quoting {dialect.quoting}",
        "no header" if layout.header is None else f"header on line {layout.skipped}",
    ]
    rows = _rows(text, len(layout.rows), layout.skipped)
    return ListReader(text.label, traits, "line", all_names, rows, read, named=bool(header))


def _is_comment(row: Sequence[str], layout: TableLayout) -> bool:
    """A caption may start like one, and then has a URL beside it, or a row of the full width."""
    is_row = any(map(is_url, row)) or (len(row) == layout.width and 0 not in layout.url_indexes)
    return layout.dialect.separator.join(row).startswith(COMMENT_STARTS) and not is_row


def _fields(count: int) -> str:
    return f"{count} field{'s' * (count != 1)}"


def _rows(text: TextFile, sampled: int, skipped: int) -> int | None:
    if sampled:
        return text.extrapolate(sampled, sum(map(len, text.sample)) + len(text.sample))
    lines = (line for _, batch in text.filled_lines(skipped) for line in batch)
    return None if any(line.strip(' \t\r,;|"') for line in lines) else 0


def _given_names(text: TextFile, options: ListOptions, width: int) -> list[str]:
    if options.columns and len(options.columns) != width:
        raise ListError(
            f"--columns gives {len(options.columns)} names, but {text.label} has {width} column{'s' * (width != 1)}. "
            "Give one name for each, or check --separator."
        )
    return list(options.columns)


def _names(options: ListOptions, layout: TableLayout) -> list[str]:
    """Without a header the roles name the columns, under whatever names the command uses for them."""
    names = [f"column_{index + 1}" for index in range(layout.width)]
    if layout.header is not None:
        return [cell.strip() or name for cell, name in zip(layout.header, names, strict=True)]
    url_name = options.url_col or "url"
    if url_name not in names and len(layout.url_indexes) == 1:
        names[layout.url_indexes[0]] = url_name
    others = [
        index
        for index, name in enumerate(names)
        if name != url_name and (layout.width == 2 or any("".join(row[index : index + 1]) for _, row in layout.rows))
    ]
    role = options.caption_col or options.label_col or "caption"
    if url_name in names and len(others) == 1 and names[others[0]] not in options.named_columns and role not in names:
        names[others[0]] = role
    return names
