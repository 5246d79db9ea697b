"""--where and --drop_duplicate_urls: leave rows out of a list before they get a key."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from img2shards.dataset.query.condition import Condition
from img2shards.dataset.query.database import connect
from img2shards.errors import ListError, OptionError, UsageError
from img2shards.lists import RowTest, UrlList
from img2shards.lists.columns import find
from img2shards.lists.readers.arrays import is_string, plain_type, text_array, texts_of
from img2shards.lists.readers.json.values import JsonColumn
from img2shards.lists.readers.reader import ListReader
from img2shards.lists.schema import declared_type
from img2shards.records import URL

_SPELLINGS = {
    # With leading zeros, or more digits than a double holds, it is an id.
    pa.float64(): r"(?i)^[-+]?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,2})?$",
    pa.bool_(): r"(?i)^(true|false)$",
}
_NUMBER = r"(?i)^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)$"
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none")
_MOST_READINGS = 64
_BATCH_ROWS = 100_000


def _readings(readers: Sequence[ListReader], name: str, condition: str) -> list[pa.DataType]:
    """The types that a column may be meant to have, the likeliest first. In text, most of its first cells decide."""
    reader = readers[0]
    if name.lower().replace('"', '""') not in condition.lower():
        return [plain_type(reader.schema.field(name).type) if reader.schema else pa.string()]
    if reader.schema and name not in reader.partitions:
        return [declared_type(readers, name, "where")]
    first = reader.sample().get(name, ())
    cells = [cell.strip() for cell in texts_of(JsonColumn(first)) if cell and cell.strip().lower() not in _MISSING]
    for kind, spelling in _SPELLINGS.items():
        if 2 * sum(bool(re.match(spelling, cell)) for cell in cells) > len(cells):
            return [kind, pa.string()]
    return [pa.string()] if cells else [pa.string(), pa.float64()]


class Where:
    """A condition on a list's own columns, saved or not. Making one checks it against the first file."""

    def __init__(self, text: str, readers: Sequence[ListReader], notify: Callable[[str], None]) -> None:
        self._notify, self._told, reader = notify, set[str](), readers[0]
        # SQL reaches the fields of a typed column by itself.
        names = dict.fromkeys([*reader.names, *reader.partitions] if reader.schema else reader.all_names)
        choices = [_readings(readers, name, text) for name in names]
        errors = []
        with connect(threads=1, spills=False) as database:
            for kinds in itertools.islice(itertools.product(*choices), _MOST_READINGS):
                self._schema = pa.schema(zip(names, kinds, strict=True))
                try:
                    self._condition = Condition(database, text, self._schema)
                    return
                except OptionError as error:
                    errors.append(error)
        raise errors[0]

    def _cells(self, column: Any, name: str, reader: ListReader) -> pa.Array:
        kind = self._schema.field(name).type
        if isinstance(column, pa.Array) and not (is_string(column.type) and kind in _SPELLINGS):
            return column
        texts = text_array(column, "replace")
        if kind not in _SPELLINGS:
            # CSV has no other way to say NULL than an empty cell.
            return texts if isinstance(column, JsonColumn) else pc.if_else(pc.equal(texts, ""), None, texts)
        texts = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
        fits = pc.match_substring_regex(texts, _SPELLINGS[kind] if pa.types.is_boolean(kind) else _NUMBER)
        misfits = (cell for cell in texts.filter(pc.invert(fits)).to_pylist() if cell not in _MISSING)
        if name not in self._told and (misfit := next(misfits, None)):
            self._told.add(name)
            self._notify(f'{reader.label} has {misfit!r:.60} in "{name}". To --where, such cells are NULL.')
        return pc.if_else(fits, texts, None).cast(kind)

    @contextmanager
    def __call__(self, reader: ListReader) -> Iterator[RowTest]:
        used = self._condition.columns
        with connect(threads=1, spills=False) as database:

            def passes(columns: Sequence[Any]) -> list[bool]:
                try:
                    cells = {name: self._cells(each, name, reader) for name, each in zip(used, columns, strict=False)}
                    rows = pa.table(cells) if cells else pa.table({"": pa.nulls(len(columns[0]))})
                    return list(self._condition.mask(database, rows).to_pylist())
                except pa.ArrowException as error:
                    raise ListError(f"--where cannot read {reader.label} as it did the first file: {error}.") from error

            yield RowTest([find(reader, name, "where") for name in used] or reader.names[:1], passes)


def without_repeated_urls(url_list: UrlList, work_dir: str | None) -> UrlList:
    """The list with only the first row of each URL. DuckDB finds those, on disk if need be, and a bit a row is kept."""
    if not url_list.rereadable:
        raise UsageError("--drop_duplicate_urls reads the list twice, which a pipe does not allow. Save it to a file.")
    limit, counts = url_list.options.limit, [0] * len(url_list.files)
    with connect(work_dir) as database:
        database.execute("CREATE TABLE listed (hash UHUGEINT)")
        # Whether a row is a repeat depends only on those before it, so a trial with --limit need not read them all.
        total, next_count = 0, limit or 0
        chunks = ((index, rows) for index in range(len(counts)) for rows in url_list.chunks(index, _BATCH_ROWS))
        for index, rows in chunks:
            database.from_arrow(rows.select([URL])).project(f"md5_number({URL})").insert_into("listed")
            counts[index], total = counts[index] + len(rows), total + len(rows)
            if limit and total >= next_count:
                if database.sql("SELECT count(DISTINCT hash) FROM listed").fetchall()[0][0] >= limit:
                    break
                next_count = 2 * total
        first = "hash IS NULL OR rowid = min(rowid) OVER (PARTITION BY hash)"
        is_first = database.sql(f"SELECT {first} FROM listed ORDER BY rowid").to_arrow_table().column(0)
    url_list = url_list.keeping(is_first, counts)
    repeats = total - pc.sum(is_first, min_count=0).as_py()
    notice = f"Leaving out {repeats:,} of {total:,} rows, which repeat an earlier row's URL."
    return replace(url_list, notices=(*url_list.notices, notice))
