"""One or more folders as a single run of shards, whose samples are numbered from first to last."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from img2shards.dataset.query.samples import sample_schema
from img2shards.dataset.read.manifest import Manifest, locate, open_manifest, running_total
from img2shards.errors import OptionError, UsageError
from img2shards.options.job import StorageOptions


@dataclass(frozen=True)
class Sources:
    """Here `shard` is a position among the shards of all the folders."""

    manifests: Sequence[Manifest]
    schemas: Sequence[pa.Schema]
    first_shards: "array[int]"
    starts: "array[int]"
    """The number of each shard's first sample, and then the total."""

    @classmethod
    def open(cls, locations: Iterable[str], options: StorageOptions, *, allow_partial: bool) -> "Sources":
        remedy = None if allow_partial else "pass --allow_partial to take the finished shards"
        manifests = [open_manifest(location, options, remedy=remedy) for location in locations]
        if not manifests:
            raise OptionError("There is no source. Give the folder to copy, and then the new folder.")
        if len({each.folder.identity for each in manifests}) < len(manifests):
            raise OptionError("A source is given twice, which would repeat its samples. Give each folder once.")
        return cls.of(manifests)

    @classmethod
    def of(cls, manifests: Sequence[Manifest]) -> "Sources":
        first_shards = running_total(len(each.shards) for each in manifests)
        starts = running_total(each.count(shard) for each in manifests for shard in each.shards)
        return cls(manifests, list(map(sample_schema, manifests)), first_shards, starts)

    @property
    def name(self) -> str:
        return " with ".join(each.folder.name for each in self.manifests)

    @property
    def total(self) -> int:
        return self.starts[-1]

    @property
    def shards(self) -> range:
        return range(self.first_shards[-1])

    def numbers(self, shard: int) -> slice:
        return slice(self.starts[shard], self.starts[shard + 1])

    def locate(self, shard: int) -> tuple[Manifest, int]:
        """The folder that has a shard, and the shard's position there."""
        source, position = locate(self.first_shards, shard)
        return self.manifests[source], position

    def schema(self) -> pa.Schema:
        """Every column that any of the folders has."""
        try:
            return pa.unify_schemas(self.schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise UsageError(
                f"{self.name} cannot be merged, since a column has types that do not fit ({error}). Download the "
                "lists with the same type for it, or without it."
            ) from error
