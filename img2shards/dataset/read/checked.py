"""Read chosen samples of one shard, in any format, and let none through that is not what was recorded."""

import io
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing

from img2shards.dataset.patience import READ_ERRORS, wait_or_raise
from img2shards.dataset.read.entries import Entry
from img2shards.dataset.read.manifest import Manifest
from img2shards.errors import DamageError
from img2shards.formats import parquet
from img2shards.formats.samples import Stored
from img2shards.records import CAPTION

Found = Generator[Stored | None, None, None]
"""What lies where each entry says, not yet checked."""

# Below this many samples a large read-ahead would mostly be thrown away.
_SEQUENTIAL_FROM = 64


def overlook(damage: str) -> None:
    """Damage matters only where it touches a wanted sample, and then that sample's check fails."""


def _by_range(manifest: Manifest, stem: str, entries: Sequence[Entry]) -> Found:
    format, storage = manifest.job.format, manifest.address.folder.storage
    assert format.scan is not None
    span = entries[-1].row - entries[0].row
    sequential = len(entries) >= _SEQUENTIAL_FROM and span < _SEQUENTIAL_FROM * len(entries)
    with storage.open(f"{stem}{format.suffix}", sequential=sequential) as file:
        for entry in entries:
            assert entry.offset is not None
            assert entry.size is not None
            file.seek(entry.offset)
            data = file.read(entry.size)
            if len(data) != entry.size:
                raise DamageError(f"only {len(data):,} of its {entry.size:,} bytes are there")
            yield next(format.scan(io.BytesIO(data), overlook), None)


def _by_scanning(manifest: Manifest, stem: str, entries: Sequence[Entry]) -> Found:
    format = manifest.job.format
    assert format.scan is not None
    with manifest.address.folder.storage.open(f"{stem}{format.suffix}") as file:
        samples = format.scan(file, overlook)
        for entry in entries:
            yield next((stored for stored in samples if stored.key == entry.key), None)


def _by_row_group(manifest: Manifest, stem: str, entries: Sequence[Entry]) -> Found:
    # Arrow asks for a group's images in one piece, which needs no read-ahead.
    with parquet.open_file(manifest.address.folder.storage, stem) as file:
        ends = enumerate(itertools.accumulate(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)))
        samples: dict[str, Stored] = {}
        end = 0
        for entry in entries:
            if entry.row >= end:
                group, end = next(((group, end) for group, end in ends if entry.row < end), (-1, 0))
                samples = {stored.key: stored for stored in parquet.read_group(file, group)} if end else {}
            yield samples.get(entry.key)


def _by_name(manifest: Manifest, stem: str, entries: Sequence[Entry]) -> Found:
    storage, extensions = manifest.address.folder.storage, (manifest.job.setting("encode_format"), "json", "txt")
    for entry in entries:
        members = {extension: storage.read(f"{stem}/{entry.key}.{extension}") for extension in extensions}
        stored = Stored(entry.key, {extension: data for extension, data in members.items() if data is not None})
        if CAPTION not in (stored.fields() or {}):
            # A person put it there.
            stored.members.pop("txt", None)
        yield stored


def _find(manifest: Manifest, stem: str, entries: Sequence[Entry]) -> Found:
    format = manifest.job.format
    if format.scan is not None:
        return (_by_scanning if entries[0].offset is None else _by_range)(manifest, stem, entries)
    return (_by_row_group if format.write is None else _by_name)(manifest, stem, entries)


def _check(stored: Stored | None, entry: Entry) -> Stored:
    if stored is None or stored.key != entry.key or stored.image is None:
        raise DamageError("it is missing or cut short")
    if entry.crc is not None:
        if stored.crc != entry.crc:
            raise DamageError("it does not have its recorded CRC")
        return stored
    from img2shards.images.pipeline import decodes

    fields = stored.fields()
    if fields is None or (stored.columns is None and CAPTION in fields and "txt" not in stored.members):
        raise DamageError("a part of it is missing or damaged")
    if stored.columns is None and isinstance(caption := fields.get(CAPTION), str):
        # With no CRC, the second copy of the caption is the only witness to the first.
        text = stored.members["txt"].decode(errors="replace")
        if text.splitlines() != caption.splitlines():
            raise DamageError("its text is not its caption")
    if not decodes(stored.image):
        raise DamageError("its image cannot be decoded")
    return stored


def read_samples(manifest: Manifest, shard: int, wanted: Iterable[Entry]) -> Generator[Stored, None, None]:
    """The entries must be in stored order. After a bad read it opens the file anew, and goes on where it was."""
    entries, stem = list(wanted), manifest.stem(shard)
    done = attempt = 0
    while done < len(entries):
        try:
            with closing(_find(manifest, stem, entries[done:])) as found:
                for stored in found:
                    sound = _check(stored, entries[done])
                    done, attempt = done + 1, 0
                    yield sound
        except READ_ERRORS as error:
            if done < len(entries):
                name = f"{manifest.address.name}/{stem}{manifest.job.format.suffix}"
                wait_or_raise(error, attempt, f"sample {entries[done].key} of {name}")
                attempt += 1


def images_of(samples: Iterable[Stored]) -> Iterator[bytes]:
    for stored in samples:
        assert stored.image is not None
        yield stored.image
