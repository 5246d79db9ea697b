"""Which sample goes where: the sizes of the new shards, and the shuffle, for which DuckDB sorts on disk if need be."""

import hashlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from img2shards.curate.reshard.writing import SOURCE_SHARD, STORED_KEY
from img2shards.curate.selection.samples import NUMBER, Mask, SampleTable, free_name, key_text
from img2shards.dataset.query.database import connect
from img2shards.dataset.query.samples import Stream
from img2shards.dataset.read.manifest import running_total
from img2shards.errors import Img2ShardsError, OptionError
from img2shards.folder.shard.rows import pack_rows, redact_rows, unpack_rows
from img2shards.lists import RowStream
from img2shards.machine import ordered_map
from img2shards.options.reshard import ReshardOptions

_POSITION = "_img2shards_position"
_READERS = 4
# So many rows are sorted in memory, on their way to DuckDB and back.
_RUN_ROWS = 50_000
# DuckDB hands over 2,048 values at a time, however large they are.
_PIECE_ROWS = 64


@dataclass(frozen=True)
class ShardSizes:
    shards: int
    size: int
    larger: int
    """The first so many shards have one sample more."""

    @property
    def total(self) -> int:
        return self.shards * self.size + self.larger

    def positions(self, shard: int) -> range:
        start = shard * self.size + min(shard, self.larger)
        return range(start, start + self.size + (shard < self.larger))


def _lay_out(samples: int, source_shards: int, options: ReshardOptions) -> ShardSizes:
    most, multiple = options.number_sample_per_shard, options.multiple_of
    if most and options.drop_remainder and multiple == 1 and most <= samples:
        return ShardSizes(samples // most, most, 0)
    wanted = options.shard_count or (-(-samples // most) if most else min(source_shards, samples))
    shards = -(-wanted // multiple) * multiple
    if shards > samples:
        raise OptionError(
            f"{shards:,} shards cannot be filled with {samples:,} samples. Ask for fewer with --shard_count, "
            "--number_sample_per_shard or --multiple_of."
        )
    size, larger = divmod(samples, shards)
    return ShardSizes(shards, size, 0 if options.drop_remainder else larger)


def lay_out_sides(
    counts: Mapping[str | None, int], source_shards: int, options: ReshardOptions
) -> dict[str | None, ShardSizes]:
    """--shard_count and --multiple_of are for the largest side of a split. The others get shards of about that size."""
    for side in (side for side, count in counts.items() if not count):
        raise OptionError(
            f"--split leaves {side} without any of the {sum(counts.values()):,} samples. Give it a larger share, or "
            "to take only some sides of a split set, name their folders as the sources."
        )
    largest = max(counts, key=counts.__getitem__)
    main = _lay_out(counts[largest], source_shards, options)
    rest = replace(options, shard_count=None, multiple_of=1)
    return {
        side: main if side == largest else _lay_out(count, -(-count // len(main.positions(0))), rest)
        for side, count in counts.items()
    }


class Permutation:
    """A seeded shuffle of range(count) that takes no memory, and is the same in every process and Python version.

    It is a Feistel network over the next even power of two, applied again until the result is in range.
    """

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._bits = max(4, (count.bit_length() + 1) // 2)
        self._keys = struct.unpack("<8Q", hashlib.sha512(str(seed).encode()).digest())

    def positions(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where the samples with these numbers go."""
        bits, result, pending = self._bits, numbers.astype(np.uint64), np.arange(len(numbers))
        while len(pending):
            left, right = result[pending] >> bits, result[pending] & (1 << bits) - 1
            for key in reversed(self._keys):
                mixed = (left + np.uint64(key)) * np.uint64(0xBF58476D1CE4E5B9)
                mixed = (mixed ^ mixed >> 29) * np.uint64(0x94D049BB133111EB)
                left, right = right ^ mixed >> 64 - bits, left
            result[pending] = left << bits | right
            pending = pending[result[pending] >= self._count]
        return result.astype(np.int64)


@dataclass(frozen=True)
class Order:
    """Which sample goes where in one new folder."""

    table: SampleTable
    chosen: Mask
    layout: ShardSizes
    seed: int | None
    """None for no shuffle."""
    renumbered: bool
    by_key: bool
    """A folder of files has no order but that of its names, and its marker's hash follows that."""

    @property
    def scattered(self) -> bool:
        """Samples are not read in the order in which they are stored."""
        return self.seed is not None or self.by_key

    @contextmanager
    def shards(self, wanted: Sequence[int], work_dir: str | Path | None) -> Iterator[Iterator[pa.Table]]:
        """The rows of each wanted shard, in ascending order of shards. A shuffle does its sorting on entry."""
        with ExitStack() as stack:
            tables = self._placed(wanted)
            if self.seed is not None and wanted:
                tables = stack.enter_context(_sorted(tables, work_dir))
            sizes = [len(self.layout.positions(shard)) for shard in wanted]
            yield itertools.starmap(self._finished, zip(_cut(tables, sizes), sizes, strict=True))

    def _placed(self, wanted: Sequence[int]) -> Iterator[pa.Table]:
        """In the sources' order, the rows that the wanted shards take, with their positions."""
        table, sources = self.table, self.table.sources
        starts = running_total(int(np.count_nonzero(self.chosen[sources.numbers(shard)])) for shard in sources.shards)
        ends = np.array([self.layout.positions(shard).stop for shard in range(self.layout.shards)])
        is_wanted = np.zeros(self.layout.shards + 1, bool)  # The last stands for the remainder.
        is_wanted[list(wanted)] = True

        def rows_of(shard: int) -> pa.Table | None:
            positions = np.arange(starts[shard], starts[shard + 1])
            if self.seed is not None:
                positions = Permutation(starts[-1], self.seed).positions(positions)
            if not (taken := is_wanted[np.searchsorted(ends, positions, "right")]).any():
                return None
            rows = table.rows(shard, table.schema.names, self.chosen).append_column(_POSITION, pa.array(positions))
            return rows.append_column(SOURCE_SHARD, pa.repeat(shard, rows.num_rows)).filter(taken)

        return filter(None, ordered_map(rows_of, sources.shards, _READERS))

    def _finished(self, rows: pa.Table, planned: int) -> pa.Table:
        if len(rows) != planned:
            raise Img2ShardsError(
                f"A shard would have {len(rows):,} of its {planned:,} samples. Please report this bug."
            )
        rows = rows.append_column(STORED_KEY, rows["key"])
        if self.renumbered:
            keys = key_text(rows[NUMBER], self.table.sources)
            # The keys that an earlier merge replaced stay too.
            earlier = {"source_key": free_name("source_key", "earlier_", rows.column_names)}
            rows = rows.rename_columns([earlier.get(name, name) for name in rows.column_names])
            rows = rows.set_column(rows.column_names.index("key"), "key", keys).add_column(0, "source_key", rows["key"])
        rows = redact_rows(rows.drop_columns([NUMBER, _POSITION]))  # img2dataset and earlier releases stored secrets.
        return rows.sort_by("key") if self.by_key else rows


def _cut(tables: Iterator[pa.Table], sizes: Iterable[int]) -> Iterator[pa.Table]:
    """Tables of these sizes, as long as there are rows."""
    yield from itertools.takewhile(bool, map(RowStream(tables).take, sizes))
    next(tables, None)  # Its reading threads end with it.


def _pieces(run: pa.Table) -> pa.Table:
    """Rows go through DuckDB as Arrow's own bytes, which keep every type as it is. Each piece is of one bucket."""
    run = run.sort_by(_POSITION)
    buckets: NDArray[np.int64] = np.asarray(run[_POSITION]) // _RUN_ROWS
    borders = [*np.flatnonzero(np.diff(buckets, prepend=-1)), len(run)]
    spans = [
        (start, min(_PIECE_ROWS, end - start))
        for first, end in itertools.pairwise(borders)
        for start in range(first, end, _PIECE_ROWS)
    ]
    pieces = pa.array([pack_rows(run.slice(*span)) for span in spans], pa.large_binary())
    return pa.table({"bucket": buckets[[start for start, _ in spans]], "piece": pieces})


@contextmanager
def _sorted(tables: Iterator[pa.Table], work_dir: str | Path | None) -> Iterator[Iterator[pa.Table]]:
    schema = pa.schema({"bucket": pa.int64(), "piece": pa.large_binary()})
    stream = Stream(schema, lambda: map(_pieces, _cut(tables, itertools.repeat(_RUN_ROWS))))
    with connect(work_dir) as database, stream.registered(database, "pieces"):
        batches = database.sql("FROM pieces ORDER BY bucket").to_arrow_reader(256)
        pairs = (pair for batch in batches for pair in zip(*batch.to_pydict().values(), strict=True))
        buckets = ((unpack_rows(piece) for _, piece in group) for _, group in itertools.groupby(pairs, lambda p: p[0]))
        yield (next(_cut(pieces, [_RUN_ROWS])).sort_by(_POSITION) for pieces in buckets)
