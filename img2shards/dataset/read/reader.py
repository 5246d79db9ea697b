"""A folder of shards as a sequence of samples, each of which can be found by its number or its key."""

import bisect
import operator
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, SupportsIndex

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from img2shards.dataset.read.entries import ROW, sample_rows
from img2shards.dataset.read.manifest import Manifest, locate, open_manifest
from img2shards.dataset.read.presentation import Presentation, Record, Transform
from img2shards.dataset.splits import split_folders
from img2shards.errors import DamageError, StorageError, UsageError
from img2shards.folder.folder import Folder
from img2shards.formats.builtin.parquet import GROUP_ROWS
from img2shards.formats.samples import ignore_damage
from img2shards.machine import ordered_map, reading_threads
from img2shards.options.job import StorageOptions
from img2shards.storage.retry import reread

_CACHED_SHARDS = 256
_MOST_BYTES = 180_000_000
"""Of the shards' tables that a process keeps. A sample takes about 45, and more with columns of metadata."""


class KeyIndex:
    """A download's key names its shard. After a reshard it does not, and all keys are read once and sorted."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._cached_keys = lru_cache(_CACHED_SHARDS)(self._keys)

    def _keys(self, shard: int) -> pa.Array:
        return sample_rows(self._manifest, shard)["key"].cast(pa.large_string()).combine_chunks()

    @cached_property
    def _all(self) -> tuple[pa.ChunkedArray, pa.Array]:
        threads = reading_threads(remote=not self._manifest.folder.root)
        keys = pa.chunked_array(list(ordered_map(self._keys, self._manifest.shards, threads)), pa.large_string())
        return keys, pc.sort_indices(keys)

    def number(self, key: str) -> int:
        """Of the first sample that has the key."""
        manifest = self._manifest
        if manifest.job.resharded is None and key.isdecimal():
            shard = bisect.bisect_left(manifest.numbers, int(key) // 10**manifest.job.naming.row_digits)
            if shard in manifest.shards and (place := self._cached_keys(shard).index(key).as_py()) >= 0:
                return int(manifest.starts[shard] + place)
        keys, order = self._all
        place = bisect.bisect_left(order, key, key=lambda number: keys[number.as_py()].as_py())
        if place == len(order) or keys[number := int(order[place].as_py())].as_py() != key:
            raise KeyError(f"{manifest.folder.name} has no sample with the key {key!r}.")
        return number


def _with_ranges(manifest: Manifest, shard: int, rows: pa.Table) -> pa.Table:
    """Learn the byte ranges that img2dataset does not record, so that only the first look-up scans the file."""
    ranges = {}
    with suppress(DamageError, StorageError, OSError):
        for stored in manifest.job.format.read(manifest.folder.storage, manifest.stem(shard), ignore_damage):
            if stored.image is not None and stored.fields() is not None:
                ranges[stored.key] = (stored.offset, stored.size)
    found = [ranges.get(key, (None, None)) for key in rows["key"].to_pylist()]
    for name, values in zip(("sample_offset", "sample_size"), zip(*found, strict=True), strict=False):
        rows = rows.drop_columns(name).append_column(name, pa.array(values, pa.int64()))
    return rows


class _Lookup:
    """Finds samples by their number. Threads may share it, but a forked process needs its own."""

    def __init__(self, present: Presentation) -> None:
        self._present, self._manifest = present, present.manifest
        tables: LRUCache[int, pa.Table] = LRUCache(_MOST_BYTES, lambda rows: min(rows.nbytes, _MOST_BYTES))
        self._rows = cached(tables, lock=threading.Lock())(self._read_rows)
        self._neighbours: dict[int, Record] = {}

    def sample(self, number: int) -> Record:
        if (record := self._neighbours.get(number)) is not None:
            return record
        shard, index = locate(self._manifest.starts, number)
        rows, count = self._rows(shard), 1
        if self._manifest.job.format.name == "parquet" and number - 1 in self._neighbours:
            # The rest of the row group is read anyway, and this caller is counting upwards.
            places = rows[ROW].slice(index, GROUP_ROWS).to_pylist()
            count = bisect.bisect_left(places, places[0] - places[0] % GROUP_ROWS + GROUP_ROWS)
        try:
            found = dict(enumerate(self._present.records(shard, rows.slice(index, count)), number))
        except DamageError:
            # A neighbour's damage is not this sample's, and a range that we learnt may come from a short read.
            found = dict(enumerate(self._present.records(shard, self._present.rows(shard).slice(index, 1)), number))
        self._neighbours = found
        return found[number]

    def _read_rows(self, shard: int) -> pa.Table:
        rows = self._present.rows(shard).combine_chunks()
        if self._manifest.job.format.has_ranges and rows["sample_offset"].null_count:
            return _with_ranges(self._manifest, shard, rows)
        return rows


def open_for_reading(
    folder: str | os.PathLike[str],
    allow_partial: bool,
    storage_options: Mapping[str, Any] | None,
    split: str | None = None,
) -> Manifest:
    options = StorageOptions(storage_options=storage_options)  # type: ignore[arg-type]
    remedy = None if allow_partial else "pass allow_partial=True to read the finished shards"
    whole = Folder(folder, options)
    try:
        if split is None:
            return open_manifest(whole, options, remedy=remedy)
    except UsageError:
        if None in split_folders(whole):
            raise
    splits = reread(lambda: split_folders(whole), whole.name)
    if None in splits:
        raise UsageError(
            f"{whole.name} has no splits as subfolders. Leave split= out, or make them with img2shards reshard "
            "--split, which keeps the sides of a column named split."
        )
    if split not in splits:
        raise UsageError(f"{whole.name} is a split set. Give split= one of: {', '.join(map(repr, splits))}.")
    return open_manifest(splits[split], options, remedy=remedy)


class Dataset:
    """What `open_dataset` gives. It holds no open file, and may be forked, pickled and shared between threads."""

    def __init__(self, presentation: Presentation) -> None:
        self._present, self._manifest = presentation, presentation.manifest
        # By process, since a fork may catch a lookup's lock held.
        self._lookups: dict[int, _Lookup] = {}
        self._keys = KeyIndex(self._manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._present,)

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes, which a sample's "label" is an index of. None in a folder with no labels."""
        return self._present.classes

    def __len__(self) -> int:
        return self._manifest.total

    def __getitem__(self, index: SupportsIndex | str) -> Any:
        """A sample by its place, or by its key."""
        lookup = self._lookups.get(os.getpid()) or self._lookups.setdefault(os.getpid(), _Lookup(self._present))
        number = self._keys.number(index) if isinstance(index, str) else operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no sample {number:,}: {self._manifest.folder.name} has {len(self):,}.")
        return self._present.shown(lookup.sample(number % len(self)))

    def __iter__(self) -> Iterator[Any]:
        for shard in self._manifest.shards:
            if self._manifest.count(shard):
                yield from map(self._present.shown, self._present.records(shard, self._present.rows(shard)))

    def metadata(self, columns: Sequence[str] | None = None) -> pa.Table:
        """An Arrow table whose row i describes `dataset[i]`: these columns, or all, with those of `annotate`."""
        from img2shards.dataset.query.samples import metadata_table

        return metadata_table(self._manifest, columns)

    def __repr__(self) -> str:
        return f"<Dataset {self._manifest.folder.name}: {len(self):,} samples>"


def open_dataset(
    folder: str | os.PathLike[str],
    *,
    split: str | None = None,
    decode: bool = False,
    metadata: bool | Sequence[str] = False,
    transform: Transform | None = None,
    allow_partial: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open a folder of shards, at a path or an fsspec URL, for `len()`, `dataset[i]` and iteration.

    A sample is a dict of "key", "image" (the stored bytes) and "caption" ("" where there is none). With
    `--label_col` it also has "label", an index of the dataset's `classes` or -1. Each sample is checked as it is read.
    A bad read is tried again, and then raises an error that names the shard and the key.

    Args:
        split: The split to read, such as "train", where the folder is a split set.
        decode: Give "image" as a Pillow image in RGB.
        metadata: Add "metadata", a dict of the sample's URL, sizes, hash and other columns. A list of names picks some.
        transform: Called with each sample; its result is given instead.
        allow_partial: Read the finished shards of a folder that lacks some, which is otherwise an error.
        storage_options: Passed to fsspec.
    """
    return Dataset(
        Presentation(open_for_reading(folder, allow_partial, storage_options, split), decode, metadata, transform)
    )
