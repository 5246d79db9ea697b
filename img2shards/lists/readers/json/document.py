"""Read a JSON document: an array of records, at the top or under a key; parallel columns; or a map from ids."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from img2shards.errors import ListError
from img2shards.lists.files.text import TextFile
from img2shards.lists.first_release import FIRST_RULES
from img2shards.lists.readers.json.id_maps import TELLING_MEMBERS, as_record, id_column, is_id_map
from img2shards.lists.readers.json.records import Records, read_records
from img2shards.lists.readers.json.scanner import JsonScanner
from img2shards.lists.readers.json.values import JsonColumn
from img2shards.lists.readers.reader import ListReader, RowBatch, fold
from img2shards.lists.urls import holds_address, is_address
from img2shards.options.lists import ListOptions

_MOST_KEYS = 10_000
_DEEPEST = 8
_LEAST_BATCH_CHARACTERS = 100_000
_SHAPES = (
    "A JSON list is an array of records, such an array under a key, an object with an array per column, "
    "or an object that maps ids to URLs or to records."
)


@dataclass(frozen=True)
class _Collection:
    """An array in the document, or an object keyed by id or by row number. pandas writes a column so."""

    path: tuple[str, ...]
    offset: int
    length: int
    first: list[Any]
    index: int | None = None
    """For an object, a hash of its keys in order."""
    is_id_map: bool = False
    """It is an object whose keys are ids of another kind than row numbers."""

    @property
    def key(self) -> str:
        return ".".join(self.path)

    def has_records(self, url_name: str) -> bool:
        records = [value for value in self.first if isinstance(value, dict)]
        return any(fold(key) == url_name for record in records for key in record)

    def has_urls(self) -> bool:
        return any(map(holds_address, self.first))

    def has_records_with_urls(self) -> bool:
        return any(is_address(cell) for value in self.first if isinstance(value, dict) for cell in value.values())


def read_json_document(text: TextFile, options: ListOptions, asked: Sequence[str]) -> ListReader:
    with JsonScanner(text) as scanner:
        if scanner.peek() != "{":
            if options.records_key:
                raise ListError(f"{text.label} is not a JSON object, so it has no keys. Drop --records_key.")
            return _read_array(text, options, asked, None)
        text.source.make_seekable()

    def is_map(scanner: JsonScanner, path: tuple[str, ...]) -> bool:
        above_the_rows = (options.records_key or "").startswith("".join(f"{key}." for key in path))
        if text.rules == FIRST_RULES or (options.records_key and above_the_rows):
            return False
        return is_id_map(scanner.first_members(TELLING_MEMBERS), asked)

    with JsonScanner(text) as scanner:
        found = list(_find_collections(scanner, (), text.label, is_map))
        scanner.finish()
    rows = _choose(text, options, found)
    return _read_array(text, options, asked, rows) if isinstance(rows, _Collection) else _read_columns(text, rows)


def _choose(text: TextFile, options: ListOptions, found: Sequence[_Collection]) -> _Collection | list[_Collection]:
    """The collection of records that is the list, or the collections that are its columns."""
    url_name, key = fold(options.url_col or "url"), options.records_key
    if key:
        chosen = [each for each in found if each.key == key]
        if not chosen and not any(".".join(each.path[:-1]) == key for each in found):
            raise ListError(
                f'{text.label} has no array under "{key}". Its arrays are: '
                f"{', '.join(each.key for each in found[:20])}. Give one of them as --records_key."
            )
        found = [each for each in found if ".".join(each.path[:-1]) == key]
    # A map comes second, since a list's metadata, such as its licences, is often one.
    maps, found = [each for each in found if each.is_id_map], [each for each in found if not each.is_id_map]
    if not key:
        named = [each for each in found if each.has_records(url_name)]
        others = [each for each in found if each in named or each.has_records_with_urls()]
        chosen = named if options.url_col and named else others
    if not chosen:
        holders = [each for each in found if each.path and (fold(each.path[-1]) == url_name or each.has_urls())]
        parents = dict.fromkeys(each.path[:-1] for each in holders)
        if len(parents) == 1:
            return [each for each in found if each.path[:-1] in parents]
        if parents:
            raise _several(text, [".".join(parent) for parent in parents if parent])
        records = [each for each in found if not each.length or isinstance(each.first[0], dict)]
        chosen = [each for each in records if _has_nested_urls(each.first)] or maps or records[:1]
    if len(chosen) > 1:
        raise _several(text, [each.key for each in chosen])
    if not chosen:
        raise ListError(f"Found no URLs in {text.label}. {_SHAPES}")
    return chosen[0]


def _has_nested_urls(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list) and depth < _DEEPEST:
        return any(
            _has_nested_urls(each, depth + 1) for each in (value.values() if isinstance(value, dict) else value[:10])
        )
    return is_address(value)


def _several(text: TextFile, keys: Sequence[str]) -> ListError:
    return ListError(
        f"{text.label} has URLs under several keys: {', '.join(keys[:20])}. Choose one, as in --records_key {keys[0]}."
    )


def _find_collections(
    scanner: JsonScanner, path: tuple[str, ...], label: str, is_map: Callable[[JsonScanner, tuple[str, ...]], bool]
) -> Iterator[_Collection]:
    """Pass over the value that starts here, and report each collection in it."""
    opener, offset = scanner.peek(), scanner.offset
    first: list[Any] = []
    length = index = 0
    if opener == "[":
        for items in scanner.items():
            first += items[: 100 - len(first)]
            length += len(items)
        yield _Collection(path, offset, length, first)
    elif opener == "{" and len(path) < _DEEPEST:
        keyed = is_map(scanner, path)
        numbered = False
        for count, key in enumerate(scanner.members()):
            numbered = numbered or (not count and key.isdigit())
            if keyed or numbered:
                value = scanner.value()
                first += [value][: 100 - len(first)]
                length, index = length + 1, hash((index, key))
            elif count == _MOST_KEYS and not path:
                raise ListError(f"{label} is an object with more than {_MOST_KEYS:,} keys. {_SHAPES}")
            else:
                yield from _find_collections(
                    scanner, (*path, key), label, is_map if count < _MOST_KEYS else lambda *_: False
                )
        # Numbered objects are records or, under a key, a column of pandas'.
        if numbered and (path or isinstance(first[0], dict)):
            yield _Collection(path, offset, length, first, index)
        elif keyed:
            yield _Collection(path, offset, length, first, index, is_id_map=True)
    else:
        scanner.value()


def _values(
    scanner: JsonScanner, collection: _Collection | None, member: Callable[[str, Any], Any] = lambda key, value: value
) -> Iterator[list[Any]]:
    """Batches of a collection's values, or of the top array's. `member` makes an object's key and value into one."""
    if collection is not None:
        scanner.skip_to(collection.offset)
    batch: list[Any] = []
    start = scanner.offset
    for items in (
        ([member(key, scanner.value())] for key in scanner.members()) if scanner.peek() == "{" else scanner.items()
    ):
        batch += items
        if scanner.offset - start >= _LEAST_BATCH_CHARACTERS:
            yield batch
            batch, start = [], scanner.offset
    yield batch
    if collection is None:
        scanner.finish()


def _read_array(
    text: TextFile, options: ListOptions, asked: Sequence[str], collection: _Collection | None
) -> ListReader:
    member = partial(
        as_record, id_name=id_column(collection.first if collection else ()), url_name=options.url_col or "url"
    )

    def records() -> Records:
        count, offset = 0, collection.offset if collection else 0
        with JsonScanner(text) as scanner:
            for values in _values(scanner, collection, member):
                yield range(count + 1, count + len(values) + 1), values, scanner.offset - offset
                count, offset = count + len(values), scanner.offset

    shape = f'records under "{collection.key}"' if collection and collection.path else "an array of records"
    if collection and collection.index is not None and not collection.path:
        shape = "records by id"
    reader = read_records(text, ["json", *text.traits, shape], "record", records, options.url_col, asked)
    return reader if collection is None else replace(reader, rows=collection.length)


def _read_columns(text: TextFile, found: Sequence[_Collection]) -> ListReader:
    columns = {collection.path[-1]: collection for collection in found}

    def check(names: Sequence[str]) -> None:
        first, *others = (columns[name] for name in names)
        for other in others:
            if (other.length, other.index) != (first.length, first.index):
                raise ListError(
                    f'The columns of {text.label} do not line up: "{first.key}" has {first.length} values and '
                    f'"{other.key}" has {other.length}{" under other keys" * (other.length == first.length)}. '
                    "Correct the file, or leave one of them out."
                )

    def batches(names: Sequence[str]) -> Generator[RowBatch, None, None]:
        with ExitStack() as stack:
            cursors = [_values(stack.enter_context(JsonScanner(text)), columns[name]) for name in names]
            held: list[list[Any]] = [[] for _ in names]
            count = 0
            # Each batch is as long as the shortest that a column has ready, which bounds it in bytes.
            while all(held := [cells or next(cursor, []) for cells, cursor in zip(held, cursors, strict=True)]):
                size = min(map(len, held))
                yield RowBatch([JsonColumn(cells[:size]) for cells in held], range(count + 1, count + size + 1))
                held, count = [cells[size:] for cells in held], count + size

    traits = ["json", *text.traits, "parallel arrays"]
    sample = {name: collection.first for name, collection in columns.items()}
    rows = max((collection.length for collection in found if collection.has_urls()), default=None)
    rows = max(collection.length for collection in found) if rows is None else rows
    return ListReader(text.label, traits, "record", list(columns), rows, lambda: sample, batches, check=check)
