"""Lay a folder's samples out as a line with no end. Each lap has every sample once, with the shards in a new order."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeVar

from img2shards.dataset.read.manifest import running_total, spans
from img2shards.train.epoch import laps

T = TypeVar("T")


class Visit(NamedTuple):
    """Samples to read from one shard, by their ascending numbers among those that were selected from it."""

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
