"""Check every shard of a folder against its marker."""

from collections.abc import Callable
from dataclasses import dataclass

from img2shards.store.inventory import Inventory
from img2shards.store.shard.soundness import Depth, check_shard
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


def verify(
    catalog: Inventory,
    *,
    quick: bool,
    count_foreign: bool = False,
    threads: int,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Verdict:
    """With `count_foreign`, even a quick check counts the samples of shards whose markers record no sizes."""
    depth = (Depth.COUNTS if count_foreign else Depth.SIZES) if quick else Depth.BYTES
    stems = catalog.expected
    damaged, missing = {}, []
    samples = unchecked = 0
    folder, format = catalog.folder, catalog.job.format
    checks = ordered_map(lambda shard: (shard, check_shard(folder, format, shard, depth)), catalog.shards(), threads)
    for done, (shard, faults) in enumerate(checks, 1):
        stem, marker = shard.stem, shard.marker
        if faults:
            damaged[stem] = list(faults)
        elif marker is None:
            missing.append(stem)
        else:
            samples += marker.successes
            unchecked += quick and marker.foreign and not count_foreign
        on_progress(done, len(stems))
    return Verdict(len(stems), samples, damaged, missing, catalog.has_job and catalog.planned is None, unchecked)
