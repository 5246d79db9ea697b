"""Read the shards, rows and pictures of a report. One that cannot be read is a line on the page, not the end of it."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import pyarrow as pa

from img2shards.dataset.query.columns import for_sql, sql_schema, stored_names
from img2shards.dataset.query.condition import require_one_condition
from img2shards.dataset.query.database import Database, columns_read, user_errors
from img2shards.dataset.query.samples import (
    FAILURES,
    Stream,
    failure_rows,
    hosts_of,
    with_split,
)
from img2shards.dataset.read.entries import computed_hash, entries_of, read_samples, sample_rows
from img2shards.dataset.read.manifest import Manifest, locate, make_manifest, open_manifest
from img2shards.dataset.read.presentation import caption_of
from img2shards.dataset.read.reader import KeyIndex
from img2shards.dataset.schema import merged_schema, shard_schema
from img2shards.errors import DamageError, Img2ShardsError
from img2shards.execution.engine import Observer
from img2shards.folder.inventory import Inventory
from img2shards.images.previews import thumbnail
from img2shards.machine import ordered_map
from img2shards.options.dataset import ReportOptions
from img2shards.records import CAPTION, LABEL, MEASURES, URL
from img2shards.redaction import redact

T = TypeVar("T")

_THUMBNAIL = 224
_READERS = 8

NUMBERS = [name for name in MEASURES if name != "phash"]
_NEEDED = pa.schema(
    dict.fromkeys(("key", URL, CAPTION), pa.string())
    | dict.fromkeys(("original_width", "original_height"), pa.int32())
    | dict.fromkeys(NUMBERS, pa.float64())
)
"""The page needs these columns, so they are null where a set lacks them."""


class Place(NamedTuple):
    """One shard of the set, or of a source."""

    split: str | None
    manifest: Manifest
    shard: int


@dataclass
class Example:
    """A sample to show. All but the first three fields are filled in when the pictures are read, a shard at a time."""

    place: int
    position: int
    label: str = ""
    key: str = ""
    caption: str = ""
    url: str = ""
    jpeg: bytes | None = None


class Contents:
    """Making one fills the database with the tables `failures`, `counted` and `shown`."""

    def __init__(
        self,
        database: Database,
        inventories: Mapping[str | None, Inventory],
        options: ReportOptions,
        observer: Observer,
    ) -> None:
        self.database, self.options, self.observer = database, options, observer
        self._examples: list[Example] = []
        self._places: list[Place] = []
        self.problems: list[str] = []
        self._choose_shards(inventories)
        self._load()

    def _noting_damage(self, read: Callable[[Place], T], places: Sequence[int]) -> Iterator[tuple[int, T]]:
        def attempt(place: int) -> T | None:
            try:
                return read(self._places[place])
            except DamageError as error:
                self.problems.append(str(error))
                return None

        results = zip(places, ordered_map(attempt, places, _READERS), strict=True)
        return ((place, result) for place, result in results if result is not None)

    def _choose_shards(self, inventories: Mapping[str | None, Inventory]) -> None:
        """Take random shards up to --max_rows."""
        marked = {split: [shard for shard in each.shards() if shard.marker] for split, each in inventories.items()}
        markers = {(split, each.stem): each.marker for split in marked for each in marked[split] if each.marker}
        self.shard_sizes = {"/".join(filter(None, name)): marker.successes for name, marker in markers.items()}
        drawn = random.Random(self.options.seed).sample(list(markers), len(markers))
        rows_before = itertools.accumulate((markers[name].count for name in drawn), initial=0)
        chosen = {name for name, rows in zip(drawn, rows_before, strict=False) if rows < self.options.max_rows}
        self.manifests = list[Manifest]()
        for split, inventory in inventories.items():
            shards = [each for each in marked[split] if (split, each.stem) in chosen]
            self.manifests.append(
                manifest := make_manifest(inventory, shards if inventory.job.format.suffix is not None else [])
            )
            self._places += (Place(split, manifest, shard) for shard in manifest.shards)
            self.problems += make_manifest(inventory, marked[split]).sidecars.gaps()
        self.scans = self.manifests[0].job.format.has_ranges and any(
            each.foreign or each.adopted for each in markers.values()
        )

    def _load(self) -> None:
        """Make the tables of those shards: `failures`, `counted` for all samples, and `shown` for those of --where."""
        database, where = self.database, self.options.where

        def outline(place: Place) -> tuple[pa.Schema, pa.Table]:
            return with_split(shard_schema(*place[1:]).empty_table(), place.split).schema, failure_rows(*place[1:])

        outlines = dict(self._noting_damage(outline, range(len(self._places))))
        database.register(
            "failures", pa.concat_tables([FAILURES.empty_table(), *(rows for _, rows in outlines.values())])
        )
        found = merged_schema([pa.schema([]), *(schema for schema, _ in outlines.values())])
        self.hash_name = computed_hash(found.names)
        ours = {"_host": pa.string(), "_place": pa.int32(), "_position": pa.int64()}
        stored = pa.schema([*found, *(field for field in _NEEDED if field.name not in found.names), *ours.items()])
        schema, used = sql_schema(stored), list[str]()

        def tables() -> Iterator[pa.Table]:
            shards = self._noting_damage(
                lambda place: with_split(sample_rows(*place[1:], used), place.split), list(outlines)
            )
            for done, (place, rows) in enumerate(shards, 1):
                added = hosts_of(rows[URL]), pa.repeat(place, len(rows)), pa.array(range(len(rows)), pa.int64())
                yield for_sql(pa.table([*rows.columns, *added], [*rows.column_names, *ours]), stored)
                self.observer.count("Reading", done, len(outlines))

        has_classes = any(each.job.classes is not None for each in self.manifests) and LABEL in found.names
        split = "split" if any(place.split for place in self._places) else "NULL"
        columns = (
            f"{', '.join([*_NEEDED.names, *ours])}, {LABEL if has_classes else 'NULL'} AS _class, {split} AS _split"
        )
        # The condition may end in a comment.
        query = f"SELECT {columns}, {self.hash_name or 'NULL'} AS _hash, ({where or 'true'}\n) AS _shown FROM samples"
        with ExitStack() as stack:
            stack.enter_context(Stream(schema, tables).registered(database, "samples"))
            stack.enter_context(user_errors(f"--where {where!r}" if where else "The report", sql_schema(found)))
            require_one_condition(database, where or "true", "samples", f"--where {where!r}", sql_schema(found))
            used += (URL, *stored_names(stored, columns_read(database, query, schema)))
            database.sql(f"CREATE TABLE counted AS {query}")
        database.sql("CREATE VIEW shown AS FROM counted WHERE _shown")

    def example(self, place: int, position: int, label: str = "") -> Example:
        self._examples.append(example := Example(place, position, label))
        return example

    def source(self, location: str) -> Callable[[str, str], Example | None]:
        """Give a function that finds a dropped sample by its key, if the source still has it under the same URL."""
        try:
            manifest = open_manifest(location, self.manifests[0].folder.options, remedy=None)
        except Img2ShardsError:
            self.problems.append("A source of this set cannot be read, so the samples dropped from it are not shown.")
            return lambda key, url: None
        keys = KeyIndex(manifest)

        def find(key: str, url: str) -> Example | None:
            try:
                shard, position = locate(manifest.starts, keys.number(key))
                stored = sample_rows(manifest, shard, [URL])[URL][position].as_py()
            except (KeyError, DamageError):
                return None
            self._places.append(Place(None, manifest, shard))
            return self.example(len(self._places) - 1, position, "dropped") if redact(stored) == redact(url) else None

        return find

    def read_pictures(self) -> None:
        """Fill in every example that has been given out."""
        by_place: dict[int, dict[int, list[Example]]] = {}
        for example in self._examples:
            by_place.setdefault(example.place, {}).setdefault(example.position, []).append(example)

        def fill(place: int) -> None:
            (_, manifest, shard), positions = self._places[place], sorted(by_place[place])
            try:
                entries = entries_of(sample_rows(manifest, shard).take(positions))
                for position, stored in zip(positions, read_samples(manifest, shard, entries), strict=True):
                    jpeg, url = thumbnail(stored.image or b"", _THUMBNAIL), str((stored.fields() or {}).get(URL) or "")
                    for example in by_place[place][position]:
                        example.key, example.caption = stored.key, caption_of(stored)
                        example.url, example.jpeg = url, jpeg
            except DamageError as error:
                self.problems.append(str(error))

        list(ordered_map(fill, by_place, _READERS))
