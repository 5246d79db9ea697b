"""Find samples that repeat others: in their keys, in their bytes, or in their pictures."""

import hashlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from img2shards.curate.near_duplicates import Hashes, group_numbers, has_match, hash_values
from img2shards.curate.selection.samples import NUMBER, Mask, SampleTable
from img2shards.dataset.query.samples import sample_schema, shard_tables
from img2shards.dataset.read.checked import images_of, read_samples
from img2shards.dataset.read.entries import computed_hash, entries_of
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import conform
from img2shards.errors import UsageError

PHASH = "phash"
_SIZES = ("original_width", "original_height")
_NUMBERED_TEXT = {"number": pa.int64(), "text": pa.string()}


def unmeasured(flag: str, folder: str, what: str = "has no measures") -> UsageError:
    return UsageError(f"{folder} {what}, which --{flag} needs. Add them: img2shards annotate {folder} --step measures")


def has_repeated_keys(table: SampleTable, chosen: Mask) -> bool:
    with table.view(
        "keys", _NUMBERED_TEXT, lambda: (rows.select([NUMBER, "key"]) for _, rows in table.scan([], chosen))
    ):
        return bool(table.value("SELECT count(*) - count(DISTINCT text) FROM keys"))


def common_hash(table: SampleTable) -> str | None:
    """The column in which every source has its hash of the downloaded bytes."""
    names = {computed_hash(schema.names) for schema in table.sources.schemas}
    return names.pop() if len(names) == 1 else None


def exact_duplicates(table: SampleTable, chosen: Mask) -> Mask:
    """All but the first of each hash of the download or, where none was saved, of the stored bytes."""
    column = common_hash(table)

    def identities() -> Iterator[pa.Table]:
        for shard, rows in table.scan([column] if column else [], chosen):
            images = images_of(read_samples(*table.sources.locate(shard), entries_of(rows)))
            texts = rows[column] if column else [hashlib.sha256(image).hexdigest() for image in images]
            yield pa.table([rows[NUMBER], texts], list(_NUMBERED_TEXT))

    with table.view("identities", _NUMBERED_TEXT, identities):
        # A sample without a hash is a group of its own. A digest takes a quarter of the text's room.
        firsts = table.mask_of("SELECT min(number) FROM identities GROUP BY md5_number(coalesce(text, '#' || number))")
    return chosen & ~firsts


def perceptual_hashes(table: SampleTable, mask: Mask | None) -> tuple[NDArray[np.intp], Hashes]:
    """The numbers of those samples in the mask that have a pHash, and their hashes."""
    numbers, hashes = [np.empty(0, np.intp)], [np.empty(0, np.uint64)]
    for _, rows in table.scan([PHASH], mask) if PHASH in table.schema.names else ():
        known = rows.filter(rows[PHASH].is_valid())
        numbers.append(np.asarray(known[NUMBER]))
        hashes.append(hash_values(known[PHASH]))
    return np.concatenate(numbers), np.concatenate(hashes)


def near_duplicates(table: SampleTable, chosen: Mask, distance: int) -> Mask:
    """All but the one of each group that had the most pixels as it was downloaded, or the first of those."""
    numbers, hashes = perceptual_hashes(table, chosen)
    groups, result = group_numbers(hashes, distance), np.zeros_like(chosen)
    grouped = np.bincount(groups)[groups] > 1
    result[numbers[grouped]] = True
    pixels = [np.empty(0, np.int64)]
    for _, rows in table.scan(_SIZES, result):
        pixels.append(np.asarray(pc.multiply(*(rows[name].cast(pa.int64()) for name in _SIZES)).fill_null(0)))
    numbers, groups = numbers[grouped], groups[grouped]
    order = np.lexsort((-np.concatenate(pixels), groups))
    result[numbers[order[np.diff(groups[order], prepend=-1) != 0]]] = False
    return result


def reference_hashes(other: Manifest) -> Hashes:
    """Every pHash of the folder that --drop_similar_to names. One that is missing would let a test image through."""
    if PHASH not in sample_schema(other).names:
        raise unmeasured("drop_similar_to", other.folder.name)
    columns = [conform(rows, pa.schema([(PHASH, pa.string())]))[PHASH] for rows in shard_tables(other, [PHASH])]
    if missing := sum(column.null_count for column in columns):
        raise unmeasured("drop_similar_to", other.folder.name, f"lacks the measures of {missing:,} samples")
    return np.concatenate(list(map(hash_values, columns)))


def similar_to(table: SampleTable, chosen: Mask, others: Hashes, distance: int) -> Mask:
    numbers, hashes = perceptual_hashes(table, chosen)
    result = np.zeros_like(chosen)
    result[numbers[has_match(hashes, others, distance)]] = True
    return result
