"""What must hold in every world."""

from typing import NamedTuple

from tests.fetch.simulator.runs import best_fixed, scheduled
from tests.fetch.simulator.worlds import random_world

LEAST_MEDIAN, LEAST_OF_WORST_HUNDREDTH = 0.9, 0.7


class Verdict(NamedTuple):
    seed: int
    traits: list[str]
    faults: list[str]
    ratio: float | None
    """Of our goodput to that of the best fixed concurrency. None if each of those lost rows to its own load."""


def faults_of(result):
    lost = [f"{len(result.lost)} rows were lost to our own load"] if result.lost else []
    return [*lost, *result.rudeness[:1], *["the run did not finish"] * result.stranded]


def judge(seed):
    world = random_world(seed)
    result, best = scheduled(world), best_fixed(world)
    return Verdict(seed, world.traits, faults_of(result), result.goodput / best if best else None)
