"""Read a JSON document: an array of records, such an array under a key, or an object of parallel columns."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from img2shards.errors import ListError
from img2shards.lists.files.text import TextFile
from img2shards.lists.readers.json.records import Records, read_records
from img2shards.lists.readers.json.scanner import JsonScanner
from img2shards.lists.readers.json.values import JsonColumn
from img2shards.lists.readers.reader import ListReader, RowBatch, fold, is_address
from img2shards.options.lists import ListOptions

_MOST_KEYS = 10_000
_DEEPEST = 8
_LEAST_BATCH_CHARACTERS = 100_000
_SHAPES = "A JSON list is an array of records, such an array under a key, or an object with an array per column."


@dataclass(frozen=True)
class _Collection:
    """An array in the document, or an object keyed by row number, which is how pandas writes a column."""

    path: tuple[str, ...]
    offset: int
    length: int
    first: list[Any]
    index: int | None = None
    """For an object, a hash of its keys in order."""

    @property
    def key(self) -> str:
        return ".".join(self.path)

    def has_records(self, url_name: str) -> bool:
        records = [value for value in self.first if isinstance(value, dict)]
        return any(fold(key) == url_name for record in records for key in record)

    def has_records_with_urls(self) -> bool:
        return any(is_address(cell) for value in self.first if isinstance(value, dict) for cell in value.values())


def read_json_document(text: TextFile, options: ListOptions, asked: Sequence[str]) -> ListReader:
    with JsonScanner(text) as scanner:
        if scanner.peek() != "{":
            if options.records_key:
                raise ListError(f"{text.label} is not a JSON object, so it has no keys. Drop --records_key.")
            return _read_array(text, options, asked, None)
        text.source.make_seekable()
    with JsonScanner(text) as scanner:
        found = list(_find_collections(scanner, (), text.label))
        scanner.finish()

    url_name = fold(options.url_col or "url")
    keys = ", ".join(collection.key for collection in found[:20])
    if options.records_key:
        chosen = [collection for collection in found if collection.key == options.records_key]
        found = [collection for collection in found if ".".join(collection.path[:-1]) == options.records_key]
        if not chosen and not found:
            raise ListError(
                f'{text.label} has no array under "{options.records_key}". Its arrays are: {keys}. '
                "Give one of them as --records_key."
            )
    else:
        named = [collection for collection in found if collection.has_records(url_name)]
        others = [collection for collection in found if collection in named or collection.has_records_with_urls()]
        chosen = named if options.url_col and named else others
    if not chosen:
        holders = [each for each in found if fold(each.path[-1]) == url_name or any(map(is_address, each.first))]
        parents = dict.fromkeys(collection.path[:-1] for collection in holders)
        if len(parents) == 1:
            return _read_columns(text, [collection for collection in found if collection.path[:-1] in parents])
        if parents:
            raise _several(text, [".".join(parent) for parent in parents if parent])
        chosen = [collection for collection in found if not collection.length or isinstance(collection.first[0], dict)][
            :1
        ]
    if len(chosen) > 1:
        raise _several(text, [collection.key for collection in chosen])
    if not chosen:
        raise ListError(f"Found no URLs in {text.label}. {_SHAPES}")
    return _read_array(text, options, asked, chosen[0])


def _several(text: TextFile, keys: Sequence[str]) -> ListError:
    return ListError(
        f"{text.label} has URLs under several keys: {', '.join(keys[:20])}. Choose one, as in --records_key {keys[0]}."
    )


def _find_collections(scanner: JsonScanner, path: tuple[str, ...], label: str) -> Iterator[_Collection]:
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
        for count, key in enumerate(scanner.members()):
            if length or (not count and key.isdigit()):
                value = scanner.value()
                first += [value][: 100 - len(first)]
                length, index = length + 1, hash((index, key))
            elif count == _MOST_KEYS and not path:
                raise ListError(f"{label} is an object with more than {_MOST_KEYS:,} keys. {_SHAPES}")
            else:
                yield from _find_collections(scanner, (*path, key), label)
        if length and (path or isinstance(first[0], dict)):
            yield _Collection(path, offset, length, first, index)
    else:
        scanner.value()


def _values(scanner: JsonScanner, collection: _Collection | None) -> Iterator[list[Any]]:
    """Batches of a collection' values, or of the top array's. Each ends where the scanner stands."""
    if collection is not None:
        scanner.skip_to(collection.offset)
    batch: list[Any] = []
    start = scanner.offset
    for items in ([scanner.value()] for _ in scanner.members()) if scanner.peek() == "{" else scanner.items():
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
    def records() -> Records:
        count, offset = 0, collection.offset if collection else 0
        with JsonScanner(text) as scanner:
            for values in _values(scanner, collection):
                yield range(count + 1, count + len(values) + 1), values, scanner.offset - offset
                count, offset = count + len(values), scanner.offset

    shape = f'records under "{collection.key}"' if collection and collection.path else "an array of records"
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
    rows = max((collection.length for collection in found if any(map(is_address, collection.first))), default=None)
    rows = max(collection.length for collection in found) if rows is None else rows
    return ListReader(text.label, traits, "record", list(columns), rows, lambda: sample, batches, check=check)
