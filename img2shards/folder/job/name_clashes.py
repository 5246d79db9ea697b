"""Keep a job off files that have a shard's name but are somebody else's."""

import os

from img2shards.errors import UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job
from img2shards.folder.names import CLASSES, DALI_SUFFIX, FOLDER_INDEXES, MARKER_SUFFIX
from img2shards.storage import remote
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
