#!/usr/bin/env python3
"""Times allhands beside Gloo, Open MPI and MPICH, and holds each speed-up against its target.

Run it on an otherwise idle machine. It needs g++, micromamba and Debian's libgloo-dev; the first
run installs the two MPIs and builds the drivers under ~/.cache. Contenders take turns in each
round. A speed-up is the median, over the rounds, of the rival's time over ours. The exit status
is 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import drivers
from suites import OPS, SUITES, Case

# Each round's microseconds, by contender and then by size.
Rounds = list[dict[str, list[float]]]


@contextmanager
def busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def run(case: Case, rounds: int) -> Rounds:
    hosts = [drivers.Host()] * case.ranks
    with busy_loops(len(os.sched_getaffinity(0)) if case.busy else 0):
        return [
            {name: drivers.measure(name, hosts, case.op, case.sizes) for name in case.contenders()}
            for _ in range(rounds)
        ]


def judge(case: Case, rounds: Rounds) -> list[str]:
    """Prints the case's table and returns a line for each missed target."""
    print(f"\n{case.title()}")
    print(f"{'bytes':>10} {'ours µs':>12} {'rival':>15} {'rival µs':>12} {'speed-up':>9} target")
    missed = []
    for rival, targets in case.targets.items():
        for i, (size, target) in enumerate(zip(case.sizes, targets, strict=True)):
            ours = [times[case.ours][i] for times in rounds]
            theirs = [min(times[name][i] for name in rival.split("|")) for times in rounds]
            speedup = median(t / o for t, o in zip(theirs, ours, strict=True))
            print(
                f"{size:>10} {median(ours):>12.3f} {rival:>15} {median(theirs):>12.3f} "
                f"{speedup:>8.2f}x {target:>5.3g}x{'  MISSED' if speedup < target else ''}",
                flush=True,
            )
            if speedup < target:
                missed.append(
                    f"{case.title()}, {size} B: {speedup:.2f}x {rival}, not {target:.3g}x"
                )
    return missed


def figures(case: Case, rounds: Rounds) -> dict[str, object]:
    medians = {
        name: [median(times[name][i] for times in rounds) for i in range(len(case.sizes))]
        for name in case.contenders()
    }
    return {"title": case.title(), "ours": case.ours, "bytes": case.sizes, "us": medians}


def smallest(case: Case) -> Case:
    """The case at its first size alone, made tiny, with nothing to miss."""
    targets = {rival: [0.0] for rival in case.targets}
    return replace(case, sizes=[min(case.sizes[0], 1024)], targets=targets, busy=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{' '.join(SUITES)} (default: all)"
    )
    parser.add_argument("--op", action="append", choices=[*OPS, "startup"], help="only these")
    parser.add_argument("--ranks", action="append", type=int, help="only at this many ranks")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures, for plot.py")
    parser.add_argument(
        "--check", action="store_true", help="only see that all runs: tiny sizes, no optimisation"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite: {' '.join(sorted(unknown))}")
    cases = [
        smallest(case) if options.check else case
        for name in options.suites or SUITES
        for case in SUITES[name]
        if case.op in (options.op or [case.op]) and case.ranks in (options.ranks or [case.ranks])
    ]
    if not cases or options.rounds < 1:
        parser.error("that leaves nothing to measure")
    drivers.build({name for case in cases for name in case.contenders()}, not options.check)
    missed, saved = [], []
    for case in cases:
        rounds = run(case, 1 if options.check else options.rounds)
        missed += judge(case, rounds)
        saved.append(figures(case, rounds))
        if options.json:
            options.json.write_text(json.dumps(saved, indent=1) + "\n")
    verdict = "every driver ran" if options.check else "every target met"
    print(f"\n{len(missed)} missed:" if missed else f"\n{verdict}", *missed, sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
