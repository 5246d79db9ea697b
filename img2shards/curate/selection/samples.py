"""One or more folders as a single table, whose samples are numbered from first to last."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from img2shards.dataset.query.database import Database, name_columns
from img2shards.dataset.query.samples import Stream, sample_schema
from img2shards.dataset.read.entries import ENTRY_COLUMNS, computed_hashes, sample_rows
from img2shards.dataset.read.manifest import Manifest, locate, open_manifest, running_total
from img2shards.dataset.schema import conform
from img2shards.dataset.splits import SPLIT, split_folders
from img2shards.errors import OptionError, UsageError
from img2shards.execution.engine import Observer
from img2shards.folder.folder import Folder
from img2shards.folder.locks import reading
from img2shards.folder.takedowns import Takedowns, read_takedowns
from img2shards.lists import fold, is_string
from img2shards.machine import ordered_map
from img2shards.options.job import StorageOptions
from img2shards.records import CAPTION, LABEL

Mask: TypeAlias = NDArray[np.bool_]
"""A value for each sample of the sources, by its number."""

NUMBER = "_img2shards_number"
HASH = "_img2shards_hash"
"""May be asked for like a column: the hash of the downloaded bytes, by whichever algorithm a source used."""

_PLACES = [pa.field(name, pa.int64()) for name in (NUMBER, *ENTRY_COLUMNS[1:])]
_READERS = 4
_KEY_DIGITS = 9


@dataclass(frozen=True)
class Sources:
    """Here `shard` is a position among the shards of all the folders."""

    manifests: Sequence[Manifest]
    splits: Sequence[str | None]
    """For each folder, its name in the split set that was given, if it is part of one."""
    schemas: Sequence[pa.Schema]
    first_shards: "array[int]"
    starts: "array[int]"
    """The number of each shard's first sample, and then the total."""

    @classmethod
    @contextmanager
    def open(cls, locations: Iterable[str], options: StorageOptions, *, remedy: str | None) -> Iterator["Sources"]:
        """No command rewrites their shards until the block ends. With a `remedy`, an incomplete one is refused."""
        folders = [pair for location in locations for pair in split_folders(Folder(location, options)).items()]
        if not folders:
            raise OptionError("There is no source. Give the folder to copy, and then the new folder.")
        if len({folder.identity for _, folder in folders}) < len(folders):
            raise OptionError("A source is given twice, which would repeat its samples. Give each folder once.")
        with ExitStack() as locks:
            for _, folder in folders:
                locks.enter_context(reading(folder))
            manifests = [open_manifest(folder.url, options, remedy=remedy) for _, folder in folders]
            named = [replace(each, folder=folder) for each, (_, folder) in zip(manifests, folders, strict=True)]
            yield cls.of(named, [split for split, _ in folders])

    @classmethod
    def of(cls, manifests: Sequence[Manifest], splits: Sequence[str | None] = ()) -> "Sources":
        first_shards = running_total(len(each.shards) for each in manifests)
        starts = running_total(each.count(shard) for each in manifests for shard in each.shards)
        return cls(
            manifests, splits or [None] * len(manifests), list(map(sample_schema, manifests)), first_shards, starts
        )

    @cached_property
    def sets(self) -> list[str]:
        """For each folder, the name of the set that it is or is a split of."""
        names = (each.folder.name for each in self.manifests)
        return [name.rpartition("/")[0] if split else name for name, split in zip(names, self.splits, strict=True)]

    @property
    def merged(self) -> bool:
        return len(set(self.sets)) > 1

    @property
    def name(self) -> str:
        return " with ".join(dict.fromkeys(self.sets))

    @property
    def total(self) -> int:
        return self.starts[-1]

    @property
    def shards(self) -> range:
        return range(self.first_shards[-1])

    def numbers(self, shard: int) -> slice:
        return slice(self.starts[shard], self.starts[shard + 1])

    def source_of(self, shard: int) -> int:
        return locate(self.first_shards, shard)[0]

    def takedowns(self) -> Takedowns:
        return read_takedowns(*(each.folder for each in self.manifests))

    def locate(self, shard: int) -> tuple[Manifest, int]:
        """The folder that has a shard, and the shard's position there."""
        source, position = locate(self.first_shards, shard)
        return self.manifests[source], position

    def schema(self) -> pa.Schema:
        """Every column that any of the folders has."""
        try:
            return pa.unify_schemas(self.schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise UsageError(
                f"{self.name} cannot be merged, since a column has types that do not fit ({error}). Download the "
                "lists with the same type for it, or without it."
            ) from error


def free_name(name: str, prefix: str, taken: Iterable[str]) -> str:
    """A name for a new column, which replaces none."""
    names = set(map(str.lower, taken))
    while name.lower() in names:
        name = prefix + name
    return name


def spelled(name: str, names: Sequence[str]) -> str | None:
    """Of the names, the one that a user or another file means by this one."""
    return name if name in names else next((each for each in names if fold(each) == fold(name)), None)


def key_text(numbers: pa.Array | pa.ChunkedArray, sources: Sources) -> pa.Array:
    """The new keys of samples whose own may clash."""
    return pc.utf8_lpad(numbers.cast(pa.string()), max(_KEY_DIGITS, len(str(sources.total - 1))), "0")


class SampleTable:
    """The sources' metadata as the rules see it and as it is written: one schema, with the joined columns."""

    def __init__(self, database: Database, sources: Sources, observer: Observer) -> None:
        self.database, self.sources, self.observer = database, sources, observer
        self.schema = sources.schema()
        self._additions: list[tuple[pa.Schema, Callable[[int, pa.Table], pa.Table], Sequence[str]]] = []
        self.index_column = free_name("source_index", "merged_", self.schema.names)
        if sources.merged:
            indexes = list(map(list(dict.fromkeys(sources.sets)).index, sources.sets))
            self._add_by_folder(pa.field(self.index_column, pa.int32()), indexes)
        if any(sources.splits):
            self._add_by_folder(pa.field(SPLIT, pa.string()), sources.splits)

    def _add_by_folder(self, field: pa.Field, values: Sequence[Any]) -> None:
        def column(shard: int, rows: pa.Table) -> pa.Table:
            value = values[self.sources.source_of(shard)]
            return (
                conform(rows, pa.schema([field]))
                if value is None
                else pa.table({field.name: pa.repeat(value, len(rows))})
            )

        self.add(pa.schema([field]), column, [field.name])

    def add(self, fields: pa.Schema, make: Callable[[int, pa.Table], pa.Table], reads: Sequence[str] = ()) -> None:
        """Add or replace columns, which `make` gives for a shard's rows. Like a list's columns, they come first."""
        self._additions.append((fields, make, reads))
        self.schema = pa.schema([*fields, *(field for field in self.schema if field.name not in fields.names)])

    def rename(self, old: str, new: str | None) -> None:
        """None takes the column away."""
        field = self.schema.field(old)
        if new:
            self.add(
                pa.schema([field.with_name(new)]),
                lambda _, rows: conform(rows, pa.schema([field])).rename_columns([new]),
                [old],
            )
        self.schema = self.schema.remove(self.schema.names.index(old))

    def column(self, name: str, flag: str) -> str:
        if (found := spelled(name, self.schema.names)) is None:
            raise OptionError(f'{self.sources.name} has no column "{name}" for --{flag}. {name_columns(self.schema)}')
        return found

    def use_as(self, role: str, name: str) -> None:
        """Make a column the caption or the label. The old one is saved, and stays where the new has no value."""
        saved = [free_name(role, "original_", self.schema.names)] if role in self.schema.names and role != name else []
        kind = self.schema.field(name).type
        if not (is_string(kind) or (role != CAPTION and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)))):
            raise OptionError(f"--{role}_col {name} holds {kind}. Name a column of text.")

        def values(shard: int, rows: pa.Table) -> pa.Table:
            new, old = (conform(rows, pa.schema([(each, pa.string())]))[each] for each in (name, role))
            if role == LABEL:
                new, old = (pc.if_else(pc.equal(each, ""), None, each) for each in (new, old))
            return pa.table({role: pc.coalesce(new, old)} | dict.fromkeys(saved, old))

        self.add(pa.schema([(each, pa.string()) for each in (role, *saved)]), values, [name, role])

    def rows(self, shard: int, names: Sequence[str], mask: Mask | None = None) -> pa.Table:
        """A shard's samples that are in the mask: these columns, null where absent, NUMBER and ENTRY_COLUMNS."""
        hashed = computed_hashes(self.sources.schemas[self.sources.source_of(shard)].names) if HASH in names else []
        needed, additions = {*names, *hashed}, []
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
        if hashed:
            rows = rows.append_column(
                HASH, pc.coalesce(*conform(rows, pa.schema(dict.fromkeys(hashed, pa.string()))).columns)
            )
        known = self.schema.names
        fields = (
            self.schema.field(name) if name in known else (name, pa.string()) for name in dict.fromkeys([*names, "key"])
        )
        rows = conform(rows, pa.schema([*fields, *_PLACES]))
        return rows if mask is None else rows.filter(mask[numbers])

    def shards_in(self, mask: Mask | None) -> list[int]:
        return [shard for shard in self.sources.shards if mask is None or mask[self.sources.numbers(shard)].any()]

    def scan(self, names: Sequence[str], mask: Mask | None = None) -> Iterator[tuple[int, pa.Table]]:
        """Each shard that has samples in the mask, with its `rows`. A few are read ahead."""
        shards = self.shards_in(mask)
        tables = ordered_map(lambda shard: self.rows(shard, names, mask), shards, _READERS)
        for done, pair in enumerate(zip(shards, tables, strict=True), 1):
            yield pair
            self.observer.count("Choosing", done, len(shards))

    def store(self, name: str, columns: dict[str, Any], tables: Iterator[pa.Table], query: str = "FROM rows") -> None:
        """Make an SQL table of what a query gives for some tables. `columns` gives their names and types."""
        schema = pa.schema(columns)
        stream = Stream(schema, lambda: (table.rename_columns(schema.names).cast(schema) for table in tables))
        with stream.registered(self.database, "rows"):
            self.database.sql(f"CREATE OR REPLACE TABLE {name} AS {query}")

    def store_by_key(self, name: str, schema: pa.Schema, read: Callable[[Manifest], Iterator[pa.Table]]) -> None:
        """Make an SQL table of what `read` gives for each folder, with a sample's `number` in place of its `key`."""
        recorded = (
            rows.select(schema.names).add_column(0, "folder", pa.repeat(index, len(rows)))
            for index, manifest in enumerate(self.sources.manifests)
            for rows in read(manifest)
        )
        self.store(name, {"folder": pa.int64()} | dict(zip(schema.names, schema.types, strict=True)), recorded)
        keys = (
            pa.table([pa.repeat(self.sources.source_of(shard), len(rows)), rows["key"], rows[NUMBER]], [*"fkn"])
            for shard, rows in (self.scan([]) if self.value(f"FROM {name} LIMIT 1") is not None else ())
        )
        joined = f"SELECT * EXCLUDE (folder, key) FROM rows JOIN {name} USING (folder, key) ORDER BY ALL"
        self.store(name, {"folder": pa.int64(), "key": pa.string(), "number": pa.int64()}, keys, joined)

    def mask_of(self, query: str) -> Mask:
        """The samples whose numbers a query gives."""
        mask = np.zeros(self.sources.total, bool)
        for batch in self.database.sql(query).to_arrow_reader():
            mask[np.asarray(batch.column(0))] = True
        return mask

    def value(self, query: str) -> Any:
        """The one value of a query's first row, or None."""
        return next((row[0] for row in self.database.sql(query).fetchall()), None)
