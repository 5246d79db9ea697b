"""A reshard from start to result."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from img2shards.dataset.read.manifest import Manifest, open_manifest
from img2shards.dataset.rewrite.destination import describe, earlier_job, new_job
from img2shards.dataset.rewrite.layout import lay_out
from img2shards.dataset.rewrite.listed import Listed
from img2shards.dataset.rewrite.selection import select
from img2shards.dataset.rewrite.spill import Spills
from img2shards.dataset.rewrite.writing import ReshardPlan, kept_columns, spill_shard, write_shard
from img2shards.dataset.schema import common_schema
from img2shards.dataset.sizes import write_sizes
from img2shards.errors import StorageError, UsageError
from img2shards.execution.engine import Engine, Observer, open_engine
from img2shards.options.dataset import ReshardOptions
from img2shards.options.job import RunOptions
from img2shards.storage import disk
from img2shards.store.folder import Folder
from img2shards.store.inventory import Inventory, ShardState
from img2shards.store.job.record import Job, write_job
from img2shards.store.locks import job_lock

# About what one process copies in the time that it takes to start more.
_LIGHT_SAMPLES = 5_000


@dataclass(frozen=True)
class ReshardResult:
    """The new folder as it is planned, and how much of it this run wrote."""

    destination: str
    shards: int
    written: int
    samples: int
    smallest: int
    largest: int
    left_out: dict[str, int]
    """Samples, by the option that excluded them."""
    unmatched: dict[str, int]
    """Lines of each file that name no sample."""
    complete: bool
    """Every shard is committed, those of other ranks too."""


def _admit(folder: Folder, source: Manifest, proposed: Job) -> Job:
    """The job to resume, or else the proposed one. Ranks that start together all get the first one's."""
    record = proposed.resharded or {}
    with job_lock(folder), suppress(FileExistsError):
        if earlier_job(folder, source, record) is None:
            write_job(folder, proposed, exclusive=True)
    return earlier_job(folder, source, record) or proposed


def _unwritten(engine: Engine, inventory: Inventory) -> dict[int, bool]:
    """This rank's shards that are still to write, and whether an earlier run left some file of each."""
    shards = inventory.shards(engine.own(inventory.expected))
    return {shard.number: shard.has_files for shard in shards if shard.state is not ShardState.COMMITTED}


def _spill_folder(engine: Engine, job: Job) -> tuple[Path, bool]:
    """Where the spills go, and whether other ranks use them too. They do in the one place that all are sure to see."""
    folder, options = engine.folder, engine.options
    path = folder.spools / f"reshard-{job.job_id}"
    if options.world_size == 1 or (folder.root and not folder.options.work_dir):
        return path, options.world_size > 1
    return path.with_name(f"{path.name}-{options.rank}"), False


def _spill(engine: Engine, plan: ReshardPlan, spills: Spills, shared: bool, light: bool) -> None:
    spills.path.mkdir(exist_ok=True)
    if not shared:
        for torn in spills.path.glob("*.tmp"):
            disk.remove(torn)
    starts = plan.selection.starts
    needed = [shard for shard in plan.source.shards if starts[shard + 1] > starts[shard] and not spills.has(shard)]
    # Each rank starts at another place, and skips what the others have done by the time that it gets there.
    first = len(needed) * engine.options.rank // engine.options.world_size
    engine.map(partial(spill_shard, plan, spills), needed[first:] + needed[:first], "Reading", light=light)


def run_reshard(
    source_location: str, folder: Folder, options: ReshardOptions, run: RunOptions, observer: Observer
) -> ReshardResult:
    """Nothing is written until the request is known to be sound."""
    remedy = None if options.allow_partial else "pass --allow_partial to take the finished shards"
    source = open_manifest(source_location, folder.options, remedy=remedy)
    named = {"keep": options.keep, "drop": options.drop}
    files = [Listed(flag, location, folder.options.storage_options) for flag, location in named.items() if location]
    record = describe(source, options, files)
    with disk.storage_errors(folder.name):
        earlier_job(folder, source, record)
    columns = kept_columns(common_schema(source))
    selection = select(source, columns.names, files, options.drop_duplicates, partial(observer.count, "Choosing"))
    if not (chosen := selection.starts[-1]):
        why = "none is left after --keep and --drop. Check those files" if source.total else "there is nothing to do"
        raise UsageError(f"{source.folder.name} has {source.total:,} samples, and {why}.")
    layout = lay_out(chosen, len(source.shards), options)
    light = chosen < _LIGHT_SAMPLES and run.processes_count is None

    with open_engine(folder, "reshard", run, observer) as engine:
        job = _admit(folder, source, new_job(source, record, layout))
        shards = _unwritten(engine, Inventory(folder, job))
        spill_folder, shared = _spill_folder(engine, job)
        # Spills are needed where samples are not written in the order in which they are read.
        spills = Spills(spill_folder, source) if options.shuffle or job.format.suffix == "" else None
        seed = options.seed if options.shuffle else None
        leftovers = frozenset(shard for shard, has_files in shards.items() if has_files)
        plan = ReshardPlan(source, columns, selection, layout, seed, spills, folder, job, leftovers)
        if spills and shards:
            _spill(engine, plan, spills, shared, light)
        engine.map(partial(write_shard, plan), list(shards), "Writing", light=light)
        inventory = Inventory(folder, job)
        if _unwritten(engine, inventory):
            raise StorageError(f"{folder.name} does not hold all that was written.")
        complete = write_sizes(inventory)
        if complete:
            for path in folder.spools.glob(f"reshard-{job.job_id}*"):
                disk.remove(path)
        elif not shared:
            disk.remove(spill_folder)
    left_out = selection.left_out | ({"drop_remainder": chosen - layout.total} if options.drop_remainder else {})
    unmatched = {listed.flag: listed.unmatched for listed in files}
    sizes = layout.size, len(layout.positions(0))
    return ReshardResult(folder.name, layout.shards, len(shards), layout.total, *sizes, left_out, unmatched, complete)
