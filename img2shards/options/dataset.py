"""Options of the commands that work on a finished folder."""

from dataclasses import dataclass

from img2shards.errors import OptionError
from img2shards.options.declare import Group, option
from img2shards.options.format_names import format_choice
from img2shards.options.parsers import BOOLEAN, PATH, integer

_SEED = integer(0, 2**53 - 1)


@dataclass(frozen=True)
class StatusOptions(Group):
    title = "The status"

    json: bool = option(False, BOOLEAN, "Print the status as one JSON object.")


@dataclass(frozen=True)
class ReportOptions(Group):
    title = "The report"

    output: str | None = option(None, PATH, "Where the page goes. report.html in the folder by default.")
    samples: int = option(48, integer(0, 2000), "How many samples the contact sheet shows.")
    seed: int = option(0, _SEED, "Another seed shows other samples.")
    max_rows: int = option(
        2_000_000, integer(1), "In a larger folder, hosts, sizes and repeats come from random shards with so many rows."
    )


@dataclass(frozen=True)
class ReshardOptions(Group):
    title = "The new shards"

    shard_count: int | None = option(None, integer(1), "How many shards. As many as the source has by default.")
    number_sample_per_shard: int | None = option(None, integer(1), "The most samples in a shard.")
    multiple_of: int = option(1, integer(1), "Round the shard count up to a multiple of this: loader workers x ranks.")
    drop_remainder: bool = option(False, BOOLEAN, "Leave out the last few samples, so that all shards are equal.")
    shuffle: bool = option(False, BOOLEAN, "Shuffle across the whole dataset.")
    seed: int = option(0, _SEED, "The same seed gives the same shuffle.")
    drop_duplicates: bool = option(False, BOOLEAN, "Keep only the first sample of each hash.")
    keep: str | None = option(
        None, PATH, "A file of keys, URLs or hashes, one a line. Only their samples are kept.", once=True
    )
    drop: str | None = option(
        None, PATH, "A file of keys, URLs or hashes, one a line. Their samples are left out.", once=True
    )
    output_format: str | None = option(None, format_choice(without="dummy"), "The source's format by default.")
    allow_partial: bool = option(False, BOOLEAN, "Take the finished shards of a source that lacks some.")

    def check(self) -> None:
        if self.shard_count and self.number_sample_per_shard:
            raise OptionError("--shard_count and --number_sample_per_shard each set the shards' size. Give only one.")
        if self.seed and not self.shuffle:
            raise OptionError("--seed does nothing without --shuffle. Add --shuffle, or leave the seed out.")


@dataclass(frozen=True)
class IndexOptions(Group):
    title = "The indexes"

    dali: bool = option(False, BOOLEAN, "Also write an .idx file beside each tar, for NVIDIA DALI.")
