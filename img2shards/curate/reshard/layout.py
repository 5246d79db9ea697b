"""Which sample goes where: the sizes of the new shards, and the shuffle."""

import hashlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from img2shards.errors import OptionError
from img2shards.options.reshard import ReshardOptions


@dataclass(frozen=True)
class Layout:
    shards: int
    size: int
    larger: int
    """The first so many shards have one sample more."""

    @property
    def total(self) -> int:
        return self.shards * self.size + self.larger

    def positions(self, shard: int) -> range:
        start = shard * self.size + min(shard, self.larger)
        return range(start, start + self.size + (shard < self.larger))


def _lay_out(samples: int, source_shards: int, options: ReshardOptions) -> Layout:
    most, multiple = options.number_sample_per_shard, options.multiple_of
    if most and options.drop_remainder and multiple == 1 and most <= samples:
        return Layout(samples // most, most, 0)
    wanted = options.shard_count or (-(-samples // most) if most else min(source_shards, samples))
    shards = -(-wanted // multiple) * multiple
    if shards > samples:
        raise OptionError(
            f"{shards:,} shards cannot be filled with {samples:,} samples. Ask for fewer with --shard_count, "
            "--number_sample_per_shard or --multiple_of."
        )
    size, larger = divmod(samples, shards)
    return Layout(shards, size, 0 if options.drop_remainder else larger)


def lay_out_sides(
    counts: Mapping[str | None, int], source_shards: int, options: ReshardOptions
) -> dict[str | None, Layout]:
    """--shard_count and --multiple_of are for the largest side of a split. The others get shards of about that size."""
    for side in (side for side, count in counts.items() if not count):
        raise OptionError(
            f"--split leaves {side} without any of the {sum(counts.values()):,} samples. Give it a larger share."
        )
    largest = max(counts, key=counts.__getitem__)
    main = _lay_out(counts[largest], source_shards, options)
    rest = replace(options, shard_count=None, multiple_of=1)
    return {
        side: main if side == largest else _lay_out(count, -(-count // len(main.positions(0))), rest)
        for side, count in counts.items()
    }


class Permutation:
    """A seeded shuffle of range(count) that takes no memory, and is the same in every process and Python version.

    It is a Feistel network over the next even power of two, applied again until the result is in range.
    """

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._bits = max(4, (count.bit_length() + 1) // 2)
        self._keys = struct.unpack("<8Q", hashlib.sha512(str(seed).encode()).digest())

    def positions(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where the samples with these numbers go."""
        bits, result, pending = self._bits, numbers.astype(np.uint64), np.arange(len(numbers))
        while len(pending):
            left, right = result[pending] >> bits, result[pending] & (1 << bits) - 1
            for key in reversed(self._keys):
                mixed = (left + np.uint64(key)) * np.uint64(0xBF58476D1CE4E5B9)
                mixed = (mixed ^ mixed >> 29) * np.uint64(0x94D049BB133111EB)
                left, right = right ^ mixed >> 64 - bits, left
            result[pending] = left << bits | right
            pending = pending[result[pending] >= self._count]
        return result.astype(np.int64)
