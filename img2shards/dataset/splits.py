"""A split set is a folder with no shards of its own, whose subfolders hold them: clean/train, clean/val."""

from img2shards.folder.folder import Folder
from img2shards.folder.job.record import read_job
from img2shards.folder.names import PACKED, PRIVATE, split_name
from img2shards.storage.disk import storage_errors

SPLIT = "split"
"""The column that names a row's split."""


def subfolder(parent: Folder, name: str | None) -> Folder:
    """The folder of one split. None stands for a set that is not split."""
    if name is None:
        return parent
    folder = Folder(f"{parent.url}/{name}", parent.options)
    folder.name = f"{parent.name.rstrip('/')}/{name}"
    return folder


def split_folders(folder: Folder) -> dict[str | None, Folder]:
    """The folder of each split by its name, or `{None: folder}` for any folder that is not a split set.

    A split that `reshard` has yet to begin is among them, so that opening it fails and the set is never silently
    smaller.
    """
    if folder.root is not None and not folder.root.is_dir():
        return {None: folder}
    with storage_errors(folder.name):
        if read_job(folder) is not None or any(map(split_name, listing := folder.storage.list())):
            return {None: folder}
        subfolders = sorted(name for name, size in listing.items() if size is None and name[0].isalpha())
        storage = folder.storage
        names = [name for name in subfolders if storage.list(f"{name}/{PRIVATE}") or storage.exists(f"{name}/{PACKED}")]
        records = [job.resharded for name in names if (job := read_job(subfolder(folder, name))) and job.resharded]
    planned = [
        side.partition("=")[0] for each in records if each.get("side") for side in each["options"]["split"].split(",")
    ]
    renamed = {each.get("side") for each in records}.difference(names)
    ordered = dict.fromkeys(name for name in (*planned, *names) if name not in renamed)
    return {name: subfolder(folder, name) for name in ordered} or {None: folder}
