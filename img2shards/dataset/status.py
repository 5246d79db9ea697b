"""The state of a folder, from its listing and its markers alone. It writes nothing, so it is safe during a run."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from img2shards.dataset import next_command
from img2shards.dataset.read.manifest import make_manifest
from img2shards.dataset.splits import combined, for_each_split
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, ShardState
from img2shards.folder.locks import LiveProgress, live_runs, read_progress
from img2shards.folder.packing import read_private
from img2shards.folder.shard.marker import Marker, Repeats
from img2shards.folder.shard.spool import count_spooled
from img2shards.folder.sidecars import sidecars_among
from img2shards.folder.takedowns import UNFINISHED
from img2shards.reasons import TRANSIENT
from img2shards.storage.disk import storage_errors

_MOST_SAMPLES_TO_MEASURE = 100_000
_LOOK = "Look at the result."


@dataclass(frozen=True)
class Status:
    """How far a folder has got, and what to do next."""

    folder: str
    format: str
    complete: bool
    shards: int | None
    """None until a run has read its list to the end."""
    shards_done: int
    shards_open: int
    """Begun, and not committed."""
    shards_damaged: int
    """Committed, but the listing shows a file to be missing or of another size."""
    rows: int
    """This and the next three count the committed shards."""
    samples: int
    bytes: int | None
    """None for a large folder of img2dataset's in the files format, where it would take a look at every file."""
    reasons: dict[str, int]
    running: bool
    runs: list[str]
    advice: str
    next_command: str | None
    progress: LiveProgress | None = None
    """Of the download, retry or repair that is running."""
    open_samples: int = 0
    """Samples that a stopped run has left in open shards. The next run commits them."""
    open_reasons: dict[str, int] = field(default_factory=dict)
    """The failed rows of those shards."""
    repeats: list[str] = field(default_factory=list)
    """A sentence for each picture that a host gave for many URLs, and that may be a stand-in."""
    splits: dict[str, "Status"] = field(default_factory=dict)
    """The status of each split of a split set."""


def _stored_bytes(inventory: Inventory, stem: str, marker: Marker) -> int:
    """Of a shard's files. img2dataset's markers do not record it."""
    if not marker.foreign:
        return marker.size
    sizes = [inventory.listing.get(name) for name in inventory.job.format.file_names(stem)]
    if inventory.job.format.suffix == "":
        sizes += inventory.folder.storage.list(stem).values()
    return sum(filter(None, sizes))


def _step_with_gaps(inventory: Inventory) -> str | None:
    if not any(sidecars_among(inventory.listing)):
        return None
    sidecars = make_manifest(inventory).sidecars
    return next(filter(sidecars.lacking, sidecars.own_stamps), None)


def _advise(
    inventory: Inventory, *, unfinished: bool, damaged: bool, samples: int, transient: int
) -> tuple[str, str | None]:
    folder, job = inventory.folder, inventory.job
    if read_private(folder, UNFINISHED):
        return "Run the takedown again. It was stopped, and some of its pictures may still be here.", None
    if (unfinished or damaged) and not inventory.has_job:
        return "Run the command that made the folder, with img2shards in place of img2dataset.", None
    if (unfinished or damaged) and job.resharded is not None:
        return "Finish the reshard.", next_command.reshard(inventory)
    if unfinished:
        if job.segments[-1].source is None:
            return "Run the same download again: it resumes.", None
        has_ranks = job.remembered.get("world_size", 1) > 1
        advice = "Once no rank is running, finish the shards of all ranks." if has_ranks else "Resume the download."
        return advice, next_command.on_folder(folder, "resume")
    if damaged:
        return "Repair the damaged shards.", next_command.on_folder(folder, "verify", "--repair")
    if transient and inventory.has_job and job.format.suffix is not None:
        rows = f"{transient:,} row" + "s" * (transient != 1)
        return f"Ask again for the {rows} that may work later.", next_command.on_folder(folder, "retry")
    if step := _step_with_gaps(inventory):
        advice = "Add a step's columns to the shards that lack them."
        return advice, next_command.on_folder(folder, "annotate", "--step", step)
    if not inventory.has_job:
        return "Check the shards, since img2dataset's markers can be wrong.", next_command.on_folder(folder, "verify")
    advice = _LOOK if samples else "See why no image was saved."
    return advice, next_command.on_folder(folder, "report")


def _status_of(inventory: Inventory) -> Status:
    folder, job = inventory.folder, inventory.job
    states, reasons, spooled = Counter[ShardState](), Counter[str](), Counter[Any]()
    runs, repeats = live_runs(folder), Repeats()
    rows = samples = size = unanswered = 0
    measurable = True
    for shard in inventory.shards():
        states[shard.state] += 1
        if (marker := shard.marker) is None:
            if shard.spooled and not runs:
                spooled += count_spooled(folder.spool_path(shard.stem), job.job_id)
            continue
        rows += marker.count
        samples += marker.successes
        if marker.foreign and job.format.suffix == "" and samples > _MOST_SAMPLES_TO_MEASURE:
            measurable = False
        else:
            size += _stored_bytes(inventory, shard.stem, marker)
        reasons.update(marker.reasons)
        repeats.add(marker)
        unanswered += marker.unanswered
    shards = None if inventory.open_ended else states.total()
    done = states.total() - states[ShardState.MISSING] - states[ShardState.STARTED]
    complete, damaged = done == shards, states[ShardState.DAMAGED]
    command: str | None
    if runs := runs or live_runs(folder):
        # A shard that was rewritten since the listing would pass for damaged.
        damaged, advice, command = 0, "Wait for the run, and look again.", next_command.on_folder(folder, "status")
    else:
        transient = sum(count for reason, count in reasons.items() if reason in TRANSIENT)
        unfinished = not complete or bool(unanswered)
        advice, command = _advise(
            inventory, unfinished=unfinished, damaged=bool(damaged), samples=samples, transient=transient
        )
    return Status(
        folder=folder.name,
        format=job.format.name,
        complete=complete,
        shards=shards,
        shards_done=done,
        shards_open=states[ShardState.STARTED],
        shards_damaged=damaged,
        rows=rows,
        samples=samples,
        bytes=size if measurable else None,
        reasons=dict(reasons.most_common()),
        running=bool(runs),
        runs=runs,
        advice=advice,
        next_command=command,
        progress=read_progress(folder) if runs else None,
        repeats=repeats.notices(),
        open_samples=spooled.pop(None, 0),
        open_reasons=dict(spooled.most_common()),
    )


def read_status(folder: Folder) -> Status:
    """Of a split set, the advice is that of the split which needs it most."""
    with storage_errors(folder.name):
        inventories, unbegun = for_each_split(folder, Inventory.open)
        parts = {name: _status_of(each) for name, each in inventories.items()}
    if None in parts:
        return parts[None]
    whole = combined(parts, folder=folder.name, splits=parts)
    if unbegun and not whole.running:
        first = next(iter(inventories.values()))
        command = next_command.reshard(first) if first.job.resharded else None
        advice = f"Run the command that made the set again, since {unbegun[0]} is missing."
    else:
        urgent = min(parts.values(), key=lambda each: (not each.running, each.complete, each.advice == _LOOK))
        advice = urgent.advice
        command = next_command.on_folder(folder, "report") if advice == _LOOK else urgent.next_command
    known = not unbegun and all(each.shards is not None for each in parts.values())
    return replace(
        whole,
        complete=whole.complete and known,
        shards=whole.shards if known else None,
        advice=advice,
        next_command=command,
    )
