"""Have the engine write a planned folder's shards."""

from collections.abc import Mapping
from pathlib import Path

from img2shards.curate.reshard import imagefolder
from img2shards.curate.reshard.copies import ImageCopies
from img2shards.curate.reshard.destination import admit
from img2shards.curate.reshard.plan import FolderPlan
from img2shards.curate.reshard.writing import SampleReader, ShardWriter
from img2shards.dataset.sizes import write_sizes
from img2shards.errors import StorageError
from img2shards.execution.engine import Engine
from img2shards.folder.inventory import Inventory, ShardState
from img2shards.folder.job.record import Job
from img2shards.folder.shard.rows import pack_rows
from img2shards.storage import disk

# About what one process copies in the time that it takes to start more. Resizing is some 20 times slower.
_LIGHT_SAMPLES = 5_000


def _copies_folder(engine: Engine, job: Job) -> tuple[Path, bool]:
    """Where the copies go, and whether other ranks use them too. They do in the one place that all are sure to see."""
    folder, options = engine.folder, engine.options
    path = folder.spools / f"reshard-{job.job_id}"
    if options.world_size == 1 or (folder.root and not folder.options.work_dir):
        return path, options.world_size > 1
    return path.with_name(f"{path.name}-{options.rank}"), False


def _make_copies(engine: Engine, plan: FolderPlan, path: Path, shared: bool, light: bool) -> ImageCopies:
    table, chosen = plan.order.table, plan.order.chosen
    copies = ImageCopies(path, table.sources)
    path.mkdir(exist_ok=True)
    for torn in () if shared else path.glob(".*.tmp"):
        disk.remove(torn)
    needed = [shard for shard in table.shards_in(chosen) if not copies.file(shard).exists()]
    # Each rank starts at another place, and skips what the others have done by the time that it gets there.
    first = len(needed) * engine.options.rank // engine.options.world_size
    needed = needed[first:] + needed[:first]
    tasks = ((shard, chosen[table.sources.numbers(shard)].tobytes()) for shard in needed)
    engine.map(copies.write, needed, "Reading", inputs=tasks, light=light, uses_numpy=True)
    return copies


def _finish(engine: Engine, plan: FolderPlan, job: Job) -> bool:
    """Check this rank's shards against the plan."""
    folder, order = engine.folder, plan.order
    inventory = Inventory(folder, job)
    for shard in inventory.shards(engine.own(inventory.expected)):
        count = shard.marker.successes if shard.marker and shard.state is ShardState.COMMITTED else 0
        if count != (planned := len(order.layout.positions(shard.number))):
            raise StorageError(f"Shard {shard.stem} of {folder.name} holds {count:,} of its {planned:,} samples.")
    return write_sizes(inventory)


def write_shards(engine: Engine, plan: FolderPlan, job: Job, shards: Mapping[int, bool]) -> bool:
    """`shards` says of each whether it has some file already. Gives whether the folder is complete now."""
    folder, order, numbers = engine.folder, plan.order, sorted(shards)
    light = (
        order.layout.total * (20 if plan.resizing else 1) < _LIGHT_SAMPLES and engine.options.processes_count is None
    )
    path, shared = _copies_folder(engine, job)
    scattered = shards and (order.seed is not None or order.by_key)
    copies = _make_copies(engine, plan, path, shared, light) if scattered else None
    reader, leftovers = SampleReader(order.table.sources, copies, plan.resizing), frozenset(filter(shards.get, shards))
    writer = (
        imagefolder.ImageWriter(reader, order.layout, folder, job.setting("encode_format"))
        if job.is_imagefolder
        else ShardWriter(reader, order.layout, folder, job, leftovers)
    )
    with order.shards(numbers, folder.options.work_dir or folder.spools) as tables:
        tasks = ((shard, pack_rows(rows)) for shard, rows in zip(numbers, tables, strict=True))
        engine.map(writer.write, numbers, "Writing", inputs=tasks, light=light, uses_numpy=True)
    complete = imagefolder.finish(folder, order.layout.shards) if job.is_imagefolder else _finish(engine, plan, job)
    for leftover in folder.spools.glob(f"reshard-{job.job_id}*") if complete else () if shared else [path]:
        disk.remove(leftover)
    return complete


def write_folder(engine: Engine, plan: FolderPlan) -> tuple[int, bool]:
    """Write this rank's missing shards. Gives their number, and whether the folder is complete."""
    job = admit(plan.folder, plan.job, plan.provenance)
    own = engine.own(range(plan.order.layout.shards))
    if job.is_imagefolder:
        missing = dict.fromkeys(imagefolder.unwritten(plan.folder, own), False)
    else:
        found = Inventory(plan.folder, job).shards(own)
        missing = {shard.number: shard.has_files for shard in found if shard.state is not ShardState.COMMITTED}
    return len(missing), write_shards(engine, plan, job, missing)
