"""--split: give each sample a side that depends only on itself and on the samples that were downloaded before it.

A sample that is a copy of earlier ones goes where they are, and is left out if they lie on two sides. Any other draws
its side. Samples that the rules leave out count too, so that other rules move no sample to another side.
"""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from img2shards.curate.near_duplicates import Indexes
from img2shards.curate.selection.pictures import NONE, Crowd, Pictures
from img2shards.curate.selection.samples import HASH, NUMBER, SampleTable, Sources, spelled
from img2shards.dataset.provenance import CLASS_ROWS, CLASS_ROWS_SCHEMA, read_record
from img2shards.dataset.read.entries import ROW, sample_rows
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import conform
from img2shards.dataset.splits import SPLIT
from img2shards.errors import OptionError, UsageError
from img2shards.folder.inventory import Inventory
from img2shards.formats.parquet import read_metadata
from img2shards.options.reshard import ReshardOptions
from img2shards.records import LABEL, URL
from img2shards.storage.retry import reread

Sides: TypeAlias = NDArray[np.int8]
"""For each sample, the place of its side in --split, or NONE."""


def _recorded_splits(sources: Sources) -> set[str]:
    """The --split with which each split set among the sources was made."""
    records = (each.job.resharded for each, split in zip(sources.manifests, sources.splits, strict=True) if split)
    return {record["options"]["split"] for record in records if record and record.get("side")}


def inherited_split(sources: Sources) -> str | None:
    """Without --split, a split set stays as it is split, and other sources are split like it."""
    if len(recorded := _recorded_splits(sources)) > 1:
        raise OptionError(f"{sources.name} are split as {' and as '.join(sorted(recorded))}. Choose one with --split.")
    counts = Counter[str]()
    for manifest, split in zip(sources.manifests, sources.splits, strict=True):
        counts += Counter({split: manifest.total} if split else {})
    # A set that was split in some other way has only its sizes to go by.
    found = ",".join(f"{split}={count / counts.total()}" for split, count in counts.items())
    return min(recorded, default=found if len(counts) > 1 else None)


def given_sides(table: SampleTable, options: ReshardOptions) -> Sides:
    """The sides that samples have already, if the sources are split by the same names, and not in other shares."""
    names, sides, seen = list(options.shares), np.full(table.sources.total, NONE, np.int8), set()
    recorded = _recorded_splits(table.sources)
    if SPLIT not in table.schema.names or (recorded and options.split not in recorded):
        return sides
    for _, rows in table.scan([SPLIT]):
        column = rows[SPLIT].cast(pa.string())
        sides[np.asarray(rows[NUMBER])] = np.asarray(pc.index_in(column, pa.array(names)).fill_null(NONE))
        seen.update(pc.unique(column.drop_null()).to_pylist())
    return sides if seen == set(names) or recorded else np.full_like(sides, NONE)


def _drawn_by_hash(table: SampleTable, shares: Sequence[float], seed: int) -> Sides:
    """A seeded digest of a sample's hash, or else of its URL, is a point between 0 and 1. Each side has a stretch."""
    names, sides = (HASH, URL, "key"), np.zeros(table.sources.total, np.int8)
    texts = (
        pa.table([rows[NUMBER], pc.coalesce(*(rows[name].cast(pa.string()) for name in names))], ["number", "text"])
        for _, rows in table.scan(names)
    )
    points = f"SELECT number, ('0x' || left(md5('{seed:d} ' || text), 8))::UINTEGER AS point FROM rows"
    table.store("points", {"number": pa.int64(), "text": pa.string()}, texts, points)
    for batch in table.database.table("points").to_arrow_reader():
        sides[np.asarray(batch["number"])] = np.searchsorted(np.cumsum(shares)[:-1] * 2**32, batch["point"], "right")
    return sides


def _dealt(count: int, shares: Sequence[float], seed: str) -> Sides:
    """Sides for a class's rows, such that any first part of them has the shares, and more rows change none.

    A side with a fifth gets one row at random from each five, and the next side is dealt from the rows that are left.
    """
    *smaller, largest = np.argsort(shares, kind="stable")
    sides, share_left = np.full(count, largest, np.int8), 1.0
    for side in smaller:
        left, step, chance = (
            np.flatnonzero(sides == largest),
            share_left / shares[side],
            random.Random(f"{seed} {side}"),
        )
        borders = np.rint(np.arange(len(left) // step + 2) * step)
        picks = (borders[:-1] + np.diff(borders) * [chance.random() for _ in borders[1:]]).astype(int)
        sides[left[picks[picks < len(left)]]] = side
        share_left -= shares[side]
    return sides


def _count_classes(places: Indexes, manifest: Manifest, column: str) -> None:
    """Failed rows count too, and each download by itself, so that a retry or another source moves no sample."""
    counts = defaultdict[str, Iterator[int]](itertools.count)
    schema = pa.schema(dict.fromkeys(("key", "status", column), pa.string()))
    for shard in manifest.shards:
        read = partial(read_metadata, manifest.folder.storage, manifest.stem(shard), schema.names)
        rows = conform(reread(read, f"{manifest.folder.name}/{manifest.stem(shard)}.parquet"), schema)
        is_sample = np.asarray(pc.equal(rows["status"], "success"))
        numbers = np.where(is_sample, manifest.starts[shard] + is_sample.cumsum() - 1, NONE)
        # img2dataset stores rows in the order in which they arrived, and a retry sorts them.
        order = np.asarray(pc.sort_indices(rows["key"]))
        for label, number in zip(rows[column].take(order).to_pylist(), numbers[order].tolist(), strict=True):
            place = next(counts[label])
            if label and number != NONE:
                places[number] = place


def class_rows(table: SampleTable, options: ReshardOptions) -> Indexes:
    """Each sample's place among the rows of its class in its download, or NONE. A reshard passes these on."""
    sources, places = table.sources, np.full(table.sources.total, NONE)
    column = spelled(options.label_col or LABEL, table.schema.names) or LABEL
    for manifest, first in zip(sources.manifests, sources.first_shards, strict=False):
        if manifest.job.resharded or not (options.label_col or manifest.job.classes):
            continue
        if list(manifest.numbers) == list(manifest.shards):
            _count_classes(places[sources.starts[first] :], manifest, column)
        elif options.split:
            raise UsageError(
                f"{manifest.folder.name} lacks shards in its middle, and its samples would change sides once they "
                "came. Finish the download before you split it by its labels."
            )
    if any(each.job.resharded for each in sources.manifests):
        table.store_by_key("class_rows", CLASS_ROWS_SCHEMA, partial(read_record, name=CLASS_ROWS))
        for batch in table.database.table("class_rows").to_arrow_reader():
            places[np.asarray(batch["number"])] = np.asarray(batch["place"])
    return places


def _deal_classes(sides: Sides, table: SampleTable, places: Indexes, options: ReshardOptions) -> None:
    classes = defaultdict(list)
    for _, rows in table.scan([LABEL], places != NONE):
        for label, number in zip(rows[LABEL].to_pylist(), rows[NUMBER].to_pylist(), strict=True):
            classes[label].append(number)
    for label, numbers in classes.items():
        own = places[numbers]
        sides[numbers] = _dealt(own.max() + 1, list(options.shares.values()), f"{options.seed} {label}")[own]


def _arrival_times(manifest: Manifest) -> Iterator[NDArray[np.float64]]:
    """Shard by shard. The order in which workers finish is chance, so no shard counts as older than one before it."""
    latest = 0.0
    for position, shard in enumerate(Inventory(manifest.folder, manifest.job).shards(manifest.numbers)):
        (first, _), *retries = shard.marker.arrivals if shard.marker else [(latest, 0)]
        times = np.full(manifest.count(position), latest := max(latest, first))
        for when, rows in retries:
            times[[bool(rows >> row & 1) for row in sample_rows(manifest, position)[ROW].to_pylist()]] = when
        yield times


def _follow_copies(crowd: Crowd, values: NDArray[np.int8]) -> NDArray[np.int8]:
    """Each member has a side, and whether it was given and so cannot change."""
    values = values.copy()
    sides, is_given = values.T
    for member in range(1, len(sides)):
        earlier = sides[:member]
        found = {sides[member]} if is_given[member] else set()
        for side in set(np.unique(earlier)) - found - {NONE}:
            if crowd.original_of(member, np.flatnonzero(earlier == side)) != NONE:
                found.add(side)
        sides[member] = NONE if len(found) > 1 else min(found, default=sides[member])
    return values


def split(
    table: SampleTable, pictures: Pictures, options: ReshardOptions, given: Sides, places: Indexes | None
) -> Sides:
    """`places` are those of `class_rows`."""
    sources, is_given = table.sources, given != NONE
    if is_given.all() and all(sources.splits) and not sources.merged:
        return given
    sides = _drawn_by_hash(table, list(options.shares.values()), options.seed)
    if places is not None:
        _deal_classes(sides, table, places, options)
    arrived = np.concatenate([times for manifest in sources.manifests for times in _arrival_times(manifest)])
    order = np.argsort(np.where(is_given, -1, arrived), kind="stable")
    values = np.stack([np.where(is_given, given, sides), is_given], axis=1).astype(np.int8)
    sides[order] = pictures.judged(order, values[order], _follow_copies)[:, 0]
    sides[is_given & (sides != given)] = NONE
    return sides
