"""The samples that a --keep or --drop file names: a table, or keys, URLs and hashes, one a line."""

import itertools
import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from img2shards.curate.selection.files import (
    UID,
    Matches,
    comparable,
    file_errors,
    find_matches,
    identifying_columns,
    meaning,
    namesakes,
    no_match,
    open_files,
    pair_columns,
    store_earlier_copies,
)
from img2shards.curate.selection.samples import Mask, SampleTable, spelled
from img2shards.errors import OptionError
from img2shards.lists import BATCH_ROWS, fold
from img2shards.lists.files.source import ByteSource
from img2shards.lists.side_tables import TableFile, read_lines
from img2shards.options.reshard import ReshardOptions
from img2shards.records import EXPECTED_HASH, HASH_BY_SIZE, HASH_NAMES, URL, stored_url

_HASH_LINE = re.compile(r"([0-9a-fA-F]{128}|[0-9a-fA-F]{64}|[0-9a-fA-F]{32})(?:[,;]*|\s.*)")
"""What follows may be a spreadsheet's empty cells, a comment, or the file name that sha256sum prints."""
_KEY_LINE = re.compile(r"([0-9]+)(?:\.0)?(?:[,;\s]*|\s+#.*)")
_URL_LINE = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*://[^\t]+?)(?:\s+#.*)?")
_PATH_LINE = re.compile(r"(?!.*://)([^\s,;]*/[^\t,;]*|[^\t,;]+\.[a-zA-Z]{3,4})")
_MEMBER_NAME = re.compile(r"([0-9]+)\.[a-z]+")
_HEADERS = {"key", "keys", URL, "urls", "hash", "hashes", EXPECTED_HASH, *HASH_NAMES}
"""Alone on the first line, these only say that entries follow, which may still be of any mix."""


def _other_readings(url: str) -> list[str]:
    """What the line names if it is no URL after all, but has further columns or is a tar member's name."""
    member = _MEMBER_NAME.fullmatch(url)
    return [member[1]] if member else [url[: mark.start()] for mark in re.finditer("[,; ]", url)]


def _batched(entries: Iterable[tuple[str, bool]]) -> Iterator[pa.Table]:
    remaining = iter(entries)
    while batch := list(itertools.islice(remaining, BATCH_ROWS)):
        yield pa.table(list(zip(*batch, strict=True)), ["value", "guess"])


class Listed:
    """Making one reads the file, so that its faults show before any sample is read."""

    def __init__(self, table: SampleTable, flag: str, options: ReshardOptions, taker: str) -> None:
        """`taker` is the flag or the command that messages name."""
        self._table, self._flag, self._taker, self._entries = table, flag, taker, f"{flag}_entries"
        self._on, self._on_is_shared = options.on, bool(options.join or (options.keep and options.drop))
        self._names: dict[str, None] = {}
        self._hash_names: set[str] = set()
        with file_errors(taker):
            files = open_files(table, getattr(options, flag), (options.on or UID).partition("=")[0], self._is_header)
            tables = itertools.chain.from_iterable(map(self._read, files))
            distinct = "SELECT value, bool_and(guess) AS guess FROM rows WHERE value != '' GROUP BY value"
            table.store(self._entries, {"value": pa.string(), "guess": pa.bool_()}, tables, distinct)

    def _is_header(self, cells: list[str]) -> bool:
        known = {*map(fold, self._table.schema.names), *HASH_NAMES, UID, fold((self._on or UID).partition("=")[0])}
        return not (len(cells) == 1 and cells[0].lower() in _HEADERS) and not known.isdisjoint(map(fold, cells))

    def _read(self, file: TableFile | ByteSource) -> Iterator[pa.Table]:
        """Where several files are given, --on is for those that have its column."""
        theirs, _, ours = (self._on or "").partition("=")
        if isinstance(file, TableFile):
            applies = not self._on_is_shared or spelled(theirs, file.schema.names)
            column, names = pair_columns(self._table, file, self._taker, self._on if applies else None)
            cells = (rows[column] for rows in file.read([column]))
        elif self._on and not self._on_is_shared:
            names = namesakes(self._table, fold(ours or theirs)) or [self._table.column(ours or theirs, "on")]
            cells = (rows["value"] for rows in _batched((value, False) for _, value in read_lines(file, _HEADERS)))
        else:
            self._names |= dict.fromkeys(identifying_columns(self._table.schema))
            return _batched(self._mixed_lines(file))
        self._names |= dict.fromkeys(names)
        return (
            pa.table([comparable(each, names[0]), pa.repeat(False, len(each))], ["value", "guess"]) for each in cells
        )

    def _mixed_lines(self, file: ByteSource) -> Iterator[tuple[str, bool]]:
        """Each entry, and whether it is only a guess at what a line may have meant."""
        for number, line in read_lines(file, _HEADERS):
            if match := _HASH_LINE.fullmatch(line):
                self._hash_names.add(HASH_BY_SIZE[len(match[1]) // 2])
                yield match[1].lower(), False
            elif match := _KEY_LINE.fullmatch(line) or _URL_LINE.fullmatch(line) or _PATH_LINE.fullmatch(line):
                yield (entry := stored_url(match[1].rstrip(",;"))), False
                yield from ((reading, True) for reading in _other_readings(entry))
            else:
                raise OptionError(
                    f"Line {number} of {file.label} is not a key, a URL, or an md5, sha256 or sha512 hash in hex: "
                    f"{line[:80]!r}. {self._taker} takes one of those a line, and no other columns. For a table, "
                    "start the file with the names of its columns. For values of another column, use --on."
                )

    def entries(self) -> list[str]:
        return [
            value
            for (value,) in self._table.database.sql(f"SELECT value FROM {self._entries} WHERE NOT guess").fetchall()
        ]

    def require_hashes(self) -> None:
        """Otherwise a takedown would remove less than it names, and look done."""
        recorded = [name for name in HASH_NAMES if namesakes(self._table, name)]
        # A uid looks like an md5 hash.
        possible = {*recorded, *("md5" for name in self._names if meaning(name) == UID)}
        if absent := sorted(self._hash_names - possible):
            kinds = " and ".join(recorded)
            raise OptionError(
                f"The {self._taker} file has {absent[0]} hashes, but {self._table.sources.name} records "
                f"{kinds or 'no hash'}. Name those samples by {kinds + ', ' if kinds else ''}key or URL."
            )

    def find(self, *, must_match: bool = True) -> tuple[Mask, Matches]:
        """To --drop a URL or a hash that an earlier reshard left out as a copy names the sample kept in its place."""
        table, flag, entries, names = self._table, self._flag, self._entries, list(self._names)
        find_matches(table, entries, names)
        if flag == "drop":
            store_earlier_copies(table)
            table.database.sql(
                "INSERT INTO matches FROM (SELECT number, unnest([url, hash]) AS value FROM earlier_copies) "
                f"SEMI JOIN {entries} USING (value)"
            )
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
                f"A line of the {self._taker} file seems to mean {missed!r}, but has more after it. Without a header, "
                f"{self._taker} takes one key, URL or hash a line, with no other columns and no file extension."
            )
        if must_match and unmatched and not matched:
            raise no_match(table, self._taker, sure, names)
        return table.mask_of(f"SELECT number FROM {named}"), Matches(matched, unmatched)
