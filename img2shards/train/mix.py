"""Interleave several lines into one epoch, in exact proportions and evenly at every point of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

T = TypeVar("T")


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
