"""The dummy format stores nothing, so a shard is only its marker."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from img2shards.formats.protocol import Format
from img2shards.formats.samples import Destination, OnDamage, StoredSample
from img2shards.storage.interface import Storage


class DummyFormat(Format):
    name = "dummy"
    suffix = None

    def write(self, metadata: pa.Table, images: Iterable[bytes | None], extension: str, to: Destination) -> None:
        pass

    def read(self, storage: Storage, stem: str, on_damage: OnDamage) -> Iterator[StoredSample]:
        return iter(())


FORMAT = DummyFormat()
