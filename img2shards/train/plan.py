"""A whole stream: its folders, mixed into epochs, read from any position by any worker."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from img2shards.dataset.read.presentation import Record
from img2shards.errors import UsageError
from img2shards.train.buckets import BucketLine, Size
from img2shards.train.epoch import Epoch, Layout, Phase
from img2shards.train.lines import SampleLine, Seed
from img2shards.train.mix import Mix, apportion
from img2shards.train.position import ANY_LAYOUT, Position
from img2shards.train.source import Source

_BLOCKS_AHEAD = 16
"""For each worker, divided among the folders."""


@dataclass(frozen=True)
class Buckets:
    sizes: list[Size]
    batch_size: int


class Plan:
    """It holds no open file or thread, so it may be forked and pickled. Its methods count in samples."""

    def __init__(
        self,
        sources: Sequence[Source],
        weights: Sequence[Fraction] | None = None,
        *,
        epoch_size: int | None = None,
        seed: int | None = None,
        buffer_size: int = 1000,
        repeat: bool = False,
        buckets: Buckets | None = None,
    ) -> None:
        """With no seed, nothing is shuffled."""
        self.sources, self.buckets = sources, buckets
        self._seed, self._buffer_size, self._repeat = seed, buffer_size, repeat
        self._item_size = 1 if buckets is None else buckets.batch_size
        self._lines = [self._line(number) for number in range(len(sources))]
        lengths = [line.length for line in self._lines]
        for source, length in zip(sources, lengths, strict=True):
            if not length and (weights or epoch_size or buckets):
                self._refuse_empty(source)
        items = sum(lengths) if epoch_size is None else max(1, epoch_size // self._item_size)
        self._mix = Mix(apportion(items, weights or list(map(Fraction, lengths))))
        self.identity = {
            "samples": " ".join(source.identity() for source in sources),
            "buckets": buckets and f"{buckets.sizes} with batch_size {buckets.batch_size}",
            "leftover": "repeat" if repeat else "drop",
            "samples_per_folder": [count * self._item_size for count in self._mix.counts],
            "shuffle": seed is not None,
            "seed": seed,
            "buffer_size": None if seed is None else buffer_size,
        }
        """All that the order depends on, apart from the position."""

    def layout(self, ranks: int, workers: int, batch_size: int) -> Layout:
        return Layout.of(ranks, workers, batch_size if self.buckets is None else 1)

    def per_rank(self, ranks: int) -> int:
        return self._epoch(0, ()).per_rank(ranks) * self._item_size

    def at_step(self, epoch: int, samples: int) -> Position:
        """The position after each rank has had so many samples, in whichever layout goes on from it."""
        return Position(epoch, (Phase(ANY_LAYOUT, samples // self._item_size),) if samples else ())

    def remaining(self, position: Position, layout: Layout) -> int:
        """For each rank."""
        past, phase = position.split(layout)
        items = 0 if position.finished else self._epoch(0, past).per_rank(layout.ranks) - phase.taken
        return max(0, items) * self._item_size

    def advanced(self, position: Position, layout: Layout, samples: int) -> Position:
        """The position after each rank has had so many more samples."""
        past, phase = position.split(layout)
        remaining = self.remaining(position, layout)
        taken = phase.taken + min(samples, remaining) // self._item_size
        return Position(position.epoch, (*past, Phase(layout, taken)) if taken else past, samples >= remaining)

    def read(
        self, position: Position, layout: Layout, rank: int, worker: int, skip: int = 0
    ) -> Generator[Any, None, None]:
        """Give one worker's samples from a position on, less the first `skip`."""
        if position.finished:
            return
        past, phase = position.split(layout)
        read_line = partial(self._mix.read, position.epoch, read_source=self._read_source)
        items = self._epoch(position.epoch, past).read(phase, rank, worker, read_line, skip // self._item_size)
        # Samples are decoded only now, so the shuffle holds their stored bytes.
        for source, added, records in items:
            for record in records:
                yield source.present(record, added)

    def _read_source(self, number: int, ranges: list[range]) -> Iterator[tuple[Source, dict[str, Any], list[Record]]]:
        source, line = self.sources[number], self._lines[number]
        ahead = max(2, _BLOCKS_AHEAD * self._mix.counts[number] // (self._mix.length or 1))
        added: dict[str, Any] = {"source": number} if len(self.sources) > 1 else {}
        if isinstance(line, BucketLine):
            assert self.buckets is not None
            for bucket, records in line.read(ranges, partial(source.read, blocks_ahead=ahead)):
                yield source, added | {"bucket": self.buckets.sizes[bucket]}, records
        else:
            for record in line.read(ranges, partial(source.read, blocks_ahead=ahead)):
                yield source, added, [record]

    def _line(self, number: int) -> SampleLine | BucketLine:
        source, seed = self.sources[number], None if self._seed is None else Seed(self._seed, number)
        if self.buckets is None:
            return SampleLine(source.counts(), seed)
        members = source.bucket_members(sizes := self.buckets.sizes)
        return BucketLine(members, len(sizes), self.buckets.batch_size, self._repeat, seed, self._buffer_size)

    def _epoch(self, epoch: int, past: tuple[Phase, ...]) -> Epoch:
        # With buckets, the samples were shuffled before they formed batches.
        seed = None if self._seed is None or self.buckets else f"{self._seed}/{epoch}"
        return Epoch(self._mix.length, self._repeat, seed, self._buffer_size, past)

    def _refuse_empty(self, source: Source) -> None:
        name = source.manifest.folder.name
        if not any(source.counts()):
            raise UsageError(f"{name} has no samples. Leave it out.")
        raise UsageError(
            f"No bucket of {name} has a whole batch of {self._item_size}. Use fewer buckets, a smaller batch_size or "
            'leftover="repeat".'
        )
