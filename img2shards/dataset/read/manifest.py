"""The committed shards of a folder at one moment, in a form that survives fork and pickle."""

import bisect
import hashlib
import itertools
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from img2shards.errors import BusyError, DamageError, StorageError, UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, Shard
from img2shards.folder.job.record import Job
from img2shards.folder.shard.marker import Marker, read_marker
from img2shards.folder.sidecars import SidecarIndex, stamp_of
from img2shards.options.job import StorageOptions
from img2shards.storage.retry import reread

T = TypeVar("T")


@dataclass(frozen=True)
class Manifest:
    """The shards that can be read. Here `shard` is a position among them, and samples are numbered through them."""

    folder: Folder
    job: Job
    numbers: "array[int]" = field(repr=False)
    starts: "array[int]" = field(repr=False)
    """The number of each shard's first sample, and then the total."""
    identity: str
    """Changes with any shard's contents, and not with a move, a copy or a repair that restores them."""
    sidecars: SidecarIndex

    @property
    def total(self) -> int:
        return self.starts[-1]

    @property
    def shards(self) -> range:
        return range(len(self.numbers))

    def stem(self, shard: int) -> str:
        return self.job.naming.stem(self.numbers[shard])

    def count(self, shard: int) -> int:
        return self.starts[shard + 1] - self.starts[shard]

    def reread(self, shard: int, read: Callable[[], T], subject: str) -> T:
        """Read from a shard with `reread`, and tell one that is damaged from one that has been replaced."""
        try:
            return reread(read, subject)
        except (DamageError, StorageError):
            marker = read_marker(self.folder, self.stem(shard))
            if marker is not None and _stamp(marker) == self.sidecars.shard_stamps[shard]:
                raise
        raise BusyError(
            f"Shard {self.stem(shard)} of {self.folder.name} was replaced or removed after the folder was opened, as "
            "by retry, repair or takedown. Open the folder again once that command has ended."
        )


def locate(starts: Sequence[int], number: int) -> tuple[int, int]:
    """Of runs that begin at `starts`, the one that holds a number, and the number's place in it."""
    run = bisect.bisect_right(starts, number) - 1
    return run, number - starts[run]


def spans(starts: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range of numbers at the borders of runs: each run, with a start and a stop within it."""
    while start < stop:
        run, within = locate(starts, start)
        end = min(stop, starts[run + 1])
        yield run, within, within + end - start
        start = end


def running_total(counts: Iterator[int]) -> "array[int]":
    return array("q", itertools.accumulate(counts, initial=0))


def _contents(marker: Marker) -> str:
    return " ".join(record.sha256 for record in marker.files.values()) or marker.identity


def _stamp(marker: Marker) -> int:
    return stamp_of(_contents(marker).encode()) if marker.successes else 0


def make_manifest(inventory: Inventory, shards: Iterable[Shard] | None = None) -> Manifest:
    """Of those shards that have a marker. A damaged one is kept, since its other samples can still be read."""
    numbers, starts, stamps, identity = array("q"), array("q", [0]), array("I"), hashlib.sha256()
    for shard in inventory.shards() if shards is None else shards:
        if (marker := shard.marker) is None:
            continue
        numbers.append(shard.number)
        starts.append(starts[-1] + marker.successes)
        identity.update(f"{shard.number} {_contents(marker)}\n".encode())
        stamps.append(_stamp(marker))
    # A list of thousands of files is of no use to a reader.
    job = replace(inventory.job, segments=[])
    sidecars = SidecarIndex.among(inventory.listing, numbers, stamps)
    return Manifest(inventory.folder, job, numbers, starts, identity.hexdigest()[:32], sidecars)


def require_images(inventory: Inventory) -> None:
    if inventory.job.format.suffix is None:
        raise UsageError(
            f"{inventory.folder.name} holds statistics and no images. Download it with an --output_format other than "
            "dummy."
        )


def require_complete(inventory: Inventory, manifest: Manifest, remedy: str) -> None:
    absent = sorted(set(inventory.expected).difference(manifest.numbers))
    if absent:
        more = f" and {len(absent) - 1:,} more are" if len(absent) > 1 else " is"
        finding = f"shard {inventory.job.naming.stem(absent[0])}{more} unfinished or missing"
    elif inventory.open_ended:
        finding = "its download has not reached the end of the list"
    else:
        return
    raise UsageError(f"{inventory.folder.name} is not complete: {finding}. See img2shards status, or {remedy}.")


def open_manifest(
    location: str | os.PathLike[str] | Folder, options: StorageOptions, *, remedy: str | None
) -> Manifest:
    """With a `remedy` to suggest, an incomplete folder is refused: a silently smaller dataset is worse."""
    folder = location if isinstance(location, Folder) else Folder(location, options)
    if folder.root is not None and folder.root.is_file():
        raise UsageError(f"{folder.name} is a file. Give the folder that holds the shards.")
    inventory = reread(lambda: Inventory.open(folder), folder.name)
    require_images(inventory)
    manifest = make_manifest(inventory)
    if remedy is not None:
        require_complete(inventory, manifest, remedy)
    return manifest
