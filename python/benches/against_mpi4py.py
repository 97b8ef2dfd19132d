"""Times `allhands.Group.allreduce` beside mpi4py's `Allreduce`, in place on NumPy arrays of float32.

mpiexec -n 2 python python/benches/against_mpi4py.py

Use a release build and an idle machine. The two take turns, and the speed-up is the median of the
rounds' ratios. The exit status is 1 if any is under the target.
"""

import sys
from statistics import median
from time import perf_counter

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import allhands

TARGET, ROUNDS = 1.5, 9
SIZES = [8 * 8**power for power in range(8)]

world, group = MPI.COMM_WORLD, allhands.Group.from_env()
if world.size != group.size or group.size < 2:
    sys.exit("start this with mpiexec, on two ranks or more")


def ours(data: NDArray[np.float32], calls: int) -> None:
    for _ in range(calls):
        group.allreduce(data)


def theirs(data: NDArray[np.float32], calls: int) -> None:
    in_place = MPI.IN_PLACE
    for _ in range(calls):
        world.Allreduce(in_place, data)


def microseconds(data: NDArray[np.float32]) -> list[float]:
    """One call of each, on the slowest rank."""
    calls, times = min(5000, max(5, (64 << 20) // data.nbytes)), []
    for contender in (ours, theirs):
        data.fill(1)
        contender(data, 1)
        assert (data == group.size).all()
        data.fill(0)
        contender(data, 1)
        began = perf_counter()
        contender(data, calls)
        times.append((perf_counter() - began) / calls * 1e6)
    return [max(ranks) for ranks in zip(*group.allgather_objects(times))]


missed = False
for size in SIZES:
    buffer = np.empty(size // 4, np.float32)
    rounds = [microseconds(buffer) for _ in range(ROUNDS)]
    mine, other = map(median, zip(*rounds))
    speedup = median(slow / fast for fast, slow in rounds)
    missed |= speedup < TARGET
    if group.rank == 0:
        print(f"{size:>9} B {mine:>10.2f} µs, mpi4py {other:>10.2f} µs {speedup:>6.2f}x", "MISSED" * (speedup < TARGET))
sys.exit(missed)
