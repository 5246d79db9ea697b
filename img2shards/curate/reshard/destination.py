"""Decide whether a folder may take the new shards: it is free, or this very reshard began it."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from img2shards.curate.reshard.layout import Layout
from img2shards.curate.reshard.sources import Sources
from img2shards.dataset.provenance import Provenance
from img2shards.errors import MismatchError, OptionError
from img2shards.folder.folder import Folder
from img2shards.folder.job.classes import merged_classes
from img2shards.folder.job.record import Job, Segment, read_job, write_job
from img2shards.folder.locks import job_lock
from img2shards.folder.names import PRIVATE, split_name
from img2shards.formats.registry import get_format
from img2shards.options.format_names import IMAGEFOLDER
from img2shards.records import LABEL
from img2shards.storage.disk import storage_errors


def side_folder(destination: Folder, side: str | None) -> Folder:
    if side is None:
        return destination
    folder = Folder(f"{destination.url}/{side}", destination.options)
    folder.name = f"{destination.name.rstrip('/')}/{side}"
    return folder


def another_reshard(folder: Folder, changes: list[str]) -> MismatchError:
    return MismatchError(
        f"{folder.name} was written by another reshard: {'; '.join(changes)}. Delete the folder or give a new one. "
        "Only the first command, on the same sources, resumes there."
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


def _classes(sources: Sources) -> list[str] | None:
    classes = merged_classes(manifest.job.classes for manifest in sources.manifests)
    for manifest, schema in zip(sources.manifests, sources.schemas, strict=True):
        if classes is not None and manifest.job.classes is None and LABEL in schema.names:
            raise OptionError(
                f'{manifest.folder.name} has a column "{LABEL}" but no classes, so it cannot be merged with a folder '
                f"that has them. Download it with --label_col {LABEL}."
            )
    return classes


def new_job(sources: Sources, settings: dict[str, Any], provenance: Provenance, layout: Layout) -> Job:
    source = sources.manifests[0].job
    settings = settings | {
        "output_format": _shard_format(provenance.options["output_format"]),
        "oom_shard_count": max(source.setting("oom_shard_count"), len(str(layout.shards - 1))),
        "number_sample_per_shard": len(layout.positions(0)),
    }
    segments = [Segment(0, [], {}, shard_count=layout.shards)]
    return Job(settings, segments, source.input_schema, classes=_classes(sources), resharded=asdict(provenance))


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
