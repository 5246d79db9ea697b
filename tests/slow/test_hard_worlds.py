"""Every simulated world in which the scheduler has ever lost a row, been rude to a host or been slow."""

import pytest

from tests.fetch.simulator.verdicts import LEAST_OF_WORST_HUNDREDTH, judge

SEEDS = (
    *(6, 7, 9, 10, 11, 18, 21, 23, 26, 30, 35, 37, 46, 48, 50, 51, 55, 56, 63, 68, 69, 82, 83, 86, 116, 120, 122, 144),
    *(147, 150, 157, 158, 161, 169, 173, 187, 188, 200, 203, 207, 214, 223, 228, 229, 230, 232, 233, 234, 236, 244),
)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_world_that_once_failed(seed):
    verdict = judge(seed)
    assert verdict.faults == []
    assert verdict.ratio is None or verdict.ratio >= LEAST_OF_WORST_HUNDREDTH
