"""A reshard from start to result."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from img2shards.dataset.read.manifest import open_manifest
from img2shards.dataset.rewrite.destination import describe, earlier_job, new_job
from img2shards.dataset.rewrite.layout import lay_out
from img2shards.dataset.rewrite.listed import Listed
from img2shards.dataset.rewrite.processes import for_each_shard
from img2shards.dataset.rewrite.selection import select
from img2shards.dataset.rewrite.writing import Plan, kept_columns, spill_shard, write_shard
from img2shards.dataset.schema import common_schema
from img2shards.dataset.sizes import write_sizes
from img2shards.errors import StorageError, UsageError
from img2shards.options.dataset import ReshardOptions
from img2shards.options.job import StorageOptions
from img2shards.storage import disk
from img2shards.store.folder import Folder
from img2shards.store.inventory import Inventory, ShardState
from img2shards.store.job.record import Job, write_job
from img2shards.store.locks import run_lock
from img2shards.store.names import MARKER_SUFFIX

Counting = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]
"""Given a stage's name, shows its progress."""


@dataclass(frozen=True)
class Result:
    destination: str
    shards: int
    written: int
    samples: int
    smallest: int
    largest: int
    left_out: dict[str, int]
    unmatched: dict[str, int]
    """Lines of each file that name no sample."""


def _unwritten(catalog: Inventory) -> list[int]:
    return [shard.number for shard in catalog.shards() if shard.state is not ShardState.COMMITTED]


def _catalog(folder: Folder, job: Job) -> Inventory:
    return Inventory(folder, job, folder.storage.list())


def _write(plan: Plan, shards: list[int], processes: int, counting: Counting) -> None:
    spills, starts = plan.spills, plan.selection.starts
    if spills is not None and shards:
        spills.path.mkdir(exist_ok=True)
        for torn in spills.path.glob("*.tmp"):
            disk.remove(torn)
        needed = [shard for shard in plan.source.shards if starts[shard + 1] > starts[shard] and not spills.has(shard)]
        with counting("Reading") as show:
            for_each_shard(spill_shard, plan, needed, processes, show)
    with counting("Writing") as show:
        for_each_shard(write_shard, plan, shards, processes, show)
    if spills is not None:
        disk.remove(spills.path)


def run_reshard(
    source_location: str,
    destination: str,
    options: ReshardOptions,
    storage: StorageOptions,
    processes: int,
    counting: Counting,
) -> Result:
    """Nothing is written until the request is known to be sound."""
    remedy = None if options.allow_partial else "pass --allow_partial to take the finished shards"
    source, folder = open_manifest(source_location, storage, remedy=remedy), Folder(destination, storage)
    named = {"keep": options.keep, "drop": options.drop}
    files = [Listed(flag, location, storage.storage_options) for flag, location in named.items() if location]
    record = describe(source, options, files)
    with disk.storage_errors(folder.name):
        earlier_job(folder, source, record)
    columns = kept_columns(common_schema(source))
    with counting("Choosing") as show:
        selection = select(source, columns.names, files, options.drop_duplicates, show)
    if not (chosen := selection.starts[-1]):
        why = "none is left after --keep and --drop. Check those files" if source.total else "there is nothing to do"
        raise UsageError(f"{source.folder.name} has {source.total:,} samples, and {why}.")
    layout = lay_out(chosen, len(source.shards), options)

    with disk.storage_errors(folder.name):
        folder.prepare()
        with run_lock(folder, "reshard"):
            if (job := earlier_job(folder, source, record)) is None:
                write_job(folder, job := new_job(source, record, layout), exclusive=True)
            catalog = _catalog(folder, job)
            shards = _unwritten(catalog)
            leftovers = job.naming.shards(catalog.listing, MARKER_SUFFIX, ".parquet", job.format.suffix or "")
            seed = options.seed if options.shuffle else None
            plan = Plan(source, columns, selection, layout, seed, folder, job, frozenset(leftovers))
            _write(plan, shards, processes, counting)
            catalog = _catalog(folder, job)
            if _unwritten(catalog) or not write_sizes(catalog):
                raise StorageError(f"{folder.name} does not hold all that was written.")
    left_out = selection.left_out | ({"drop_remainder": chosen - layout.total} if options.drop_remainder else {})
    unmatched = {listed.flag: listed.unmatched for listed in files}
    sizes = layout.size, len(layout.positions(0))
    return Result(folder.name, layout.shards, len(shards), layout.total, *sizes, left_out, unmatched)
