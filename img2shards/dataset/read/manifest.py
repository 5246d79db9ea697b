"""The committed shards of a folder at one moment, in a form that survives fork and pickle."""

import bisect
import hashlib
import itertools
import os
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from img2shards.dataset.catalog import Catalog, open_catalog
from img2shards.dataset.patience import patiently
from img2shards.errors import DamageError, UsageError
from img2shards.options.job import StorageOptions
from img2shards.store.folder import Folder
from img2shards.store.job.record import Job
from img2shards.store.names import MARKER_SUFFIX
from img2shards.store.shard.marker import Marker, read_marker, read_markers


class Address:
    """Gives each process a Folder of its own. Workers that share their parent's client read empty bodies."""

    def __init__(self, folder: Folder) -> None:
        self.name, self._url, self._options = folder.name, folder.url, folder.options
        # An inherited Folder stays in here unused: collecting it would close connections that the parent still has.
        self._folders = {os.getpid(): folder}

    @property
    def folder(self) -> Folder:
        process = os.getpid()
        if process not in self._folders:
            self._folders[process] = Folder(self._url, self._options)
        return self._folders[process]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_folders": {}}


@dataclass(frozen=True)
class Manifest:
    """Here a shard is a position among the committed ones. Samples are numbered through them, in stored order."""

    address: Address
    job: Job
    numbers: "array[int]" = field(repr=False)
    starts: "array[int]" = field(repr=False)
    """The number of each shard's first sample, and then the total."""
    identity: str
    """Changes with any shard's contents, and not with a move, a copy or a repair that restores them."""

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


def locate(starts: "array[int]", number: int) -> tuple[int, int]:
    """Of runs that begin at `starts`, the one that holds a number, and the number's place in it."""
    run = bisect.bisect_right(starts, number) - 1
    return run, number - starts[run]


def spans(starts: "array[int]", start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range of numbers at the borders of runs: each run, with a start and a stop within it."""
    while start < stop:
        run, within = locate(starts, start)
        end = min(stop, starts[run + 1])
        yield run, within, within + end - start
        start = end


def running_total(counts: Iterator[int]) -> "array[int]":
    return array("q", itertools.accumulate(counts, initial=0))


def _whole_marker(folder: Folder, stem: str) -> Marker:
    if (marker := read_marker(folder, stem)) is None:
        raise DamageError("it is not a whole marker")
    return marker


def committed(catalog: Catalog) -> Iterator[tuple[int, Marker]]:
    """Like `Catalog.markers`, except that one bad read does not pass for an unfinished shard."""
    folder, expected = catalog.folder, catalog.expected()
    numbers = [number for number in catalog.marked() if number in expected]
    stems = list(map(catalog.job.naming.stem, numbers))
    markers, torn = read_markers(folder, stems), 0
    for position, (number, stem) in enumerate(zip(numbers, stems, strict=True)):
        try:
            marker = next(markers)
        except OSError:
            markers, marker = read_markers(folder, stems[position + 1 :]), None
        # After a few that stay torn it is the folder and not the reads, and waiting for each would take hours.
        if marker is None and torn < 3:
            with suppress(DamageError):
                marker = patiently(lambda: _whole_marker(folder, stem), f"{folder.name}/{stem}{MARKER_SUFFIX}")  # noqa: B023
            torn += marker is None
        if marker is not None:
            yield number, marker


def make_manifest(catalog: Catalog, markers: Iterator[tuple[int, Marker]]) -> Manifest:
    numbers, starts, identity = array("q"), array("q", [0]), hashlib.sha256()
    for number, marker in markers:
        numbers.append(number)
        starts.append(starts[-1] + marker.successes)
        contents = " ".join(record.sha256 for record in marker.files.values()) or marker.identity
        identity.update(f"{number} {contents}\n".encode())
    # A list of thousands of files is of no use to a reader.
    job = replace(catalog.job, segments=[])
    return Manifest(Address(catalog.folder), job, numbers, starts, identity.hexdigest()[:32])


def require_images(catalog: Catalog) -> None:
    if catalog.job.format.suffix is None:
        raise UsageError(
            f"{catalog.folder.name} holds statistics and no images. Download it with an --output_format other than "
            "dummy."
        )


def require_complete(catalog: Catalog, manifest: Manifest, remedy: str) -> None:
    absent = sorted(set(catalog.expected()).difference(manifest.numbers))
    if absent:
        more = f" and {len(absent) - 1:,} more are" if len(absent) > 1 else " is"
        finding = f"shard {catalog.job.naming.stem(absent[0])}{more} unfinished or missing"
    elif catalog.has_job and catalog.planned is None:
        finding = "its download has not reached the end of the list"
    else:
        return
    raise UsageError(f"{catalog.folder.name} is not complete: {finding}. See img2shards status, or {remedy}.")


def open_manifest(location: str | os.PathLike[str], options: StorageOptions, *, remedy: str | None) -> Manifest:
    """With a `remedy` to suggest, an incomplete folder is refused: a silently smaller dataset is worse."""
    folder = Folder(location, options)
    if folder.root is not None and folder.root.is_file():
        raise UsageError(f"{folder.name} is a file. Give the folder that holds the shards.")
    catalog = patiently(lambda: open_catalog(folder), folder.name)
    require_images(catalog)
    manifest = make_manifest(catalog, committed(catalog))
    if remedy is not None:
        require_complete(catalog, manifest, remedy)
    return manifest
