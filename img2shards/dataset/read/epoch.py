"""Who reads what in an epoch.

The shards, shuffled or not, form one line of samples. Each rank takes an equal stretch of it, and each of its loader
workers a stretch of whole batches within that. Stretches ignore the borders of shards, so neither their number nor
their sizes matter.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from img2shards.dataset.read.manifest import Manifest, running_total, spans
from img2shards.dataset.read.reader import read_span
from img2shards.formats.samples import StoredSample

T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """One worker's stretch of the line."""

    start: int
    count: int
    delivered: int
    """How many of them the loader gave out before it was resumed."""


def samples_per_rank(total: int, world_size: int, repeat: bool) -> int:
    return -(-total // world_size) if repeat else total // world_size


def worker_share(per_rank: int, rank: int, worker: int, workers: int, batch_size: int, step: int) -> Share:
    """A loader asks its workers for batches in turn. It always begins with the first, so on resuming they rotate."""
    batches = -(-per_rank // batch_size)

    def among(first_batches: int, role: int) -> int:
        """The samples that a role contributes to the first batches. Only the very last batch can be short."""
        turns = range(role, min(first_batches, batches), workers)
        return (len(turns) - 1) * batch_size + min(batch_size, per_rank - turns[-1] * batch_size) if turns else 0

    role = (worker + step) % workers
    start = rank * per_rank + sum(among(batches, earlier) for earlier in range(role))
    return Share(start, among(batches, role), among(step, role))


def read_line(manifest: Manifest, order: list[int], start: int, stop: int) -> Iterator[StoredSample]:
    """Past its end the line begins again."""
    starts = running_total(map(manifest.count, order))
    while start < stop:
        first = start % manifest.total
        last = min(manifest.total, first + stop - start)
        for position, begin, end in spans(starts, first, last):
            yield from read_span(manifest, order[position], begin, end)
        start += last - first


def through_buffer(
    read_from: Callable[[int], Iterator[T]], count: int, size: int, chance: random.Random, skip: int
) -> Iterator[T]:
    """Shuffle `count` items in a buffer. The first `skip` draws are made on numbers alone, so resuming reads little."""
    waiting = list(range(min(size, count)))
    following = len(waiting)

    def draw() -> int:
        nonlocal following
        slot = int(chance.random() * len(waiting))
        number = waiting[slot]
        if following < count:
            waiting[slot], following = following, following + 1
        else:
            waiting[slot] = waiting[-1]
            waiting.pop()
        return number

    for _ in range(skip):
        draw()
    if not waiting:
        return
    undrawn, unseen = set(waiting), following
    items = enumerate(read_from(min(waiting)), min(waiting))
    held: dict[int, T] = {}
    while waiting:
        wanted = draw()
        while wanted not in held:
            number, item = next(items)
            if number >= unseen or number in undrawn:
                held[number] = item
        yield held.pop(wanted)


def read_share(manifest: Manifest, share: Share, shuffle: str | None, buffer_size: int) -> Iterator[StoredSample]:
    """`shuffle` seeds the epoch, and is the same in every worker of every rank."""
    order = list(manifest.shards)

    def read_from(number: int) -> Iterator[StoredSample]:
        return read_line(manifest, order, share.start + number, share.start + share.count)

    if shuffle is None:
        return read_from(share.delivered)
    random.Random(shuffle).shuffle(order)
    chance = random.Random(f"{shuffle}/{share.start}")
    return through_buffer(read_from, share.count, buffer_size, chance, share.delivered)
