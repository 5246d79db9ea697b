"""What job.json records of the reshard that made a folder: enough to resume it, and to do it again."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.splits import set_of
from img2shards.folder.shard.marker import require_known
from img2shards.formats.parquet import damage_errors
from img2shards.options.reshard import FILE_OPTIONS, ReshardOptions
from img2shards.storage import remote

DROPPED = "dropped.pq"
"""A parquet file of the samples that were left out. Other readers would take a .parquet for a shard."""
DROPPED_SCHEMA = pa.schema(
    {"source": pa.int32()} | dict.fromkeys(("key", "url", "hash", "rule", "detail", "kept_key"), pa.string())
)
"""`source` is a place in Provenance.sources, and `key` the key there. Both are null for an earlier reshard's copies."""
CLASS_ROWS = "class_rows.pq"
"""A labelled set's record of each sample's place in its class, by which --split deals as it would for the download."""
CLASS_ROWS_SCHEMA = pa.schema({"key": pa.string(), "place": pa.int64()})

_FREE = ("allow_partial", "dry_run", *FILE_OPTIONS)
"""These may differ between runs. A file is judged by what it does."""


def read_record(manifest: Manifest, name: str = DROPPED) -> Iterator[pa.Table]:
    """A record of the set that a folder is, or is a split of."""
    top = set_of(manifest.folder, manifest.job)
    if manifest.job.resharded is not None and top.storage.exists(name):
        with top.storage.open(name, sequential=False) as file, damage_errors(f"{top.name}/{name}"):
            yield from map(pa.table, pq.ParquetFile(file, page_checksum_verification=True).iter_batches())


def _lasting(location: str) -> str:
    path = remote.local_path(location)
    return remote.redact(location) if path is None or location == "-" else os.path.abspath(path)


@dataclass(frozen=True)
class SourceRecord:
    """A source may move, so it is known by its contents."""

    location: str
    identity: str
    steps: dict[str, str]
    """A digest of the side-cars of each step."""
    split: str | None = None
    """Its name in the split set that was given."""

    @classmethod
    def of(cls, manifest: Manifest, split: str | None) -> "SourceRecord":
        index = manifest.sidecars
        steps = {step: replace(index, own_stamps={step: own}).identity for step, own in index.own_stamps.items()}
        return cls(_lasting(manifest.folder.name), manifest.identity, steps, split)


@dataclass(frozen=True)
class Provenance:
    sources: list[SourceRecord]
    options: dict[str, Any]
    """Those that were set."""
    side: str | None = None
    """Of a split, whose destination is then this folder's parent."""
    outcomes: dict[str, str] | None = None
    """A digest of what each rule did. None before the rules have run, and in the first release's records."""
    left_out: dict[str, int] | None = None

    @classmethod
    def of(cls, manifests: Sequence[Manifest], splits: Sequence[str | None], options: ReshardOptions) -> "Provenance":
        values = _without_defaults(vars(options))
        values |= {name: _lasting(values[name]) for name in FILE_OPTIONS if name in values}
        return cls(list(map(SourceRecord.of, manifests, splits)), values)

    @classmethod
    def decode(cls, record: dict[str, Any], name: str) -> "Provenance":
        if "source" in record:  # The first release's.
            options = _without_defaults(record["options"] | record["files"])
            return cls([SourceRecord(record["source"], record["source_identity"], {})], options)
        require_known(record, cls.__dataclass_fields__, "field", name)
        require_known(record["options"], ReshardOptions.declarations(), "option", name)
        return replace(cls(**record), sources=[SourceRecord(**source) for source in record["sources"]])

    @property
    def locations(self) -> list[str]:
        """The sources as the command names them."""
        return list(
            dict.fromkeys(each.location.rpartition("/")[0] if each.split else each.location for each in self.sources)
        )

    def differences(self, now: "Provenance") -> list[str]:
        """Why another run would not write the same shards, as far as both records show."""
        changes = []
        for name, declared in ReshardOptions.declarations().items():
            was, value = (each.options.get(name, declared.default) for each in (self, now))
            if was != value and (name not in _FREE or None in (was, value)):
                changes.append(f"--{name} was {was}, and is now {value}")
        if len(self.sources) != len(now.sources):
            return [*changes, f"its sources were {', '.join(self.locations)}"]
        for old, new in zip(self.sources, now.sources, strict=True):
            if old.identity != new.identity:
                changes.append(f"its source was {old.location}, with other shards than {new.location} has now")
            elif steps := sorted({step for step, _ in old.steps.items() ^ new.steps.items()}):
                changes.append(f"the columns of the step {steps[0]} in {new.location} are new or have changed")
        if changes or self.outcomes is None or now.outcomes is None:
            return changes
        # Every rule after the first that differs is given other samples.
        for flag in (flag for flag, outcome in self.outcomes.items() if now.outcomes.get(flag) != outcome):
            cause = "with other contents" if flag in FILE_OPTIONS else "and chose other samples"
            return [f"--{flag} was {self.options.get(flag, 'applied')}, {cause}"]
        return []


def _without_defaults(values: dict[str, Any]) -> dict[str, Any]:
    declared = ReshardOptions.declarations()
    return {name: value for name, value in values.items() if value != declared[name].default}
