"""Read JSON lists: a record a line, or a document with an array of records, parallel arrays, or a map from ids."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any

from img2shards.errors import ListError
from img2shards.lists.files.text import TOO_LONG, TOO_LONG_PROBLEM, TextFile
from img2shards.lists.readers.json_scanner import DECODER, JsonScanner
from img2shards.lists.readers.reader import (
    DEEPEST,
    SAMPLE_ROWS,
    Batches,
    ListReader,
    RowBatch,
    Wanted,
    everything,
    fold,
    json_fields,
    pick,
)
from img2shards.lists.urls import holds_address, is_address, mostly_images
from img2shards.options.lists import ListOptions

Records = Iterator[tuple[Sequence[int], list[Any] | None, int]]
"""Batches of numbers, of values unless they were passed over, and the count of characters that they took."""

_SEARCH_CHARACTERS = 32_000_000
_LEAST_BATCH_CHARACTERS = 100_000
_MOST_KEYS = 10_000
_TELLING_MEMBERS = 20
"""So many members that are all alike are no record's fields, whatever their keys."""
_COLUMN_NAME = re.compile(r"(?:[a-z]*_)*(?:[a-z]*ur[li]|link|href|src|path|file|image|img|photo)s?(?:_[a-z]+)*")


@dataclass(frozen=True)
class _Unreadable:
    problem: str


@dataclass(frozen=True)
class _Collection:
    """An array in a document, or an object keyed by id or by row number. pandas writes a column so."""

    path: tuple[str, ...]
    offset: int
    length: int
    first: list[Any]
    index: int | None = None
    """For an object, a hash of its keys in order."""
    is_id_map: bool = False
    """It is an object whose keys are ids of another kind than row numbers."""

    @cached_property
    def has_rows(self) -> bool:
        """Otherwise it is one column, and the rows are those of the object that holds it."""
        return self.is_id_map or not self.path or any(isinstance(value, dict) for value in self.first)

    @cached_property
    def urls(self) -> dict[str, list[Any]]:
        """The first cells of each of its fields that has URLs."""
        fields = {".".join(path): [pick(each, path) for each in self.first] for path in json_fields(self.first)}
        fields = fields or {self.path[-1] if self.path and not self.is_id_map else "url": self.first}
        return {fold(name): cells for name, cells in fields.items() if any(map(holds_address, cells))}


def read_json(text: TextFile, options: ListOptions, format: str | None, asked: Sequence[str]) -> ListReader:
    """`asked` has the columns that the job needs."""
    url_name = options.url_col or "url"
    if _has_a_record_a_line(text, format, asked):
        return _reader(text, ["jsonl", *text.traits], lambda wanted: _lines(text, wanted), url_name, asked)
    collection = None
    if text.head.lstrip().startswith("{"):
        text.source.make_seekable()
        found = list(_collections(scanner := JsonScanner(text), (), options.records_key, asked))
        scanner.finish()
        if not (chosen := _choose(text.label, options, found)) or not chosen[0].has_rows:
            return _read_columns(text, chosen)
        collection = chosen[0]
    elif options.records_key:
        raise ListError(f"{text.label} is not a JSON object, so it has no keys. Drop --records_key.")
    own_ids = collection and any(fold(path[0]) == "id" for path in json_fields(collection.first))

    def as_record(key: str, value: Any) -> dict[str, Any]:
        return {"map_key" if own_ids else "id": key, **(value if isinstance(value, dict) else {url_name: value})}

    shape = f'records under "{".".join(collection.path)}"' if collection and collection.path else "records"
    rows = collection.length if collection else None
    traits = ["json", *text.traits, shape]
    return _reader(text, traits, lambda _: _values(text, collection, as_record), url_name, asked, rows)


def _has_a_record_a_line(text: TextFile, format: str | None, asked: Sequence[str]) -> bool:
    """Each of .json and .jsonl is often given to the other, so the content decides where it can."""
    first, _, rest = (head := text.head.lstrip()).partition(text.newline)
    if re.match(r"\[\s*\{", head) or first.strip() == "{":
        return False
    if isinstance(value := _decode(first.strip()), _Unreadable):
        return format == "jsonl" or (head.startswith("{") and rest.startswith("{"))
    if rest.strip() or not isinstance(value, dict) or (format != "jsonl" and _is_id_map(value, asked)):
        return bool(rest.strip())
    # A lone object is one record, unless it wraps the rows.
    lists = [cell for cell in value.values() if isinstance(cell, list)]
    if format == "jsonl" and any(map(holds_address, value.values())):
        return len(lists) < len(value)
    cells = [cell for each in lists for item in each[:10] for cell in (item.values() if type(item) is dict else [item])]
    return (format == "jsonl" or any(map(is_address, value.values()))) and not any(map(is_address, cells))


def _lines(text: TextFile, wanted: Wanted) -> Records:
    for numbers, lines in text.filled_lines():
        yield numbers, list(map(_decode, lines)) if wanted(len(lines)) else None, sum(map(len, lines)) + len(lines)


def _decode(line: str) -> object:
    try:
        value, end = DECODER.raw_decode(line := line.lstrip("\ufeff"))
    except (ValueError, RecursionError):
        return _Unreadable(TOO_LONG_PROBLEM if line == TOO_LONG else "is not valid JSON")
    return value if line[end:] in ("", ",") else _Unreadable("is not valid JSON")


def _reader(
    text: TextFile,
    traits: Sequence[str],
    records: Callable[[Wanted], Records],
    url_name: str,
    asked: Sequence[str],
    rows: int | None = None,
) -> ListReader:
    """The columns are the keys of the first records. A key that was asked for is looked for further."""
    first: list[Any] = []
    keys: dict[str, None] = {}
    count = characters = 0
    for numbers, values, size in records(everything):
        count, characters = count + len(numbers), characters + size
        first += (values or [])[: SAMPLE_ROWS - len(first)]
        keys.update((key, None) for value in values or () if isinstance(value, dict) for key in value)
        known = set(map(fold, keys))
        found = not keys or all({fold(name), fold(name.partition(".")[0])} & known for name in asked)
        if count and characters > (_SEARCH_CHARACTERS // 16 * (count < SAMPLE_ROWS) if found else _SEARCH_CHARACTERS):
            rows = rows or text.extrapolate(count, characters)
            break
    else:
        rows = count
    if first and all(isinstance(value, _Unreadable) for value in first):
        raise ListError(f"{text.label} has no readable record: the first {first[0].problem}. Correct the file.")
    bare, told = not keys and any(isinstance(value, str) for value in first), set[str]()

    def as_records(values: list[Any]) -> list[Any]:
        """Bare strings are URLs."""
        return (
            [each if isinstance(each, dict | _Unreadable) else {url_name: each} for each in values] if bare else values
        )

    def read(names: Sequence[str], wanted: Wanted) -> Batches:
        for numbers, values, _ in records(wanted):
            found = as_records(values or [])
            problems = {
                index: value.problem if isinstance(value, _Unreadable) else "is not a JSON object"
                for index, value in enumerate(found)
                if type(value) is not dict
            }
            sound = [{} if index in problems else value for index, value in enumerate(found)] if problems else found
            for key in sorted(set().union(*sound).difference(keys, told)) if len(told) < _TELLING_MEMBERS else ():
                told.add(key)
                if fold(key) not in map(fold, (*names, url_name)) and len(told) <= _TELLING_MEMBERS:
                    text.notify(f'Not saved: "{key}", which only later records have. See --save_additional_columns.')
            yield RowBatch([_column(sound, name, first) for name in names if sound], numbers, problems)

    unit, names = "line" if traits[0] == "jsonl" else "record", [url_name] if bare else list(keys)
    return ListReader(text.label, traits, unit, names, rows, read, first_records=as_records(first))


def _column(records: Sequence[Mapping[str, Any]], name: str, first: Sequence[Any]) -> list[Any]:
    """A record may spell the key its own way, unless the first records show that spelling to be another column."""
    column = [record.get(name) for record in records]
    keys = {key for record in records if name not in record for key in record} if None in column else ()
    for key in sorted(key for key in keys if fold(key) == fold(name)):
        if not any(isinstance(record, dict) and key in record and name in record for record in first):
            column = [record.get(name, record.get(key, cell)) for record, cell in zip(records, column, strict=True)]
    return column


def _is_id_map(members: Mapping[str, Any], asked: Sequence[str]) -> bool:
    """From an object's first members. Otherwise it is a record, a set of columns, or a wrapper around the rows."""
    values = [value for value in members.values() if value is not None]
    rows = sum(_is_row(value, alone=len(members) == 1) for value in values)
    kinds = {dict if type(value) is dict else list if any(json_fields([value])) else str for value in values}
    if kinds not in ({dict}, {str}) or rows <= len(values) / 2:
        return False
    if kinds == {dict} and len(values) > 1 and len(set().union(*values)) == sum(map(len, values)):
        return False  # Records have keys in common.
    names = set(map(fold, asked))
    return rows >= _TELLING_MEMBERS or not any(
        key in names or _COLUMN_NAME.fullmatch(key) for key in map(fold, members)
    )


def _is_row(value: Any, *, alone: bool) -> bool:
    if not isinstance(value, dict):
        return is_address(value) if alone else holds_address(value)
    if any(key.isdigit() for key in value) or (alone and _is_id_map(value, ())):
        return False
    # An object of nothing but arrays is a set of columns.
    described = not alone and any(isinstance(cell, str | int) for cell in value.values())
    inner = [each for cell in value.values() if isinstance(cell, dict) for each in cell.values()]
    return any(map(is_address, value.values())) or (described and any(map(holds_address, [*value.values(), *inner])))


def _collections(
    scanner: JsonScanner, path: tuple[str, ...], records_key: str | None, asked: Sequence[str]
) -> Iterator[_Collection]:
    """Pass over the value that starts here, and report each collection in it."""
    opener, offset, first = scanner.peek(), scanner.offset, list[Any]()
    length = index = 0
    if opener == "[":
        for items in scanner.items():
            first, length = first + items[: 100 - len(first)], length + len(items)
        yield _Collection(path, offset, length, first)
    elif opener == "{" and len(path) < DEEPEST:
        above_the_rows = records_key and records_key.startswith("".join(f"{key}." for key in path))
        keyed, numbered = not above_the_rows and _is_id_map(scanner.first_members(_TELLING_MEMBERS), asked), False
        for count, key in enumerate(scanner.members()):
            numbered = numbered or (not count and key.isdigit())
            if keyed or numbered:
                first += [scanner.value()][: 100 - len(first)]
                length, index = length + 1, hash((index, key))
            elif count < _MOST_KEYS:
                yield from _collections(scanner, (*path, key), records_key, asked)
            elif path:
                scanner.value()
            else:
                raise scanner.error(f"its top object has over {_MOST_KEYS:,} keys, and is no map from ids to rows")
        # Numbered objects are records or, under a key, a column of pandas'.
        if (in_order := numbered and bool(path or isinstance(first[0], dict))) or keyed:
            yield _Collection(path, offset, length, first, index, is_id_map=not in_order)
    else:
        scanner.value()


def _choose(label: str, options: ListOptions, found: Sequence[_Collection]) -> list[_Collection]:
    """The collection of records that is the list, or the collections that are its columns."""
    tables: dict[str, list[_Collection]] = {}
    for each in found:
        key = ".".join(each.path if each.has_rows else (*each.path[:-1], ""))
        tables.setdefault(key, []).append(each)
    if key := options.records_key or "":
        named = [replace(each, is_id_map=True) for each in found if ".".join(each.path) == key]
        within = {name: table for name, table in tables.items() if name.rpartition(".")[0] == key}
        if not named and not within:
            raise ListError(
                f'{label} has no array under "{key}". Its arrays are: '
                f"{', '.join('.'.join(each.path) for each in found[:20])}. Give one of them as --records_key."
            )
        tables = {key: named} if named else within
    urls = {key: {n: cells for each in table for n, cells in each.urls.items()} for key, table in tables.items()}

    def rank(key: str) -> tuple[bool, ...]:
        """A map comes last, since a list's metadata, such as its licences, is often one."""
        columns, first = urls[key], tables[key][0]
        images, asked = any(map(mostly_images, columns.values())), fold(options.url_col or "") in columns
        return bool(columns), asked, images, not first.is_id_map, first.has_rows and bool(first.length)

    if (best := max(tables, key=rank, default=None)) is None:
        return []
    # Whatever has the same column is a list too, as the splits of a set are.
    alike = (key for key in tables if urls[key].keys() & urls[best].keys() and not tables[key][0].is_id_map)
    rivals = [key.rstrip(".") for key in dict.fromkeys([best, *alike, *(k for k in tables if rank(k) == rank(best))])]
    if urls[best] and len(rivals) > 1:
        rivals = list(filter(None, rivals))
        raise ListError(
            f"{label} has URLs under several keys: {', '.join(rivals[:20])}. "
            f"Choose one, as in --records_key {shlex.quote(rivals[0])}."
        )
    parent = tables[best][0].path[:-1]
    # An array of objects that lies beside columns is a column too.
    beside = [each for each in found if each.has_rows and not each.is_id_map and each.path[:-1] == parent]
    return tables[best] if tables[best][0].has_rows else [*tables[best], *beside]


def _values(text: TextFile, collection: _Collection | None, member: Callable[[str, Any], Any]) -> Records:
    """Batches of a collection's values, or of the top array's. `member` makes an object's key and value into one."""
    (scanner := JsonScanner(text)).skip_to(collection.offset if collection else 0)
    batch, count, start = list[Any](), 0, scanner.offset
    members = ([member(key, scanner.value())] for key in scanner.members())
    for items in chain(members if scanner.peek() == "{" else scanner.items(), [None]):
        batch += items or ()
        if items is None or scanner.offset - start >= _LEAST_BATCH_CHARACTERS:
            yield range(count + 1, (count := count + len(batch)) + 1), batch, scanner.offset - start
            batch, start = [], scanner.offset
    if collection is None:
        scanner.finish()


def _read_columns(text: TextFile, found: Sequence[_Collection]) -> ListReader:
    columns = {collection.path[-1]: collection for collection in found}

    def read(names: Sequence[str], wanted: Wanted) -> Batches:
        first = columns[names[0]]
        for name, other in ((name, columns[name]) for name in names):
            if (other.length, other.index) != (first.length, first.index):
                raise ListError(
                    f'The columns of {text.label} do not line up: "{names[0]}" has {first.length} values and '
                    f'"{name}" has {other.length}{" under other keys" * (other.length == first.length)}. '
                    "Correct the file, or leave one of them out."
                )
        cursors = [(cells or [] for _, cells, _ in _values(text, columns[name], lambda _, v: v)) for name in names]
        held, count = [list[Any]() for _ in names], 0
        # Each batch is as long as the shortest that a column has ready, which bounds it in bytes.
        while all(held := [cells or next(cursor, []) for cells, cursor in zip(held, cursors, strict=True)]):
            size = min(map(len, held))
            yield RowBatch([cells[:size] for cells in held], range(count + 1, (count := count + size) + 1))
            held = [cells[size:] for cells in held]

    rows = max((each.length for each in [each for each in found if each.urls] or found), default=None)
    first = [dict(zip(columns, row, strict=True)) for row in zip_longest(*(each.first for each in found))]
    traits = ["json", *text.traits, "parallel arrays"]
    return ListReader(text.label, traits, "record", list(columns), rows, read, first_records=first)
