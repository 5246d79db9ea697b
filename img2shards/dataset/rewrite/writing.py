"""Write one new shard, or spill one old one. Any process can do either, given the plan."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from img2shards.dataset.read.checked import images_of, read_samples
from img2shards.dataset.read.entries import ENTRY_COLUMNS, ROW, entries_of
from img2shards.dataset.read.manifest import Manifest, locate, spans
from img2shards.dataset.rewrite.layout import Layout, Permutation
from img2shards.dataset.rewrite.selection import Selection
from img2shards.dataset.rewrite.spill import COPIED, Spills
from img2shards.dataset.schema import conform
from img2shards.errors import UsageError
from img2shards.formats.parquet import LOCATION_COLUMNS
from img2shards.formats.samples import IMAGE_EXTENSIONS
from img2shards.storage.disk import storage_errors
from img2shards.store.folder import Folder
from img2shards.store.job.record import Job
from img2shards.store.locks import shard_lock
from img2shards.store.shard.marker import Marker
from img2shards.store.shard.rows import digest_rows
from img2shards.store.shard.seal import seal

# A shuffled shard may draw one row from each of thousands of shards, and a table of one row is mostly overhead.
_TABLES_AT_ONCE = 256


@dataclass(frozen=True)
class ReshardPlan:
    source: Manifest
    columns: pa.Schema
    """Of the new shards' metadata, without what the writer adds."""
    selection: Selection
    layout: Layout
    seed: int | None
    """None for no shuffle."""
    spills: Spills | None
    destination: Folder
    job: Job
    leftovers: frozenset[int]
    """New shards of which an earlier run left some file."""

    def rows(self, shard: int) -> pa.Table:
        """A source shard's chosen rows, with the same columns as any other's."""
        places = [pa.field(name, pa.int64()) for name in (ROW, *LOCATION_COLUMNS)]
        return conform(self.selection.rows(self.source, shard), pa.schema([*self.columns, *places]))


def kept_columns(schema: pa.Schema) -> pa.Schema:
    return pa.schema([field for field in schema if field.name not in (*LOCATION_COLUMNS, *IMAGE_EXTENSIONS)])


def _in_order(plan: ReshardPlan, positions: range) -> tuple[pa.Table, Iterator[bytes]]:
    parts = {
        shard: plan.rows(shard).slice(start, stop - start)
        for shard, start, stop in spans(plan.selection.starts, positions.start, positions.stop)
    }
    samples = (read_samples(plan.source, shard, entries_of(rows)) for shard, rows in parts.items())
    return pa.concat_tables(parts.values()), images_of(itertools.chain.from_iterable(samples))


def _gathered(plan: ReshardPlan, spills: Spills, positions: range) -> tuple[pa.Table, Iterator[bytes]]:
    starts = plan.selection.starts
    numbers = positions if plan.seed is None else list(map(Permutation(starts[-1], plan.seed), positions))
    by_source = sorted(range(len(numbers)), key=numbers.__getitem__)
    places = [locate(starts, numbers[position]) for position in by_source]
    tables = (
        spills.rows(shard, [index for _, index in group])
        for shard, group in itertools.groupby(places, lambda place: place[0])
    )
    batches = iter(lambda: list(itertools.islice(tables, _TABLES_AT_ONCE)), [])
    rows = pa.concat_tables([pa.concat_tables(batch).combine_chunks() for batch in batches])
    # A folder of files has no order but that of its names, and its marker's hash follows that.
    ranks = rows["key"].to_pylist() if plan.job.format.suffix == "" else by_source
    order = sorted(range(len(numbers)), key=ranks.__getitem__)
    rows = rows.take(order)
    shards = (places[index][0] for index in order)
    return rows, map(spills.image, shards, entries_of(rows.select(ENTRY_COLUMNS)), rows[COPIED].to_pylist())


def spill_shard(plan: ReshardPlan, spills: Spills, shard: int) -> None:
    if not spills.path.is_dir():
        raise UsageError(f"{spills.path} is missing. On a cluster, give a --work_dir that every node shares.")
    if not spills.has(shard):
        with storage_errors(spills.path):
            spills.write(shard, plan.rows(shard))


def write_shard(plan: ReshardPlan, shard: int) -> None:
    folder, positions, spills = plan.destination, plan.layout.positions(shard), plan.spills
    start_time, stem = time.time(), plan.job.naming.stem(shard)
    with shard_lock(folder, stem):
        for name in plan.job.format.file_names(stem):
            folder.storage.recover(name)
        rows, images = _in_order(plan, positions) if spills is None else _gathered(plan, spills, positions)
        marker = Marker(len(positions), len(positions), {}, digest=digest_rows(rows.select(["key"])))
        metadata = rows.select(plan.columns.names)
        seal(
            folder, plan.job, shard, metadata, images, marker, start_time=start_time, replacing=shard in plan.leftovers
        )
