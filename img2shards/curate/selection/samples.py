"""The sources' metadata as the rules see it and as it is written: one schema, with the joined columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from img2shards.curate.reshard.sources import Sources
from img2shards.dataset.query.database import Database, name_columns
from img2shards.dataset.query.samples import Stream
from img2shards.dataset.read.entries import ENTRY_COLUMNS, sample_rows
from img2shards.dataset.read.manifest import locate
from img2shards.dataset.schema import conform
from img2shards.errors import OptionError
from img2shards.lists.readers.arrays import is_string
from img2shards.lists.readers.reader import fold
from img2shards.records import CAPTION
from img2shards.threads import ordered_map

Mask: TypeAlias = NDArray[np.bool_]
"""A value for each sample of the sources, by its number."""

NUMBER = "_img2shards_number"
SOURCE_INDEX = "source_index"

_PLACES = [pa.field(name, pa.int64()) for name in (NUMBER, *ENTRY_COLUMNS[1:])]
_READERS = 4


def free_name(name: str, prefix: str, taken: Iterable[str]) -> str:
    """A name for a new column, which replaces none."""
    names = set(map(str.lower, taken))
    while name.lower() in names:
        name = prefix + name
    return name


def spelled(name: str, names: Sequence[str]) -> str | None:
    """Of the names, the one that a user or another file means by this one."""
    return name if name in names else next((each for each in names if fold(each) == fold(name)), None)


class SampleTable:
    def __init__(self, database: Database, sources: Sources, on_progress: Callable[[int, int], None]) -> None:
        self.database, self.sources, self._on_progress = database, sources, on_progress
        self.schema = sources.schema()
        self._additions: list[tuple[pa.Schema, Callable[[int, pa.Table], pa.Table], Sequence[str]]] = []
        if len(sources.manifests) > 1:
            field = pa.field(free_name(SOURCE_INDEX, "merged_", self.schema.names), pa.int32())

            def source_index(shard: int, rows: pa.Table) -> pa.Table:
                return pa.table({field.name: pa.repeat(locate(sources.first_shards, shard)[0], rows.num_rows)})

            self.add(pa.schema([field]), source_index)

    def add(self, fields: pa.Schema, make: Callable[[int, pa.Table], pa.Table], reads: Sequence[str] = ()) -> None:
        """Add or replace columns, which `make` gives for a shard's rows. Like a list's columns, they come first."""
        self._additions.append((fields, make, reads))
        self.schema = pa.schema([*fields, *(field for field in self.schema if field.name not in fields.names)])

    def column(self, name: str, flag: str) -> str:
        if (found := spelled(name, self.schema.names)) is None:
            raise OptionError(f'{self.sources.name} has no column "{name}" for --{flag}. {name_columns(self.schema)}')
        return found

    def use_as(self, role: str, name: str) -> None:
        """Make a column the caption or the label. The old one is saved, and stays where the new has no value."""
        saved = [free_name(role, "original_", self.schema.names)] if role in self.schema.names else []
        kind = self.schema.field(name).type
        if not (is_string(kind) or (role != CAPTION and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)))):
            raise OptionError(f"--{role}_col {name} holds {kind}. Name a column of text.")

        def values(shard: int, rows: pa.Table) -> pa.Table:
            new, old = conform(rows, pa.schema([(name, pa.string()), (role, pa.string())])).columns
            return pa.table({role: pc.coalesce(new, old)} | dict.fromkeys(saved, old))

        if name != role:
            self.add(pa.schema([(each, pa.string()) for each in (role, *saved)]), values, [name, role])

    def rows(self, shard: int, names: Sequence[str], mask: Mask | None = None) -> pa.Table:
        """Those of a shard's samples that are in the mask: these columns, NUMBER and ENTRY_COLUMNS."""
        needed, additions = {*names}, []
        for fields, make, reads in reversed(self._additions):
            if needed.intersection(fields.names):
                needed.update(reads)
                additions.append(make)
        rows, numbers = sample_rows(*self.sources.locate(shard), sorted(needed)), self.sources.numbers(shard)
        rows = rows.append_column(NUMBER, pa.array(np.arange(numbers.start, numbers.stop)))
        for make in reversed(additions):
            added = make(shard, rows)
            columns = (dict(zip(each.column_names, each.columns, strict=True)) for each in (rows, added))
            rows = pa.table(next(columns) | next(columns))
        rows = conform(rows, pa.schema([*map(self.schema.field, dict.fromkeys([*names, "key"])), *_PLACES]))
        return rows if mask is None else rows.filter(mask[numbers])

    def shards_in(self, mask: Mask | None) -> list[int]:
        return [shard for shard in self.sources.shards if mask is None or mask[self.sources.numbers(shard)].any()]

    def scan(self, names: Sequence[str], mask: Mask | None = None) -> Iterator[tuple[int, pa.Table]]:
        """Each shard that has samples in the mask, with its `rows`. A few are read ahead."""
        shards = self.shards_in(mask)
        tables = ordered_map(lambda shard: self.rows(shard, names, mask), shards, _READERS)
        for done, pair in enumerate(zip(shards, tables, strict=True), 1):
            yield pair
            self._on_progress(done, len(shards))

    @contextmanager
    def view(self, name: str, columns: dict[str, Any], tables: Callable[[], Iterator[pa.Table]]) -> Iterator[None]:
        """Let SQL read some tables under a name. `columns` gives their names and types."""
        schema = pa.schema(columns)
        streamed = Stream(schema, lambda: (table.rename_columns(schema.names).cast(schema) for table in tables()))
        with streamed.registered(self.database, name):
            yield

    def mask_of(self, query: str) -> Mask:
        """The samples whose numbers a query gives."""
        mask = np.zeros(self.sources.total, bool)
        for batch in self.database.sql(query).to_arrow_reader():
            mask[np.asarray(batch.column(0))] = True
        return mask

    def value(self, query: str) -> Any:
        """The one value of a query's first row, or None."""
        return next((row[0] for row in self.database.sql(query).fetchall()), None)
