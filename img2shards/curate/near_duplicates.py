"""Find the 64-bit hashes that differ in only a few bits, by multi-index hashing.

Deal the bits into m blocks. Two hashes that differ in at most d bits agree on at least m - d whole blocks. So for each
choice of m - d blocks, the hashes are sorted by those bits, and only those that agree on them are compared. More
blocks mean more sorts and fewer comparisons. No pair is missed, whatever m is.

Where the hashes are so alike that this would be slower than comparing all pairs, they are compared directly.
"""

import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from img2shards.errors import UsageError

Hashes: TypeAlias = NDArray[np.uint64]
Indexes: TypeAlias = NDArray[np.intp]
Pairs = Iterator[tuple[Indexes, Indexes]]

_SORT_COST = 2
"""Of one hash in one sort, in comparisons."""
_DIRECT_GAIN = 32
"""Sorting is given up when its comparisons come to one in so many of all pairs, for each costs several direct ones."""
_CROWDED = 512
"""Real hashes are not spread evenly. More than so many that agree on a key get a search of their own."""
_SLICE = 1 << 18
"""So many sorted hashes are compared at a time, which bounds the memory."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def hash_values(texts: pa.Array | pa.ChunkedArray) -> Hashes:
    """Turn a column of pHashes, 16 hex digits each, into numbers."""
    texts = texts.cast(pa.string())
    wrong = texts.filter(pc.invert(pc.match_substring_regex(texts, "^[0-9a-fA-F]{16}$").fill_null(False)))
    if len(wrong):
        raise UsageError(f"A phash is {wrong[0].as_py()!r:.40}, not 16 hex digits. Run annotate --step measures.")
    values: Hashes = np.asarray(pc.binary_join_element_wise("0x", texts, "").cast(pa.uint64()))
    return values


def group_numbers(hashes: Hashes, distance: int) -> Indexes:
    """For each hash, the index of the first one of its group. A chain of near hashes is one group."""
    distinct, first_rows, of_row = np.unique(hashes, return_index=True, return_inverse=True)
    parents = np.arange(len(distinct))
    for left, right in _near_pairs(distinct, distance):
        _join(parents, left, right)
    roots = _roots(parents, np.arange(len(distinct)))
    np.minimum.at(first_rows, roots, first_rows.copy())
    numbers: Indexes = first_rows[roots][of_row]
    return numbers


def _roots(parents: Indexes, nodes: Indexes) -> Indexes:
    while not np.array_equal(above := parents[nodes], further := parents[above]):
        parents[nodes] = further
    return above


def _join(parents: Indexes, left: Indexes, right: Indexes) -> None:
    """Union-find on many pairs at once. Where two pairs claim one root, the loser tries again."""
    while len(left):
        left, right = np.split(_roots(parents, np.concatenate([left, right])), 2)
        apart = left != right
        left, right = np.minimum(left, right)[apart], np.maximum(left, right)[apart]
        np.minimum.at(parents, right, left)


def _key_masks(hashes: Hashes, distance: int) -> list[int]:
    """The cheapest set of keys, as masks, such that near hashes agree on one. The mask 0 compares all pairs."""
    varying = int(np.bitwise_or.reduce(hashes ^ hashes[0]))
    bits = [1 << bit for bit in range(64) if varying >> bit & 1]

    def cost(blocks: int) -> float:
        key_bits = len(bits) * (blocks - distance) / max(blocks, 1)
        return float(math.comb(blocks, distance) * (_SORT_COST + len(hashes) / 2 ** (key_bits + 1)))

    count = min(range(distance, max(distance, len(bits)) + 1), key=cost)
    # Neighbouring bits of a pHash often go together, so each block gets bits from all over.
    blocks = [sum(bits[first::count]) for first in range(count)]
    return [sum(chosen) for chosen in itertools.combinations(blocks, count - distance)]


def _near_pairs(hashes: Hashes, distance: int) -> Pairs:
    """Enough of the pairs within the distance to link every chain of these distinct hashes, as indexes."""
    if len(hashes) < 2 or distance == 0:
        return
    budget = len(hashes) ** 2 / 2 / _DIRECT_GAIN
    for mask in (masks := _key_masks(hashes, distance)):
        for order, sizes in _buckets(hashes & np.uint64(mask)):
            budget -= (cost := (sizes.astype(float) ** 2).sum() / 2 + _SORT_COST * len(order))
            # The first sort shows what the others will cost.
            if budget < cost * (len(masks) - 1) * (mask == masks[0]):
                yield _flooded(hashes, distance), np.arange(len(hashes))
                return
            yield from _pairs_in_buckets(hashes, order, sizes, distance)


def _flooded(hashes: Hashes, distance: int) -> Indexes:
    """For each hash, one that it is linked to. Each is compared only with those that nothing has reached yet."""
    links, unreached, values = np.arange(len(hashes)), np.arange(len(hashes)), hashes.copy()
    count, reached = len(hashes), list[int]()
    while count:
        if not reached:
            reached.append(unreached[count := count - 1])
        near = (np.bitwise_count(values[:count] ^ hashes[current := reached.pop()]) <= distance).nonzero()[0]
        for place in near[::-1].tolist():
            links[unreached[place]], count = links[current], count - 1
            reached.append(unreached[place])
            unreached[place], values[place] = unreached[count], values[count]
    return links


def _buckets(keys: Hashes) -> Pairs:
    """A slice at a time, the indexes in an order that puts equal keys together, and how many have each key."""
    index_bits = len(keys).bit_length()
    index_mask, start = np.uint64(2**index_bits - 1), 0
    # A digest of the key above the index, in one number: sorting values is much faster than argsort.
    keys *= _MIXER
    keys &= ~index_mask
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    while start < len(keys):
        stop = int(keys.searchsorted(keys[min(start + _SLICE, len(keys)) - 1] | index_mask, "right"))
        part, start = keys[start:stop], stop
        ends = np.append(np.flatnonzero(np.diff(part >> index_bits)) + 1, len(part))
        yield (part & index_mask).astype(np.intp), np.diff(ends, prepend=0)


def _pairs_in_buckets(hashes: Hashes, order: Indexes, sizes: Indexes, distance: int) -> Pairs:
    crowded = sizes > _CROWDED
    for end, size in zip(np.cumsum(sizes)[crowded], sizes[crowded], strict=True):
        members = order[end - size : end]
        for left, right in _near_pairs(hashes[members], distance):
            yield members[left], members[right]
    compared = (sizes > 1) & ~crowded
    order, sizes = order[np.repeat(compared, sizes)], sizes[compared]
    values, places = hashes[order], np.arange(len(order))
    following = np.repeat(np.cumsum(sizes), sizes) - places - 1
    for gap in range(1, sizes.max(initial=0)):
        places = places[following[places] >= gap]
        near = places[np.bitwise_count(values[places] ^ values[places + gap]) <= distance]
        if len(near):
            yield order[near], order[near + gap]
