"""A split set is a folder with no shards of its own, whose subfolders hold them: clean/train, clean/val."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar, cast

from img2shards.errors import UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, read_job
from img2shards.folder.names import PACKED, PRIVATE, split_name
from img2shards.storage.disk import storage_errors

R = TypeVar("R")

_OF_SHARDS = ("missing", "repaired", "rowless")
"""The fields of results that list shards."""
SPLIT = "split"
"""The column that names a row's split."""


def subfolder(parent: Folder, name: str | None) -> Folder:
    """The folder of one split. None stands for a set that is not split."""
    if name is None:
        return parent
    folder = Folder(f"{parent.url}/{name}", parent.options)
    folder.name = f"{parent.name.rstrip('/')}/{name}"
    return folder


def set_of(folder: Folder, job: Job) -> Folder:
    """The folder above a split that `reshard` wrote, and any other folder itself."""
    return Folder(folder.url.rpartition("/")[0], folder.options) if (job.resharded or {}).get("side") else folder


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


def for_each_split(folder: Folder, work: Callable[[Folder], R]) -> tuple[dict[str | None, R], list[str]]:
    """Do some work on each split that has begun, or on a plain folder. Also gives the names of the other splits."""
    folders = split_folders(folder)
    with storage_errors(folder.name):
        unbegun = [name for name, each in folders.items() if name is not None and read_job(each) is None]
    if len(unbegun) == len(folders):
        raise UsageError(f"No split of {folder.name} has begun. Run the command that makes it again.")
    return {name: work(each) for name, each in folders.items() if name not in unbegun}, unbegun


def combined(results: Mapping[str | None, R], **fields: Any) -> R:
    """The result of a whole set from those of its splits, which are dataclasses, with some fields given outright.

    Numbers add up, and lists and dicts are joined. Of any other field, the first value counts.
    """
    if None in results:
        return results[None]

    def joined(name: str) -> Any:
        values = {split: value for split, each in results.items() if (value := getattr(each, name)) is not None}
        match next(iter(values.values()), None):
            case bool():
                return (all if name == "complete" else any)(values.values())
            case int() | float():
                return sum(values.values())
            case dict() if name.endswith("reasons"):
                return dict(sum(map(Counter, values.values()), Counter[str]()).most_common())
            case dict():
                return {f"{split}/{key}": item for split, value in values.items() for key, item in value.items()}
            case list() if name in _OF_SHARDS:
                return [f"{split}/{stem}" for split, value in values.items() for stem in value]
            case list():
                return list(dict.fromkeys(item for value in values.values() for item in value))
            case first:
                return combined(values) if is_dataclass(first) else first

    first: Any = next(iter(results.values()))
    return cast(R, replace(first, **{name: joined(name) for name in vars(first).keys() - fields.keys()}, **fields))
