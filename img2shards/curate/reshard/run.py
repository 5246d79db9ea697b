"""A reshard from start to result, and the same again for a repair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from img2shards.curate.reshard import imagefolder
from img2shards.curate.reshard.order import Order
from img2shards.curate.reshard.own_order import OwnOrder, own_rows
from img2shards.curate.reshard.plan import FolderPlan, admit, folders_of, planning
from img2shards.curate.reshard.records import write_records
from img2shards.curate.reshard.resizing import Resizing
from img2shards.curate.reshard.writing import ImageCopies, SampleReader, ShardWriter
from img2shards.curate.selection.rules import Selection
from img2shards.curate.selection.samples import Mask, SampleTable, Sources
from img2shards.curate.selection.split import inherited_split
from img2shards.dataset.provenance import Provenance
from img2shards.dataset.query.database import connect
from img2shards.dataset.sizes import write_sizes
from img2shards.errors import StorageError, UsageError
from img2shards.execution.engine import Engine, Observer, open_engine, require_distributor
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, Shard, ShardState
from img2shards.folder.job.record import Job
from img2shards.folder.locks import rewriting
from img2shards.folder.shard.rows import pack_rows
from img2shards.folder.takedowns import add_takedowns
from img2shards.options.job import RunOptions
from img2shards.options.reshard import ReshardOptions
from img2shards.storage import disk

# About what one process copies in the time that it takes to start more. Resizing is some 20 times slower.
_LIGHT_SAMPLES = 5_000


@dataclass(frozen=True)
class ReshardResult:
    """The new folder as it is planned, and how much of it this run wrote. Of a split, the sides taken together."""

    destination: str
    shards: int
    written: int
    samples: int
    smallest: int
    largest: int
    left_out: dict[str, int]
    """Samples, by the first option that excluded them."""
    unmatched: dict[str, int]
    """For --keep, --drop and --join, the file's distinct entries that name no sample."""
    complete: bool
    """Every shard is committed, those of other ranks too. Never so after a dry run."""
    matched: dict[str, int] = field(default_factory=dict)
    """Those entries that name some sample."""
    joined: int = 0
    """Samples of the sources that got values from --join."""
    junk: dict[str, int] = field(default_factory=dict)
    """What --drop_junk left out, by its rule."""
    splits: dict[str, "ReshardResult"] = field(default_factory=dict)
    """The folder of each side of --split."""


def _copies_folder(engine: Engine, job: Job) -> tuple[Path, bool]:
    """Where the copies go, and whether other ranks use them too. They do in the one place that all are sure to see."""
    folder, options = engine.folder, engine.options
    path = folder.spools / f"reshard-{job.job_id}"
    if options.world_size == 1 or (folder.root and not folder.options.work_dir):
        return path, options.world_size > 1
    return path.with_name(f"{path.name}-{options.rank}"), False


def _make_copies(
    engine: Engine, table: SampleTable, chosen: Mask, path: Path, shared: bool, light: bool
) -> ImageCopies:
    copies = ImageCopies(path, table.sources)
    path.mkdir(exist_ok=True)
    for torn in () if shared else path.glob(".*.tmp"):
        disk.remove(torn)
    needed = [shard for shard in table.shards_in(chosen) if not copies.file(shard).exists()]
    # Each rank starts at another place, and skips what the others have done by the time that it gets there.
    first = len(needed) * engine.options.rank // engine.options.world_size
    needed = needed[first:] + needed[:first]
    tasks = ((shard, chosen[table.sources.numbers(shard)].tobytes()) for shard in needed)
    engine.map(copies.write, needed, "Reading", inputs=tasks, light=light, uses_pandas=True)
    return copies


def _finish(engine: Engine, job: Job, written: Sequence[int]) -> bool:
    inventory = Inventory(engine.folder, job)
    for shard in inventory.shards(written):
        if shard.state is not ShardState.COMMITTED:
            raise StorageError(f"Shard {shard.stem} of {engine.folder.name} is not whole after it was written.")
    return write_sizes(inventory)


def write_shards(
    engine: Engine, job: Job, order: Order | OwnOrder, resizing: Resizing | None, shards: Mapping[int, bool]
) -> bool:
    """`shards` says of each whether it has some file already. Gives whether the folder is complete now."""
    folder, numbers, sources = engine.folder, sorted(shards), order.table.sources
    add_takedowns(folder, sources.takedowns())
    light = order.chosen.sum() * (20 if resizing else 1) < _LIGHT_SAMPLES and engine.options.processes_count is None
    path, shared = _copies_folder(engine, job)
    copies = (
        _make_copies(engine, order.table, order.chosen, path, shared, bool(light))
        if shards and order.scattered
        else None
    )
    # A set from before there was a choice has kept all, and its repair must too.
    reader = SampleReader(sources, copies, resizing, job.settings.get("keep_private_exif", True))
    leftovers = frozenset(filter(shards.get, shards))
    writer = (
        imagefolder.ImageWriter(reader, folder, job)
        if job.is_imagefolder
        else ShardWriter(reader, folder, job, leftovers)
    )
    with order.shards(numbers, folder.options.work_dir or folder.spools) as tables:
        tasks = ((shard, pack_rows(rows)) for shard, rows in zip(numbers, tables, strict=True))
        engine.map(writer.write, numbers, "Writing", inputs=tasks, light=bool(light), uses_pandas=True)
    complete = imagefolder.finish(folder, job.shard_count or 0) if job.is_imagefolder else _finish(engine, job, numbers)
    for leftover in folder.spools.glob(f"reshard-{job.job_id}*") if complete else () if shared else [path]:
        disk.remove(leftover)
    return complete


def _unwritten(engine: Engine, job: Job) -> dict[int, bool]:
    own = engine.own(range(job.shard_count or 0))
    if job.is_imagefolder:
        return dict.fromkeys(imagefolder.unwritten(engine.folder, own), False)
    found = Inventory(engine.folder, job).shards(own)
    return {shard.number: shard.has_files for shard in found if shard.state is not ShardState.COMMITTED}


def _carry_out(
    plan: FolderPlan, found: Selection, destination: Folder, options: ReshardOptions, run: RunOptions
) -> ReshardResult:
    layout, written, complete = plan.order.layout, 0, False
    if not options.dry_run:
        with open_engine(plan.folder, "reshard", run, found.table.observer) as engine:
            job = admit(plan.folder, plan.job, plan.provenance)
            if 0 in (missing := _unwritten(engine, job)) and plan.provenance.side == next(iter(found.sides)):
                write_records(found, destination, plan.folder.temporary("folder"))
            written, complete = len(missing), write_shards(engine, job, plan.order, plan.resizing, missing)
    remainder = int(np.count_nonzero(plan.order.chosen)) - layout.total
    left_out = {"drop_remainder": remainder} if options.drop_remainder else {}
    sizes = layout.size, len(layout.positions(0))
    return ReshardResult(plan.folder.name, layout.shards, written, layout.total, *sizes, left_out, {}, complete)


def run_reshard(
    locations: Sequence[str], destination: Folder, options: ReshardOptions, run: RunOptions, observer: Observer
) -> ReshardResult:
    """Nothing is written until the request is known to be sound."""
    require_distributor(run)
    remedy = None if options.allow_partial else "pass --allow_partial to take the finished shards"
    with Sources.open(locations, destination.options, remedy=remedy) as sources:
        options = replace(options, split=options.split or inherited_split(sources))
        with planning(sources, folders_of(destination, sources, options), options, run, observer) as (selection, plans):
            results = [_carry_out(plan, selection, destination, options, run) for plan in plans]
    remainder = {name: sum(each.left_out[name] for each in results) for name in results[0].left_out}
    return ReshardResult(
        destination.name,
        shards=sum(each.shards for each in results),
        written=sum(each.written for each in results),
        samples=sum(each.samples for each in results),
        smallest=min(each.smallest for each in results),
        largest=max(each.largest for each in results),
        left_out=selection.left_out | remainder,
        unmatched={flag: counts.unmatched for flag, counts in selection.matches.items()},
        complete=all(each.complete for each in results),
        matched={flag: counts.matched for flag, counts in selection.matches.items()},
        joined=selection.joined,
        junk={name: int(mask.sum()) for name, mask in selection.junk.items()},
        splits=dict(zip(options.shares, results, strict=False)),
    )


def rebuild(engine: Engine, inventory: Inventory, broken: Sequence[Shard], observer: Observer) -> None:
    """Write some shards of a resharded folder again, with images from the sources that it records.

    A shard's own metadata names its samples. Only where that is lost too are the rules applied again.
    """
    folder, job = inventory.folder, inventory.job
    provenance = Provenance.decode(job.resharded or {}, folder.name)
    options, storage = ReshardOptions(**provenance.options), folder.options
    named = [shard for shard in broken if own_rows(inventory, shard) is not None]
    try:
        with (
            rewriting(folder),
            Sources.open([each.location for each in provenance.sources], storage, remedy=None) as found,
        ):
            # Columns that `annotate` has added to a source since must not get into some shards only.
            pairs = zip(found.manifests, provenance.sources, strict=True)
            manifests = [replace(each, sidecars=each.sidecars.only(source.steps)) for each, source in pairs]
            sources = Sources.of(manifests, [source.split for source in provenance.sources])
            if named:
                with connect(storage.work_dir) as database:
                    order = OwnOrder(SampleTable(database, sources, observer), inventory, named)
                    write_shards(engine, job, order, Resizing.of(sources, options), dict.fromkeys(order.broken, True))
            if lost := {shard.number: shard.has_files for shard in broken if shard not in named}:
                if "-" in (options.keep, options.drop, options.join):
                    raise UsageError("One of its files came from standard input.")
                with planning(sources, {provenance.side: folder}, options, engine.options, observer) as (_, [plan]):
                    write_shards(engine, job, plan.order, plan.resizing, lost)
    except UsageError as error:
        raise UsageError(
            f"{folder.name} cannot be rebuilt from what it was made of. {error} If a source or a file has only moved, "
            "put it or a link to it back in its place, and repair again."
        ) from error
