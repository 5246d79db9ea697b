"""Find the files that --url_list names."""

import difflib
import glob
import os
import re
import stat
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from img2shards.errors import ListError
from img2shards.lists.files.remote import RemoteLocation
from img2shards.lists.files.source import ByteSource, LocalFile, PipeSource, reading
from img2shards.lists.readers.detect import format_by_name
from img2shards.storage import remote
from img2shards.threads import ordered_map, reading_threads

_NOT_A_LIST = re.compile(
    r"""\..* | ~\$.* | .*~ | _[^.]*                                      # hidden, an editor's, or Spark's _SUCCESS
    | (readme|licen[cs]e|changelog|notice|copying|(md5|sha\d+|check)sums?)([._-].*)?
    | dataset_infos?\.json | \d+_stats\.json
    | .*\.(np[yz]|md|rst|pdf|html?|py|sh|ipynb|ya?ml|toml|log|crc|md5|sha\d+|bak|tmp|part|lock
          |zip|tar|tgz|tar\.\w+|xlsx?|jpe?g|png|gif|webp)""",
    re.IGNORECASE | re.VERBOSE,
)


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
        names, make = place.listing(), place.file
    else:
        names, make = _local_listing(path), _local_source
    if names is None:
        return [[make(location if path is None else path)]]

    groups: dict[str | None, list[str]] = {}
    for name in sorted(names):
        unwanted = _NOT_A_LIST.fullmatch(os.path.basename(name))
        if not unwanted and not (skip and skip(name if path is None else os.path.abspath(name))):
            groups.setdefault(format_by_name(name), []).append(name)
    if not groups:
        raise ListError(
            f"There is no list file in {remote.redact(location)}. Check --url_list. "
            "To take in subfolders, use a glob such as 'folder/**/*.parquet'."
        )
    if input_format in groups and input_format is not None:
        chosen = [groups[input_format]]
    else:
        chosen = [group for name, group in groups.items() if name is not None] or [groups[None]]
    return [list(ordered_map(make, group, reading_threads(remote=path is None))) for group in chosen]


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
