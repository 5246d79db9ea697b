"""The state of each shard of a folder, from one listing and the markers. Every command asks here."""

import enum
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from img2shards.errors import DamageError, UsageError
from img2shards.folder.detect import detect_layout
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, read_job
from img2shards.folder.names import IMAGE_METADATA, MARKER_SUFFIX
from img2shards.folder.shard.marker import Marker, read_marker
from img2shards.machine import ordered_map, reading_threads
from img2shards.storage.interface import Listing
from img2shards.storage.retry import reread


class ShardState(enum.Enum):
    MISSING = "It has no file and no spool."
    STARTED = "It has a file or a spool, but no whole marker."
    COMMITTED = "It has our marker, and files of the recorded sizes."
    DAMAGED = "It has a marker, but a file is missing or of another size."
    FOREIGN = "It has all its files, and only img2dataset's marker, which records no sizes."


@dataclass(frozen=True, slots=True)
class Shard:
    """What the listing and the marker show of one shard. `soundness.check_shard` looks inside its files."""

    number: int
    stem: str
    state: ShardState
    marker: Marker | None
    faults: tuple[str, ...]
    has_files: bool
    """A marker or a data file has its name, whole or not."""
    spooled: bool
    """A run on this machine has outcomes for it that may not be committed yet."""


class Inventory:
    """A folder at one moment. Markers are read on request and never kept, so memory holds only the listing."""

    def __init__(self, folder: Folder, job: Job, listing: Listing | None = None) -> None:
        self.folder, self.job = folder, job
        self.listing = folder.storage.list() if listing is None else listing
        self._naming, self._format = job.naming, job.format
        self._spooled = self._naming.shards(folder.spooled(), "")
        self._has_torn_marker = False

    @classmethod
    def open(cls, folder: Folder) -> "Inventory":
        """Without job.json, the job has no segments and only the settings that the shards show."""
        listing = folder.storage.list()
        job = read_job(folder)
        if job is None:
            found = detect_layout(folder, listing)
            if found is None:
                state = "holds no shards" if listing else "is missing or empty"
                raise UsageError(
                    f"{folder.name} {state}. Name a folder that a download or reshard wrote. To make one from a list "
                    "or from images, run img2shards download."
                )
            rows_per_shard = {} if found.row_digits is None else {"number_sample_per_shard": 10**found.row_digits}
            job = Job(found.settings | rows_per_shard, [])
        if job.clearing is not None:
            raise UsageError(f"An overwrite of {folder.name} was interrupted. Run that command again to finish it.")
        if job.is_imagefolder:
            raise UsageError(
                f"{folder.name} is an imagefolder, which has no shards. Use the folder that it was made from. To pass "
                f"a change on, delete this one and reshard again. If it has no {IMAGE_METADATA} yet, its reshard is "
                "unfinished: run that again."
            )
        job.format.require()
        return cls(folder, job, listing)

    @property
    def has_job(self) -> bool:
        return bool(self.job.segments)

    @property
    def planned(self) -> int | None:
        """How many shards the job has, if that is known."""
        return self.job.shard_count if self.has_job else None

    @property
    def open_ended(self) -> bool:
        """No run has read the job's list to its end, so more shards are to come."""
        return self.has_job and self.planned is None

    @cached_property
    def marked(self) -> list[int]:
        """The shards that have a marker file, whole or not, in order."""
        return sorted(self._naming.shards(self.listing, MARKER_SUFFIX))

    @cached_property
    def expected(self) -> range:
        """Every shard that should be there, as far as anything shows."""
        if self.planned is not None:
            return range(self.planned)
        end = max((*self.marked[-1:], *self._naming.shards(self.listing, ".parquet"), *self._spooled), default=-1) + 1
        # A lone archive counts only if it is the next shard: 20240.tar is somebody else's.
        while self._format.suffix is not None and self._naming.stem(end) + self._format.suffix in self.listing:
            end += 1
        return range(end)

    def shards(self, numbers: Iterable[int] | None = None) -> Iterator[Shard]:
        """Give these shards in their order, or all the expected ones."""
        threads = reading_threads(remote=not self.folder.root)
        return ordered_map(self.shard, self.expected if numbers is None else numbers, threads)

    def shard(self, number: int) -> Shard:
        stem, listing, spooled = self._naming.stem(number), self.listing, number in self._spooled
        names, marker_name = self._format.file_names(stem), stem + MARKER_SUFFIX
        if marker_name not in listing:
            if any(name in listing for name in names):
                fault = f"{marker_name} is missing, so the shard was never finished"
                return Shard(number, stem, ShardState.STARTED, None, (fault,), True, spooled)
            return Shard(number, stem, ShardState.STARTED if spooled else ShardState.MISSING, None, (), False, spooled)
        marker = self._read_marker(stem)
        if marker is None:
            return Shard(
                number, stem, ShardState.STARTED, None, (f"{marker_name} is not a whole marker",), True, spooled
            )
        if not marker.foreign and list(marker.files) != names:
            faults: tuple[str, ...] = (f"{marker_name} names other files: {', '.join(marker.files)}",)
        else:
            faults = marker.faults(listing, names)
        state = ShardState.DAMAGED if faults else ShardState.FOREIGN if marker.foreign else ShardState.COMMITTED
        return Shard(number, stem, state, marker, faults, True, spooled)

    def _read_marker(self, stem: str) -> Marker | None:
        def read() -> Marker | None:
            marker = read_marker(self.folder, stem)
            # Once a marker has stayed torn, it is the folder and not the reads, and waiting for each would take hours.
            if marker is None and not self._has_torn_marker:
                raise DamageError("it is not a whole marker")
            return marker

        with suppress(DamageError):
            return reread(read, f"{self.folder.name}/{stem}{MARKER_SUFFIX}")
        self._has_torn_marker = True
        return None
