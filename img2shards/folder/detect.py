"""Work out the layout of a folder of shards that has no job.json, such as one that img2dataset wrote."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from img2shards.errors import DamageError
from img2shards.folder.folder import Folder
from img2shards.folder.names import DALI_SUFFIX, MARKER_SUFFIX, split_name
from img2shards.folder.shard.marker import read_marker
from img2shards.formats.parquet import open_file, read_metadata
from img2shards.formats.plain import plain_rows
from img2shards.formats.protocol import all_formats, get_format
from img2shards.formats.samples import IMAGE_EXTENSIONS, ignore_damage
from img2shards.records import URL
from img2shards.storage.interface import Listing

_SHARDS_TO_TRY = 20
_ROWS_TO_READ = 200


@dataclass(frozen=True)
class DetectedLayout:
    """What the first shards of a folder show of the settings that made it."""

    settings: dict[str, Any]
    """Those that the folder shows for certain."""
    row_digits: int | None
    largest_count: int
    """The most rows that one of the first markers counts."""
    records: list[dict[str, Any]]
    """The metadata of some rows."""


def _shard_files(listing: Listing) -> dict[str, set[str]]:
    """Suffixes by stem, for names with the commonest number of digits. A lone `2024.tar` or `1/` is no shard."""
    found: dict[str, set[str]] = {}
    for name, size in listing.items():
        if (parts := split_name(name)) and (size is None) == (parts[1] == ""):
            found.setdefault(parts[0], set()).add(parts[1])
    likely = [stem for stem, suffixes in found.items() if MARKER_SUFFIX in suffixes or len(suffixes) > 1]
    likely = likely or [stem for stem, suffixes in found.items() if stem.startswith("0") and suffixes != {""}]
    if not likely:
        return {}
    digits = len(min(likely, key=int))
    return {stem: found[stem] for stem in sorted(found, key=int) if f"{int(stem):0{digits}d}" == stem}


def _format_name(shards: dict[str, set[str]]) -> str:
    counts = Counter(suffix for suffixes in shards.values() for suffix in suffixes)
    beside_parquet = [
        entry for entry in all_formats() if entry.suffix not in (None, ".parquet") and counts[entry.suffix or ""]
    ]
    if beside_parquet:
        return max(beside_parquet, key=lambda entry: counts[entry.suffix or ""]).name
    return "parquet" if counts[".parquet"] else "dummy"


def _samples(folder: Folder, format_name: str, stem: str) -> Iterator[tuple[str | None, dict[str, Any]]]:
    with suppress(FileNotFoundError):
        for stored in get_format(format_name).read(folder.storage, stem, ignore_damage):
            if stored.extension and (fields := stored.fields()):
                yield stored.extension, fields


def _is_unrelated(folder: Folder, name: str) -> bool:
    stem, _, extension = name.partition(".")
    if extension == "parquet":
        # A torn one is taken for an unfinished shard's.
        with suppress(DamageError, FileNotFoundError), open_file(folder.storage, stem) as file:
            return not {"key", "status"} <= set(file.schema_arrow.names)
        return False
    format_name = next(entry.name for entry in all_formats() if entry.suffix == f".{extension}")
    _, fields = next(_samples(folder, format_name, stem), (None, {}))
    return not (URL in fields and str(fields.get("key")).startswith(stem))


def unrelated_files(folder: Folder, listing: Listing) -> Listing:
    """Files with a shard's name, with no marker or metadata beside them, that hold something else."""
    lone = (stem + min(suffixes) for stem, suffixes in _shard_files(listing).items() if len(suffixes) == 1)
    data = (name for name in lone if not name.endswith((MARKER_SUFFIX, DALI_SUFFIX)) and listing[name])
    return {name: listing[name] for name in data if _is_unrelated(folder, name)}


def detect_layout(folder: Folder, listing: Listing) -> DetectedLayout | None:
    """None if the folder holds no shards."""
    unrelated = unrelated_files(folder, listing)
    shards = _shard_files({name: size for name, size in listing.items() if name not in unrelated})
    first = next(iter(shards), None)
    if first is None:
        return None
    format_name = _format_name(shards)
    settings: dict[str, Any] = {"output_format": format_name, "oom_shard_count": len(first)}
    stems = list(itertools.islice(shards, _SHARDS_TO_TRY))
    records: list[dict[str, Any]] = []
    row_digits = None
    for stem in stems:
        with suppress(DamageError, FileNotFoundError):
            records = records or list(plain_rows(read_metadata(folder.storage, stem).slice(0, _ROWS_TO_READ)))
        extension, fields = next(_samples(folder, format_name, stem), (None, {}))
        if fields and not any(record.get("status") == "success" for record in records):
            records = [fields]
        if row_digits is None and records and str(records[0].get("key")).startswith(stem):
            row_digits = len(records[0]["key"]) - len(stem)
        if extension in IMAGE_EXTENSIONS:
            settings["encode_format"] = extension
            break
    counts = [marker.count for stem in stems if (marker := read_marker(folder, stem))]
    return DetectedLayout(settings, row_digits, max(counts, default=0), records)
