"""Tell a job's own files from somebody else's: keep a job off theirs, and delete only ours for an overwrite."""

import os

from img2shards.errors import UsageError
from img2shards.folder.detect import detect_layout
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, write_job
from img2shards.folder.names import ADOPTED, CLASSES, DALI_SUFFIX, FOLDER_INDEXES, MARKER_SUFFIX
from img2shards.folder.sidecars import sidecars_among
from img2shards.folder.stand_ins import STAND_INS
from img2shards.formats.builtin.files import member_names
from img2shards.storage import disk, remote
from img2shards.storage.interface import Listing

_REMEDY = "would be replaced. Move it, or choose another --output_folder."


def _is_index(job: Job, name: str) -> bool:
    return name in FOLDER_INDEXES or (name == CLASSES and job.classes is not None)


def could_write(job: Job, name: str) -> bool:
    """Whether a run of this job may replace a file of this name."""
    suffixes = (MARKER_SUFFIX, DALI_SUFFIX, ".parquet", job.format.suffix or ".parquet")
    return _is_index(job, name) or bool(job.naming.shards([name], *suffixes))


def name_within(folder: Folder, location: str) -> str | None:
    """A file's name, if it lies directly in the folder."""
    parent, _, name = location.rpartition("/")
    if folder.root is None:
        return name if parent == folder.storage.location else None
    is_there = parent and remote.local_path(parent) and os.path.realpath(parent) == os.path.realpath(folder.root)
    return name if is_there else None


def refuse_lists_in_the_way(folder: Folder, job: Job, names: set[str]) -> None:
    for name in sorted(names):
        if could_write(job, name):
            raise UsageError(f"The list {folder.name}/{name} has a name that the shards need, and {_REMEDY}")


def refuse_unrelated_files(folder: Folder, job: Job, unrelated: Listing) -> None:
    """A number with a leading zero is near enough to the first shard to be in the way; 20240.tar is not."""
    for name in sorted(unrelated):
        if (name.startswith("0") or _is_index(job, name)) and could_write(job, name):
            raise UsageError(f"{folder.name}/{name} is not ours, but has a name that the shards need, and {_REMEDY}")


def own_names(folder: Folder, job: Job | None, listing: Listing) -> list[str]:
    """The entries that the folder's job, or img2dataset, wrote."""
    if job is None:
        found = detect_layout(folder, listing)
        if found is None:
            return []
        job = Job(found.settings, [])
    naming, suffix = job.naming, job.format.suffix
    suffixes = {MARKER_SUFFIX, DALI_SUFFIX} | (set() if suffix is None else {suffix, ".parquet"})
    present = naming.shards(listing, *suffixes)
    # A number beyond the shards, as in 20240.tar, is somebody else's.
    certain = naming.shards(listing, MARKER_SUFFIX) | naming.shards(folder.spooled(), "")
    if suffix is not None and suffix != ".parquet":
        certain |= naming.shards(listing, suffix) & naming.shards(listing, ".parquet")
    end = max(max(certain, default=-1) + 1, (job.shard_count or 0) if job.segments else 0)
    while end in present:
        end += 1
    names = [naming.stem(shard) + suffix for shard in sorted(present) if shard < end for suffix in sorted(suffixes)]
    names += [sidecar.name for sidecar in sidecars_among(listing)] + [CLASSES] * (job.classes is not None)
    return [name for name in dict.fromkeys((*FOLDER_INDEXES, *names, *(job.clearing or ()))) if name in listing]


def _remove_shard_folder(folder: Folder, stem: str) -> None:
    ours = member_names(folder.storage, stem)
    if folder.root is None or len(ours) < len(folder.storage.list(stem)):
        # The JSON files go last, since they tell which of the others are ours.
        folder.storage.remove(f"{stem}/{name}" for name in sorted(ours, key=lambda name: name.endswith(".json")))
    elif (folder.root / stem).exists():
        # Out of sight first, so that it is never seen half deleted.
        hidden = folder.temporary(stem)
        disk.rename(folder.root / stem, hidden)
        disk.sync(folder.root)
        disk.remove(hidden)


def clear(folder: Folder, job: Job) -> None:
    """Delete what job.json says is left to delete. Markers go before data, so no marker outlives its files."""
    storage, names = folder.storage, job.clearing or []
    storage.remove(name for name in names if name in FOLDER_INDEXES)
    storage.remove(name for name in names if name.endswith(MARKER_SUFFIX))
    storage.remove([STAND_INS, *(f"{ADOPTED}/{name}" for name in storage.list(ADOPTED))])
    storage.remove(
        name for name in names if "." in name and name not in FOLDER_INDEXES and not name.endswith(MARKER_SUFFIX)
    )
    for stem in (name for name in names if "." not in name):
        _remove_shard_folder(folder, stem)
    for stem in folder.spooled():
        disk.remove(folder.spool_path(stem))
    folder.sweep()
    job.clearing = None
    write_job(folder, job)
