"""A line whose items are batches of one aspect ratio each, planned from the recorded sizes.

The samples pass by, shard after shard, and each joins its bucket. A bucket that is full is the next batch. So a worker
still reads its shards from front to back, and the number of batches depends on the buckets' totals alone.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from img2shards.dataset.read.manifest import locate, running_total, spans
from img2shards.train.epoch import laps
from img2shards.train.lines import ReadVisits, Seed, Visit, shard_order

T = TypeVar("T")
Size = tuple[int, int]

MOST_BUCKETS = 256


def nearest_buckets(widths: pa.ChunkedArray, heights: pa.ChunkedArray, buckets: Sequence[Size]) -> bytes:
    """For each picture, the bucket that crops least of it. The buckets are in ascending order of width / height."""
    borders = [math.sqrt(a * c / (b * d)) for (a, b), (c, d) in itertools.pairwise(buckets)]
    ratios = pc.divide(widths.cast(pa.float64()), heights).to_pylist()
    return bytes(map(partial(bisect.bisect_left, borders), ratios))


class _Arrivals(NamedTuple):
    """Samples of one shard, in the order in which they join their buckets."""

    shard: int
    numbers: list[int]


class BucketLine:
    """`members` has, for each shard, a byte for each sample: its bucket.

    A bucket's last, short batch of a lap is left out or, with `repeat`, filled up with the bucket's first samples.
    """

    def __init__(
        self, members: Sequence[bytes], buckets: int, batch_size: int, repeat: bool, seed: Seed | None, window: int
    ) -> None:
        self.members, self.batch_size, self.seed, self.window = members, batch_size, seed, window
        self.counts = [[each.count(bucket) for each in members] for bucket in range(buckets)]
        self.totals = list(map(sum, self.counts))
        self.full_batches = sum(total // batch_size for total in self.totals)
        self.filled_up = [bucket for bucket, total in enumerate(self.totals) if repeat and total % batch_size]
        self.length = self.full_batches + len(self.filled_up)

    def read(self, ranges: Iterable[range], read_visits: ReadVisits[T]) -> Iterator[tuple[int, list[T]]]:
        """Give each batch with its bucket."""
        planned, ahead = itertools.tee(self._arrivals(ranges))
        samples = read_visits(Visit(shard, sorted(numbers)) for shard, numbers in ahead)
        filling: defaultdict[int, list[T]] = defaultdict(list)
        for shard, numbers in planned:
            stored_order, held = iter(sorted(numbers)), dict[int, T]()
            for number in numbers:
                while number not in held:
                    held[next(stored_order)] = next(samples)
                bucket = self.members[shard][number]
                filling[bucket].append(held.pop(number))
                if len(filling[bucket]) == self.batch_size:
                    yield bucket, filling.pop(bucket)

    def _arrivals(self, ranges: Iterable[range]) -> Iterator[_Arrivals]:
        lap_of = lru_cache(2)(partial(_Lap, self))
        for each in ranges:
            for lap, batches in laps(each, self.length):
                yield from lap_of(lap).arrivals(batches)


class _Lap:
    """One pass over the folder. In it, the samples of each bucket are numbered in the order of their arrival."""

    def __init__(self, line: BucketLine, lap: int) -> None:
        self._line, self._lap = line, lap
        self._order = shard_order(len(line.members), line.seed, lap)
        self._starts = [running_total(counts[shard] for shard in self._order) for counts in line.counts]
        self._batches_before = [
            sum(count // line.batch_size for count in arrived) for arrived in zip(*self._starts, strict=True)
        ]

    def arrivals(self, batches: range) -> Iterator[_Arrivals]:
        """The samples of these batches, and no others."""
        line, size = self._line, self._line.batch_size
        limits = zip(self._batched(batches.start), self._batched(batches.stop), strict=True)
        yield from self._of({bucket: range(start, stop) for bucket, (start, stop) in enumerate(limits)})
        for batch in range(max(batches.start, line.full_batches), batches.stop):
            bucket = line.filled_up[batch - line.full_batches]
            start = line.totals[bucket] // size * size
            for _, part in laps(range(start, start + size), line.totals[bucket]):
                yield from self._of({bucket: part})

    def _batched(self, batches: int) -> list[int]:
        """For each bucket, how many of its samples are in the first so many full batches."""
        line, size = self._line, self._line.batch_size
        arrived = line.totals
        if batches < line.full_batches:
            place, missing = locate(self._batches_before, batches)
            arrived, shard = [starts[place] for starts in self._starts], self._order[place]
            buckets = (line.members[shard][number] for number in self._arrival_order(shard))
            while missing:
                arrived[bucket := next(buckets)] += 1
                missing -= arrived[bucket] % size == 0
        return [count - count % size for count in arrived]

    def _of(self, wanted: Mapping[int, range]) -> Iterator[_Arrivals]:
        in_shard: defaultdict[int, dict[int, range]] = defaultdict(dict)
        for bucket, numbers in wanted.items():
            for place, start, stop in spans(self._starts[bucket], numbers.start, numbers.stop):
                in_shard[place][bucket] = range(start, stop)
        for place in sorted(in_shard):
            shard, parts = self._order[place], in_shard[place]
            members, counters = self._line.members[shard], {bucket: itertools.count() for bucket in parts}
            order = (number for number in self._arrival_order(shard) if members[number] in parts)
            yield _Arrivals(shard, [each for each in order if next(counters[members[each]]) in parts[members[each]]])

    def _arrival_order(self, shard: int) -> list[int]:
        """Shuffled within windows, so that a reader holds one window at most."""
        line, order = self._line, list(range(len(self._line.members[shard])))
        if line.seed is not None:
            chance = line.seed.random(self._lap, "shard", shard)
            for start in range(0, len(order), line.window):
                window = order[start : start + line.window]
                chance.shuffle(window)
                order[start : start + line.window] = window
        return order
