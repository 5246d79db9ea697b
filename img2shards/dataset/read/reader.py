"""A folder of shards as a sequence of samples."""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import pyarrow as pa

from img2shards.dataset.read.keys import KeyIndex
from img2shards.dataset.read.lookup import SampleLookup
from img2shards.dataset.read.manifest import Manifest, open_manifest
from img2shards.dataset.read.presentation import Presentation, Transform
from img2shards.options.job import StorageOptions


def open_for_reading(
    folder: str | os.PathLike[str], allow_partial: bool, storage_options: Mapping[str, Any] | None
) -> Manifest:
    options = StorageOptions(storage_options=storage_options)  # type: ignore[arg-type]
    remedy = None if allow_partial else "pass allow_partial=True to read the finished shards"
    return open_manifest(folder, options, remedy=remedy)


class Dataset:
    """What `open_dataset` gives. It holds no open file, and may be forked, pickled and shared between threads."""

    def __init__(self, presentation: Presentation) -> None:
        self._present, self._manifest = presentation, presentation.manifest
        # By process, since a fork may catch a lookup's lock held.
        self._lookups: dict[int, SampleLookup] = {}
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
        number = self._keys.number(index) if isinstance(index, str) else operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no sample {number:,}: {self._manifest.folder.name} has {len(self):,}.")
        if (process := os.getpid()) not in self._lookups:
            self._lookups[process] = SampleLookup(self._present)
        return self._present(self._lookups[process].sample(number % len(self)))

    def __iter__(self) -> Iterator[Any]:
        for shard in self._manifest.shards:
            if self._manifest.count(shard):
                yield from map(self._present, self._present.records(shard, self._present.rows(shard)))

    def metadata(self, columns: Sequence[str] | None = None) -> pa.Table:
        """An Arrow table whose row i describes `dataset[i]`: these columns, or all, with those of `annotate`."""
        from img2shards.dataset.query.samples import metadata_table

        return metadata_table(self._manifest, columns)

    def __repr__(self) -> str:
        return f"<Dataset {self._manifest.folder.name}: {len(self):,} samples>"


def open_dataset(
    folder: str | os.PathLike[str],
    *,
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
        decode: Give "image" as a Pillow image in RGB.
        metadata: Add "metadata", a dict of the sample's URL, sizes, hash and other columns. A list of names picks some.
        transform: Called with each sample; its result is given instead.
        allow_partial: Read the finished shards of a folder that lacks some, which is otherwise an error.
        storage_options: Passed to fsspec.
    """
    return Dataset(Presentation(open_for_reading(folder, allow_partial, storage_options), decode, metadata, transform))
