"""Check every shard of a folder against its marker."""

from collections.abc import Callable
from dataclasses import dataclass

from img2shards.dataset.catalog import Catalog
from img2shards.formats.files import member_names
from img2shards.store.names import MARKER_SUFFIX
from img2shards.store.shard.inspect import check_hashes, read_through
from img2shards.store.shard.marker import Marker, read_marker
from img2shards.threads import ordered_map

REWRITE_ADVICE = "delete the _stats.json file of each shard that verify names, and run the reshard command again."


@dataclass(frozen=True)
class Verdict:
    shards: int
    samples: int
    """In the sound shards."""
    damaged: dict[str, list[str]]
    """What is wrong, by shard."""
    missing: list[str]
    """Shards of which there is no file at all."""
    unfinished: bool
    """The download has not read its list to the end, so more shards are to come."""
    unchecked: int
    """Shards of img2dataset's, which record no sizes for a quick check."""

    @property
    def ok(self) -> bool:
        return not (self.damaged or self.missing or self.unfinished)


def _quick_faults(catalog: Catalog, stem: str, marker: Marker) -> list[str]:
    faults = marker.faults(catalog.listing)
    if marker.foreign:
        faults += [f"{name} is missing" for name in catalog.job.format.file_names(stem) if name not in catalog.listing]
    elif stem in marker.files and not faults:
        sizes = catalog.folder.storage.list(stem)
        size = sum(sizes[name] or 0 for name in member_names(catalog.folder.storage, stem))
        if size != marker.files[stem].size:
            faults.append(f"{stem} has {size:,} bytes, not {marker.files[stem].size:,}")
    return faults


def _check(catalog: Catalog, stem: str, quick: bool, count_foreign: bool) -> tuple[Marker | None, list[str]]:
    folder, format, marker_name = catalog.folder, catalog.job.format, stem + MARKER_SUFFIX
    if marker_name not in catalog.listing:
        has_files = any(name in catalog.listing for name in format.file_names(stem))
        return None, [f"{marker_name} is missing, so the shard was never finished"] if has_files else []
    marker = read_marker(folder, stem)
    if marker is None:
        return None, [f"{marker_name} is not a whole marker"]
    if not marker.foreign and list(marker.files) != format.file_names(stem):
        return None, [f"{marker_name} names other files: {', '.join(marker.files)}"]
    if marker.foreign and (count_foreign or not quick):
        return marker, read_through(folder, format, stem, marker, decode=not quick)
    return marker, _quick_faults(catalog, stem, marker) if quick else check_hashes(folder, marker)


def verify(
    catalog: Catalog,
    *,
    quick: bool,
    count_foreign: bool = False,
    threads: int,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Verdict:
    """With `count_foreign`, even a quick check counts the samples of shards whose markers record no sizes."""
    stems = [catalog.job.naming.stem(shard) for shard in catalog.expected()]
    damaged, missing = {}, []
    samples = unchecked = 0
    checks = ordered_map(lambda stem: _check(catalog, stem, quick, count_foreign), stems, threads)
    for done, (stem, (marker, faults)) in enumerate(zip(stems, checks, strict=True), 1):
        if faults:
            damaged[stem] = faults
        elif marker is None:
            missing.append(stem)
        else:
            samples += marker.successes
            unchecked += quick and marker.foreign and not count_foreign
        on_progress(done, len(stems))
    return Verdict(len(stems), samples, damaged, missing, catalog.has_job and catalog.planned is None, unchecked)
