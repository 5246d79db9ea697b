"""Stand-ins for a DataLoader and a ShardStream, so that the planning is tested without torch."""

import itertools

from img2shards.dataset.read.presentation import Presentation
from img2shards.dataset.read.reader import open_for_reading
from img2shards.train.epoch import Position
from img2shards.train.plan import Plan
from img2shards.train.source import SourceFolder


def in_turn(workers, batch_size):
    """The batches that a DataLoader would give: one from each worker in turn."""
    queues = [[items[at : at + batch_size] for at in range(0, len(items), batch_size)] for items in map(list, workers)]
    return [batch for turn in itertools.zip_longest(*queues) for batch in turn if batch]


def source(folder, where=None, cache=None, metadata=False):
    return SourceFolder(Presentation(open_for_reading(folder, False, None), False, metadata, None), where, cache)


def batches(plan, position, ranks=1, workers=1, batch_size=1):
    """Of each rank."""
    shape = plan.shape(ranks, workers, batch_size)
    return [
        in_turn([plan.read(position, shape, rank, worker) for worker in range(workers)], batch_size)
        for rank in range(ranks)
    ]


def samples(plan, epoch=0, **shape):
    return flat(batches(plan, Position(epoch), **shape))


def flat(ranks):
    return [item for steps in ranks for batch in steps for item in batch]


def plan_of(*arguments, seed=None, **options):
    return Plan([source(*arguments, **options)], seed=seed, buffer_size=4)
