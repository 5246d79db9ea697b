"""What the report shows. A shard that cannot be read becomes a line on the page, not the end of it."""

import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pyarrow as pa

from img2shards.curate.report.counts import COLUMNS, RowCounts
from img2shards.curate.report.quality import Position, Quality, assess
from img2shards.dataset.read.entries import entries_of, read_samples, sample_rows
from img2shards.dataset.read.manifest import Manifest, locate, make_manifest, running_total
from img2shards.dataset.read.presentation import caption_of
from img2shards.dataset.status import Status, read_status
from img2shards.errors import DamageError
from img2shards.folder.inventory import Inventory
from img2shards.formats.parquet import open_file
from img2shards.images.previews import thumbnail
from img2shards.options.dataset import ReportOptions
from img2shards.records import URL
from img2shards.storage.retry import reread
from img2shards.threads import ordered_map

_THUMBNAIL = 224
_MOST_REPEATS = 8
_READERS = 8
# img2dataset records no offsets, so a look into one of its tars reads up to all of it.
_MOST_SCANNED = 8


@dataclass(frozen=True)
class Thumbnail:
    key: str
    caption: str
    url: str
    jpeg: bytes | None


@dataclass(frozen=True)
class RepeatedImage:
    hash: str
    copies: int
    example: Thumbnail | None


@dataclass(frozen=True)
class Findings:
    """Everything that the page shows."""

    status: Status
    shard_sizes: dict[str, int]
    counts: RowCounts
    samples: list[Thumbnail]
    repeats: list[RepeatedImage]
    problems: list[str]
    quality: Quality | None
    """None where the samples have no measures."""
    thumbnails: dict[Position, Thumbnail]


def _metadata(manifest: Manifest, shard: int) -> pa.Table | DamageError:
    def read() -> pa.Table:
        # In the file's own order, which tells the computed hash from one of the list's.
        with open_file(manifest.folder.storage, manifest.stem(shard)) as file:
            table = file.read([name for name in file.schema_arrow.names if name in COLUMNS], use_threads=False)
            table.validate(full=True)
            return table

    try:
        return reread(read, f"{manifest.folder.name}/{manifest.stem(shard)}.parquet")
    except DamageError as error:
        return error


def _thumbnails(manifest: Manifest, positions: Iterable[Position], problems: list[str]) -> dict[Position, Thumbnail]:
    def from_shard(group: list[Position]) -> dict[Position, Thumbnail]:
        shard, shown = group[0][0], {}
        try:
            entries = entries_of(sample_rows(manifest, shard).take([index for _, index in group]))
            for position, stored in zip(group, read_samples(manifest, shard, entries), strict=True):
                url = str((stored.fields() or {}).get(URL) or "")
                shown[position] = Thumbnail(
                    stored.key, caption_of(stored), url, thumbnail(stored.image or b"", _THUMBNAIL)
                )
        except DamageError as error:
            problems.append(str(error))
        return shown

    groups = (list(group) for _, group in itertools.groupby(sorted(set(positions)), lambda position: position[0]))
    return {position: each for shown in ordered_map(from_shard, groups, _READERS) for position, each in shown.items()}


def _random_positions(manifest: Manifest, shards: list[int], count: int, chance: random.Random) -> list[Position]:
    starts = running_total(map(manifest.count, shards))
    drawn = (locate(starts, number) for number in chance.sample(range(starts[-1]), min(count, starts[-1])))
    return [(shards[position], index) for position, index in drawn]


def gather(inventory: Inventory, options: ReportOptions, on_progress: Callable[[int, int], None]) -> Findings:
    marked = [shard for shard in inventory.shards() if shard.marker]
    markers = [shard.marker for shard in marked if shard.marker]
    manifest, chance = make_manifest(inventory, marked), random.Random(options.seed)
    shards = list(manifest.shards) if inventory.job.format.suffix is not None else []
    chance.shuffle(shards)
    rows_before = running_total(markers[shard].count for shard in shards)
    counted = sorted(shard for shard, rows in zip(shards, rows_before, strict=False) if rows < options.max_rows)

    counts, problems, unreadable = RowCounts(), list[str](), set()
    tables = ordered_map(lambda shard: _metadata(manifest, shard), counted, _READERS)
    for done, (shard, table) in enumerate(zip(counted, tables, strict=True), 1):
        if isinstance(table, DamageError):
            problems.append(str(table))
            unreadable.add(shard)
        else:
            counts.add(shard, table)
        on_progress(done, len(counted))

    pool = [shard for shard in shards if manifest.count(shard) and shard not in unreadable]
    if inventory.job.format.has_ranges and any(marker.foreign or marker.adopted for marker in markers):
        del pool[_MOST_SCANNED:]
    positions = _random_positions(manifest, pool, options.samples, chance)
    repeated = counts.repeats.most_common(_MOST_REPEATS)
    try:
        quality = assess(manifest, [shard for shard in counted if shard not in unreadable], options.distance, chance)
    except DamageError as error:
        quality, problems = None, [*problems, str(error)]
    examples = [*(counts.examples[digest] for digest, _ in repeated), *(quality.positions if quality else ())]
    shown = _thumbnails(manifest, [*positions, *examples], problems)
    return Findings(
        read_status(inventory.folder),
        {manifest.stem(shard): manifest.count(shard) for shard in manifest.shards},
        counts,
        [shown[position] for position in positions if position in shown],
        [RepeatedImage(digest, extra + 1, shown.get(counts.examples[digest])) for digest, extra in repeated],
        sorted(problems) + manifest.sidecars.gaps(),
        quality,
        shown,
    )
