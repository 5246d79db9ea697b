"""A folder's record of the pictures that were taken down, which no later run may store there again."""

import json
import operator
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

import pyarrow as pa

from img2shards.errors import DamageError
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job
from img2shards.folder.names import PRIVATE
from img2shards.folder.packing import read_private
from img2shards.records import HASH_NAMES, LABEL, SERVED_URL, URL, Sample, stored_url

if TYPE_CHECKING:
    from img2shards.images.likeness import Shown

TAKEDOWNS = f"{PRIVATE}/takedowns.json"
UNFINISHED = f"{PRIVATE}/takedown.unfinished"
"""It is there from before a takedown is recorded until every shard agrees with the record."""
TAKEN_DOWN = "taken_down"
"""The reason of such a row."""
MESSAGE = "the picture was taken down"
NAMING_COLUMNS = (URL, SERVED_URL, *HASH_NAMES)


@dataclass(frozen=True)
class Takedowns:
    """The URLs that gave those pictures, as the metadata spells them, and the hashes of their bytes, in hex."""

    urls: frozenset[str] = frozenset()
    hashes: frozenset[str] = frozenset()
    signatures: frozenset[str] = frozenset()
    """They tell a copy that has other bytes. See `images/signature.py`."""

    def __bool__(self) -> bool:
        return bool(self.urls or self.hashes)

    def __or__(self, other: "Takedowns") -> "Takedowns":
        return Takedowns(self.urls | other.urls, self.hashes | other.hashes, self.signatures | other.signatures)

    def has_url(self, url: str | None) -> bool:
        return bool(self.urls and url and stored_url(url.strip()) in self.urls)

    def has_picture(self, sample: Sample, job: Job) -> bool:
        if sample.hash in self.hashes or not self.signatures:
            return sample.hash in self.hashes
        from img2shards.images.signature import has_signature

        return bool((shown := show(sample, job)) and has_signature(self.signatures, shown))

    def among(self, rows: pa.Table) -> list[bool]:
        """For each row of some metadata, whether its URL or its hash is recorded, or it has failed for that reason."""
        found = [False] * rows.num_rows
        if self and "reason" in rows.column_names:
            found = [reason == TAKEN_DOWN for reason in rows["reason"].to_pylist()]
        for name in set(NAMING_COLUMNS).intersection(rows.column_names) if self else ():
            is_recorded = self.hashes.__contains__ if name in HASH_NAMES else self.has_url
            found = [before or is_recorded(cell) for before, cell in zip(found, rows[name].to_pylist(), strict=True)]
        return found


def show(sample: Sample, job: Job) -> "Shown | None":
    from img2shards.images.likeness import Framing

    picture, padded = sample.picture, job.setting("resize_mode") != "center_crop"
    width, height = picture.original_width or 0, picture.original_height or 0
    return Framing(width, height, padded, job.setting("apply_exif_orientation")).show(picture.data)


def read_takedowns(*folders: Folder) -> Takedowns:
    return reduce(operator.or_, map(_read, folders), Takedowns())


def _read(folder: Folder) -> Takedowns:
    try:
        document = json.loads(read_private(folder, TAKEDOWNS) or b"{}")
        return Takedowns(**{kind: frozenset(values) for kind, values in document.items()})
    except (ValueError, AttributeError, TypeError) as error:
        raise DamageError(
            f"{folder.name}/{TAKEDOWNS} is damaged. Restore it, or delete it and run each takedown again."
        ) from error


def add_takedowns(folder: Folder, more: Takedowns) -> None:
    """The caller holds a run's lock."""
    if more and (after := (before := read_takedowns(folder)) | more) != before:
        folder.write(TAKEDOWNS, json.dumps(vars(after), indent=2, default=sorted).encode())


def blanked(metadata: pa.Table, gone: list[bool]) -> pa.Table:
    """A shard's metadata, in which the rows that are gone have failed and keep only their key, URL and label."""
    failure = {"status": "failed_to_download", "error_message": MESSAGE, "reason": TAKEN_DOWN}
    others = pa.array([None if is_gone else row for row, is_gone in enumerate(gone)], pa.int64())

    def column(name: str) -> pa.Array | pa.ChunkedArray:
        cells = metadata[name]
        if name not in (URL, *failure):
            return cells if name in ("key", LABEL) else cells.take(others)
        pairs = zip(cells.to_pylist(), gone, strict=True)
        # A data: URL is the picture itself.
        return pa.array(
            [failure.get(name, old and stored_url(old)) if is_gone else old for old, is_gone in pairs], cells.type
        )

    schema = pa.schema([field.with_nullable(True) for field in metadata.schema])
    return pa.table(list(map(column, schema.names)), schema=schema)
