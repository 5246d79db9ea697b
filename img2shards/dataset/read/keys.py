"""Find a sample's number from its key."""

import bisect
from functools import cached_property, lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from img2shards.dataset.read.entries import sample_rows
from img2shards.dataset.read.manifest import Manifest
from img2shards.threads import ordered_map, reading_threads

_CACHED_SHARDS = 256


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
