"""Check the arguments of a training stream."""

import operator
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from img2shards.errors import UsageError
from img2shards.options.parsers import SIZE
from img2shards.train.buckets import MOST_BUCKETS, Size
from img2shards.train.cache import DiskCache

Location = str | os.PathLike[str]
Folders = Location | Sequence[Location] | Mapping[Any, float]


def whole(name: str, value: Any, least: int) -> int:
    try:
        if (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def weighted_folders(folders: Folders) -> tuple[list[str], list[Fraction] | None]:
    """The folders, and their weights if they have any."""
    names = [os.fspath(each) for each in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    if not names:
        raise UsageError('Give at least one folder, as in ShardStream("shards") or ShardStream({"a": 3, "b": 1}).')
    if not isinstance(folders, Mapping):
        return names, None
    return names, [_weight(name, weight) for name, weight in zip(names, folders.values(), strict=True)]


def _weight(folder: str, value: Any) -> Fraction:
    try:
        # Through its text, 0.1 is exactly a tenth.
        if (weight := Fraction(str(value))) > 0:
            return weight
    except (ValueError, ZeroDivisionError):
        pass
    raise UsageError(f"The weight of {folder} must be a number above 0, not {value!r}.")


def conditions(where: str | Mapping[Any, str] | None, folders: Sequence[str]) -> list[str | None]:
    """The condition for each folder."""
    if where is None or isinstance(where, str):
        return [where] * len(folders)
    if not isinstance(where, Mapping):
        raise UsageError(f'where is SQL, such as "width >= 256", or a dict of that by folder, not {where!r}.')
    by_folder = {os.fspath(folder): condition for folder, condition in where.items()}
    if unknown := by_folder.keys() - set(folders):
        raise UsageError(f"where names {min(unknown)}, and the folders are: {', '.join(folders)}.")
    return [by_folder.get(folder) for folder in folders]


def sorted_buckets(buckets: Sequence[Size]) -> list[Size]:
    """From the tallest to the widest."""
    try:
        sizes = [(whole("A bucket's width", a, 1), whole("A bucket's height", b, 1)) for a, b in buckets]
    except UsageError:  # It is a ValueError too.
        raise
    except (TypeError, ValueError):
        raise UsageError(
            f"buckets are (width, height) pairs, as in [(512, 512), (640, 384)], not {buckets!r}."
        ) from None
    if not 1 <= len(sizes) <= MOST_BUCKETS:
        raise UsageError(f"Give from 1 to {MOST_BUCKETS} buckets, not {len(sizes):,}.")
    by_ratio: dict[Fraction, Size] = {}
    for size in sizes:
        if (other := by_ratio.setdefault(Fraction(*size), size)) != size:
            raise UsageError(f"The buckets {other} and {size} have the same aspect ratio. Keep one of them.")
    return [by_ratio[ratio] for ratio in sorted(by_ratio)]


def open_cache(folder: Location | None, size: int | str) -> DiskCache | None:
    try:
        size = SIZE.parse(size)
    except ValueError as error:
        raise UsageError(f"cache_size must be {error}, not {size!r}.") from None
    return None if folder is None else DiskCache(folder, int(size))
