"""A whole stream: its arguments, and its folders mixed into epochs that any worker can read from any position."""

import operator
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import chain, repeat, starmap
from typing import Any

from img2shards.errors import UsageError
from img2shards.options.parsers import SIZE
from img2shards.train.epoch import ANY_SHAPE, Epoch, LoaderShape, Phase, Position
from img2shards.train.lines import BucketLine, Mix, SampleLine, Seed, Size, apportion
from img2shards.train.source import DiskCache, SourceFolder, name_shards

_BLOCKS_AHEAD = 10
"""Requests at once for each worker, divided among the folders. As many blocks again may wait to be read."""
_MOST_BUCKETS = 256

Location = str | os.PathLike[str]
Folders = Location | Sequence[Location] | Mapping[Any, float]


@dataclass(frozen=True)
class Bucketing:
    sizes: list[Size]
    batch_size: int


@dataclass
class Plan:
    """It holds no open file or thread, so it may be forked and pickled. Its methods count in samples."""

    sources: Sequence[SourceFolder]
    weights: Sequence[Fraction] | None = None
    epoch_size: int | None = None
    seed: int | None = None
    """With none, nothing is shuffled."""
    buffer_size: int = 1000
    repeat: bool | None = False
    """As in `BucketLine`."""
    buckets: Bucketing | None = None
    shards: tuple[str, ...] | None = None
    """As in `Position`."""

    def __post_init__(self) -> None:
        sources, weights, epoch_size, buckets = self.sources, self.weights, self.epoch_size, self.buckets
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
            "leftover": "repeat" if self.repeat else "drop",
            "samples_per_folder": [count * self._item_size for count in self._mix.counts],
            "shuffle": self.seed is not None,
            "seed": self.seed,
            "buffer_size": None if self.seed is None else self.buffer_size,
        }
        """All that the order depends on, apart from the position."""

    def over(self, shards: tuple[str, ...]) -> "Plan":
        """The same stream over these shards of its folders."""
        sources = list(map(SourceFolder.over, self.sources, shards))
        return replace(self, sources=sources, shards=tuple(name_shards(source.manifest) for source in sources))

    def shape(self, ranks: int, workers: int, batch_size: int) -> LoaderShape:
        return LoaderShape.of(ranks, workers, batch_size if self.buckets is None else 1)

    def per_rank(self, ranks: int) -> int:
        return self._epoch(0, ()).per_rank(ranks) * self._item_size

    def at_step(self, start: Position, samples: int) -> Position:
        """The position after each rank has had so many samples of an epoch, in whichever shape goes on from it."""
        phases = (Phase(ANY_SHAPE, samples // self._item_size),) if samples else ()
        return Position(start.epoch, phases, False, start.shards)

    def remaining(self, position: Position, shape: LoaderShape) -> int:
        """For each rank."""
        past, phase = position.split(shape)
        items = 0 if position.finished else self._epoch(0, past).per_rank(shape.ranks) - phase.taken
        return max(0, items) * self._item_size

    def advanced(self, position: Position, shape: LoaderShape, samples: int) -> Position:
        """The position after each rank has had so many more samples."""
        past, phase = position.split(shape)
        remaining = self.remaining(position, shape)
        taken = phase.taken + min(samples, remaining) // self._item_size
        return Position(
            position.epoch, (*past, Phase(shape, taken)) if taken else past, samples >= remaining, position.shards
        )

    def read(
        self, position: Position, shape: LoaderShape, rank: int, worker: int, skip: int = 0
    ) -> Generator[Any, None, None]:
        """Give one worker's samples from a position on, less the first `skip`."""
        if position.finished:
            return
        past, phase = position.split(shape)
        read_line = partial(self._mix.read, position.epoch, read_source=self._read_source)
        items = self._epoch(position.epoch, past).read(phase, rank, worker, read_line, skip // self._item_size)
        # Samples are decoded only now, so the shuffle holds their stored bytes.
        yield from starmap(operator.call, items if self.buckets is None else chain.from_iterable(items))

    def _read_source(self, number: int, ranges: list[range]) -> Iterator[Any]:
        """Give each sample as a function and its arguments, or with buckets a list of those for each batch."""
        source, line = self.sources[number], self._lines[number]
        ahead = max(2, _BLOCKS_AHEAD * self._mix.counts[number] // (self._mix.length or 1))
        read = partial(source.read, blocks_ahead=ahead)
        added: dict[str, Any] = {"source": number} if len(self.sources) > 1 else {}
        if isinstance(line, SampleLine):
            return zip(repeat(source.present.shown), line.read(ranges, read), repeat(added), strict=False)
        sizes = self.buckets.sizes if self.buckets else []
        return (
            [(source.present.shown, record, added | {"bucket": sizes[bucket]}) for record in records]
            for bucket, records in line.read(ranges, read)
        )

    def _line(self, number: int) -> SampleLine | BucketLine:
        source, seed = self.sources[number], None if self.seed is None else Seed(self.seed, number)
        if self.buckets is None:
            return SampleLine(source.counts, seed)
        members = source.bucket_members(sizes := self.buckets.sizes)
        return BucketLine(members, len(sizes), self.buckets.batch_size, self.repeat, seed, self.buffer_size)

    def _epoch(self, epoch: int, past: tuple[Phase, ...]) -> Epoch:
        # With buckets, the samples were shuffled before they formed batches.
        seed = None if self.seed is None or self.buckets else f"{self.seed}/{epoch}"
        # Filled-up batches end the line, so dropping what the ranks cannot share would always hit them.
        repeats = self.repeat or any(isinstance(line, BucketLine) and line.filled_up for line in self._lines)
        return Epoch(self._mix.length, repeats, seed, self.buffer_size, past)

    def _refuse_empty(self, source: SourceFolder) -> None:
        name = source.manifest.folder.name
        if not any(source.counts):
            raise UsageError(f"{name} has no samples. Leave it out.")
        raise UsageError(
            f"No bucket of {name} has a whole batch of {self._item_size}. Use fewer buckets, a smaller batch_size or "
            'leftover="repeat".'
        )


def whole(name: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def weighted_folders(folders: Folders) -> tuple[list[str], list[Fraction] | None]:
    """The folders, and their weights if they have any."""
    names = [os.fspath(each) for each in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    if not names:
        raise UsageError('Give at least one folder, as in ShardStream("shards") or ShardStream({"a": 3, "b": 1}).')
    if not isinstance(folders, Mapping):
        return names, None
    return names, [_weight(name, weight) for name, weight in zip(names, folders.values(), strict=True)]


def _weight(folder: str, value: Any) -> Fraction:
    with suppress(ValueError, ZeroDivisionError):
        # Through its text, 0.1 is exactly a tenth.
        if (weight := Fraction(str(value))) > 0:
            return weight
    raise UsageError(f"The weight of {folder} must be a number above 0, not {value!r}.")


def conditions(where: str | Mapping[Any, str] | None, folders: Sequence[str]) -> list[str | None]:
    """The condition for each folder."""
    if where is None or isinstance(where, str):
        return [where] * len(folders)
    if not isinstance(where, Mapping):
        raise UsageError(f'where is SQL, such as "width >= 256", or a dict of that by folder, not {where!r}.')
    by_folder = {os.fspath(folder): condition for folder, condition in where.items()}
    if unknown := by_folder.keys() - set(folders):
        raise UsageError(f"where names {min(unknown)}, and the folders are: {', '.join(folders)}.")
    return [by_folder.get(folder) for folder in folders]


def sorted_buckets(buckets: Sequence[Size]) -> list[Size]:
    """From the tallest to the widest."""
    try:
        sizes = [(whole("A bucket's width", a, 1), whole("A bucket's height", b, 1)) for a, b in buckets]
    except UsageError:  # It is a ValueError too.
        raise
    except (TypeError, ValueError):
        raise UsageError(
            f"buckets are (width, height) pairs, as in [(512, 512), (640, 384)], not {buckets!r}."
        ) from None
    if not 1 <= len(sizes) <= _MOST_BUCKETS:
        raise UsageError(f"Give from 1 to {_MOST_BUCKETS} buckets, not {len(sizes):,}.")
    by_ratio: dict[Fraction, Size] = {}
    for size in sizes:
        if (other := by_ratio.setdefault(Fraction(*size), size)) != size:
            raise UsageError(f"The buckets {other} and {size} have the same aspect ratio. Keep one of them.")
    return [by_ratio[ratio] for ratio in sorted(by_ratio)]


def open_cache(folder: Location | None, size: int | str) -> DiskCache | None:
    try:
        size = SIZE.parse(size)
    except ValueError as error:
        raise UsageError(f"cache_size must be {error}, not {size!r}.") from None
    return None if folder is None else DiskCache(folder, int(size))
