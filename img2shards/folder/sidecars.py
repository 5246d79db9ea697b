"""Side-cars: parquet files of the columns that a step of `annotate` added to a shard, with a row for each sample.

A side-car's name holds a stamp of its shard's contents. So one listing shows which are current, and whatever rewrites
a shard need not know of them.
"""

import hashlib
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from img2shards.folder.folder import Folder
from img2shards.formats.parquet import damage_errors

MATCHED_BY = ("key", "crc32")
"""The columns that say which sample a side-car's row describes."""

# Not .parquet, which other readers would take for a shard.
_NAME = re.compile(r"([0-9]+)\.([\w.-]+)\.([0-9a-f]{8})([0-9a-f]{8})\.pq")


def stamp_of(data: bytes) -> int:
    """A 32-bit digest that is never zero."""
    return int.from_bytes(hashlib.sha256(data).digest()[:4]) or 1


@dataclass(frozen=True, slots=True)
class Sidecar:
    """One side-car, as its name describes it."""

    step: str
    stem: str
    shard_stamp: int
    own_stamp: int
    """Of its own bytes, so that a step which was run again with other results has other names."""

    @property
    def name(self) -> str:
        return f"{self.stem}.{self.step.replace(':', '-')}.{self.shard_stamp:08x}{self.own_stamp:08x}.pq"

    @contextmanager
    def open(self, folder: Folder) -> Iterator[pq.ParquetFile]:
        with folder.storage.open(self.name, sequential=False) as file, damage_errors(self.name):
            yield pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)


def sidecars_among(names: Iterable[str]) -> Iterator[Sidecar]:
    for match in filter(None, map(_NAME.fullmatch, sorted(name for name in names if name.endswith(".pq")))):
        yield Sidecar(match[2].replace("-", ":"), match[1], int(match[3], 16), int(match[4], 16))


def write_sidecar(folder: Folder, step: str, stem: str, shard_stamp: int, table: pa.Table) -> Sidecar:
    sink = pa.BufferOutputStream()
    pq.write_table(table.combine_chunks(), sink, write_page_checksum=True)
    data = sink.getvalue().to_pybytes()
    sidecar = Sidecar(step, stem, shard_stamp, stamp_of(data))
    folder.write(sidecar.name, data, owner=stem)
    return sidecar


@dataclass(frozen=True)
class SidecarIndex:
    """The current side-cars of the shards of a manifest, in four bytes each."""

    shard_stamps: "array[int]" = field(repr=False)
    """By position in the manifest. Zero for a shard without samples, which needs no side-car."""
    own_stamps: "dict[str, array[int]]" = field(repr=False)
    """For each step, by position. Zero where the side-car is missing or stale."""

    @classmethod
    def among(cls, names: Iterable[str], numbers: Sequence[int], shard_stamps: "array[int]") -> "SidecarIndex":
        own_stamps: defaultdict[str, array[int]] = defaultdict(lambda: array("I", [0]) * len(numbers))
        positions = {number: position for position, number in enumerate(numbers)}
        for sidecar in sidecars_among(names):
            stamps, position = own_stamps[sidecar.step], positions.get(int(sidecar.stem))
            if position is not None and shard_stamps[position] == sidecar.shard_stamp:
                stamps[position] = sidecar.own_stamp
        return cls(shard_stamps, dict(sorted(own_stamps.items())))

    def of(self, position: int, stem: str) -> list[Sidecar]:
        stamps = {step: own[position] for step, own in self.own_stamps.items()}
        return [Sidecar(step, stem, self.shard_stamps[position], own) for step, own in stamps.items() if own]

    def only(self, steps: Iterable[str]) -> "SidecarIndex":
        return SidecarIndex(self.shard_stamps, {step: own for step, own in self.own_stamps.items() if step in steps})

    def lacking(self, step: str) -> list[int]:
        """The positions of the shards that have samples and no current side-car of this step."""
        own = self.own_stamps.get(step)
        return [position for position, stamp in enumerate(self.shard_stamps) if stamp and not (own and own[position])]

    def gaps(self) -> list[str]:
        """A sentence for each step whose columns some shards lack."""
        return [
            f"The columns of the step {step} are missing from {len(lacking):,} of {len(self.shard_stamps):,} shards, "
            f"which have changed since or were never reached. Run img2shards annotate with --step {step} again."
            for step in self.own_stamps
            if (lacking := self.lacking(step))
        ]

    @property
    def identity(self) -> str:
        """Changes with any side-car's contents, and is empty where there are none."""
        steps = repr([(step, own.tolist()) for step, own in self.own_stamps.items()])
        return hashlib.sha256(steps.encode()).hexdigest()[:32] if self.own_stamps else ""
