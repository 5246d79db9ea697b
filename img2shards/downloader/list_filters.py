"""--where and --drop_duplicate_urls: leave rows out of a list before they get a key."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from img2shards.dataset.query.condition import Condition
from img2shards.dataset.query.database import connect
from img2shards.errors import ListError, OptionError, UsageError
from img2shards.lists import UrlList
from img2shards.lists.columns import find
from img2shards.lists.inference import declared_type, spelled_value
from img2shards.lists.readers.arrays import string_array, texts_of
from img2shards.lists.readers.reader import Batches, ListReader
from img2shards.records import URL
from img2shards.redaction import redact

_MOST_READINGS = 64
_VALUE_TYPES = {pa.float64(): (int, float), pa.bool_(): (bool,)}


def _readings(readers: Sequence[ListReader], name: str, condition: str) -> list[pa.DataType]:
    """The types that a column may be meant to have, the likeliest first. In text, most of its first cells decide."""
    reader = readers[0]
    if name.lower().replace('"', '""') not in condition.lower():
        return [reader.type_of(name)]
    if reader.schema and name not in reader.partitions:
        return [declared_type(readers, name, "where")]
    values = [value for value in map(spelled_value, texts_of(reader.sample.get(name, []))) if value is not None]
    for kind, types in _VALUE_TYPES.items():
        if 2 * sum(type(value) in types and abs(value) < 10**15 for value in values) > len(values):
            return [kind, pa.string()]
    return [pa.string()] if values else [pa.string(), pa.float64()]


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
        if isinstance(column, pa.Array):
            return column
        if kind not in _VALUE_TYPES:
            # CSV has no other way to say NULL than an empty cell.
            return string_array(texts_of(column) if reader.is_json else [cell or None for cell in column])
        values, types = [_number_or_truth(cell) for cell in texts_of(column)], (*_VALUE_TYPES[kind], type(None))
        if name not in self._told and (misfits := [value for value in values if type(value) not in types]):
            self._told.add(name)
            shown = redact(str(misfits[0]))
            self._notify(f'{reader.label} has {shown!r:.60} in "{name}". To --where, such cells are NULL.')
        return pa.array([value if type(value) in types else None for value in values], kind)

    def __call__(self, reader: ListReader, names: Sequence[str]) -> Batches:
        """A line that cannot be read cannot be judged. It stays, and so is counted as a failure."""
        used = {name: find(reader, name, "where") for name in self._condition.columns}
        wanted = list(dict.fromkeys([*names, *used.values()]))
        with connect(threads=1, spills=False) as database, closing(reader.batches(wanted)) as batches:
            for batch in batches:
                try:
                    cells = {n: self._cells(batch.columns[wanted.index(own)], n, reader) for n, own in used.items()}
                    passes = self._condition.mask(database, pa.table(cells or {"": pa.nulls(len(batch.numbers))}))
                except pa.ArrowException as error:
                    raise ListError(f"--where cannot read {reader.label} as it did the first file: {error}.") from error
                kept = [passed or index in batch.problems for index, passed in enumerate(passes.to_pylist())]
                yield replace(batch, columns=batch.columns[: len(names)], kept=kept)


def _number_or_truth(cell: str | None) -> Any:
    """In a column of numbers, 007 is one too."""
    if isinstance(value := spelled_value(cell), bool | None):
        return value
    try:
        return float(value)
    except ValueError:
        return value


def without_repeated_urls(url_list: UrlList, work_dir: str | None) -> UrlList:
    """The list with only the first row of each URL. DuckDB finds those, on disk if need be, and a bit a row is kept."""
    if not url_list.rereadable:
        raise UsageError("--drop_duplicate_urls reads the list twice, which a pipe does not allow. Save it to a file.")
    limit, counts = url_list.options.limit, [0] * len(url_list.files)
    with connect(work_dir) as database:
        database.execute("CREATE TABLE listed (hash UHUGEINT)")
        # Whether a row is a repeat depends only on those before it, so a trial with --limit need not read them all.
        total, next_count = 0, limit or 0
        chunks = ((index, rows) for index in range(len(counts)) for rows in filter(len, url_list.tables(index)))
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
