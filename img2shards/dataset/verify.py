"""Check every shard of a folder against its marker."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from img2shards.dataset.splits import combined, for_each_split
from img2shards.execution.engine import Engine, Observer, open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory, Shard
from img2shards.folder.locks import reading
from img2shards.folder.shard.soundness import Depth, check_shard
from img2shards.formats.protocol import Format
from img2shards.options.job import RunOptions

# About what one process checks in the time that it takes to start more.
_LIGHT_HASHED_BYTES, _LIGHT_PARSED_BYTES = 512 << 20, 32 << 20
_GUESSED_SAMPLE_BYTES = 30_000


@dataclass(frozen=True)
class VerifyResult:
    """What is wrong with a folder's shards. With ranks, with those of this rank."""

    shards: int
    samples: int
    """In the sound shards."""
    damaged: dict[str, list[str]]
    """What is wrong, by shard. In a split set, a shard is named like train/00000."""
    missing: list[str]
    """Shards of which there is no file at all."""
    unfinished: bool
    """More shards are to come: the download has not read its list to the end, or a split has not begun."""
    unchecked: int
    """Shards of img2dataset's, which record no sizes for a quick check."""
    advice: str | None
    """What to do about the damaged and missing shards."""

    @property
    def ok(self) -> bool:
        return not (self.damaged or self.missing or self.unfinished)


def _check(folder: Folder, format: Format, depth: Depth, shard: Shard) -> tuple[Sequence[str], int | None, bool]:
    """The shard's faults, its samples if it has a marker, and whether that is img2dataset's."""
    marker = shard.marker
    faults = check_shard(folder, format, shard, depth)
    return faults, marker.successes if marker else None, bool(marker and marker.foreign)


def _is_light(inventory: Inventory, depth: Depth) -> bool:
    if depth is Depth.SIZES or (depth is Depth.COUNTS and inventory.has_job):
        return True
    folder_bytes = inventory.job.setting("number_sample_per_shard") * _GUESSED_SAMPLE_BYTES
    size = sum(folder_bytes if size is None else size for name, size in inventory.listing.items() if name[0].isdigit())
    return size < (_LIGHT_HASHED_BYTES if inventory.has_job else _LIGHT_PARSED_BYTES)


def _repair_command(folder: Folder) -> str:
    return f"img2shards verify --repair {shlex.quote(folder.name)}"


def _advice(inventory: Inventory) -> str:
    if not inventory.has_job:
        return "run the command that made the folder, with img2shards in place of img2dataset."
    return _repair_command(inventory.folder)


def check_shards(engine: Engine, inventory: Inventory, numbers: Sequence[int], depth: Depth) -> VerifyResult:
    folder, job = inventory.folder, inventory.job
    # Hashing and waiting for a store both release the GIL.
    threads = 8 if folder.root is None else 1 if depth is Depth.SIZES else 2
    checks = engine.map(
        partial(_check, folder, job.format, depth),
        numbers,
        "Verifying",
        inputs=inventory.shards(numbers),
        threads=threads,
        light=_is_light(inventory, depth),
    )
    damaged, missing, naming = {}, [], job.naming
    samples = unchecked = 0
    for number, (faults, successes, foreign) in checks.items():
        if faults:
            damaged[naming.stem(number)] = list(faults)
        elif successes is None:
            missing.append(naming.stem(number))
        else:
            samples += successes
            unchecked += foreign and depth is Depth.SIZES
    advice = _advice(inventory) if damaged or missing else None
    return VerifyResult(len(numbers), samples, damaged, missing, inventory.open_ended, unchecked, advice)


def run_verify(folder: Folder, options: RunOptions, observer: Observer, *, quick: bool) -> VerifyResult:
    def check(part: Folder) -> VerifyResult:
        with reading(part), open_engine(part, "verify", options, observer, writes=False) as engine:
            inventory = Inventory.open(part)
            return check_shards(
                engine, inventory, engine.own(inventory.expected), Depth.SIZES if quick else Depth.BYTES
            )

    parts, unbegun = for_each_split(folder, check)
    found = combined(parts)
    if found.advice and None not in parts:
        found = replace(found, advice=_repair_command(folder))
    return replace(found, unfinished=found.unfinished or bool(unbegun))
