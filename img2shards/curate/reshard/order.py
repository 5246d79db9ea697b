"""Deal the chosen samples' metadata into the new shards. For a shuffle, DuckDB sorts it, on disk where need be."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from img2shards.curate.reshard.layout import Layout, Permutation
from img2shards.curate.reshard.writing import SOURCE_SHARD, STORED_KEY
from img2shards.curate.selection.samples import NUMBER, Mask, SampleTable, free_name
from img2shards.dataset.query.database import connect
from img2shards.dataset.query.samples import Stream
from img2shards.dataset.read.manifest import running_total
from img2shards.folder.shard.rows import pack_rows, unpack_rows
from img2shards.lists.chunks import RowStream
from img2shards.threads import ordered_map

_POSITION = "_img2shards_position"
_KEY_DIGITS = 9
_READERS = 4
# So many rows are sorted in memory, on their way to DuckDB and back.
_RUN_ROWS = 50_000
# DuckDB hands over 2,048 values at a time, however large they are.
_PIECE_ROWS = 64


@dataclass(frozen=True)
class Order:
    """Which sample goes where in one new folder."""

    table: SampleTable
    chosen: Mask
    layout: Layout
    seed: int | None
    """None for no shuffle."""
    renumbered: bool
    by_key: bool
    """A folder of files has no order but that of its names, and its marker's hash follows that."""

    @contextmanager
    def shards(self, wanted: Sequence[int], work_dir: str | Path | None) -> Iterator[Iterator[pa.Table]]:
        """The rows of each wanted shard, in ascending order of shards. A shuffle does its sorting on entry."""
        with ExitStack() as stack:
            tables = self._placed(wanted)
            if self.seed is not None and wanted:
                tables = stack.enter_context(_sorted(tables, work_dir))
            yield map(self._finished, _cut(tables, (len(self.layout.positions(shard)) for shard in wanted)))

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

    def _finished(self, rows: pa.Table) -> pa.Table:
        rows = rows.append_column(STORED_KEY, rows["key"])
        if self.renumbered:
            digits = max(_KEY_DIGITS, len(str(self.table.sources.total - 1)))
            keys = pc.utf8_lpad(rows[NUMBER].cast(pa.string()), digits, "0")
            # The keys that an earlier merge replaced stay too.
            earlier = {"source_key": free_name("source_key", "earlier_", rows.column_names)}
            rows = rows.rename_columns([earlier.get(name, name) for name in rows.column_names])
            rows = rows.set_column(rows.column_names.index("key"), "key", keys).add_column(0, "source_key", rows["key"])
        rows = rows.drop_columns([NUMBER, _POSITION])
        return rows.sort_by("key") if self.by_key else rows


def _cut(tables: Iterator[pa.Table], sizes: Iterable[int]) -> Iterator[pa.Table]:
    """Tables of these sizes. One that comes out short is refused by the writer, which counts its rows."""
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
