"""Which sample goes where: the sizes of the new shards, and the shuffle."""

import hashlib
import struct
from dataclasses import dataclass

from img2shards.errors import OptionError
from img2shards.options.dataset import ReshardOptions

_MASK = 2**64 - 1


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


def lay_out(samples: int, source_shards: int, options: ReshardOptions) -> Layout:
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


class Permutation:
    """A seeded shuffle of range(count) that takes no memory, and is the same in every process and Python version.

    It is a Feistel network over the next even power of two, applied again until the result is in range.
    """

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._bits = max(4, (count.bit_length() + 1) // 2)
        self._keys = struct.unpack("<8Q", hashlib.sha512(str(seed).encode()).digest())

    def __call__(self, number: int) -> int:
        bits = self._bits
        while True:
            left, right = divmod(number, 1 << bits)
            for key in self._keys:
                mixed = (right + key) * 0xBF58476D1CE4E5B9 & _MASK
                mixed = (mixed ^ mixed >> 29) * 0x94D049BB133111EB & _MASK
                left, right = right, left ^ mixed >> 64 - bits
            number = left << bits | right
            if number < self._count:
                return number
