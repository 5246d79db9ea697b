"""The names in an output folder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from img2shards.formats.protocol import all_formats

PRIVATE = "_img2shards"
PACKED = f"{PRIVATE}.state"
"""That folder as a zip archive, while a finished folder in the files format is at rest."""
JOB = f"{PRIVATE}/job.json"
ADOPTED = f"{PRIVATE}/adopted"
"""Our markers for shards that img2dataset wrote, whose own files stay untouched."""
MARKER_SUFFIX = "_stats.json"
SIZES = "sizes.json"
IMAGE_METADATA = "metadata.jsonl"
"""Of an imagefolder, which has it once it is complete."""
SHARD_INDEX = "shardindex.json"
CLASSES = "classes.txt"
"""Only a job with labels writes it. In any other folder it is the user's."""
DALI_SUFFIX = ".idx"
FOLDER_INDEXES = (SIZES, SHARD_INDEX)
"""They describe every shard, so they go before any shard changes."""

_SHARD_FILE = re.compile(r"([0-9]+)(.*)")


@cache
def _shard_suffixes() -> set[str | None]:
    return {MARKER_SUFFIX, DALI_SUFFIX, *(format.suffix for format in all_formats())}


def split_name(name: str) -> tuple[str, str] | None:
    """The stem and suffix of a name that a shard's file could have."""
    match = _SHARD_FILE.fullmatch(name)
    return (match[1], match[2]) if match and match[2] in _shard_suffixes() else None


@dataclass(frozen=True)
class Naming:
    """Turns the numbers of shards and rows into file names and keys, and back."""

    shard_digits: int
    row_digits: int

    @classmethod
    def of(cls, shard_digits: int, rows_per_shard: int) -> "Naming":
        return cls(shard_digits, len(str(rows_per_shard - 1)) if rows_per_shard > 1 else 0)

    def stem(self, shard: int) -> str:
        return f"{shard:0{self.shard_digits}d}"

    def key(self, shard: int, index: int) -> str:
        return f"{shard * 10**self.row_digits + index:0{self.shard_digits + self.row_digits}d}"

    def keys(self, shard: int, count: int) -> list[str]:
        first, digits = shard * 10**self.row_digits, self.shard_digits + self.row_digits
        return [f"{number:0{digits}d}" for number in range(first, first + count)]

    def shards(self, names: Iterable[str], *suffixes: str) -> set[int]:
        """The shards that have a file with one of these suffixes among the names."""
        stems = (name.removesuffix(suffix) for name in names for suffix in suffixes if name.endswith(suffix))
        return {int(stem) for stem in stems if stem.isascii() and stem.isdigit() and self.stem(int(stem)) == stem}
