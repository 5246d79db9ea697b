"""Empty a folder for a new job: resumably, and of this tool's own files alone."""

from img2shards.folder.folder import Folder
from img2shards.folder.img2dataset.detect import detect_layout
from img2shards.folder.job.record import Job, write_job
from img2shards.folder.names import ADOPTED, CLASSES, DALI_SUFFIX, FOLDER_INDEXES, MARKER_SUFFIX
from img2shards.folder.sidecars import sidecars_among
from img2shards.formats.builtin.files import member_names
from img2shards.storage import disk
from img2shards.storage.interface import Listing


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
    storage.remove(f"{ADOPTED}/{name}" for name in storage.list(ADOPTED))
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
