"""What the tables of a shard record of its samples, and reading those samples, each checked against its record."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import from_sidecar, without_views
from img2shards.errors import DamageError, StorageError
from img2shards.folder.shard.soundness import sample_fault
from img2shards.folder.sidecars import MATCHED_BY
from img2shards.formats.parquet import LOCATION_COLUMNS, read_metadata
from img2shards.formats.samples import Entry, StoredSample, checksum
from img2shards.records import CAPTION, HASH_NAMES
from img2shards.storage.interface import Storage

ROW = "_img2shards_row"
ENTRY_COLUMNS = ("key", ROW, *LOCATION_COLUMNS)
_BATCH = 1024


def _successes(manifest: Manifest, shard: int, columns: Sequence[str] | None, storage: Storage) -> pa.Table:
    wanted = None if columns is None else list(dict.fromkeys(("key", "status", *LOCATION_COLUMNS, *columns)))
    table = read_metadata(storage, manifest.stem(shard), wanted)
    if not {"key", "status"} <= set(table.column_names):
        raise DamageError("it has no key or no status column")
    if (plain := without_views(table.schema)) != table.schema:
        table = table.cast(plain)
    is_sample = pc.equal(table["status"], "success").combine_chunks()
    table = table.filter(is_sample).append_column(ROW, pc.indices_nonzero(is_sample))
    if table.num_rows != manifest.count(shard):
        raise DamageError(
            f"it lists {table.num_rows:,} samples, where the shard had {manifest.count(shard):,} when it was opened"
        )
    for name in LOCATION_COLUMNS:
        if name not in table.column_names:
            table = table.append_column(name, pa.nulls(table.num_rows, pa.int64()))
    return table


def sample_rows(
    manifest: Manifest, shard: int, columns: Sequence[str] | None = (), storage: Storage | None = None
) -> pa.Table:
    """A row per sample, in stored order: ENTRY_COLUMNS, and those of `columns` that the shard has (None for all).

    The columns of its current side-cars are among them, and replace any of the same name in its own file.
    """
    subject = f"{manifest.folder.name}/{manifest.stem(shard)}.parquet"
    rows = manifest.reread(
        shard, partial(_successes, manifest, shard, columns, storage or manifest.folder.storage), subject
    )

    def added_columns(file: pq.ParquetFile) -> pa.Table:
        names = [name for name in file.schema_arrow.names if name not in MATCHED_BY]
        table = file.read(["key", *(name for name in names if columns is None or name in columns)], use_threads=False)
        if not table["key"].equals(rows["key"].cast(pa.string())):
            raise DamageError("it does not describe its shard's samples")
        return table.drop_columns("key")

    for sidecar in manifest.sidecars.of(shard, manifest.stem(shard)) if columns != () else ():
        added = from_sidecar(manifest, sidecar, added_columns)
        for name in added.column_names:
            rows = (rows.drop_columns(name) if name in rows.column_names else rows).append_column(name, added[name])
    return rows


def entries_of(rows: pa.Table) -> Iterator[Entry]:
    for start in range(0, rows.num_rows, _BATCH):
        yield from map(Entry, *(rows[name].slice(start, _BATCH).to_pylist() for name in ENTRY_COLUMNS))


def computed_hashes(names: Sequence[str]) -> list[str]:
    """The columns of hashes of the downloaded bytes, several in a merged folder. Those before "key" are a list's."""
    return [name for name in itertools.dropwhile("key".__ne__, names) if name in HASH_NAMES]


def computed_hash(names: Sequence[str]) -> str | None:
    return next(iter(computed_hashes(names)), None)


def _checked(stored: StoredSample | None, entry: Entry) -> StoredSample:
    if stored is None or stored.key != entry.key:
        raise DamageError("it is missing or cut short")
    if entry.crc == checksum(stored.members) and stored.image:  # Nearly every sample, so it takes the fewest calls.
        return stored
    if fault := sample_fault(stored, entry.crc):
        raise DamageError(fault)
    if entry.crc is None and stored.columns is None:
        # With no CRC, only the caption's copy in the JSON can show that the text is damaged.
        caption, text = (stored.fields() or {}).get(CAPTION), stored.members.get("txt", b"")
        if isinstance(caption, str) and text.decode(errors="replace").splitlines() != caption.splitlines():
            raise DamageError("its text is not its caption")
    return stored


def read_samples(
    manifest: Manifest, shard: int, wanted: Iterable[Entry], storage: Storage | None = None
) -> Generator[StoredSample, None, None]:
    """The entries must be in stored order. After a bad read it opens the file anew, and goes on where it was."""
    entries, stem, format = list(wanted), manifest.stem(shard), manifest.job.format
    name, extension = f"{manifest.folder.name}/{stem}{format.suffix}", manifest.job.setting("encode_format")
    done = 0

    def resume() -> Iterator[StoredSample]:
        left = entries[done:]
        samples = map(_checked, format.find(storage or manifest.folder.storage, stem, left, extension), left)
        return itertools.chain([next(samples)], samples)

    while done < len(entries):
        samples = manifest.reread(shard, resume, f"sample {entries[done].key} of {name}")
        with suppress(DamageError, StorageError, OSError):
            for stored in samples:
                done += 1
                yield stored


def images_of(samples: Iterable[StoredSample]) -> Iterator[bytes]:
    return (stored.image or b"" for stored in samples)
