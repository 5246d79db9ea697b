"""Options of the commands that work on a finished folder."""

from dataclasses import dataclass

from img2shards.options.declare import Group, option
from img2shards.options.parsers import BOOLEAN, PATH, integer

SEED = integer(0, 2**53 - 1)


@dataclass(frozen=True)
class StatusOptions(Group):
    title = "The status"

    json: bool = option(False, BOOLEAN, "Print the status as one JSON object.")


@dataclass(frozen=True)
class ReportOptions(Group):
    title = "The report"

    output: str | None = option(None, PATH, "Where the page goes. report.html in the folder by default.")
    samples: int = option(48, integer(0, 2000), "How many samples the contact sheet shows.")
    seed: int = option(0, SEED, "Another seed shows other samples.")
    max_rows: int = option(
        2_000_000, integer(1), "In a larger folder, hosts, sizes and repeats come from random shards with so many rows."
    )


@dataclass(frozen=True)
class IndexOptions(Group):
    title = "The indexes"

    dali: bool = option(False, BOOLEAN, "Also write an .idx file beside each tar, for NVIDIA DALI.")
