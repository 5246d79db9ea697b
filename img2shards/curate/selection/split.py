"""--split: give each sample a side that depends on its own content, and so stays as the data grows."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from img2shards.curate.near_duplicates import group_numbers
from img2shards.curate.selection.repeats import common_hash, perceptual_hashes
from img2shards.curate.selection.samples import NUMBER, Mask, SampleTable
from img2shards.records import URL


def split(table: SampleTable, shares: Mapping[str, float], seed: int, distance: int) -> tuple[dict[str, Mask], int]:
    """Gives the samples of each side, and how many have no pHash.

    A seeded digest of a sample's hash, or else of its URL, is a point between 0 and 1, and each side has a stretch of
    those. Near-duplicates all follow the first of their group. Samples that the rules leave out count here too, so that
    other rules move no sample to another side.
    """
    names = [name for name in (common_hash(table), URL, "key") if name and name in table.schema.names]

    def identities() -> Iterator[pa.Table]:
        for _, rows in table.scan(names):
            texts = pc.coalesce(*(rows[name].cast(pa.string()) for name in names))
            yield pa.table([rows[NUMBER], texts], ["number", "text"])

    sides = np.zeros(table.sources.total, np.uint8)
    ends = np.cumsum(list(shares.values()))[:-1] * 2**32
    with table.view("identities", {"number": pa.int64(), "text": pa.string()}, identities):
        points = f"SELECT number, ('0x' || left(md5('{seed:d} ' || text), 8))::UINTEGER FROM identities"
        for batch in table.database.sql(points).to_arrow_reader():
            sides[np.asarray(batch.column(0))] = np.searchsorted(ends, np.asarray(batch.column(1)), "right")
    numbers, hashes = perceptual_hashes(table, None)
    sides[numbers] = sides[numbers[group_numbers(hashes, distance)]]
    return {name: sides == side for side, name in enumerate(shares)}, table.sources.total - len(numbers)
