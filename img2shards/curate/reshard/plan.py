"""Work out all that a reshard will write, and check that the destination is free for it or was begun by it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from img2shards.curate.reshard.imagefolder import check_classes
from img2shards.curate.reshard.order import Order, ShardSizes, lay_out_sides
from img2shards.curate.reshard.resizing import Resizing, shared_settings
from img2shards.curate.reshard.writing import key_digest
from img2shards.curate.selection.rules import Selection, select
from img2shards.curate.selection.samples import SampleTable, Sources
from img2shards.dataset.provenance import Provenance
from img2shards.dataset.query.database import connect
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.splits import subfolder
from img2shards.errors import MismatchError, OptionError, UsageError
from img2shards.execution.engine import Observer
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.classes import extended, merged_classes
from img2shards.folder.job.record import Job, Segment, read_job, require_room, write_job
from img2shards.folder.locks import job_lock
from img2shards.folder.names import PRIVATE, split_name
from img2shards.formats.protocol import get_format
from img2shards.options.format_names import IMAGEFOLDER
from img2shards.options.job import RunOptions
from img2shards.options.reshard import ReshardOptions
from img2shards.records import LABEL
from img2shards.storage.disk import storage_errors


@dataclass(frozen=True)
class FolderPlan:
    """One new folder: the destination, or a side of the split."""

    folder: Folder
    order: Order
    resizing: Resizing | None
    provenance: Provenance
    job: Job


def another_reshard(folder: Folder, changes: list[str]) -> MismatchError:
    return MismatchError(
        f"{folder.name} was written by another reshard: {'; '.join(changes)}. Delete the folder or give a new one. "
        "To resume the other reshard, run its command again, with the same sources."
    )


def _shard_format(name: str) -> str:
    """An imagefolder needs what the files format does, and its job is recorded as of that format."""
    return "files" if name == IMAGEFOLDER else name


def refuse_unfit(folder: Folder, sources: Sources, format_name: str) -> None:
    for source in (manifest.folder for manifest in sources.manifests):
        if folder.identity == source.identity or (
            folder.root and source.root and folder.root.resolve() == source.root.resolve()
        ):
            raise OptionError("The destination is a source, and reshard never works in place. Give a new folder.")
    (format := get_format(_shard_format(format_name))).require()
    if folder.root is None and format.suffix == "":
        raise OptionError(f"The {format_name} format needs renames, which an object store lacks. Set --output_format.")


def earlier_job(folder: Folder, provenance: Provenance) -> Job | None:
    """The job to resume, if there is one. It only reads."""
    with storage_errors(folder.name):
        # The listing comes first: another rank may write job.json, and then a shard, at any moment.
        names, job = folder.storage.list(), read_job(folder)
    if job is not None and job.resharded is not None:
        if changes := Provenance.decode(job.resharded, folder.name).differences(provenance):
            raise another_reshard(folder, changes)
        return job
    if job is not None or any(map(split_name, names)):
        raise MismatchError(f"{folder.name} already holds a download, or files named like shards. Give a new folder.")
    visible = (name for name in names if name != PRIVATE and not name.startswith("."))
    if provenance.options.get("output_format") == IMAGEFOLDER and (other := min(visible, default=None)):
        raise MismatchError(f"{folder.name} has {other}, which would pass for part of the dataset. Give a new folder.")
    return None


def _classes(found: Selection, options: ReshardOptions) -> list[str] | None:
    """The sources' classes keep their numbers, unless --label_col brings other labels."""
    sources = found.table.sources
    classes = merged_classes(manifest.job.classes for manifest in sources.manifests)
    if options.label_col:
        scan = found.table.scan([LABEL], found.chosen)
        labels = {label for _, rows in scan for label in rows[LABEL].unique().drop_null().to_pylist()}
        return classes if classes and labels.issubset(classes) else extended([], labels)
    for manifest, schema in zip(sources.manifests, sources.schemas, strict=True):
        if classes is not None and manifest.job.classes is None and LABEL in schema.names:
            raise OptionError(
                f'{manifest.folder.name} has a column "{LABEL}" but no classes, so it cannot be merged with a folder '
                f"that has them. Download it with --label_col {LABEL}, or give that flag here."
            )
    return classes


def _new_job(
    sources: Sources, settings: dict[str, Any], provenance: Provenance, layout: ShardSizes, classes: list[str] | None
) -> Job:
    source = sources.manifests[0].job
    settings = settings | {
        "output_format": _shard_format(provenance.options["output_format"]),
        "oom_shard_count": max(source.setting("oom_shard_count"), len(str(layout.shards - 1))),
        "number_sample_per_shard": len(layout.positions(0)),
    }
    segments = [Segment(0, [], {}, shard_count=layout.shards)]
    return Job(settings, segments, source.input_schema, source.boxes_column, classes, resharded=asdict(provenance))


def admit(folder: Folder, proposed: Job, provenance: Provenance) -> Job:
    """The job to resume, or else the proposed one. Ranks that start together all get the first one's."""
    with job_lock(folder):
        with suppress(FileExistsError):
            if earlier_job(folder, provenance) is None:
                write_job(folder, proposed, exclusive=True)
        job = earlier_job(folder, provenance) or proposed
        if job.resharded != proposed.resharded:  # A source or a file has moved, and a repair must find it.
            write_job(folder, job := replace(job, resharded=proposed.resharded))
    return job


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
    sources: Sources, folders: dict[str | None, Folder], options: ReshardOptions, run: RunOptions, observer: Observer
) -> Iterator[tuple[Selection, list[FolderPlan]]]:
    """`folders` has the sides that are wanted. The plans hold until the block ends."""
    options = replace(options, output_format=options.output_format or sources.manifests[0].job.format.name)
    provenance = Provenance.of(sources.manifests, sources.splits, options)
    storage = sources.manifests[0].folder.options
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
    with ExitStack() as stack:
        references: Sequence[Manifest] = []
        if options.drop_similar_to:
            references = stack.enter_context(
                Sources.open([options.drop_similar_to], storage, remedy="finish it first")
            ).manifests
        table = SampleTable(stack.enter_context(connect(storage.work_dir)), sources, observer)
        selection = select(table, options, run, references)
        classes = _classes(selection, options)
        if options.output_format == IMAGEFOLDER:
            check_classes(table, selection.sides, observer.notice)
        counts = {side: int(np.count_nonzero(mask)) for side, mask in selection.sides.items()}
        layouts, plans = lay_out_sides(counts, len(sources.shards), options), []
        for side, folder in folders.items():
            own = replace(provenance, side=side, outcomes=selection.outcomes, left_out=selection.left_out)
            job = _new_job(sources, settings, own, layouts[side], classes)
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
    earlier_job(destination, Provenance.of(sources.manifests, sources.splits, ReshardOptions(split=options.split)))
    return {side: subfolder(destination, side) for side in options.shares}
