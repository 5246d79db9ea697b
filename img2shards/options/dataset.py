"""Options of the commands that work on a finished folder."""

from dataclasses import dataclass

from img2shards.errors import OptionError
from img2shards.options.declare import Group, option
from img2shards.options.measures import distance_option
from img2shards.options.parsers import BOOLEAN, PATH, TEXT, Kind, integer

SEED = integer(0, 2**53 - 1)


@dataclass(frozen=True)
class StatusOptions(Group):
    title = "The status"

    json: bool = option(False, BOOLEAN, "Print the status as one JSON object.")


@dataclass(frozen=True)
class ReportOptions(Group):
    title = "The report"

    output: str | None = option(None, PATH, "Where the page goes. report.html in the folder by default.")
    where: str | None = option(
        None, Kind("SQL", TEXT.parse), "Show only the samples that meet this condition.", once=True
    )
    samples: int = option(48, integer(0, 2000), "How many samples the contact sheet shows.")
    seed: int = option(0, SEED, "Another seed shows other samples.")
    max_rows: int = option(
        2_000_000, integer(1), "In a larger folder, all but the totals comes from random shards with so many rows."
    )
    distance: int = distance_option()


@dataclass(frozen=True)
class QueryOptions(Group):
    title = "The result"

    output: str | None = option(None, PATH, "Write all rows to this .csv or .parquet file.")
    max_rows: int | None = option(None, integer(0), "The most rows to show. The command shows 100 by default.")
    allow_partial: bool = option(False, BOOLEAN, "Take the finished shards of a folder that lacks some.")

    def check(self) -> None:
        if self.output and not self.output.lower().endswith((".csv", ".parquet")):
            raise OptionError("--output must end in .csv or .parquet, which sets its format.")
        if self.output and self.max_rows is not None:
            raise OptionError("--output gets every row, so --max_rows does nothing. Put a LIMIT in the query.")


@dataclass(frozen=True)
class TakedownOptions(Group):
    title = "The takedown"

    on: str | None = option(
        None, Kind("COLUMN", TEXT.parse), "The column by which the file names samples, or THEIRS=OURS.", once=True
    )
    distance: int = distance_option()
    dry_run: bool = option(False, BOOLEAN, "Show the samples that would go, and change nothing.")


@dataclass(frozen=True)
class IndexOptions(Group):
    title = "The indexes"

    dali: bool = option(False, BOOLEAN, "Also write an .idx file beside each tar, for NVIDIA DALI.")
