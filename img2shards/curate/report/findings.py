"""What the report shows. A shard that cannot be read becomes a line on the page, not the end of it."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from img2shards.curate.selection.pictures import Pictures
from img2shards.curate.selection.samples import SampleTable, Sources
from img2shards.dataset.provenance import DROPPED_SCHEMA, Provenance, read_dropped
from img2shards.dataset.query.columns import for_sql, sql_schema, stored_names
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
from img2shards.errors import DamageError, Img2ShardsError, OptionError
from img2shards.execution.engine import Observer
from img2shards.folder.inventory import Inventory
from img2shards.folder.takedowns import read_takedowns
from img2shards.images.previews import thumbnail
from img2shards.machine import ordered_map
from img2shards.options.dataset import ReportOptions
from img2shards.options.job import RunOptions
from img2shards.records import CAPTION, LABEL, MEASURES, URL
from img2shards.redaction import redact

T = TypeVar("T")

_THUMBNAIL = 224
_READERS = 8
# img2dataset records no offsets, so a look into one of its tars reads up to all of it.
_MOST_SCANNED = 8
_MOST_EXAMPLES, _MOST_LINES, _MOST_REPEATS, _BINS = 12, 12, 8, 30
_PERCENTILES = (0, 1, 5, 25, 50, 95, 100)

_SIDES = {
    "0": 0,
    "64": 64,
    "128": 128,
    "192": 192,
    "256": 256,
    "384": 384,
    "512": 512,
    "768": 768,
    "1k": 1024,
    "2k": 2048,
}
# Each bin lies around a common shape, so that rounding does not split that shape between two.
_RATIOS = {"tall": 0, "9:16": 1 / 2.4, "2:3": 1 / 1.63, "3:4": 1 / 1.41, "1:1": 1 / 1.15}
_RATIOS |= {"4:3": 1.15, "3:2": 1.41, "16:9": 1.63, "wide": 2.4}
_WORDS = {str(count): count for count in (0, 1, 2, 4, 7, 10, 15, 25, 50, 100)}

_NUMBERS = [name for name in MEASURES if name != "phash"]
_NEEDED = pa.schema(
    dict.fromkeys(("key", URL, CAPTION), pa.string())
    | dict.fromkeys(("original_width", "original_height"), pa.int32())
    | dict.fromkeys(_NUMBERS, pa.float64())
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


class Findings:
    """Each public method answers one section of the page, by SQL on the table `shown`."""

    def __init__(
        self,
        database: Database,
        inventories: Mapping[str | None, Inventory],
        options: ReportOptions,
        observer: Observer,
    ) -> None:
        self._database, self._options, self._observer = database, options, observer
        self._examples: list[Example] = []
        self._places: list[Place] = []
        self.problems: list[str] = []
        self._choose_shards(inventories)
        self._load()
        [self.rows] = self._one("SELECT (SELECT count(*) FROM counted) + (SELECT count(*) FROM failures)")
        self.shown, self.measured = self._one("SELECT count(*), count(entropy) FROM shown")

    def _all(self, query: str) -> list[Any]:
        return self._database.sql(query).fetchall()

    def _one(self, query: str) -> Any:
        return self._all(query)[0]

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
        drawn = random.Random(self._options.seed).sample(list(markers), len(markers))
        rows_before = itertools.accumulate((markers[name].count for name in drawn), initial=0)
        chosen = {name for name, rows in zip(drawn, rows_before, strict=False) if rows < self._options.max_rows}
        self._manifests = list[Manifest]()
        for split, inventory in inventories.items():
            shards = [each for each in marked[split] if (split, each.stem) in chosen]
            self._manifests.append(
                manifest := make_manifest(inventory, shards if inventory.job.format.suffix is not None else [])
            )
            self._places += (Place(split, manifest, shard) for shard in manifest.shards)
            self.problems += make_manifest(inventory, marked[split]).sidecars.gaps()
        self._scans = self._manifests[0].job.format.has_ranges and any(
            each.foreign or each.adopted for each in markers.values()
        )

    def _load(self) -> None:
        """Make the tables of those shards: `failures`, `counted` for all samples, and `shown` for those of --where."""
        database, where = self._database, self._options.where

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
                self._observer.count("Reading", done, len(outlines))

        has_classes = any(each.job.classes is not None for each in self._manifests) and LABEL in found.names
        split = "split" if any(place.split for place in self._places) else "NULL"
        columns = (
            f"{', '.join([*_NEEDED.names, *ours])}, {LABEL if has_classes else 'NULL'} AS _class, {split} AS _split"
        )
        # The condition may end in a comment.
        query = f"SELECT {columns}, {self.hash_name or 'NULL'} AS _hash, ({where or 'true'}\n) AS _shown FROM samples"
        with ExitStack() as stack:
            stack.enter_context(Stream(schema, tables).registered(database, "samples"))
            stack.enter_context(user_errors(f"--where {where!r}" if where else "The report", sql_schema(found)))
            if len(database.extract_statements(query)) > 1 or str(database.sql(query).types[-1]) != "BOOLEAN":
                raise OptionError(f'--where {where!r} is not one condition, such as "original_width < 256".')
            used += (URL, *stored_names(stored, columns_read(database, query, schema)))
            database.sql(f"CREATE TABLE counted AS {query}")
        database.sql("CREATE VIEW shown AS FROM counted WHERE _shown")

    def _example(self, place: int, position: int, label: str = "") -> Example:
        self._examples.append(example := Example(place, position, label))
        return example

    def _drawn(self, condition: str, label: str = "''", most: int = _MOST_EXAMPLES) -> list[Example]:
        order = f"hash(_place, _position, {self._options.seed})"
        query = f"SELECT _place, _position, {label} FROM shown WHERE {condition} ORDER BY {order} LIMIT {most}"
        return list(itertools.starmap(self._example, self._all(query)))

    def _histogram(self, value: str, starts: Mapping[str, float]) -> dict[str, int]:
        values = np.asarray(
            self._database.sql(f"SELECT ({value})::DOUBLE AS v FROM shown WHERE isfinite(v)").to_arrow_table()[0]
        )
        return dict(zip(starts, np.histogram(values, [*starts.values(), np.inf])[0].tolist(), strict=True))

    def samples(self) -> list[Example]:
        order = f"hash(_place, {self._options.seed})"
        few = f"_place IN (SELECT _place FROM shown GROUP BY 1 ORDER BY {order} LIMIT {_MOST_SCANNED})"
        return self._drawn(few if self._scans else "true", "_class", self._options.samples)

    def sides(self) -> dict[str, int]:
        return self._histogram("least(original_width, original_height)", _SIDES)

    def ratios(self) -> dict[str, int]:
        return self._histogram("original_width / original_height", _RATIOS)

    def caption_lengths(self) -> dict[str, int]:
        """Empty where no sample has a caption."""
        words = self._histogram(r"len(regexp_extract_all(coalesce(caption::TEXT, ''), '\S+'))", _WORDS)
        return words if words["0"] < self.shown else {}

    def repeated_captions(self) -> list[tuple[str, int]]:
        return self._all(
            "SELECT caption::TEXT AS text, count(*) AS n FROM shown WHERE trim(text) != '' GROUP BY text HAVING n > 1 "
            f"ORDER BY n DESC, text LIMIT {_MOST_REPEATS}"
        )

    def classes(self) -> list[tuple[str | None, int, dict[str, int] | None]]:
        """Each class with its samples, also by split, and the largest first."""
        found = self._all("SELECT _class, count(*) AS n, histogram(_split) FROM shown GROUP BY 1 ORDER BY n DESC, 1")
        return found if any(name is not None for name, _, _ in found) else []

    def failing_hosts(self) -> list[tuple[str, int, int, str]]:
        """Each host with its failed rows, all its rows, and its commonest reason."""
        return self._all(
            "SELECT coalesce(host, '(no host)'), failed, failed + coalesce(saved, 0), reason "
            "FROM (SELECT host, count(*) AS failed, mode(reason) AS reason FROM failures GROUP BY 1) "
            "LEFT JOIN (SELECT _host AS host, count(*) AS saved FROM counted GROUP BY 1) USING (host) "
            f"ORDER BY failed DESC, host LIMIT {_MOST_LINES}"
        )

    def repeats(self) -> tuple[int, list[tuple[int, Example]]]:
        """How many samples repeat another, and the commonest pictures, labelled with their hashes."""
        groups = self._all(
            "SELECT count(*) AS n, min((_place, _position)), _hash FROM shown WHERE _hash IS NOT NULL GROUP BY _hash "
            f"HAVING n > 1 ORDER BY n DESC, _hash LIMIT {_MOST_REPEATS}"
        )
        [total] = self._one("SELECT count(_hash) - count(DISTINCT _hash) FROM shown")
        return total, [(count, self._example(place, position, digest)) for count, (place, position), digest in groups]

    def measures(self) -> Iterator[tuple[str, dict[str, int], list[Example]]]:
        """Each measure's histogram, with samples from its lowest value to its highest."""
        ranks = ", ".join(str((self.measured - 1) * percent // 100 + 1) for percent in _PERCENTILES)
        for name in _NUMBERS:
            most = max(1, self._one(f"SELECT max({name}) FROM shown")[0] or 0)
            # Sharpness spans four orders of magnitude, and the thresholds that matter are at the low end.
            starts = (
                np.geomspace(1, most + 1, _BINS, False) - 1
                if name == "sharpness"
                else np.linspace(0, most, _BINS, False)
            )
            picked = self._all(
                f"SELECT _place, _position, format('{{:,.4g}}', {name}) FROM shown WHERE {name} IS NOT NULL "
                f"QUALIFY row_number() OVER (ORDER BY {name}, key) IN ({ranks}) ORDER BY {name}"
            )
            bins = {f"{round(start, 2):,g}": start for start in starts}
            yield name, self._histogram(name, bins), list(itertools.starmap(self._example, picked))

    def judged(self, run: RunOptions) -> dict[str, Any]:
        """What --drop_near_duplicates and --drop_junk would remove. They look at the pictures as `reshard` does."""
        query = "SELECT _place, _position, concat(original_width, '×', original_height), entropy IS NOT NULL AND _shown"
        rows = self._database.sql(f"{query} FROM counted ORDER BY 1, 2").to_arrow_table()
        measured = np.asarray(rows[3].fill_null(False))
        try:
            sources = Sources.of(self._manifests)
            if sources.total != len(rows):  # A shard could not be read, which the page says.
                return {}
            pictures = Pictures(SampleTable(self._database, sources, self._observer), self._options.distance, run)
            (copies, keepers), junk = pictures.near_duplicates(measured), pictures.junk(measured)
        except DamageError as error:
            self.problems.append(str(error))
            return {}
        chance = random.Random(self._options.seed)

        def examples(numbers: Sequence[int], most: int, note: str = "") -> list[Example]:
            chosen = rows.take(sorted(chance.sample(numbers, min(most, len(numbers)))) or pa.nulls(0, pa.int64()))
            return [
                self._example(place, at, size + note)
                for place, at, size, _ in zip(*chosen.to_pydict().values(), strict=True)
            ]

        sizes = Counter(keepers.tolist())
        shown = dict(sizes.most_common(_MOST_EXAMPLES // 2))
        shown |= {kept: sizes[kept] for kept in chance.sample(list(sizes), min(len(sizes), _MOST_EXAMPLES // 2))}
        groups = [
            (size + 1, examples([kept], 1, ", kept") + examples(copies[keepers == kept].tolist(), 4))
            for kept, size in shown.items()
        ]
        rules = [
            (name, int(mask.sum()), examples(np.flatnonzero(mask).tolist(), _MOST_EXAMPLES))
            for name, mask in junk.items()
        ]
        return {"copies": len(copies), "groups": groups, "junk": rules}

    def dropped(self) -> list[tuple[str, int, list[list[Example]]]]:
        """Each rule of the reshard that made the set, and some samples that it dropped, with any kept in their place.

        Their pictures come from the sources, since the set has none of them.
        """
        first, found = self._manifests[0], []
        if first.job.resharded is None:
            return []
        with Stream(DROPPED_SCHEMA, lambda: read_dropped(first.folder, first.job)).registered(
            self._database, "dropped"
        ):
            rules = self._all(
                "SELECT concat_ws(': ', rule, detail), count(*), min_by((source, key, url, kept_key), "
                f"hash(key, {self._options.seed}), {_MOST_EXAMPLES}) FROM dropped WHERE key IS NOT NULL "
                "GROUP BY 1 ORDER BY 2 DESC, 1"
            )
        takedowns, locations = read_takedowns(first.folder), Provenance.decode(first.job.resharded, "").sources
        sources = cache(lambda source: self._source(locations[source].location))
        for rule, count, rows in rules:
            pairs = []
            for source, key, url, kept_key in () if rule in ("drop", "takedown") else rows:
                query = "SELECT _place, _position, 'kept' FROM counted WHERE key = ? LIMIT 1"
                kept = self._database.execute(query, [kept_key]).fetchall()
                # After a takedown, only the copy of a sample that is still here is known to be another picture.
                if (kept or not takedowns) and (example := sources(source)(key, url)):
                    pairs.append([example, *itertools.starmap(self._example, kept)])
            found.append((rule, count, pairs))
        return found

    def _source(self, location: str) -> Callable[[str, str], Example | None]:
        """Give a function that finds a dropped sample by its key, if the source still has it under the same URL."""
        try:
            manifest = open_manifest(location, self._manifests[0].folder.options, remedy=None)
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
            return self._example(len(self._places) - 1, position, "dropped") if redact(stored) == redact(url) else None

        return find

    def read_pictures(self) -> None:
        """Fill in every example that the other methods gave."""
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
                        example.key, example.caption, example.url, example.jpeg = (
                            stored.key,
                            caption_of(stored),
                            url,
                            jpeg,
                        )
            except DamageError as error:
                self.problems.append(str(error))

        list(ordered_map(fill, by_place, _READERS))
