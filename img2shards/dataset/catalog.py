"""What a folder holds: its job, and the marker of every shard."""

from collections.abc import Iterator
from dataclasses import dataclass

from img2shards.errors import UsageError
from img2shards.store.folder import Folder
from img2shards.store.img2dataset.survey import survey
from img2shards.store.job.record import Job, read_job
from img2shards.store.names import MARKER_SUFFIX
from img2shards.store.shard.marker import Marker, read_markers


@dataclass(frozen=True)
class Catalog:
    folder: Folder
    job: Job
    """Without job.json it has no segments, and only the settings that the shards show."""
    listing: dict[str, int | None]

    @property
    def has_job(self) -> bool:
        return bool(self.job.segments)

    @property
    def planned(self) -> int | None:
        """How many shards the job has, if that is known."""
        return self.job.shard_count if self.has_job else None

    def marked(self) -> list[int]:
        return sorted(self.job.naming.shards(self.listing, MARKER_SUFFIX))

    def expected(self) -> range:
        """Every shard that should be there, as far as anything shows."""
        if self.planned is not None:
            return range(self.planned)
        naming, suffix = self.job.naming, self.job.format.suffix
        seen = naming.shards(self.listing, MARKER_SUFFIX, ".parquet") | naming.shards(self.folder.spooled(), "")
        end = max(seen, default=-1) + 1
        while suffix is not None and naming.stem(end) + suffix in self.listing:
            end += 1
        return range(end)

    def markers(self) -> Iterator[tuple[int, Marker]]:
        """The committed shards, in order."""
        shards = self.marked()
        markers = read_markers(self.folder, map(self.job.naming.stem, shards))
        return ((shard, marker) for shard, marker in zip(shards, markers, strict=True) if marker is not None)


def open_catalog(folder: Folder) -> Catalog:
    listing = folder.storage.list()
    job = read_job(folder)
    if job is None:
        found = survey(folder, listing)
        if found is None:
            state = "holds no shards" if listing else "is missing or empty"
            raise UsageError(f"{folder.name} {state}. Give the --output_folder of a download.")
        rows_per_shard = {} if found.row_digits is None else {"number_sample_per_shard": 10**found.row_digits}
        job = Job(found.settings | rows_per_shard, [])
    if job.clearing is not None:
        raise UsageError(f"An overwrite of {folder.name} was interrupted. Run that command again to finish it.")
    job.format.require()
    return Catalog(folder, job, listing)
