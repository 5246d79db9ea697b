"""Read JSON records, from the lines of a JSONL file or from an array."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from img2shards.lists.files.text import TOO_LONG, TOO_LONG_PROBLEM, TextFile
from img2shards.lists.readers.json.values import DECODER, JsonColumn
from img2shards.lists.readers.reader import ListReader, RowBatch, fold

Records = Generator[tuple[Sequence[int], list[Any], int], None, None]
"""Batches of numbers, values, and the count of characters that they took."""

_SAMPLE_RECORDS = 1000
_SEARCH_CHARACTERS = 32_000_000


@dataclass(frozen=True)
class _Unreadable:
    problem: str


def read_json_lines(text: TextFile, url_col: str | None, asked: Sequence[str]) -> ListReader:
    def records() -> Records:
        with closing(text.filled_lines()) as batches:
            for numbers, lines, characters in batches:
                yield numbers, list(map(_decode, lines)), characters

    return read_records(text, ["jsonl", *text.traits], "line", records, url_col, asked)


def _decode(line: str) -> object:
    try:
        value, end = DECODER.raw_decode(line := line.lstrip("\ufeff"))
        if line[end:] in ("", ","):
            return value
    except (ValueError, RecursionError):
        pass
    return _Unreadable(TOO_LONG_PROBLEM if line == TOO_LONG else "is not valid JSON")


def read_records(
    text: TextFile,
    traits: Sequence[str],
    unit: str,
    records: Callable[[], Records],
    url_col: str | None,
    asked: Sequence[str],
) -> ListReader:
    """The columns are the keys of the first records. A key that was asked for is looked for further."""
    first: list[Any] = []
    keys: dict[str, None] = {}
    count = characters = 0
    rows: int | None
    with closing(records()) as batches:
        for _, values, size in batches:
            count, characters = count + len(values), characters + size
            first += values[: _SAMPLE_RECORDS - len(first)]
            keys.update((key, None) for value in values if isinstance(value, dict) for key in value)
            if count >= _SAMPLE_RECORDS or characters > _SEARCH_CHARACTERS // 16:
                known = set(map(fold, keys))
                found = not keys or all({fold(name), fold(name.partition(".")[0])} & known for name in asked)
                if count and (found or characters > _SEARCH_CHARACTERS):
                    rows = text.extrapolate(count, characters)
                    break
        else:
            rows = count
    # Bare strings are URLs.
    bare = url_col or "url" if not keys and any(isinstance(value, str) for value in first) else None

    def columns(values: Sequence[Any], names: Sequence[str]) -> tuple[list[JsonColumn], dict[int, str]]:
        if bare:
            values = [value if isinstance(value, dict | _Unreadable) else {bare: value} for value in values]
        problems = {
            index: value.problem if isinstance(value, _Unreadable) else "is not a JSON object"
            for index, value in enumerate(values)
            if type(value) is not dict
        }
        if problems:
            values = [{} if index in problems else value for index, value in enumerate(values)]
        return [_column(values, name, first) for name in names], problems

    def read(names: Sequence[str]) -> Generator[RowBatch, None, None]:
        with closing(records()) as batches:
            for numbers, values, _ in batches:
                cells, problems = columns(values, names)
                yield RowBatch(cells, numbers, problems)

    names = [bare] if bare else list(keys)

    def sample() -> Mapping[str, Sequence[object]]:
        return dict(zip(names[:1000], columns(first, names[:1000])[0], strict=True))

    return ListReader(text.label, traits, unit, names, rows, sample, read)


def _column(records: Sequence[Mapping[str, Any]], name: str, first: Sequence[Any]) -> JsonColumn:
    """A record may spell the key its own way, unless the first records show that spelling to be another column."""
    column = JsonColumn([record.get(name) for record in records])
    if None not in column:
        return column
    lacking = [index for index, record in enumerate(records) if name not in record]
    alike = {key for key in {key for index in lacking for key in records[index]} if fold(key) == fold(name)}
    for key in sorted(alike):
        if not any(isinstance(record, dict) and key in record and name in record for record in first):
            for index in lacking:
                column[index] = records[index].get(key, column[index])
    return column
