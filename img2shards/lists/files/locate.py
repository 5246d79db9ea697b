"""Find the files that --url_list names, and tell from their names which of them can be lists."""

import difflib
import glob
import os
import re
import stat
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from img2shards.errors import ListError
from img2shards.lists.files.remote import RemoteLocation
from img2shards.lists.files.source import ByteSource, LocalFile, PipeSource, reading
from img2shards.machine import ordered_map, reading_threads
from img2shards.storage import remote

PARTITION = re.compile(r"([^=/?&]+)=([^/]*)")
"""A folder's name as Hive and Spark write it."""
ARCHIVE = "archive"
LAST_CHOICES = ("arrow", "xlsx", ARCHIVE)
"""Formats that often lie beside a list as its source or its copy. A folder's other lists come first."""

_EXTENSIONS = {name: name for name in ("txt", "csv", "tsv", "json", "jsonl", "parquet", "arrow", "xlsx")} | {
    "tab": "tsv",
    "ndjson": "jsonl",
    **dict.fromkeys(("pq", "parq"), "parquet"),
    **dict.fromkeys(("feather", "ipc", "arrows"), "arrow"),
    **dict.fromkeys(("zip", "tar", "tgz"), ARCHIVE),
}
_NOT_A_LIST = re.compile(
    r"""\..* | ~\$.* | .*~ | _[^.]*                                      # hidden, an editor's, or Spark's _SUCCESS
    | (readme|licen[cs]e|changelog|notice|copying|(md5|sha\d+|check)sums?)([._-].*)?
    | dataset_(infos?|dict)\.json | \d+_stats\.json | cache-.*\.arrow    # what Hugging Face's datasets and we write
    | .*\.(np[yz]|md|rst|pdf|html?|py|sh|ipynb|ya?ml|toml|log|crc|md5|sha\d+|bak|tmp|part|lock
          |tar|tar\.(?!gz|bz2|xz|zst)\w+|xls|jpe?g|png|gif|webp|bmp|tiff?|avif|hei[cf])""",
    re.IGNORECASE | re.VERBOSE,
)


def format_by_name(name: str) -> str | None:
    stem = re.sub(r"\.(gz|gzip|zst|zstd|bz2|xz)$", "", name.lower())
    return _EXTENSIONS.get(stem.rpartition(".")[2]) if "." in stem else None


def possible_lists(names: Iterable[str], input_format: str | None) -> list[str]:
    """The names that may be lists, sorted. Those that tell no format count only if no other does."""
    formats = {name: format_by_name(name) for name in sorted(names) if not _NOT_A_LIST.fullmatch(name.split("/")[-1])}
    if input_format and input_format in formats.values():
        return [name for name in formats if formats[name] == input_format]
    return [name for name in formats if formats[name]] if {*formats.values()} - {None, *LAST_CHOICES} else [*formats]


def locate(
    location: str, input_format: str | None, storage_options: Mapping[str, Any] | None, skip: Callable[[str], bool]
) -> list[ByteSource]:
    """The file at a location, or those files of a folder or glob that may be lists."""
    if location == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise ListError("A list named - is standard input, but nothing is piped in. Pipe one in, or name a file.")
        # A thread that waits in the buffered reader holds a lock that the interpreter needs at exit.
        return [PipeSource("<stdin>", getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))]
    listing: Callable[[str], list[str] | None]
    make: Callable[[str], ByteSource]
    if (path := remote.local_path(location)) is None:
        place = RemoteLocation(location, storage_options)
        listing, make = place.listing, place.file
    else:
        listing, make, location = partial(_local_listing, path), _local_source, path
    if (names := listing("")) is None:
        return [make(location)]
    if "dataset_dict.json" in map(os.path.basename, names):
        raise ListError(f"{remote.redact(location)} has several splits. Name the subfolder of one, such as train.")

    def lists(names: Iterable[str]) -> list[str]:
        return possible_lists(
            (name for name in names if not skip(os.path.abspath(name) if path else name)), input_format
        )

    def partitioned(name: str) -> bool:
        return all(map(PARTITION.fullmatch, name.removeprefix(location).strip("/").split("/")[:-1]))

    found = lists(names) or lists(filter(partitioned, listing("/*=*/**") or ()))
    return list(ordered_map(make, found, reading_threads(remote=path is None)))


def no_list_in(label: str) -> ListError:
    return ListError(
        f"There is no list file in {label}. To take in subfolders, use a glob such as 'folder/**/*.parquet'. "
        "For an archive of images, unpack it and name the folder."
    )


def _local_source(path: str) -> ByteSource:
    with reading(path):
        # Behind /dev/stdin there may be a regular file, but not under that name in the next run.
        if stat.S_ISREG(os.stat(path).st_mode) and not path.startswith(("/dev/stdin", "/dev/fd/")):
            return LocalFile(path)
        stream = open(path, "rb", buffering=0)  # noqa: SIM115
    weakref.finalize(pipe := PipeSource(path, stream), stream.close)
    return pipe


def _local_listing(path: str, pattern: str) -> list[str] | None:
    """The files of a folder or glob, or of a pattern below the folder. None if the path is one file."""
    with reading(path):
        if os.path.isdir(path) and not pattern:
            names = [os.path.join(path, name) for name in os.listdir(path)]
        elif os.path.lexists(path) and not pattern:
            return None
        elif pattern or re.search(r"[*?[]", path):
            names = glob.glob(glob.escape(path.rstrip("/")) + pattern if pattern else path, recursive=True)
        else:
            folder, name = os.path.split(path)
            close = difflib.get_close_matches(name, os.listdir(folder or "."), n=1, cutoff=0.75)
            advice = f"Did you mean {os.path.join(folder, close[0])}?" if close else "Check --url_list."
            raise ListError(f"{path} does not exist. {advice}")
    # A broken link stays in, to be reported: leaving it out would lose its rows and renumber later shards.
    return [name for name in names if os.path.isfile(name) or not os.path.exists(name)]
