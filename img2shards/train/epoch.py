"""Who reads what in an epoch, and what is left of it after a stop. It works on numbers alone.

An epoch is one line of items: samples, or whole batches where there are buckets. Each rank takes an equal stretch of
it, and each of its loader workers a stretch of whole batches within that. Stretches ignore the borders of shards, so
neither their number nor their sizes matter. When the ranks or workers change in mid-epoch, the items that are left
form a shorter line, which is cut in the same way.
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

from img2shards.dataset.read.manifest import running_total, spans
from img2shards.errors import UsageError

T = TypeVar("T")


class LoaderShape(NamedTuple):
    """How a line is cut."""

    ranks: int
    workers: int
    batch_size: int

    @classmethod
    def of(cls, ranks: int, workers: int, batch_size: int) -> "LoaderShape":
        """The order of a single worker does not depend on the batch size."""
        return cls(ranks, workers, batch_size) if workers > 1 else cls(ranks, 1, 1)


class Phase(NamedTuple):
    """A part of an epoch that was read in one shape."""

    shape: LoaderShape
    taken: int
    """The items that each rank has had."""

    @property
    def steps(self) -> int:
        return -(-self.taken // self.shape.batch_size)


@dataclass(frozen=True)
class Share:
    """One worker's stretch of the line."""

    start: int
    count: int
    delivered: int
    """How many of them the loader gave out before it was resumed."""


def worker_share(per_rank: int, rank: int, worker: int, workers: int, batch_size: int, step: int) -> Share:
    """A loader asks its workers for batches in turn. It always begins with the first, so on resuming they rotate."""
    batches = -(-per_rank // batch_size)

    def among(first_batches: int, role: int) -> int:
        """The items that a role contributes to the first batches. Only the very last batch can be short."""
        turns = range(role, min(first_batches, batches), workers)
        return (len(turns) - 1) * batch_size + min(batch_size, per_rank - turns[-1] * batch_size) if turns else 0

    role = (worker + step) % workers
    start = rank * per_rank + sum(among(batches, earlier) for earlier in range(role))
    return Share(start, among(batches, role), among(step, role))


def laps(numbers: range, length: int) -> Iterator[tuple[int, range]]:
    """Lay a range over a line that begins again at its end: each lap that it touches, and its part of that lap."""
    for lap in range(numbers.start // length, -(-numbers.stop // length)) if numbers else ():
        yield lap, range(max(numbers.start - lap * length, 0), min(numbers.stop - lap * length, length))


class ShuffleBuffer:
    """Draws the numbers of a share in a shuffled order. Past draws are replayed on numbers, with nothing read."""

    def __init__(self, share: Share, size: int, seed: str | None) -> None:
        self._stop = share.start + share.count
        self._random = random.Random(f"{seed}/{share.start}").random
        first, replay = share.start, share.delivered
        if seed is None:
            first, size, replay = first + replay, 1, 0
        self._waiting = list(range(first, min(first + size, self._stop)))
        self._following = first + len(self._waiting)
        for _ in range(replay):
            self._draw()

    def _draw(self) -> int:
        waiting = self._waiting
        slot = int(self._random() * len(waiting))
        number = waiting[slot]
        if self._following < self._stop:
            waiting[slot] = self._following
            self._following += 1
        else:
            waiting[slot] = waiting[-1]
            waiting.pop()
        return number

    def undrawn(self) -> list[range]:
        ranges: list[range] = []
        for each in (
            *(range(number, number + 1) for number in sorted(self._waiting)),
            range(self._following, self._stop),
        ):
            if ranges and ranges[-1].stop == each.start:
                ranges[-1] = range(ranges[-1].start, each.stop)
            elif each:
                ranges.append(each)
        return ranges

    def shuffle(self, items: Iterable[T]) -> Iterator[T]:
        """Given the items of `undrawn`, in its order, give them in the order of the draws."""
        numbered = zip(itertools.chain.from_iterable(self.undrawn()), items, strict=True)
        held: dict[int, T] = {}
        while self._waiting:
            wanted = self._draw()
            while wanted not in held:
                number, item = next(numbered)
                held[number] = item
            yield held.pop(wanted)


@dataclass(frozen=True)
class Epoch:
    """What is left of an epoch's line after some phases."""

    length: int
    """Of the whole line."""
    repeat: bool
    """Where the ranks do not divide the line, it begins again. Otherwise its last few items are left out."""
    seed: str | None
    buffer_size: int
    past: tuple[Phase, ...] = ()

    def per_rank(self, ranks: int) -> int:
        return self._per_rank(self._lengths()[-1], ranks)

    def read(
        self, phase: Phase, rank: int, worker: int, read_line: Callable[[list[range]], Iterator[T]], skip: int = 0
    ) -> Iterator[T]:
        """Give one worker's items from where a phase stands, less the first `skip`."""
        ranks, workers, batch_size = phase.shape
        share = worker_share(self.per_rank(ranks), rank, worker, workers, batch_size, phase.steps)
        buffer = ShuffleBuffer(replace(share, delivered=share.delivered + skip), self.buffer_size, self.seed)
        ranges, lengths = buffer.undrawn(), self._lengths()
        for depth in reversed(range(len(lengths))):
            ranges = [part for each in ranges for _, part in laps(each, lengths[depth])]
            if depth:
                ranges = self._before(self.past[depth - 1], lengths[depth - 1], ranges)
        return buffer.shuffle(read_line(ranges))

    def _per_rank(self, length: int, ranks: int) -> int:
        return -(-length // ranks) if self.repeat else length // ranks

    def _lengths(self) -> list[int]:
        """Of the line before each phase, and after the last."""
        lengths = [self.length]
        for (ranks, _, _), taken in self.past:
            lengths.append(max(lengths[-1], ranks * self._per_rank(lengths[-1], ranks)) - ranks * taken)
        return lengths

    def _before(self, phase: Phase, length: int, ranges: Sequence[range]) -> list[range]:
        """Where some of the items that a phase left lay on the line that it began with."""
        ranks, workers, batch_size = phase.shape
        per_rank = self._per_rank(length, ranks)
        first_rank = [worker_share(per_rank, 0, worker, workers, batch_size, phase.steps) for worker in range(workers)]
        first_rank.sort(key=lambda share: share.start)
        shares = [replace(share, start=share.start + rank * per_rank) for rank in range(ranks) for share in first_rank]
        shares.append(Share(ranks * per_rank, max(0, length - ranks * per_rank), 0))
        share_starts = running_total(share.count - share.delivered for share in shares)

        @cache
        def left_of(share: int) -> tuple[list[range], Sequence[int]]:
            left = ShuffleBuffer(shares[share], self.buffer_size, self.seed).undrawn()
            return left, running_total(map(len, left))

        found = []
        for each in ranges:
            for share, start, stop in spans(share_starts, each.start, each.stop):
                left, starts = left_of(share)
                found += [left[index][begin:end] for index, begin, end in spans(starts, start, stop)]
        return found


ANY_SHAPE = LoaderShape(0, 0, 0)
"""Of a position that was given as a step, which means a step of whatever shape goes on from there."""


@dataclass(frozen=True)
class Position:
    """An epoch, and the phases that have been read of it."""

    epoch: int = 0
    phases: tuple[Phase, ...] = ()
    finished: bool = False
    """The ranks have had all that the epoch held for them."""
    shards: tuple[str, ...] | None = None
    """With `allow_partial`, which shards of each folder the epoch has. None stands for those of a complete folder."""

    def split(self, shape: LoaderShape) -> tuple[tuple[Phase, ...], Phase]:
        """The phases that are over, and the one in which this shape goes on."""
        if self.phases and self.phases[-1].shape in (shape, ANY_SHAPE):
            return self.phases[:-1], Phase(shape, self.phases[-1].taken)
        return self.phases, Phase(shape, 0)

    def to_state(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        """Plain data, which JSON and `torch.load(weights_only=True)` both keep."""
        phases = [shape._asdict() | {"taken": taken} for shape, taken in self.phases]
        return {
            "epoch": self.epoch,
            "phases": phases,
            "finished": self.finished,
            "shards": list(self.shards or ()),
            "stream": dict(identity),
        }

    @staticmethod
    def shards_in(state: Mapping[str, Any]) -> tuple[str, ...] | None:
        return tuple(state.get("shards", ())) or None

    @classmethod
    def from_state(cls, state: Mapping[str, Any], identity: Mapping[str, Any]) -> "Position":
        """Between epochs the stream may have changed. Within one, that would repeat some samples and miss others."""
        try:
            phases = (
                Phase(LoaderShape(*(each[name] for name in LoaderShape._fields)), each["taken"])
                for each in state["phases"]
            )
            position = cls(int(state["epoch"]), tuple(phases), bool(state["finished"]), cls.shards_in(state))
            changed = [name for name, value in identity.items() if state["stream"][name] != value]
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError("This is not a state_dict() of a ShardStream or a ShardLoader.") from error
        if not changed:
            return position
        if position.finished or not position.phases:
            return cls(position.epoch + position.finished)
        name = changed[0]
        difference = "other samples" if name == "samples" else f"{name}={state['stream'][name]}, not {identity[name]}"
        raise UsageError(
            f"The checkpoint is from the middle of epoch {position.epoch} of a stream with {difference}. Resume with "
            f"the same folders and arguments, or call set_epoch({position.epoch + 1}) in place of loading it."
        )
