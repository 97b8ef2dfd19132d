"""Times `allhands status` on a large job, and what being asked costs a small one.

python python/benches/status.py PATH/TO/allhands

Use release builds of the command and of this package, and an idle machine. The small job's two ranks
share one core and the command has another, so that only the ranks' own work of answering counts.
"""

import json
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

import allhands

RANKS, HUNG, FROZEN = 256, 7, [3, 100, 200]
ROUNDS = 51


def ask(pid: int) -> tuple[float, list[int]]:
    """The seconds that an answer takes, and its suspects."""
    began = time.perf_counter()
    command = [sys.argv[1], "status", "--pid", str(pid), "--json", "--stuck-after", "2s"]
    answer = subprocess.run(command, check=False, capture_output=True)
    return time.perf_counter() - began, json.loads(answer.stdout)["suspects"]


def connect(store: str, rank: int, size: int) -> allhands.Group:
    os.environ.update(ALLHANDS_STORE=store, ALLHANDS_RANK=str(rank), ALLHANDS_SIZE=str(size))
    os.environ.update(ALLHANDS_INTERFACE="lo", ALLHANDS_LIVENESS_TIMEOUT="60s")
    return allhands.Group.from_env()


@contextmanager
def children(work: Callable[[int], None], count: int) -> Iterator[list[int]]:
    pids = []
    for index in range(count):
        if (pid := os.fork()) == 0:
            try:
                work(index)
            finally:
                os._exit(0)
        pids.append(pid)
    try:
        yield pids
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def large_job(store: str) -> None:
    formed, tell = os.pipe()

    def hang(rank: int) -> None:
        group = connect(store, rank, RANKS)
        group.barrier()
        os.write(tell, b".")
        if rank != HUNG:
            group.barrier()
        signal.pause()

    with children(hang, RANKS) as pids:
        for _ in pids:
            os.read(formed, 1)
        time.sleep(4)
        for frozen in ([], FROZEN):
            for rank in frozen:
                os.kill(pids[rank], signal.SIGSTOP)
            times, suspects = zip(*(ask(pids[0]) for _ in range(3)))
            print(f"{RANKS} ranks, {len(frozen)} frozen: at most {max(times):.2f} s, suspects {suspects[-1]}")


def small_job(store: str) -> None:
    theirs, own, *_ = sorted(os.sched_getaffinity(0))
    calls = memoryview(mmap.mmap(-1, 8)).cast("Q")

    def work(rank: int) -> None:
        os.sched_setaffinity(0, {theirs})
        group, data = connect(store, rank, 2), array("f", bytes(64 << 10))
        while True:
            group.allreduce(data)
            if rank == 0:
                calls[0] += 1

    def calls_a_second(pid: int | None) -> float:
        before, began = calls[0], time.perf_counter()
        for _ in range(3):
            time.sleep(max(0.1 - (ask(pid)[0] if pid else 0), 0))
        return (calls[0] - before) / (time.perf_counter() - began)

    with children(work, 2) as pids:
        os.sched_setaffinity(0, {own})
        time.sleep(1)
        ratio = median(calls_a_second(None) / calls_a_second(pids[0]) for _ in range(ROUNDS))
        print(f"asked ten times a second, a job is slower by {ratio - 1:.1%}")


for job in (large_job, small_job):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job(folder)
