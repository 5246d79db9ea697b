"""Run the scheduler through random worlds, and compare it with the best fixed concurrency of each."""

import argparse
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.fetch.simulator.verdicts import LEAST_MEDIAN, LEAST_OF_WORST_HUNDREDTH, judge


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fetch.simulator", description=__doc__)
    parser.add_argument("--worlds", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    ratios, faulty = [], 0
    with ProcessPoolExecutor() as pool:
        for verdict in pool.map(judge, range(arguments.first, arguments.first + arguments.worlds)):
            faulty += bool(verdict.faults)
            ratios += [verdict.ratio] if verdict.ratio else []
            if verdict.faults or (verdict.ratio or 1) < LEAST_OF_WORST_HUNDREDTH:
                print(verdict, flush=True)
    median, worst = statistics.median(ratios), statistics.quantiles(ratios, n=100, method="inclusive")[0]
    print(f"{faulty} of {arguments.worlds:,} worlds broke a rule.")
    print(f"In {arguments.worlds - len(ratios):,}, every fixed concurrency lost rows to its own load.")
    print(
        f"Goodput against the best fixed concurrency: {median:.0%} in the median, {worst:.0%} at the worst hundredth."
    )
    return bool(faulty or median < LEAST_MEDIAN or worst < LEAST_OF_WORST_HUNDREDTH)


if __name__ == "__main__":
    sys.exit(main())
