"""Every simulated world in which the scheduler has ever lost a row, been rude to a host or been slow."""

import pytest

from tests.fetch.simulator.runs import scheduled
from tests.fetch.simulator.verdicts import LEAST_OF_WORST_HUNDREDTH, faults_of, judge
from tests.fetch.simulator.worlds import random_world


def still(seed, reason):
    return pytest.param(seed, marks=pytest.mark.xfail(reason=reason, strict=True))


BROKE_A_RULE = (
    *(68, 228, 310, 318, 324, 356, 407, 509, 664, 743, 746, 791, 850, 862, 904, 912, 940, 964),
    *(1085, 1147, 1189, 1197, 1251, 1395, 1502, 1513, 1682, 1727, 1903, 1953),
    still(2227, "a row is lost where eight processes share a host that takes one request at a time"),
)
WAS_SLOW = (
    *(7, 9, 10, 11, 18, 21, 23, 26, 30, 35, 37, 46, 48, 50, 51, 55, 56, 63, 69, 72, 82, 86, 116, 120, 122, 144),
    *(147, 150, 157, 161, 169, 173, 188, 200, 207, 214, 223, 229, 230, 232, 234, 236, 244),
    *(still(seed, "a short run pays a whole timeout to find its router's limit") for seed in (6, 158, 187, 203, 233)),
    still(83, "a flaky host beside a rate-limited one is slowed for too long"),
)


@pytest.mark.parametrize("seed", BROKE_A_RULE)
def test_a_world_that_once_broke_a_rule(seed):
    assert faults_of(scheduled(random_world(seed))) == []


@pytest.mark.parametrize("seed", [719, 818, 852, 1085, 1189, 1727, 1864])
def test_a_tail_of_hanging_urls_ends_in_minutes(seed):
    assert scheduled(random_world(seed)).seconds < 900


@pytest.mark.parametrize("seed", WAS_SLOW)
def test_a_world_that_was_once_slow(seed):
    verdict = judge(seed)
    assert verdict.faults == []
    assert verdict.ratio is None or verdict.ratio >= LEAST_OF_WORST_HUNDREDTH
