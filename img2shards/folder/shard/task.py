"""What a worker is asked to do with a shard, and what it reports."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from img2shards.errors import MismatchError
from img2shards.folder.folder import Folder
from img2shards.folder.shard.marker import Marker
from img2shards.folder.shard.rows import pack_rows

if TYPE_CHECKING:
    from img2shards.folder.job.sharding import ShardRows


@dataclass(frozen=True)
class ShardTask:
    """One shard for a worker to download, retry or repair."""

    number: int
    count: int
    rows: bytearray
    """The input rows, packed."""
    listed: bool = True
    """The rows come from the list, and must match what is stored. Otherwise they come from the shard's own metadata."""
    list_stamp: str | None = None
    refetch: frozenset[str] = frozenset()
    """Recorded failures with these reasons are fetched again."""
    rebuild: bool = False
    """The marker, if there is one, is not to be trusted."""
    has_stand_ins: bool = False
    """Some of its committed samples have turned out to be stand-ins."""

    @property
    def rewrites(self) -> bool:
        """Whether it may replace a committed shard."""
        return self.rebuild or self.has_stand_ins or bool(self.refetch)

    @classmethod
    def from_list(
        cls, part: "ShardRows", *, refetch: frozenset[str] = frozenset(), rebuild: bool = False
    ) -> "ShardTask":
        return cls(part.shard, part.rows.num_rows, pack_rows(part.rows), True, part.stamp, refetch, rebuild)

    @classmethod
    def from_metadata(cls, number: int, rows: pa.Table) -> "ShardTask":
        return cls(number, rows.num_rows, pack_rows(rows), listed=False)


@dataclass(frozen=True)
class ShardResult:
    """What a worker made of a task."""

    number: int
    marker: Marker
    written: bool
    """False if the shard's files were left as they were."""
    damaged: bool = False
    """It was left alone because some of its samples fail their check."""
    recovered: int = 0
    """Rows that were failures and now are samples."""
    lost: tuple[tuple[str, str], ...] = ()
    """The key of each sample that could not be had again, with the reason."""
    short: int = 0
    """Samples that were lost together with the record of which rows they were."""
    altered: tuple[str, ...] = ()
    """The keys of samples that were fetched again and came back different."""
    withheld: int = 0
    """Rows that were not asked for again, since only the list has their URL's password or signature."""


def another_list(folder: Folder, stem: str) -> MismatchError:
    return MismatchError(
        f"{folder.name} was made from another list: the rows of shard {stem} differ. Use the first list, another "
        "--output_folder, or --incremental_mode overwrite."
    )
