"""Lay a folder out as a line with no end, and mix the lines of several folders into epochs. It works on numbers alone.

Each lap of a line has every sample once, with the shards in a new order. Its items are samples, or whole batches where
there are buckets.
"""

import bisect
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from img2shards.dataset.read.manifest import locate, running_total, spans
from img2shards.train.epoch import laps

T = TypeVar("T")
Size = tuple[int, int]


class Visit(NamedTuple):
    """Samples of one shard, by their numbers among those that were selected from it. A reader needs them ascending."""

    shard: int
    numbers: Sequence[int]


ReadVisits = Callable[[Iterator[Visit]], Iterator[T]]


@dataclass(frozen=True)
class Seed:
    """What shuffles one folder of a stream."""

    number: int
    source: int = 0

    def random(self, lap: int, *more: object) -> random.Random:
        source = [f"source {self.source}"] if self.source else []
        return random.Random("/".join(map(str, (self.number, lap, *source, *more))))


def shard_order(shards: int, seed: Seed | None, lap: int) -> list[int]:
    order = list(range(shards))
    if seed is not None:
        seed.random(lap).shuffle(order)
    return order


class SampleLine:
    """A line whose items are samples, in stored order within each shard."""

    def __init__(self, counts: Sequence[int], seed: Seed | None) -> None:
        self._counts, self._seed = counts, seed
        self.length = sum(counts)

    def read(self, ranges: Iterable[range], read_visits: ReadVisits[T]) -> Iterator[T]:
        return read_visits(self._visits(ranges))

    def _visits(self, ranges: Iterable[range]) -> Iterator[Visit]:
        """The scattered samples that a shuffle buffer held at a stop share one visit to their shard."""
        shard, numbers = 0, list[int]()
        for next_shard, part in self._parts(ranges):
            if numbers and (next_shard != shard or part.start <= numbers[-1]):
                yield Visit(shard, numbers)
                numbers = []
            shard = next_shard
            numbers += part
        if numbers:
            yield Visit(shard, numbers)

    def _parts(self, ranges: Iterable[range]) -> Iterator[tuple[int, range]]:
        @lru_cache(2)
        def arranged(lap: int) -> tuple[list[int], Sequence[int]]:
            order = shard_order(len(self._counts), self._seed, lap)
            return order, running_total(self._counts[shard] for shard in order)

        for lap, part in itertools.chain.from_iterable(laps(each, self.length) for each in ranges):
            order, starts = arranged(lap)
            for place, start, stop in spans(starts, part.start, part.stop):
                yield order[place], range(start, stop)


def nearest_buckets(widths: pa.ChunkedArray, heights: pa.ChunkedArray, buckets: Sequence[Size]) -> bytes:
    """For each picture, the bucket that crops least of it. The buckets are in ascending order of width / height."""
    borders = [math.sqrt(a * c / (b * d)) for (a, b), (c, d) in itertools.pairwise(buckets)]
    ratios = pc.divide(widths.cast(pa.float64()), heights).to_pylist()
    return bytes(map(partial(bisect.bisect_left, borders), ratios))


class BucketLine:
    """A line whose items are batches of one aspect ratio each. `members` has, by shard, each sample's bucket.

    The samples pass by, shard after shard, and each joins its bucket. A bucket that is full is the next batch. So a
    worker still reads its shards from front to back, and the number of batches depends on the buckets' totals alone.
    A bucket's last, short batch of a lap is left out or, with `repeat`, filled up with the bucket's first samples.
    Where `repeat` is None, it is filled up only if it is the bucket's only batch, which would otherwise never come.
    """

    def __init__(
        self,
        members: Sequence[bytes],
        buckets: int,
        batch_size: int,
        repeat: bool | None,
        seed: Seed | None,
        window: int,
    ) -> None:
        self.members, self.batch_size, self.seed, self.window = members, batch_size, seed, window
        self.counts = [[each.count(bucket) for each in members] for bucket in range(buckets)]
        self.totals = list(map(sum, self.counts))
        self.full_batches = sum(total // batch_size for total in self.totals)
        below = batch_size if repeat is None else math.inf if repeat else 0
        self.filled_up = [bucket for bucket, total in enumerate(self.totals) if total % batch_size and total < below]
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

    def _arrivals(self, ranges: Iterable[range]) -> Iterator[Visit]:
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

    def arrivals(self, batches: range) -> Iterator[Visit]:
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

    def _of(self, wanted: Mapping[int, range]) -> Iterator[Visit]:
        in_shard: defaultdict[int, dict[int, range]] = defaultdict(dict)
        for bucket, numbers in wanted.items():
            for place, start, stop in spans(self._starts[bucket], numbers.start, numbers.stop):
                in_shard[place][bucket] = range(start, stop)
        for place in sorted(in_shard):
            shard, parts = self._order[place], in_shard[place]
            members, counters = self._line.members[shard], {bucket: itertools.count() for bucket in parts}
            order = (number for number in self._arrival_order(shard) if members[number] in parts)
            yield Visit(shard, [each for each in order if next(counters[members[each]]) in parts[members[each]]])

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


def apportion(total: int, weights: Sequence[Fraction]) -> list[int]:
    """Divide a total by weights. Each count is its exact share rounded, and the largest remainders are rounded up."""
    whole = sum(weights) or 1
    shares = [total * weight / whole for weight in weights]
    counts = list(map(int, shares))
    for source in sorted(range(len(shares)), key=lambda source: -(shares[source] % 1))[: total - sum(counts)]:
        counts[source] += 1
    return counts


@dataclass(frozen=True)
class Mix:
    """The first source is spread evenly over the epoch, the second over the places that are left, and so on.

    Each epoch takes up a source's line where the last one ended, so no item comes again before all of them have come.
    """

    counts: Sequence[int]
    """The items that each source gives to an epoch."""

    @property
    def length(self) -> int:
        return sum(self.counts)

    def read(
        self, epoch: int, ranges: Sequence[range], read_source: Callable[[int, list[range]], Iterator[T]]
    ) -> Iterator[T]:
        limits = [(self._given_before(each.start), self._given_before(each.stop)) for each in ranges]
        sources = [
            read_source(source, [range(epoch * count + a[source], epoch * count + b[source]) for a, b in limits])
            for source, count in enumerate(self.counts)
        ]
        if len(sources) == 1:
            return sources[0]
        return (next(sources[self._source_at(place)]) for each in ranges for place in each)

    def _given_before(self, place: int) -> list[int]:
        given, places = [], self.length
        for count in self.counts:
            given.append(place * count // (places or 1))
            place, places = place - given[-1], places - count
        return given

    def _source_at(self, place: int) -> int:
        source, places = 0, self.length
        while (given := place * self.counts[source] // places) == (place + 1) * self.counts[source] // places:
            source, place, places = source + 1, place - given, places - self.counts[source]
        return source
