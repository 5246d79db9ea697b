"""The samples that a --keep or --drop file names."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from img2shards.curate.selection import lines
from img2shards.curate.selection.matching import (
    UID,
    comparable,
    find_matches,
    identifying_columns,
    meaning,
    namesakes,
    no_match,
    pair_columns,
)
from img2shards.curate.selection.samples import Mask, SampleTable, spelled
from img2shards.curate.selection.tables import (
    TableFile,
    file_errors,
    files_at,
    first_line,
    open_file,
    read_csv,
)
from img2shards.errors import OptionError
from img2shards.lists.files.text import TextFile
from img2shards.lists.readers.reader import BATCH_ROWS, fold
from img2shards.options.reshard import ReshardOptions
from img2shards.records import HASH_NAMES


@dataclass(frozen=True)
class Matches:
    """How many of a file's distinct entries name a sample, and how many name none."""

    matched: int
    unmatched: int


def _batched(entries: Iterable[tuple[str, bool]]) -> Iterator[pa.Table]:
    remaining = iter(entries)
    while batch := list(itertools.islice(remaining, BATCH_ROWS)):
        yield pa.table(list(zip(*batch, strict=True)), ["value", "guess"])


class Listed:
    """Making one reads the file, so that its faults show before any sample is read."""

    def __init__(
        self, table: SampleTable, flag: str, options: ReshardOptions, storage_options: Mapping[str, Any] | None
    ) -> None:
        self._table, self._flag, self._entries = table, flag, f"{flag}_entries"
        self._on, self._on_is_shared = options.on, bool(options.join or (options.keep and options.drop))
        self._names: dict[str, None] = {}
        self._hash_names: set[str] = set()
        with file_errors(flag):
            sources = files_at(getattr(options, flag), storage_options)
            files = (open_file(source, (options.on or UID).partition("=")[0]) for source in sources)
            tables = itertools.chain.from_iterable(map(self._read, files))
            with table.view("file", {"value": pa.string(), "guess": pa.bool_()}, lambda: tables):
                table.database.sql(
                    f"CREATE TABLE {self._entries} AS SELECT value, bool_and(guess) AS guess FROM file "
                    "WHERE value != '' GROUP BY value"
                )
        self._require_hashes()

    def _read(self, file: TableFile | TextFile) -> Iterator[pa.Table]:
        """Where several files are given, --on is for those that have its column."""
        theirs, _, ours = (self._on or "").partition("=")
        if isinstance(file, TextFile) and self._has_header(file, theirs):
            file = read_csv(file)
        if isinstance(file, TableFile):
            applies = not self._on_is_shared or spelled(theirs, file.schema.names)
            column, names = pair_columns(self._table, file, self._flag, self._on if applies else None)
            cells = (rows[column] for rows in file.read([column]))
        elif self._on and not self._on_is_shared:
            names = namesakes(self._table, fold(ours or theirs)) or [self._table.column(ours or theirs, "on")]
            cells = (rows["value"] for rows in _batched((value, False) for _, value in lines.values(file)))
        else:
            self._names |= dict.fromkeys(identifying_columns(self._table.schema))
            return _batched(lines.entries(file, self._flag, self._hash_names))
        self._names |= dict.fromkeys(names)
        return (
            pa.table([comparable(each, names[0]), pa.repeat(False, len(each))], ["value", "guess"]) for each in cells
        )

    def _has_header(self, text: TextFile, on: str) -> bool:
        known = {*map(fold, self._table.schema.names), *HASH_NAMES, UID, fold(on)}
        return not lines.is_header(first_line(text)[1]) and not known.isdisjoint(map(fold, read_csv(text).schema.names))

    def _require_hashes(self) -> None:
        """Otherwise a takedown would remove less than it names, and look done."""
        recorded = [name for name in HASH_NAMES if namesakes(self._table, name)]
        # A uid looks like an md5 hash.
        possible = {*recorded, *("md5" for name in self._names if meaning(name) == UID)}
        if absent := sorted(self._hash_names - possible):
            kinds = " and ".join(recorded)
            raise OptionError(
                f"The --{self._flag} file has {absent[0]} hashes, but {self._table.sources.name} records "
                f"{kinds or 'no hash'}. Name those samples by {kinds + ', ' if kinds else ''}key or URL."
            )

    def find(self) -> tuple[Mask, Matches]:
        table, flag, entries, names = self._table, self._flag, self._entries, list(self._names)
        find_matches(table, entries, names)
        sure = f"(FROM {entries} WHERE NOT guess)"
        named = f"matches SEMI JOIN {sure} USING (value)"
        matched = table.value(f"SELECT count(DISTINCT value) FROM {named}")
        unmatched = table.value(f"SELECT count(*) FROM {sure}") - matched
        # A URL may hold commas, so a second column shows only now.
        missed = table.value(
            f"SELECT value FROM matches ANTI JOIN (FROM {named}) USING (number) ORDER BY number LIMIT 1"
        )
        if missed and unmatched:
            raise OptionError(
                f"A line of the --{flag} file seems to mean {missed!r}, but has more after it. Without a header, "
                f"--{flag} takes one key, URL or hash a line, with no other columns and no file extension."
            )
        if unmatched and not matched:
            raise no_match(table, flag, sure, names)
        mask = table.mask_of(f"SELECT number FROM {named}")
        table.database.sql(f"DROP TABLE {entries}; DROP TABLE matches")
        return mask, Matches(matched, unmatched)
