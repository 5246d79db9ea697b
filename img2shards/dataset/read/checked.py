"""Read chosen samples of one shard, in any format, and let none through that is not what was recorded."""

from collections.abc import Generator, Iterable, Iterator
from functools import partial

from img2shards.dataset.read.manifest import Manifest
from img2shards.errors import DamageError
from img2shards.folder.shard.soundness import sample_fault
from img2shards.formats.protocol import Found
from img2shards.formats.samples import Entry, StoredSample
from img2shards.records import CAPTION
from img2shards.storage.interface import Storage
from img2shards.storage.retry import reread


def _checked(stored: StoredSample | None, entry: Entry) -> StoredSample:
    if stored is None or stored.key != entry.key:
        raise DamageError("it is missing or cut short")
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
    found: Found | None = None
    following = 0

    def read(position: int) -> StoredSample:
        nonlocal found, following
        if found is None or following != position:
            found = format.find(storage or manifest.folder.storage, stem, entries[position:], extension)
        following = position + 1
        return _checked(next(found), entries[position])

    try:
        for position, entry in enumerate(entries):
            yield reread(partial(read, position), f"sample {entry.key} of {name}")
    finally:
        if found is not None:
            found.close()


def images_of(samples: Iterable[StoredSample]) -> Iterator[bytes]:
    for stored in samples:
        assert stored.image is not None
        yield stored.image
