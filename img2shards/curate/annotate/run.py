"""The annotate command: find the shards that lack a step's columns, and hand them to the engine."""

import os
from collections import defaultdict
from dataclasses import dataclass, field, replace

from img2shards.curate.annotate.shard import Annotator, ShardWork
from img2shards.curate.annotate.steps import MeasuresStep, Step, UserStep
from img2shards.dataset.read.manifest import make_manifest, require_images
from img2shards.errors import UsageError
from img2shards.execution.engine import Engine, Observer, open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.record import Job
from img2shards.folder.sidecars import Sidecar, sidecars_among
from img2shards.machine import usable_cores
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
    done = engine.map(annotator, numbers, "Annotating", inputs=inputs, uses_numpy=True).values()
    columns = list(dict.fromkeys(column for each in done for column in each.columns))
    samples, undecodable = sum(each.samples for each in done), sum(each.undecodable for each in done)
    return AnnotateResult(name, columns, samples, undecodable, len(todo), len(own) - len(todo))


def run_annotate(folder: Folder, options: AnnotateOptions, run: RunOptions, observer: Observer) -> AnnotateResult:
    name = str(options.step)
    if name.startswith("__main__:"):
        # No other process could import a script or a notebook without running it.
        run = replace(run, processes_count=1, distributor="multiprocessing")
    with storage_errors(folder.name):
        require_images(Inventory.open(folder))
    with open_engine(folder, "annotate", run, observer) as engine:
        inventory = Inventory.open(folder)
        old = [each for each in sidecars_among(inventory.listing) if each.step == name and run.owns(int(each.stem))]
        if not options.remove:
            return _annotate(engine, inventory, name, options.batch_size, old)
        folder.storage.remove(sidecar.name for sidecar in old)
        return AnnotateResult(name, removed=len(old))
