"""Read the files of --keep, --drop and --join, and match their entries to samples. Both are spelled alike first."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from img2shards.curate.selection.samples import NUMBER, SampleTable, spelled
from img2shards.dataset.provenance import read_record
from img2shards.dataset.query.database import name_columns
from img2shards.dataset.read.manifest import Manifest
from img2shards.errors import ListError, OptionError
from img2shards.lists import BATCH_ROWS, fold, is_binary
from img2shards.lists.files.source import ByteSource
from img2shards.lists.side_tables import TableFile, files_at, read_table
from img2shards.records import EXPECTED_HASH, HASH_NAMES, SERVED_URL, URL, decode_hash, stored_url

UID = "uid"
_HASHES = (*HASH_NAMES, EXPECTED_HASH, UID)
_IDENTIFIERS = ("key", URL, SERVED_URL, *_HASHES)
_SAVED_UID = np.dtype("u8,u8")
"""How DataComp saves a uid: its first and its last 16 hex digits, as two numbers."""


@dataclass(frozen=True)
class Matches:
    """How many of a file's distinct entries name a sample, and how many name none."""

    matched: int
    unmatched: int


@contextmanager
def file_errors(taker: str) -> Iterator[None]:
    """Word the errors in reading a file for the flag or the command that takes it."""
    try:
        yield
    except ListError as error:
        # The other remedies are for --url_list, and name flags that reshard does not have.
        cause = re.sub(r"(?<=\.) (?!Did you mean)[A-Z].*", "", str(error))
        text = "" if taker == "--join" else ", a .npy file of ids, or text with one key, URL or hash a line"
        raise OptionError(f"{cause} {taker} takes a file: parquet, CSV with a header{text}.") from error


def open_files(
    table: SampleTable, location: str, array_name: str, is_header: Callable[[list[str]], bool] = bool
) -> Iterator[TableFile | ByteSource]:
    """Text without a header is left as it is. `array_name` names the one column of a NumPy array."""
    for source in files_at(location, table.sources.manifests[0].folder.options.storage_options):
        if source.start().startswith(np.lib.format.MAGIC_PREFIX):
            yield TableFile(source.label, pa.schema([(array_name, pa.string())]), partial(_read_array, source))
        else:
            yield read_table(source, is_header) or source


def _read_array(source: ByteSource, names: Sequence[str]) -> Iterator[pa.Table]:
    try:
        with source.open() as stream:
            array = np.lib.format.read_array(stream)
    except ValueError as error:
        raise ListError(f"{source.label} is a damaged .npy file, or holds Python objects.") from error
    if array.ndim != 1 or not (array.dtype == _SAVED_UID or array.dtype.kind in "USiu"):
        raise ListError(f"{source.label} holds {array.dtype} in the shape {array.shape}, and not one row of ids.")
    for start in range(0, len(array), BATCH_ROWS):
        values = array[start : start + BATCH_ROWS]
        if array.dtype == _SAVED_UID:
            values = np.frombuffer(values.astype(">u8,>u8").tobytes().hex().encode(), "S32")
        yield pa.table([pa.array(values).cast(pa.string())], names)


def meaning(name: str) -> str:
    """A list's column of hashes is saved as input_sha256 where sha256 is ours, and still holds those."""
    plain = fold(name).removeprefix("input_")
    return plain if plain in _HASHES else name


def identifying_columns(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if meaning(name) in _IDENTIFIERS]


def namesakes(table: SampleTable, name: str) -> list[str]:
    """A column, and any other that holds the same kind of hash."""
    verified = {(each.job.setting("verify_hash") or [None])[-1] for each in table.sources.manifests}
    alike = {name, *([EXPECTED_HASH] if name in verified else [])}
    return [each for each in table.schema.names if each in alike or meaning(each) == name]


def pair_columns(table: SampleTable, file: TableFile, flag: str, on: str | None) -> tuple[str, list[str]]:
    """The file's column that names samples, and the samples' columns that it is compared with."""
    names = file.schema.names
    if repeated := [name for name in names if names.count(name) > 1]:
        raise OptionError(f'{file.label} has several columns named "{repeated[0]}". Rename one.')
    if on is not None:
        theirs, _, ours = on.partition("=")
        if (found := spelled(theirs, names)) is None:
            raise OptionError(f'{file.label} has no column "{theirs}" for --on. {name_columns(file.schema)}')
        return found, namesakes(table, fold(ours or theirs)) or [table.column(ours or theirs, "on")]
    shared = [name for name in names if spelled(name, table.schema.names) or namesakes(table, fold(name))]
    likely = [name for name in shared if fold(name) in _IDENTIFIERS or fold(name).endswith("id") or len(names) == 1]
    if len(likely) != 1:
        raise OptionError(
            f"Say which column of {file.label} names samples for {flag}, with --on COLUMN or --on THEIRS=OURS. "
            f"It has: {', '.join(names)}. The samples have: {', '.join(table.schema.names)}."
        )
    return pair_columns(table, file, flag, likely[0])


def _hash_in_hex(cell: str | bytes | None) -> str | None:
    if isinstance(cell, bytes):
        cell = cell.decode() if len(cell) >= 32 and cell.isalnum() else cell.hex()
    return digest.hex() if cell and (digest := decode_hash(cell)) else cell


def comparable(cells: pa.ChunkedArray, name: str) -> pa.ChunkedArray | pa.Array:
    """Cells as text, to be compared with the samples' column of this name. A hash is in lower-case hex."""
    is_hash = meaning(name) in _HASHES
    try:
        if pa.types.is_floating(cells.type):  # Ids that have been through pandas, which also makes null NaN.
            cells = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.int64())
        if not (is_hash and is_binary(cells.type)):
            cells = pc.utf8_rtrim(pc.utf8_trim_whitespace(cells.cast(pa.string())), ",;")
    except pa.ArrowException as error:
        raise OptionError(
            f"Values of {cells.type} cannot name samples by {name}. Use text or whole numbers."
        ) from error
    if name in (URL, SERVED_URL):
        return pa.array([cell and stored_url(cell) for cell in cells.to_pylist()], pa.string())
    if name == "key":
        return pc.replace_substring_regex(cells, r"\.0$", "")
    if is_hash and (is_binary(cells.type) or not pc.all(pc.match_substring_regex(cells, "^[0-9a-f]*$")).as_py()):
        return pa.array(map(_hash_in_hex, cells.to_pylist()), pa.string())
    return cells


def find_matches(table: SampleTable, entries: str, names: Sequence[str]) -> None:
    """Make the table matches(number, value), of the samples that have an entry's `value` in one of these columns."""
    padded = f"SELECT list(DISTINCT length(value)) FROM {entries} WHERE regexp_full_match(value, '0[0-9]+')"
    widths = pa.array(("key" in names and table.value(padded)) or [], pa.int32())

    def cells() -> Iterator[pa.Table]:
        for _, rows in table.scan(names):
            yield from (pa.table([rows[NUMBER], comparable(rows[name], name)], ["number", "value"]) for name in names)
            if "key" in names:
                # A spreadsheet strips a key's leading zeros. An entry as wide as those that have theirs has lost none.
                bare = pc.replace_substring_regex(rows["key"], "^0+(.)", r"\1")
                plausible = pc.invert(pc.is_in(pc.utf8_length(bare), widths))
                yield pa.table([rows[NUMBER], bare], ["number", "value"]).filter(plausible)

    columns = {"number": pa.int64(), "value": pa.string()}
    table.store("matches", columns, cells(), f"FROM rows SEMI JOIN {entries} USING (value)")


def no_match(table: SampleTable, flag: str, entries: str, names: Sequence[str]) -> OptionError:
    """Shows a value from each side, from which the cause is usually plain."""
    _, rows = next(table.scan(names))
    examples = ", ".join(f"{name} {rows[name][0].as_py()!r:.80}" for name in names)
    first = table.value(f"SELECT min(value) FROM {entries}")
    return OptionError(
        f"Nothing in the {flag} file matches a sample of {table.sources.name}. It has {first!r:.80}, and the first "
        f"sample has {examples}. Check that the file is for this folder, or name another column with --on."
    )


def store_earlier_copies(table: SampleTable) -> None:
    """Make the SQL table earlier_copies: those that the sources' records name, with their keepers' numbers."""

    def copies(manifest: Manifest) -> Iterator[pa.Table]:
        for rows in read_record(manifest):
            yield rows.drop_columns("key").rename_columns({"kept_key": "key"}).filter(rows["kept_key"].is_valid())

    table.store_by_key("earlier_copies", pa.schema(dict.fromkeys(("key", URL, "hash", "rule"), pa.string())), copies)
