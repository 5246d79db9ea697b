"""Find the files that --url_list names."""

import difflib
import glob
import os
import re
import stat
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from img2shards.errors import ListError
from img2shards.lists.files.names import PARTITION, group_by_format
from img2shards.lists.files.remote import RemoteLocation
from img2shards.lists.files.source import ByteSource, LocalFile, PipeSource, reading
from img2shards.storage import remote
from img2shards.threads import ordered_map, reading_threads


class NoListFile(ListError):
    """A folder or glob has no file that could be a list."""


def locate(
    location: str,
    input_format: str | None,
    storage_options: Mapping[str, Any] | None,
    skip: Callable[[str], bool] | None,
) -> list[list[ByteSource]]:
    """The sorted files at a location, in one group per format. Only a folder or a glob gives several groups."""
    if location == "-":
        return [[_standard_input()]]
    path = remote.local_path(location)
    make: Callable[[str], ByteSource]
    if path is None:
        place = RemoteLocation(location, storage_options)
        names, make, below = place.listing(), place.file, place.listing_below
    else:
        names, make, below = _local_listing(path), _local_source, lambda: _local_partitions(path)
    if names is None:
        return [[make(location if path is None else path)]]

    def grouped(names: Iterable[str]) -> list[list[str]]:
        kept = (name for name in names if not (skip and skip(name if path is None else os.path.abspath(name))))
        return group_by_format(kept, input_format)

    root = location if path is None else path
    groups = grouped(names) or grouped(name for name in below() if _is_partitioned(name, root))
    if not groups:
        splits = "dataset_dict.json" in map(os.path.basename, names)
        raise NoListFile(
            f"{remote.redact(location)} has a dataset of several splits. Name the subfolder of one, such as train."
            if splits
            else f"There is no list file in {remote.redact(location)}. Check --url_list. "
            "To take in subfolders, use a glob such as 'folder/**/*.parquet'."
        )
    return [list(ordered_map(make, group, reading_threads(remote=path is None))) for group in groups]


def _is_partitioned(name: str, root: str) -> bool:
    return all(map(PARTITION.fullmatch, name.removeprefix(root).strip("/").split("/")[:-1]))


def _local_partitions(path: str) -> list[str]:
    """The files in subfolders named key=value, at any depth."""
    with reading(path):
        folders = [os.path.join(path, name) for name in os.listdir(path) if "=" in name] if os.path.isdir(path) else []
    return [
        name
        for folder in filter(os.path.isdir, folders)
        for name in [*(_local_listing(folder) or []), *_local_partitions(folder)]
    ]


def _standard_input() -> ByteSource:
    if sys.stdin is None or sys.stdin.isatty():
        raise ListError("--url_list - reads standard input, but nothing is piped in. Pipe a list in, or name a file.")
    # A thread that waits in the buffered reader holds a lock that the interpreter needs at exit.
    return PipeSource("<stdin>", getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))


def _local_source(path: str) -> ByteSource:
    with reading(path):
        # Behind /dev/stdin there may be a regular file, but not under that name in the next run.
        if stat.S_ISREG(os.stat(path).st_mode) and not path.startswith(("/dev/stdin", "/dev/fd/")):
            return LocalFile(path)
        stream = open(path, "rb", buffering=0)  # noqa: SIM115
    pipe = PipeSource(path, stream)
    weakref.finalize(pipe, stream.close)
    return pipe


def _local_listing(path: str) -> list[str] | None:
    """The files of a folder or glob, or None if the path is one file."""
    if os.path.isdir(path):
        with reading(path):
            names = [os.path.join(path, name) for name in os.listdir(path)]
    elif os.path.lexists(path):
        return None
    elif re.search(r"[*?[]", path):
        names = glob.glob(path, recursive=True)
    else:
        folder, name = os.path.split(path)
        with reading(path):
            close = difflib.get_close_matches(name, os.listdir(folder or "."), n=1, cutoff=0.75)
        advice = f"Did you mean {os.path.join(folder, close[0])}?" if close else "Check --url_list."
        raise ListError(f"{path} does not exist. {advice}")
    # A broken link stays in, to be reported: leaving it out would lose its rows and renumber later shards.
    return [name for name in names if os.path.isfile(name) or not os.path.exists(name)]
