"""What every output format can do, a base class for those with one file of samples, and how a format is found."""

import importlib
import io
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import BinaryIO, Protocol, cast

import pyarrow as pa

from img2shards.errors import DamageError, UsageError
from img2shards.formats import parquet
from img2shards.formats.plain import plain_rows
from img2shards.formats.samples import Destination, Entry, Location, NewSample, OnDamage, StoredSample, ignore_damage
from img2shards.options.format_names import BUILT_IN, installed_formats
from img2shards.records import CLASS_INDEX, IS_CLASS
from img2shards.storage.interface import Storage

Found = Generator[StoredSample | None, None, None]
"""For each entry, the sample that lies there, not yet checked, or None."""

# Below this many samples a large read-ahead would mostly be thrown away.
_SEQUENTIAL_FROM = 64


class Format(Protocol):
    """A way to store a shard. The same samples must always give the same bytes."""

    name: str
    suffix: str | None
    """Of the file that holds the images: "" for a folder, None where nothing is stored."""
    has_ranges: bool = False
    """Each sample is one range of bytes in that file, and can be read from those bytes alone."""

    def require(self) -> None:
        """Raise UsageError if a package that the format needs is missing."""
        return

    def file_names(self, stem: str) -> list[str]:
        """Name a shard's files, in the order they are committed."""
        return [] if self.suffix is None else list(dict.fromkeys((stem + self.suffix, f"{stem}.parquet")))

    @abstractmethod
    def write(self, metadata: pa.Table, images: Iterable[bytes | None], extension: str, to: Destination) -> None:
        """Write a shard from a row of metadata and an image (None for a failure) per input row."""

    @abstractmethod
    def read(self, storage: Storage, stem: str, on_damage: OnDamage) -> Iterator[StoredSample]:
        """Give a shard's samples in stored order. Report damage, and go on with whatever is still sound."""

    def find(self, storage: Storage, stem: str, entries: Sequence[Entry], extension: str) -> Found:
        """Give some of a shard's samples. The entries are in stored order."""
        samples = self.read(storage, stem, ignore_damage)
        for entry in entries:
            yield next((stored for stored in samples if stored.key == entry.key), None)


def write_with_metadata(
    write_samples: Callable[[Iterable[NewSample]], Iterable[Location]],
    metadata: pa.Table,
    images: Iterable[bytes | None],
    extension: str,
    to: Destination,
    *,
    has_ranges: bool,
) -> None:
    """Write the samples, and then the parquet file that records where they are."""
    is_sample = []
    has_classes = any(IS_CLASS in (field.metadata or ()) for field in metadata.schema if field.name == CLASS_INDEX)

    def samples() -> Iterator[NewSample]:
        for fields, image in zip(plain_rows(metadata), images, strict=True):
            is_sample.append(image is not None)
            if image is not None:
                yield NewSample(fields["key"], extension, image, fields, fields[CLASS_INDEX] if has_classes else None)

    written = iter(list(write_samples(samples())))
    parquet.write_metadata(metadata, [next(written) if sample else None for sample in is_sample], has_ranges, to)


class ArchiveFormat(Format):
    """A format with one file of samples beside each shard's parquet file. A subclass adds the two methods below."""

    @abstractmethod
    def write_samples(self, samples: Iterable[NewSample], file: BinaryIO) -> Iterable[Location]:
        """Write the samples to a file that cannot seek, and give the location of each."""

    @abstractmethod
    def read_samples(self, file: BinaryIO, on_damage: OnDamage) -> Iterator[StoredSample]:
        """Read them back. Bad bytes are reported to `on_damage` and never raised."""

    def write(self, metadata: pa.Table, images: Iterable[bytes | None], extension: str, to: Destination) -> None:
        file = to.file(str(self.suffix))
        write_with_metadata(
            lambda samples: self.write_samples(samples, file),
            *(metadata, images, extension, to),
            has_ranges=self.has_ranges,
        )

    def read(self, storage: Storage, stem: str, on_damage: OnDamage) -> Iterator[StoredSample]:
        with storage.open(f"{stem}{self.suffix}") as file:
            yield from self.read_samples(file, on_damage)

    def find(self, storage: Storage, stem: str, entries: Sequence[Entry], extension: str) -> Found:
        if entries[0].offset is None:
            yield from super().find(storage, stem, entries, extension)
            return
        span = entries[-1].row - entries[0].row
        sequential = len(entries) >= _SEQUENTIAL_FROM and span < _SEQUENTIAL_FROM * len(entries)
        with storage.open(f"{stem}{self.suffix}", sequential=sequential) as file:
            for entry in entries:
                file.seek(entry.offset or 0)
                data = file.read(entry.size or 0)
                if len(data) != entry.size:
                    raise DamageError(f"only {len(data):,} of its {entry.size:,} bytes are there")
                yield self.unpack(data, entry)

    def unpack(self, data: bytes, entry: Entry) -> StoredSample | None:
        """Give the sample that a range of bytes holds. The caller checks it, so a format may take a short cut."""
        return next(self.read_samples(io.BytesIO(data), ignore_damage), None)


@cache
def get_format(name: str) -> Format:
    if name in BUILT_IN:
        return cast(Format, importlib.import_module(f"img2shards.formats.builtin.{name}").FORMAT)
    entry_point = installed_formats()[name]
    try:
        found = entry_point.load()
    except Exception as error:  # Importing another package can raise anything.
        raise UsageError(f"The {name} format, from {entry_point.value}, does not load: {error!r}.") from error
    if Format not in type(found).__mro__ or found.name != name:
        raise UsageError(f'{entry_point.value} must be an instance of img2shards.formats.Format named "{name}".')
    return cast(Format, found)


@cache
def all_formats() -> list[Format]:
    """A broken format is left out, since it should trouble only those who ask for it."""
    formats = []
    for name in dict.fromkeys((*BUILT_IN, *installed_formats())):
        with suppress(UsageError):
            formats.append(get_format(name))
    return formats
