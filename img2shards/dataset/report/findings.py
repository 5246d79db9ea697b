"""What the report shows. A shard that cannot be read becomes a line on the page, not the end of it."""

import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pyarrow as pa

from img2shards.dataset.catalog import Catalog
from img2shards.dataset.patience import patiently
from img2shards.dataset.read.checked import read_samples
from img2shards.dataset.read.entries import entries_of, sample_rows
from img2shards.dataset.read.manifest import Manifest, locate, make_manifest, running_total
from img2shards.dataset.read.reader import caption_of
from img2shards.dataset.report.tallies import COLUMNS, Tallies
from img2shards.dataset.status import Status, read_status
from img2shards.errors import DamageError
from img2shards.formats.parquet import open_file
from img2shards.images.previews import thumbnail
from img2shards.options.dataset import ReportOptions
from img2shards.records import URL
from img2shards.threads import ordered_map

_THUMBNAIL = 224
_MOST_REPEATS = 8
_READERS = 8
# img2dataset records no offsets, so a look into one of its tars reads up to all of it.
_MOST_SCANNED = 8

Place = tuple[int, int]
"""A shard, and a sample's place in it."""


@dataclass(frozen=True)
class Shown:
    key: str
    caption: str
    url: str
    jpeg: bytes | None


@dataclass(frozen=True)
class Repeat:
    hash: str
    copies: int
    example: Shown | None


@dataclass(frozen=True)
class Findings:
    status: Status
    shard_sizes: dict[str, int]
    tallies: Tallies
    sheet: list[Shown]
    repeats: list[Repeat]
    problems: list[str]


def _metadata(manifest: Manifest, shard: int) -> pa.Table | DamageError:
    def read() -> pa.Table:
        # In the file's own order, which tells the computed hash from one of the list's.
        with open_file(manifest.address.folder.storage, manifest.stem(shard)) as file:
            table = file.read([name for name in file.schema_arrow.names if name in COLUMNS], use_threads=False)
            table.validate(full=True)
            return table

    try:
        return patiently(read, f"{manifest.address.name}/{manifest.stem(shard)}.parquet")
    except DamageError as error:
        return error


def _show(manifest: Manifest, places: Iterable[Place], problems: list[str]) -> dict[Place, Shown]:
    def from_shard(group: list[Place]) -> dict[Place, Shown]:
        shard, shown = group[0][0], {}
        try:
            entries = entries_of(sample_rows(manifest, shard).take([index for _, index in group]))
            for place, stored in zip(group, read_samples(manifest, shard, entries), strict=True):
                url = str((stored.fields() or {}).get(URL) or "")
                shown[place] = Shown(stored.key, caption_of(stored), url, thumbnail(stored.image or b"", _THUMBNAIL))
        except DamageError as error:
            problems.append(str(error))
        return shown

    groups = (list(group) for _, group in itertools.groupby(sorted(set(places)), lambda place: place[0]))
    return {place: each for shown in ordered_map(from_shard, groups, _READERS) for place, each in shown.items()}


def _random_places(manifest: Manifest, shards: list[int], count: int, chance: random.Random) -> list[Place]:
    starts = running_total(map(manifest.count, shards))
    drawn = (locate(starts, number) for number in chance.sample(range(starts[-1]), min(count, starts[-1])))
    return [(shards[position], index) for position, index in drawn]


def gather(catalog: Catalog, options: ReportOptions, on_progress: Callable[[int, int], None]) -> Findings:
    markers = list(catalog.markers())
    manifest, chance = make_manifest(catalog, iter(markers)), random.Random(options.seed)
    shards = list(manifest.shards) if catalog.job.format.suffix is not None else []
    chance.shuffle(shards)
    rows_before = running_total(markers[shard][1].count for shard in shards)
    surveyed = sorted(shard for shard, rows in zip(shards, rows_before, strict=False) if rows < options.max_rows)

    tallies, problems, unreadable = Tallies(), list[str](), set()
    tables = ordered_map(lambda shard: _metadata(manifest, shard), surveyed, _READERS)
    for done, (shard, table) in enumerate(zip(surveyed, tables, strict=True), 1):
        if isinstance(table, DamageError):
            problems.append(str(table))
            unreadable.add(shard)
        else:
            tallies.add(shard, table)
        on_progress(done, len(surveyed))

    pool = [shard for shard in shards if manifest.count(shard) and shard not in unreadable]
    if catalog.job.format.scan and any(marker.foreign or marker.adopted for _, marker in markers):
        del pool[_MOST_SCANNED:]
    places = _random_places(manifest, pool, options.samples, chance)
    repeated = tallies.repeats.most_common(_MOST_REPEATS)
    shown = _show(manifest, [*places, *(tallies.examples[digest] for digest, _ in repeated)], problems)
    return Findings(
        read_status(catalog),
        {manifest.stem(shard): manifest.count(shard) for shard in manifest.shards},
        tallies,
        [shown[place] for place in places if place in shown],
        [Repeat(digest, extra + 1, shown.get(tallies.examples[digest])) for digest, extra in repeated],
        sorted(problems),
    )
