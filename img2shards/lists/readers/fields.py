"""Split the lines of a CSV or TSV file into fields, so that a stray quote costs no other row.

The csv module splits each sound line, but neither it nor pyarrow can be given the whole file. In CC12M, and in any TSV
written without a CSV writer, a caption may open a quote and never close it: both then merge the following rows into
that caption, with no error. WIT needs quoting on, and a list may show which kind it is only after a million rows.
Here a quote counts only if it closes properly, and a field spans lines only if those lines are not rows themselves.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from operator import contains
from typing import Literal

from img2shards.lists.files.text import CELL_LIMIT, COMMENT_STARTS
from img2shards.lists.urls import is_address

_MOST_LINES = 2000
"""In one record."""

_DATA_URL_START = re.compile(r"(?<![^,; ])data:(?:image/[\w.+-]+|[\w/.+-]*(?=;base64))(?:;[\w=.+-]+)*,")
_MASK = "\ufdd0"
"""Stands in for a separator within an unquoted data: URL. Unicode keeps it for a program's own use."""

Quoting = Literal["on", "off", "where needed"]


@dataclass(frozen=True)
class Dialect:
    """How a file writes its fields."""

    separator: str
    quoting: Quoting = "on"
    """With "where needed", quotes that a CSV writer would have left out are part of the text."""
    newline: str = "\n"
    padded: bool = False
    """A space follows every separator."""
    width: int | None = None
    url_index: int | None = None
    """With `width`, how to know a line that is a row on its own. Both are None until detected."""
    trusted: bool = False
    """The user vouches for the quotes, so a field may hold lines that look like rows."""


Record = tuple[int, list[str]]
"""The number of a row's first line, and its fields."""


class Splitter:
    """Takes its lines a batch at a time, and looks into the next batch only to close a quote."""

    def __init__(self, dialect: Dialect, batches: Iterable[Sequence[str]], skipped: int) -> None:
        self._dialect, self._separator, self._batches = dialect, dialect.separator, iter(batches)
        self._ahead, self._number, self._masked = deque[str](), skipped + 1, False
        end = rf" *(?={re.escape(dialect.separator)}|\Z)"
        self._doubled = re.compile(r' *"([^"]*(?:""[^"]*)*)"' + end)
        self._escaped = re.compile(r' *"([^"\\]*(?:\\.[^"\\]*)*)"' + end, re.DOTALL)
        self._unclosed = re.compile(r' *"[^"]*(?:""[^"]*)*\Z')
        self._format = csv.reader((), delimiter=dialect.separator, skipinitialspace=dialect.padded, strict=True).dialect

    def upcoming(self) -> deque[str]:
        """The lines of the next batch, or none at the end."""
        if not self._ahead:
            self._ahead.extend(self._prepared(next(self._batches, ())))
        return self._ahead

    def has_a_row_a_line(self) -> bool:
        """Whether that is sure of the upcoming lines unparsed: each has a URL, and none is a comment or has a quote."""
        lines = self._ahead
        is_quoted = self._dialect.quoting != "off" and '"' in "".join(lines)
        has_comment = any(map(str.startswith, lines, repeat(COMMENT_STARTS)))
        return not (is_quoted or has_comment) and all(map(contains, lines, repeat("://")))

    def pass_over(self) -> range:
        """Drop the upcoming lines, and give their numbers."""
        start, self._number = self._number, self._number + len(self._ahead)
        self._ahead.clear()
        return range(start, self._number)

    def records(self) -> Iterator[Record]:
        """Those that start in the upcoming lines, but for rows of empty cells."""
        separator, quoting, padded = self._separator, self._dialect.quoting != "off", self._dialect.padded
        end = self._number + len(self.upcoming())
        while (number := self._number) < end:
            line, spanned = self._ahead.popleft(), 1
            if quoting and '"' in line:
                fields, unclosed = self._split(line.rstrip("\r"))
                if unclosed and (joined := self._join(line)):
                    fields, spanned = joined
            else:
                fields = line.rstrip("\r").split(separator)
                fields = [field.lstrip(" ") for field in fields] if padded else fields
            self._number += spanned
            if fields[0].strip() or "".join(fields).strip():
                yield number, [field.replace(_MASK, separator) for field in fields] if self._masked else fields

    def _prepared(self, lines: Sequence[str]) -> Iterable[str]:
        """A run of spaces is one separator, and the comma and semicolons that start a data: URL are none."""
        if self._separator == " ":
            return (" ".join(line.split()) for line in lines)
        return [_DATA_URL_START.sub(self._mask, line) for line in lines] if "data:" in "".join(lines) else lines

    def _mask(self, match: re.Match[str]) -> str:
        self._masked = True
        return match[0].replace(self._separator, _MASK)

    def _split(self, line: str) -> tuple[list[str], bool]:
        """A line's fields if it stands alone, and whether one of them opens a quote that a later line may close."""
        dialect = self._dialect
        if dialect.quoting == "on" and ' "' not in line:
            with suppress(csv.Error):
                if len(fields := next(csv.reader((line,), self._format))) == dialect.width:
                    return fields, False
        fields, stray, unclosed = self._scan(line, self._doubled)
        if (stray or unclosed or len(fields) != dialect.width) and '\\"' in line:
            # Spark writes \" for a quote.
            escaped, *faults = self._scan(line, self._escaped)
            if not any(faults) and dialect.width in (None, len(escaped)):
                return escaped, unclosed
        plain = line.split(self._separator)
        if len(plain) == dialect.width and not dialect.trusted:
            needless = dialect.quoting != "on" and not any(self._needs_quotes(field) for field in plain)
            if self._url_in(plain) and (needless or not self._url_in(fields, any_width=True)):
                return plain, unclosed
        return fields, unclosed

    def _needs_quotes(self, field: str) -> bool:
        return '""' in field[1:-1] and self._doubled.fullmatch(field) is not None

    def _scan(self, text: str, quoted: re.Pattern[str]) -> tuple[list[str], bool, bool]:
        """The fields; whether any closes its quote in the wrong place; and whether one leaves its quote open."""
        fields: list[str] = []
        stray = unclosed = False
        position = 0
        while position <= len(text):
            if match := quoted.match(text, position):
                inner, end = match[1], match.end()
                fields.append(
                    inner.replace('""', '"') if quoted is self._doubled else re.sub(r'\\(["\\])', r"\1", inner)
                )
            else:
                end = text.find(self._separator, position)
                end = len(text) if end < 0 else end
                field = text[position:end].lstrip(" ") if self._dialect.padded else text[position:end]
                if field.startswith('"') and not unclosed:
                    unclosed = self._unclosed.match(text, position) is not None
                    stray = stray or not unclosed
                fields.append(field)
            position = end + 1
        return fields, stray, unclosed

    def _join(self, first: str) -> tuple[list[str], int] | None:
        """Read on to the closing quote. If the lines do not make one sound record, they are put back."""
        dialect = self._dialect
        taken, size = [first], len(first)
        urls = self._own_url(first)
        while len(taken) < _MOST_LINES and size < CELL_LIMIT and len(urls) < 2 and self.upcoming():
            taken.append(line := self._ahead.popleft())
            size += len(line)
            urls += self._own_url(line)
            if '"' not in line.replace('""', ""):
                continue
            fields, stray, unclosed = self._scan(dialect.newline.join(taken).rstrip("\r"), self._doubled)
            if unclosed and not stray:
                continue
            fits = dialect.width is None or (len(fields) >= dialect.width and not any(fields[dialect.width :]))
            if not stray and fits and len(urls) < 2 and all(url in fields for url in urls):
                return fields, len(taken)
            break
        self._ahead.extendleft(reversed(taken[1:]))
        return None

    def _own_url(self, line: str) -> list[str]:
        """The URL, if any, of the row that a line would be on its own."""
        if self._dialect.trusted:
            return []
        plain = line.rstrip("\r").split(self._separator)
        if self._dialect.width is None:
            return [field for field in plain if len(plain) > 1 and is_address(field) and '"' not in field][:1]
        url = self._url_in(plain)
        return [url.lstrip(" ") if self._dialect.padded else url] if url and '"' not in url else []

    def _url_in(self, fields: list[str], *, any_width: bool = False) -> str | None:
        index = self._dialect.url_index
        if index is None or index >= len(fields) or not (any_width or len(fields) == self._dialect.width):
            return None
        return fields[index] if is_address(fields[index]) and not fields[index].startswith('"') else None
