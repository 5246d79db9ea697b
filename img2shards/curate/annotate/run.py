"""The annotate command: run a step over each shard that lacks its columns, and write them into a side-car."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from img2shards.curate.annotate.steps import MeasuresStep, Step, UserStep, code_digest
from img2shards.dataset.read.entries import ROW, entries_of, images_of, read_samples, sample_rows
from img2shards.dataset.read.manifest import Manifest, make_manifest, require_images
from img2shards.dataset.schema import from_sidecar
from img2shards.errors import DamageError, MismatchError, UsageError
from img2shards.execution.engine import Engine, Observer, open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.record import Job
from img2shards.folder.locks import reading
from img2shards.folder.names import PRIVATE
from img2shards.folder.packing import read_private
from img2shards.folder.sidecars import MATCHED_BY, Sidecar, sidecars_among, write_sidecar
from img2shards.formats.parquet import LOCATION_COLUMNS
from img2shards.machine import ordered_map, usable_cores
from img2shards.options.job import RunOptions
from img2shards.options.measures import BUILT_IN_STEP, AnnotateOptions
from img2shards.storage.disk import storage_errors

_MOST_THREADS = 8


@dataclass(frozen=True)
class AnnotateResult:
    """What this run, or this rank, did."""

    step: str
    columns: list[str] = field(default_factory=list)
    samples: int = 0
    """Those that the step was run on."""
    undecodable: int = 0
    """Samples that it could not be run on. Their columns are null."""
    shards_written: int = 0
    shards_skipped: int = 0
    """They had the columns already."""
    removed: int | None = None
    """With `remove=True`, how many side-cars were deleted."""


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
        table = columns.add_column(0, "crc32", rows["crc32"]).add_column(0, "key", rows["key"].cast(pa.string()))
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


def _make_step(name: str, job: Job) -> Step:
    upright = job.setting("apply_exif_orientation")
    if name == BUILT_IN_STEP:
        return MeasuresStep(upright, cropped=job.setting("resize_mode") == "center_crop")
    return UserStep(name, os.getcwd(), upright)


def _annotate(engine: Engine, inventory: Inventory, name: str, batch_size: int, old: list[Sidecar]) -> AnnotateResult:
    folder, job, run = engine.folder, inventory.job, engine.options
    manifest = make_manifest(inventory)
    if inventory.open_ended or len(manifest.shards) < len(inventory.expected):
        engine.notice(f"{folder.name} is not complete. Run this again when it is, for the other shards.")
    own = [shard for shard in manifest.shards if run.owns(manifest.numbers[shard]) and manifest.count(shard)]
    if name == BUILT_IN_STEP and job.setting("measure") and job.resharded is None:
        return AnnotateResult(name, shards_skipped=len(own))

    todo = sorted(set(own).intersection(manifest.sidecars.lacking(name)))
    stale = defaultdict(list)
    for sidecar in old:
        stale[sidecar.stem].append(sidecar)
    most = folder.storage.most_entries
    if most is not None and len(inventory.listing) + sum(manifest.stem(shard) not in stale for shard in todo) > most:
        raise UsageError(
            f"A folder such as {folder.name} holds at most {most:,} files, which leaves no room for one more beside "
            "each shard. Write fewer, larger shards with img2shards reshard first."
        )
    processes = max(1, min(run.processes_count or usable_cores(), len(todo)))
    threads = min(max(1, usable_cores() // processes), _MOST_THREADS) if run.is_local else 1
    annotator = Annotator(manifest, name, _make_step(name, job), batch_size, threads)
    inputs = (ShardWork(shard, stale[manifest.stem(shard)]) for shard in todo)
    numbers = [manifest.numbers[shard] for shard in todo]
    done = engine.map(annotator, numbers, "Annotating", inputs=inputs, uses_pandas=True).values()
    columns = list(dict.fromkeys(column for each in done for column in each.columns))
    samples, undecodable = sum(each.samples for each in done), sum(each.undecodable for each in done)
    return AnnotateResult(name, columns, samples, undecodable, len(todo), len(own) - len(todo))


def _require_same_code(folder: Folder, options: AnnotateOptions, *, has_columns: bool) -> None:
    """Record a digest of the step's code. Columns from before there were such records are taken to be current."""
    step = str(options.step)
    name, digest = f"{PRIVATE}/step-{re.sub(r'[.:]', '-', step)}.json", json.dumps(code_digest(step)).encode()
    if (recorded := read_private(folder, name)) not in (None, digest) and has_columns and not options.keep_old_values:
        raise MismatchError(
            f"The code of the step {step} has changed since it made the columns in {folder.name}. To score every "
            "sample again, run this command with --remove, and then without it. To keep the old values, and score "
            "only the samples that have none, add --keep_old_values."
        )
    if recorded != digest:
        folder.write(name, digest)


def run_annotate(folder: Folder, options: AnnotateOptions, run: RunOptions, observer: Observer) -> AnnotateResult:
    name = str(options.step)
    if name.startswith("__main__:"):
        # No other process could import a script or a notebook without running it.
        run = replace(run, processes_count=1, distributor="multiprocessing")
    with storage_errors(folder.name):
        require_images(Inventory.open(folder))
    with open_engine(folder, "annotate", run, observer) as engine, reading(folder):
        inventory = Inventory.open(folder)
        existing = [each for each in sidecars_among(inventory.listing) if each.step == name]
        old = [each for each in existing if run.owns(int(each.stem))]
        if not options.remove:
            if name != BUILT_IN_STEP:
                _require_same_code(folder, options, has_columns=bool(existing))
            return _annotate(engine, inventory, name, options.batch_size, old)
        folder.storage.remove(sidecar.name for sidecar in old)
        return AnnotateResult(name, removed=len(old))
