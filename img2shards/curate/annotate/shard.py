"""Run a step over one shard, and write its side-car."""

import itertools
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from img2shards.curate.annotate.steps import Step
from img2shards.dataset.read.checked import images_of, read_samples
from img2shards.dataset.read.entries import ROW, entries_of, sample_rows
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import from_sidecar
from img2shards.errors import DamageError, UsageError
from img2shards.folder.sidecars import MATCHED_BY, Sidecar, write_sidecar
from img2shards.formats.parquet import LOCATION_COLUMNS
from img2shards.threads import ordered_map


class ShardWork(NamedTuple):
    shard: int
    stale: list[Sidecar]
    """The step's side-cars from before the shard changed."""


class ShardDone(NamedTuple):
    columns: list[str]
    samples: int
    undecodable: int


@dataclass(frozen=True)
class Annotator:
    """The engine's function of one shard."""

    manifest: Manifest
    name: str
    step: Step
    batch_size: int
    threads: int
    """For decoding."""

    def __call__(self, work: ShardWork) -> ShardDone:
        manifest, shard = self.manifest, work.shard
        folder, stem, rows = manifest.folder, manifest.stem(shard), sample_rows(manifest, shard, None)
        samples = list(zip(*(rows[name].to_pylist() for name in MATCHED_BY), strict=True))
        earlier = self._earlier_results(work.stale, set(samples))
        done = {key for table in earlier for key in table["key"].to_pylist()}
        wanted = rows.filter([key not in done for key, _ in samples])
        new = list(self._run(shard, wanted))
        columns = self._in_order([*earlier, *new], [key for key, _ in samples])
        self._refuse_other_steps_columns(shard, columns.column_names)
        table = pa.table({"key": rows["key"].cast(pa.string()), "crc32": rows["crc32"]} | _by_name(columns))
        folder.sweep(stem)
        write_sidecar(folder, self.name, stem, manifest.sidecars.shard_stamps[shard], table)
        folder.storage.remove(sidecar.name for sidecar in work.stale)
        count = sum(map(len, new))
        return ShardDone(columns.column_names, count, wanted.num_rows - count)

    def _earlier_results(self, stale: list[Sidecar], samples: set[tuple[Any, ...]]) -> list[pa.Table]:
        """The rows of an old side-car that still hold, so that a retry's few new samples cost only their own time."""
        for sidecar in stale:
            with suppress(DamageError):
                table = from_sidecar(self.manifest, sidecar, lambda file: file.read(use_threads=False))
                described = zip(*(table[name].to_pylist() for name in MATCHED_BY), strict=True)
                return [
                    table.filter([None not in each and each in samples for each in described]).drop_columns("crc32")
                ]
        return []

    def _run(self, shard: int, rows: pa.Table) -> Iterator[pa.Table]:
        """Give each batch's keys and new columns."""

        def prepare(sample: tuple[bytes, dict[str, Any]]) -> tuple[str, Any]:
            return sample[1]["key"], self.step.prepare(*sample)

        shown = rows.drop_columns([ROW, *LOCATION_COLUMNS]).to_batches(self.batch_size)
        metadata = itertools.chain.from_iterable(batch.to_pylist() for batch in shown)
        with (
            closing(read_samples(self.manifest, shard, entries_of(rows))) as stored,
            closing(ordered_map(prepare, zip(images_of(stored), metadata, strict=True), self.threads)) as prepared,
        ):
            decoded = (pair for pair in prepared if pair[1] is not None)
            while batch := dict(itertools.islice(decoded, self.batch_size)):
                yield self.step.columns(list(batch.values())).append_column("key", pa.array(batch, pa.string()))

    def _in_order(self, tables: list[pa.Table], keys: list[str]) -> pa.Table:
        """A row for each key, of nulls where there is no result."""
        empty = pa.table({"key": pa.array([], pa.string())})
        try:
            results = pa.concat_tables([empty, *tables], promote_options="permissive")
        except pa.ArrowException as error:
            raise UsageError(
                f"The step {self.name} gave a column in two types: {error}. If its code has changed, first delete its "
                "old columns with --remove."
            ) from error
        places = {key: place for place, key in enumerate(results["key"].to_pylist())}
        return results.take(pa.array(map(places.get, keys), pa.int64())).drop_columns("key")

    def _refuse_other_steps_columns(self, shard: int, names: list[str]) -> None:
        for other in self.manifest.sidecars.of(shard, self.manifest.stem(shard)):
            if taken := set(names) & set(from_sidecar(self.manifest, other, lambda file: file.schema_arrow.names)):
                raise UsageError(
                    f"The step {self.name} gives the column {min(taken)}, and so did {other.step}. Rename it, or run "
                    f"img2shards annotate with --step {other.step} --remove."
                )


def _by_name(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))
