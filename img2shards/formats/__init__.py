"""Output formats, which turn samples into a shard's files and back. `__all__` is what a format of your own needs."""

from img2shards.formats.protocol import ArchiveFormat, Format
from img2shards.formats.samples import Location, NewSample, StoredSample, checksum

__all__ = ["ArchiveFormat", "Format", "Location", "NewSample", "StoredSample", "checksum"]
