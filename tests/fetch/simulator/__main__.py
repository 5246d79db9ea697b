"""Run the scheduler through random worlds, and compare it with the best fixed concurrency of each."""

import argparse
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.fetch.simulator.runs import judge

LEAST_MEDIAN, LEAST_OF_WORST_HUNDREDTH = 0.9, 0.7
FIRST_UNTUNED_SEED = 1_000_000
"""Tune the rules on lower seeds only, so that the figures say how they do in worlds that they have not met."""


def totals(title, verdicts):
    ratios = [verdict.ratio for verdict in verdicts if verdict.ratio]
    median = statistics.median(ratios or [0])
    worst = statistics.quantiles(ratios, n=100, method="inclusive")[0] if len(ratios) > 1 else median
    print(f"| {title} | {len(ratios):,} | {median:.0%} | {worst:.0%} |")
    return median >= LEAST_MEDIAN and worst >= LEAST_OF_WORST_HUNDREDTH


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fetch.simulator", description=__doc__)
    parser.add_argument("--worlds", type=int, default=600, help="how many, with about a minute of work each")
    parser.add_argument("--hours", type=int, default=4, help="how many more, with an hour of work each")
    parser.add_argument("--first", type=int, default=FIRST_UNTUNED_SEED, help="the first seed")
    parser.add_argument("--processes", type=int, default=None)
    arguments = parser.parse_args()
    lengths = [3600] * arguments.hours + [None] * arguments.worlds
    verdicts = []
    with ProcessPoolExecutor(arguments.processes) as pool:
        for verdict in pool.map(judge, range(arguments.first, arguments.first + len(lengths)), lengths):
            verdicts.append(verdict)
            if verdict.faults or (verdict.ratio or 1) < LEAST_OF_WORST_HUNDREDTH:
                print(verdict, flush=True)
    faulty = sum(bool(verdict.faults) for verdict in verdicts)
    print(f"{faulty} of {len(verdicts):,} worlds broke a rule, in {sum(verdict.rows for verdict in verdicts):,} rows.")
    print(
        f"In {sum(not verdict.ratio for verdict in verdicts):,}, every fixed concurrency lost rows to its own load.\n"
    )
    print("| Goodput against the best fixed concurrency | Worlds | Median | Worst hundredth |\n|---|---|---|---|")
    good = totals("All", verdicts)
    totals("With a router that drops connections", [verdict for verdict in verdicts if "router" in verdict.traits])
    totals("An hour long", verdicts[: arguments.hours])
    return bool(faulty) or not good


if __name__ == "__main__":
    sys.exit(main())
