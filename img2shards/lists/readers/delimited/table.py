"""Read a text list with one row a line: a CSV or TSV table, or bare URLs."""

import shlex
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from img2shards.errors import ListError
from img2shards.lists.columns import asked_columns
from img2shards.lists.files.text import TOO_LONG, TOO_LONG_PROBLEM, TextFile
from img2shards.lists.first_release import FIRST_RULES
from img2shards.lists.readers.delimited.fields import Splitter
from img2shards.lists.readers.delimited.ragged import as_ragged, cuts_urls, fit_row, is_spaced
from img2shards.lists.readers.delimited.sniff import TableLayout, sniff
from img2shards.lists.readers.reader import BATCH_BYTES, BATCH_ROWS, ListReader, RowBatch, fold
from img2shards.lists.urls import is_url
from img2shards.options.lists import ListOptions

_SEPARATOR_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar", " ": "space"}


def read_delimited(text: TextFile, options: ListOptions, format: str | None) -> ListReader:
    """`format` is csv or tsv, or else txt or None for a file that is a table only if it clearly looks like one."""
    if options.input_format in ("txt", "txt.gz") and not options.separator:
        return _read_urls(text, options, None)
    layout = sniff(text, options, "\t" if format == "tsv" else ",")
    declared = format in ("csv", "tsv")
    if reader := _read_if_table(text, options, layout, declared=declared):
        return reader
    if text.rules != FIRST_RULES and not options.separator and is_spaced(text.sample):
        spaced = sniff(text, replace(options, separator=" "), " ")
        if spaced.width > 1 and (reader := _read_if_table(text, options, spaced, declared=True)):
            return reader
    return _read_urls(text, options, layout if declared and layout.width == 1 else None)


def _read_if_table(text: TextFile, options: ListOptions, layout: TableLayout, *, declared: bool) -> ListReader | None:
    tabs = layout.dialect.separator == "\t"
    if text.rules != FIRST_RULES:
        if not options.separator and len(options.columns) < 2 and cuts_urls(layout):
            return None
        if (ragged := as_ragged(layout, options)) and (
            declared or tabs or options.separator or 0 not in ragged.url_indexes
        ):
            return _read_table(text, options, ragged, ragged=True)
    # No URL holds a tab, so a lone name above such rows is a header that does not fit.
    tabbed = tabs and not layout.fit and any(len(row) > 1 for _, row in layout.rows)
    if (layout.width > 1 or tabbed) and (declared or _is_clearly_a_table(layout, options)):
        return _read_table(text, options, layout, ragged=False)
    return None


def _is_clearly_a_table(layout: TableLayout, options: ListOptions) -> bool:
    if layout.named or options.separator or len(options.columns) > 1:
        return True
    if layout.fit <= 0.5:
        return False
    if layout.header_tells_of_urls or layout.dialect.separator == "\t":
        return True
    # URLs have commas, but few have spaces after them. Some wrap another URL, but none starts with a caption.
    wordy = sum(" " in "".join(row[1:]).strip() for _, row in layout.rows)
    asks_for_more = options.caption_col is not None or options.label_col is not None
    return 0 not in layout.url_indexes or wordy > len(layout.rows) / 2 or asks_for_more


def _read_urls(text: TextFile, options: ListOptions, layout: TableLayout | None) -> ListReader:
    """Each line is one URL, commas and all. With a layout, the file is a table of one column."""
    if len(options.columns) > 1:
        raise _miscounted(text, options, 1)
    name, skipped = options.url_col or "url", 0
    if layout is not None:
        name, skipped = (layout.header[0].strip() if layout.header else name), layout.skipped
    elif text.sample and fold(text.sample[0].strip('"\r')) in ("url", "urls", "image_url", fold(name)):
        skipped = 1
    name = options.columns[0] if options.columns else name
    unquote = layout is not None and options.quoting is not False

    def batches(names: Sequence[str]) -> Generator[RowBatch, None, None]:
        with closing(text.filled_lines(skipped)) as blocks:
            for numbers, urls, _ in blocks:
                if unquote:
                    urls[:] = [url[1:-1].replace('""', '"') if url[0] == '"' == url[-1] else url for url in urls]
                problems = {i: TOO_LONG_PROBLEM for i, url in enumerate(urls) if url == TOO_LONG}
                yield RowBatch(
                    [[None if url == TOO_LONG else url for url in urls] if problems else urls], numbers, problems
                )

    first = [
        url
        for line in text.sample[skipped:]
        if (url := line.strip().strip('"')) and not url.startswith(text.comment_starts)
    ]
    traits = ["txt" if layout is None else "csv", *text.traits, "one URL a line", *["a header"][:skipped]]
    named = layout is not None and layout.header is not None
    return ListReader(
        text.label,
        traits,
        "line",
        [name],
        _rows(text, len(first), skipped),
        lambda: {name: first},
        batches,
        named=named,
        bare=layout is None,
    )


def _read_table(text: TextFile, options: ListOptions, layout: TableLayout, *, ragged: bool) -> ListReader:
    if layout.header is not None and layout.url_indexes and not layout.is_surely_headed(options):
        over_urls = layout.header[layout.url_indexes[0]].strip()
        raise ListError(
            f"Line {layout.skipped} of {text.label} may be a header, or a row whose URL is {over_urls!r}. For a "
            f"header, pass --url_col {shlex.quote(over_urls)}. For a row, name the columns with --columns."
        )
    names, width = _names(text, options, layout), layout.width
    url_index = next(iter(layout.url_indexes), 0)
    refit = partial(fit_row, width=width, url_index=url_index, separator=layout.dialect.separator)
    fitting = [each for _, row in layout.rows if (each := refit(row) if ragged else row) and len(each) == width]
    # Spreadsheets add nameless empty columns on the right, which a row is free to leave out.
    least = max((i + 1 for i, cell in enumerate(layout.header or ()) if cell.strip()), default=width)
    least = width if options.columns else least
    if (
        not ragged
        and len(layout.rows) > 2
        and not any(len(row) >= least and not any(row[width:]) for _, row in layout.rows)
    ):
        number, row = layout.rows[0]
        raise ListError(
            f"The header of {text.label} has {_fields(width)}, but no row has: line {number} has {len(row)}. "
            "Name the columns with --columns, or check --separator and --quoting."
        )

    def is_comment(row: list[str]) -> bool:
        return layout.dialect.separator.join(row).startswith(text.comment_starts) and not any(map(is_url, row))

    def batches(wanted: Sequence[str]) -> Generator[RowBatch, None, None]:
        indexes = [names.index(name) for name in wanted]
        blank: list[str | None] = [None] * width
        # Without a header, the other fields of a row need not add up if only its URL is wanted.
        lenient = ragged or (layout.header is None and indexes == layout.url_indexes and text.rules != FIRST_RULES)
        with closing(text.lines()) as blocks:
            lines = islice(chain.from_iterable(blocks), layout.skipped, None)
            records = Splitter(layout.dialect).records(lines, layout.skipped + 1)
            while True:
                rows: list[Sequence[str | None]] = []
                numbers: list[int] = []
                problems: dict[int, str] = {}
                number, start = 0, text.characters_read
                for number, row in islice(records, BATCH_ROWS // 4):
                    if not row[0].strip() and not "".join(row).strip():
                        continue
                    if (ragged or (lenient and len(row) != width)) and (fitted := refit(row)):
                        rows.append(fitted)
                    elif (ragged or len(row) != width) and is_comment(row):
                        continue
                    elif len(row) == width:
                        rows.append(row)
                    elif len(row) >= least and not "".join(row[width:]).strip() and row != [TOO_LONG]:
                        rows.append(row + [""] * width)
                    else:
                        misfit = f"has {_fields(len(row))}, expected {width}"
                        problems[len(rows)] = TOO_LONG_PROBLEM if row == [TOO_LONG] else misfit
                        rows.append(blank)
                    numbers.append(number)
                    if text.characters_read - start > BATCH_BYTES:
                        break
                if not number:
                    return
                yield RowBatch([[row[index] for row in rows] for index in indexes], numbers, problems)

    implied = layout.header is None or bool(options.columns)
    return ListReader(
        text.label,
        _traits(text, layout),
        "line",
        names,
        _rows(text, len(layout.rows), layout.skipped),
        lambda: dict(zip(names, zip(*fitting, strict=True), strict=False)),
        batches,
        caption="caption" if implied and "caption" in names else None,
        named=not implied,
    )


def _fields(count: int) -> str:
    return f"{count} field{'s' * (count != 1)}"


def _rows(text: TextFile, sampled: int, skipped: int) -> int | None:
    if not sampled:
        lines = (line for _, batch, _ in text.filled_lines(skipped) for line in batch)
        return None if any(line.strip(' \t\r,;|"') for line in lines) else 0
    return text.extrapolate(sampled)


def _names(text: TextFile, options: ListOptions, layout: TableLayout) -> list[str]:
    if options.columns:
        if len(options.columns) != layout.width:
            raise _miscounted(text, options, layout.width)
        return list(options.columns)
    numbered = [f"column_{index + 1}" for index in range(layout.width)]
    if layout.header is not None:
        return [cell.strip() or name for cell, name in zip(layout.header, numbered, strict=True)]
    # The roles name the columns, under whatever names the command uses for them.
    names = list(numbered)
    asked = set(asked_columns(options, None))
    if options.url_col in numbered:
        url_index = numbered.index(options.url_col)
    elif len(layout.url_indexes) == 1:
        url_index = layout.url_indexes[0]
        names[url_index] = options.url_col or "url"
    else:
        return names
    others = [
        index
        for index in range(layout.width)
        if index != url_index and (layout.width == 2 or any("".join(row[index : index + 1]) for _, row in layout.rows))
    ]
    role = options.caption_col or options.label_col or "caption"
    if len(others) == 1 and numbered[others[0]] not in asked and role not in names:
        names[others[0]] = role
    return names


def _miscounted(text: TextFile, options: ListOptions, width: int) -> ListError:
    return ListError(
        f"--columns gives {len(options.columns)} names, but {text.label} has {width} column{'s' * (width != 1)}. "
        "Give one name for each, or check --separator."
    )


def _traits(text: TextFile, layout: TableLayout) -> list[str]:
    separator = layout.dialect.separator
    header = "no header" if layout.header is None else f"header on line {layout.skipped}"
    return [
        "tsv" if separator == "\t" else "csv",
        *text.traits,
        f"{_SEPARATOR_NAMES.get(separator, repr(separator))}-separated",
        f"quoting {layout.dialect.quoting}",
        header,
    ]
