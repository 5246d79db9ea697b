"""A folder of shards as a sequence of samples."""

import copy
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, SupportsIndex

from img2shards.dataset.read.checked import read_samples
from img2shards.dataset.read.entries import entries_of, sample_rows
from img2shards.dataset.read.lookup import SampleLookup
from img2shards.dataset.read.manifest import Manifest, open_manifest
from img2shards.errors import DamageError
from img2shards.formats.parquet import LOCATION_COLUMNS
from img2shards.formats.samples import StoredSample
from img2shards.options.job import StorageOptions
from img2shards.records import CAPTION

Transform = Callable[[dict[str, Any]], Any]


def caption_of(stored: StoredSample) -> str:
    if "txt" in stored.members:
        return stored.members["txt"].decode(errors="replace")
    return str((stored.columns or {}).get(CAPTION) or "")


@dataclass(frozen=True)
class Presentation:
    """Turns a stored sample into what the user asked for."""

    manifest: Manifest
    decode: bool
    metadata: bool
    transform: Transform | None

    def __call__(self, stored: StoredSample) -> Any:
        sample: dict[str, Any] = {"key": stored.key, "image": stored.image, "caption": caption_of(stored)}
        if self.decode:
            sample["image"] = self._decoded(stored)
        if self.metadata:
            # Columns may be cached, and the user is free to change what they get.
            fields = stored.fields() if stored.columns is None else copy.deepcopy(stored.columns)
            sample["metadata"] = {name: value for name, value in (fields or {}).items() if name not in LOCATION_COLUMNS}
        return sample if self.transform is None else self.transform(sample)

    def _decoded(self, stored: StoredSample) -> Any:
        from img2shards.images.previews import open_rgb

        try:
            return open_rgb(stored.image or b"", upright=self.manifest.job.setting("apply_exif_orientation"))
        except DamageError as error:
            raise DamageError(f"Sample {stored.key} of {self.manifest.folder.name}: {error}") from error


def open_for_reading(
    folder: str | os.PathLike[str], allow_partial: bool, storage_options: Mapping[str, Any] | None
) -> Manifest:
    options = StorageOptions(storage_options=storage_options)  # type: ignore[arg-type]
    remedy = None if allow_partial else "pass allow_partial=True to read the finished shards"
    return open_manifest(folder, options, remedy=remedy)


def read_span(manifest: Manifest, shard: int, start: int, stop: int) -> Iterator[StoredSample]:
    """A run of one shard's samples."""
    return read_samples(manifest, shard, entries_of(sample_rows(manifest, shard).slice(start, stop - start)))


class Dataset:
    """What `open_dataset` gives. It holds no open file, and may be forked, pickled and shared between threads."""

    def __init__(self, presentation: Presentation) -> None:
        self._present, self._manifest = presentation, presentation.manifest
        # By process, since a fork may catch a lookup's lock held.
        self._lookups: dict[int, SampleLookup] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._present,)

    def __len__(self) -> int:
        return self._manifest.total

    def __getitem__(self, index: SupportsIndex) -> Any:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no sample {number:,}: {self._manifest.folder.name} has {len(self):,}.")
        if (process := os.getpid()) not in self._lookups:
            self._lookups[process] = SampleLookup(self._manifest)
        return self._present(self._lookups[process].sample(number % len(self)))

    def __iter__(self) -> Iterator[Any]:
        for shard in self._manifest.shards:
            if count := self._manifest.count(shard):
                for stored in read_span(self._manifest, shard, 0, count):
                    yield self._present(stored)

    def __repr__(self) -> str:
        return f"<Dataset {self._manifest.folder.name}: {len(self):,} samples>"


def open_dataset(
    folder: str | os.PathLike[str],
    *,
    decode: bool = False,
    metadata: bool = False,
    transform: Transform | None = None,
    allow_partial: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open a folder of shards, at a path or an fsspec URL, for `len()`, `dataset[i]` and iteration.

    A sample is a dict of "key", "image" (the stored bytes) and "caption" ("" where there is none). Each is checked
    as it is read. A bad read is tried again, and then raises an error that names the shard and the key.

    Args:
        decode: Give "image" as a Pillow image in RGB.
        metadata: Add "metadata", a dict of the sample's URL, sizes, hash and saved columns.
        transform: Called with each sample; its result is given instead.
        allow_partial: Read the finished shards of a folder that lacks some, which is otherwise an error.
        storage_options: Passed to fsspec.
    """
    return Dataset(Presentation(open_for_reading(folder, allow_partial, storage_options), decode, metadata, transform))
