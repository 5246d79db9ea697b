"""Work out all that a reshard will write, and check it. Nothing here writes, so a dry run and a real one share it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from img2shards.curate.reshard.destination import another_reshard, earlier_job, new_job, refuse_unfit, side_folder
from img2shards.curate.reshard.imagefolder import check_classes
from img2shards.curate.reshard.layout import lay_out_sides
from img2shards.curate.reshard.order import Order
from img2shards.curate.reshard.resizing import Resizing, shared_settings
from img2shards.curate.reshard.sources import Sources
from img2shards.curate.reshard.writing import key_digest
from img2shards.curate.selection.rules import Selection, select
from img2shards.curate.selection.samples import SampleTable
from img2shards.dataset.provenance import Provenance
from img2shards.dataset.query.database import connect
from img2shards.errors import UsageError
from img2shards.execution.engine import Observer
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.record import Job, require_room
from img2shards.options.format_names import IMAGEFOLDER
from img2shards.options.reshard import ReshardOptions


@dataclass(frozen=True)
class FolderPlan:
    """One new folder: the destination, or a side of the split."""

    folder: Folder
    order: Order
    resizing: Resizing | None
    provenance: Provenance
    job: Job


def _check_by_keys(plan: FolderPlan, earlier: Job) -> None:
    """The first release recorded no outcomes. Its markers show whether it chose the same samples."""
    folder, marked = plan.folder, Inventory(plan.folder, earlier).shards()
    digests = {shard.number: shard.marker.digest for shard in marked if shard.marker}
    if earlier.shard_count == plan.job.shard_count:
        with plan.order.shards(list(digests), folder.options.work_dir) as tables:
            if list(map(key_digest, tables)) == list(digests.values()):
                return
    raise another_reshard(folder, ["it chose other samples"])


@contextmanager
def planning(
    sources: Sources, folders: dict[str | None, Folder], options: ReshardOptions, observer: Observer
) -> Iterator[tuple[Selection, list[FolderPlan]]]:
    """`folders` has the sides that are wanted. The plans hold until the block ends."""
    options = replace(options, output_format=options.output_format or sources.manifests[0].job.format.name)
    provenance, storage = Provenance.of(sources.manifests, options), next(iter(folders.values())).options
    for folder in folders.values():
        refuse_unfit(folder, sources, str(options.output_format))
        earlier_job(folder, provenance)
    if not sources.total:
        raise UsageError(f"{sources.name} has 0 samples, and there is nothing to do.")
    resizing = Resizing.of(sources, options)
    settings = resizing.settings if resizing else shared_settings(sources)
    for manifest in sources.manifests:
        for gap in manifest.sidecars.gaps():
            observer.notice(f"{manifest.folder.name}: {gap}")
        if resizing and resizing.enlarges(manifest.job):
            size = manifest.job.setting("image_size")
            observer.notice(f"{manifest.folder.name} was resized to {size} pixels, so a larger size adds no detail.")
    with connect(storage.work_dir) as database:
        table = SampleTable(database, sources, partial(observer.count, "Choosing"))
        selection = select(table, options, storage)
        for notice in selection.notices:
            observer.notice(notice)
        if options.output_format == IMAGEFOLDER:
            check_classes(table, selection.sides, observer.notice)
        counts = {side: int(np.count_nonzero(mask)) for side, mask in selection.sides.items()}
        layouts, plans = lay_out_sides(counts, len(sources.shards), options), []
        for side, folder in folders.items():
            own = replace(provenance, side=side, outcomes=selection.outcomes, left_out=selection.left_out)
            job = new_job(sources, settings, own, layouts[side])
            seed, by_key = options.seed if options.shuffle else None, options.output_format == "files"
            order = Order(table, selection.sides[side], layouts[side], seed, selection.renumbered, by_key)
            plans.append(FolderPlan(folder, order, resizing, own, job))
            if (earlier := earlier_job(folder, own)) is None:
                require_room(folder, job, layouts[side].shards)
            elif Provenance.decode(earlier.resharded or {}, folder.name).outcomes is None:
                _check_by_keys(plans[-1], earlier)
        yield selection, plans


def folders_of(destination: Folder, sources: Sources, options: ReshardOptions) -> dict[str | None, Folder]:
    if not options.split:
        return {None: destination}
    # The sides would otherwise lie among another dataset's shards.
    refuse_unfit(destination, sources, options.output_format or sources.manifests[0].job.format.name)
    earlier_job(destination, Provenance.of(sources.manifests, ReshardOptions(split=options.split)))
    return {side: side_folder(destination, side) for side in options.shares}
