"""What the measures show: their spread, the near-duplicates and the junk, with examples to judge a threshold by."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from img2shards.curate.junk import JUNK_RULES
from img2shards.curate.near_duplicates import Indexes, group_numbers, hash_values
from img2shards.dataset.query.condition import Condition
from img2shards.dataset.query.database import connect
from img2shards.dataset.read.entries import sample_rows
from img2shards.dataset.read.manifest import Manifest, locate, running_total
from img2shards.dataset.schema import conform
from img2shards.records import MEASURES
from img2shards.threads import ordered_map

Position = tuple[int, int]
"""A shard, and a sample's position in it."""

_PHASH, *_NUMBERS = MEASURES
_SIZES = ("original_width", "original_height")
_SCHEMA = pa.schema({_PHASH: pa.string()} | dict.fromkeys(_NUMBERS, pa.float64()) | dict.fromkeys(_SIZES, pa.int64()))
_PERCENTILES = (0, 1, 5, 25, 50, 95, 100)
_BINS, _MOST_GROUPS, _MOST_MEMBERS, _MOST_JUNK = 30, 12, 5, 12
_READERS = 8


class Example(NamedTuple):
    position: Position
    label: str


class Spread(NamedTuple):
    name: str
    labels: list[str]
    counts: list[int]
    examples: list[Example]


class DuplicateGroup(NamedTuple):
    size: int
    examples: list[Example]


class Junk(NamedTuple):
    name: str
    rule: str
    samples: int
    examples: list[Example]


@dataclass(frozen=True)
class Quality:
    samples: int
    """Those that have measures."""
    measures: list[Spread]
    distance: int
    duplicates: int
    groups: list[DuplicateGroup]
    junk: list[Junk]

    @property
    def positions(self) -> list[Position]:
        parts: list[Spread | DuplicateGroup | Junk] = [*self.measures, *self.groups, *self.junk]
        return [example.position for part in parts for example in part.examples]


_MakeExample = Callable[[int, str], Example]
"""From a row of the measured samples, and a label."""


def assess(manifest: Manifest, shards: Sequence[int], distance: int, chance: random.Random) -> Quality | None:
    """None if no sample of these shards has measures."""
    measured = manifest.job.setting("measure") or manifest.job.resharded or manifest.sidecars.own_stamps
    if not (measured and shards):
        return None
    tables = ordered_map(lambda shard: conform(sample_rows(manifest, shard, _SCHEMA.names), _SCHEMA), shards, _READERS)
    rows, starts = pa.concat_tables(tables), running_total(map(manifest.count, shards))
    numbers = np.flatnonzero(np.all([rows[name].is_valid() for name in MEASURES], axis=0))
    if not len(rows := rows.take(numbers)):
        return None

    def example(row: int, label: str) -> Example:
        place, index = locate(starts, int(numbers[row]))
        return Example((shards[place], index), label)

    spreads = [_spread(name, rows[name], example) for name in _NUMBERS]
    duplicates, groups = _near_duplicates(rows, distance, example)
    return Quality(len(rows), spreads, distance, duplicates, groups, list(_junk(rows, chance, example)))


def _spread(name: str, column: pa.ChunkedArray, example: _MakeExample) -> Spread:
    values = np.asarray(column)
    # Sharpness spans four orders of magnitude, and the thresholds that matter are at the low end.
    scale, unscale = (np.log1p, np.expm1) if name == "sharpness" else (np.asarray, np.asarray)
    counts, edges = np.histogram(scale(values), _BINS, (0, max(1, scale(values.max()))))
    order = np.argsort(values, kind="stable")
    picked = dict.fromkeys(order[(len(order) - 1) * percent // 100] for percent in _PERCENTILES)
    examples = [example(row, f"{values[row]:,g}") for row in picked]
    return Spread(name, [f"{round(edge, 2):,g}" for edge in unscale(edges[:-1])], counts.tolist(), examples)


def _near_duplicates(rows: pa.Table, distance: int, example: _MakeExample) -> tuple[int, list[DuplicateGroup]]:
    """How many samples would be removed, and the groups that are worth a look."""
    hashes = hash_values(rows[_PHASH])
    groups, (widths, heights) = group_numbers(hashes, distance), (np.asarray(rows[n].fill_null(0)) for n in _SIZES)
    sizes, looseness = np.bincount(groups), np.zeros(len(groups), int)
    np.maximum.at(looseness, groups, np.bitwise_count(hashes ^ hashes[groups]))
    shared = np.flatnonzero(sizes > 1)
    largest, loosest = (shared[np.argsort(-by[shared], kind="stable")[:_MOST_GROUPS]] for by in (sizes, looseness))

    def describe(members: Indexes) -> DuplicateGroup:
        kept = members[np.argmax(widths[members] * heights[members])]
        others = members[members != kept]
        furthest = others[np.argsort(np.bitwise_count(hashes[others] ^ hashes[kept]))[::-1][: _MOST_MEMBERS - 1]]
        notes = {kept: "kept"} | {row: f"{np.bitwise_count(hashes[row] ^ hashes[kept])} bits" for row in furthest}
        examples = [example(row, f"{widths[row]}×{heights[row]}, {note}") for row, note in notes.items()]
        return DuplicateGroup(len(members), examples)

    shown = list(dict.fromkeys([*largest[: _MOST_GROUPS // 2], *loosest]))[:_MOST_GROUPS]
    return int((sizes[shared] - 1).sum()), [describe(np.flatnonzero(groups == group)) for group in shown]


def _junk(rows: pa.Table, chance: random.Random, example: _MakeExample) -> Iterator[Junk]:
    left = np.ones(len(rows), bool)
    with connect(threads=1, spills=False) as database:
        for name, rule in JUNK_RULES.items():
            condition = Condition(database, rule, _SCHEMA)
            caught = np.flatnonzero(np.asarray(condition.mask(database, rows)) & left)
            left[caught] = False
            drawn = [int(caught[at]) for at in chance.sample(range(len(caught)), min(len(caught), _MOST_JUNK))]
            labels = (", ".join(f"{rows[column][row].as_py():g}" for column in condition.columns) for row in drawn)
            yield Junk(name, rule, len(caught), list(map(example, drawn, labels)))
