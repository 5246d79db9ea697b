"""A reshard from start to result, and the same again for a repair."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from img2shards.curate.reshard.plan import FolderPlan, folders_of, planning
from img2shards.curate.reshard.shards import write_folder, write_shards
from img2shards.curate.reshard.sources import Sources
from img2shards.dataset.provenance import Provenance
from img2shards.errors import UsageError
from img2shards.execution.engine import Engine, Observer, open_engine, require_distributor
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, Shard
from img2shards.options.job import RunOptions
from img2shards.options.reshard import ReshardOptions


@dataclass(frozen=True)
class ReshardResult:
    """The new folder as it is planned, and how much of it this run wrote. Of a split, the sides taken together."""

    destination: str
    shards: int
    written: int
    samples: int
    smallest: int
    largest: int
    left_out: dict[str, int]
    """Samples, by the first option that excluded them."""
    unmatched: dict[str, int]
    """For --keep, --drop and --join, the file's distinct entries that name no sample."""
    complete: bool
    """Every shard is committed, those of other ranks too. Never so after a dry run."""
    matched: dict[str, int] = field(default_factory=dict)
    """Those entries that name some sample."""
    joined: int = 0
    """Samples of the sources that got values from --join."""
    junk: dict[str, int] = field(default_factory=dict)
    """What --drop_junk left out, by its rule."""
    splits: dict[str, "ReshardResult"] = field(default_factory=dict)
    """The folder of each side of --split."""


def _carry_out(plan: FolderPlan, options: ReshardOptions, run: RunOptions, observer: Observer) -> ReshardResult:
    layout, written, complete = plan.order.layout, 0, False
    if not options.dry_run:
        with open_engine(plan.folder, "reshard", run, observer) as engine:
            written, complete = write_folder(engine, plan)
    remainder = int(np.count_nonzero(plan.order.chosen)) - layout.total
    left_out = {"drop_remainder": remainder} if options.drop_remainder else {}
    sizes = layout.size, len(layout.positions(0))
    return ReshardResult(plan.folder.name, layout.shards, written, layout.total, *sizes, left_out, {}, complete)


def run_reshard(
    locations: Sequence[str], destination: Folder, options: ReshardOptions, run: RunOptions, observer: Observer
) -> ReshardResult:
    """Nothing is written until the request is known to be sound."""
    require_distributor(run)
    sources = Sources.open(locations, destination.options, allow_partial=options.allow_partial)
    with planning(sources, folders_of(destination, sources, options), options, observer) as (selection, plans):
        results = [_carry_out(plan, options, run, observer) for plan in plans]
    remainder = {name: sum(each.left_out[name] for each in results) for name in results[0].left_out}
    return ReshardResult(
        destination.name,
        shards=sum(each.shards for each in results),
        written=sum(each.written for each in results),
        samples=sum(each.samples for each in results),
        smallest=min(each.smallest for each in results),
        largest=max(each.largest for each in results),
        left_out=selection.left_out | remainder,
        unmatched={flag: counts.unmatched for flag, counts in selection.matches.items()},
        complete=all(each.complete for each in results),
        matched={flag: counts.matched for flag, counts in selection.matches.items()},
        joined=selection.joined,
        junk=selection.junk,
        splits=dict(zip(options.shares, results, strict=False)),
    )


def rebuild(engine: Engine, inventory: Inventory, broken: Sequence[Shard], observer: Observer) -> None:
    """Write some shards of a resharded folder again, from the sources and rules that it records."""
    folder = inventory.folder
    provenance = Provenance.decode(inventory.job.resharded or {}, folder.name)
    options = ReshardOptions(**provenance.options)
    try:
        if "-" in (options.keep, options.drop, options.join):
            raise UsageError("One of its files came from standard input.")
        found = Sources.open([each.location for each in provenance.sources], folder.options, allow_partial=True)
        # Columns that `annotate` has added to a source since must not get into some shards only.
        pairs = zip(found.manifests, provenance.sources, strict=True)
        sources = Sources.of([replace(each, sidecars=each.sidecars.only(source.steps)) for each, source in pairs])
        with planning(sources, {provenance.side: folder}, options, observer) as (_, [plan]):
            write_shards(engine, plan, inventory.job, {shard.number: shard.has_files for shard in broken})
    except UsageError as error:
        raise UsageError(
            f"{folder.name} cannot be rebuilt from what it was made of. {error} If a source or a file has only moved, "
            "run the reshard command with its new place, and then repair."
        ) from error
