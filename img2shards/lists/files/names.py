"""Tell from their names which files of a folder or an archive can be lists, and in which format."""

import os
import re
from collections.abc import Iterable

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
    | dataset_(infos?|dict)\.json | \d+_stats\.json
    | .*\.(np[yz]|md|rst|pdf|html?|py|sh|ipynb|ya?ml|toml|log|crc|md5|sha\d+|bak|tmp|part|lock
          |tar|tar\.(?!gz|bz2|xz|zst)\w+|xls|jpe?g|png|gif|webp)""",
    re.IGNORECASE | re.VERBOSE,
)
_SAVED_DATASET = re.compile(r"(data-\d+-of-\d+|dataset)\.arrow")
"""The rows in a folder from save_to_disk. Its other Arrow files are caches."""


def format_by_name(name: str) -> str | None:
    stem = re.sub(r"\.(gz|gzip|zst|zstd|bz2|xz)$", "", name.lower())
    return _EXTENSIONS.get(stem.rpartition(".")[2]) if "." in stem else None


def may_be_list(name: str) -> bool:
    return not _NOT_A_LIST.fullmatch(os.path.basename(name))


def group_by_format(names: Iterable[str], input_format: str | None) -> list[list[str]]:
    """The sorted names that may be lists, a group for each format. Names that tell none count only if all do."""
    names = sorted(filter(may_be_list, names))
    saved = [name for name in names if _SAVED_DATASET.fullmatch(os.path.basename(name))]
    groups: dict[str | None, list[str]] = {}
    for name in saved if saved and "state.json" in map(os.path.basename, names) else names:
        groups.setdefault(format_by_name(name), []).append(name)
    if input_format is not None and input_format in groups:
        return [groups[input_format]]
    if groups.keys() - {None, *LAST_CHOICES}:
        groups.pop(None, None)
    return list(groups.values())
