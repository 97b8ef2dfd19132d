"""Times `allhands status` on a large job, and what being asked costs a small one.

python python/benches/status.py PATH/TO/allhands

Use release builds of the command and of this package, and an idle machine. The small job's two ranks
share one core and the command has another, so that only the ranks' own work of answering counts.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from array import array
from statistics import median

import allhands

RANKS, HUNG, FROZEN = 256, 7, [3, 100, 200]
ROUNDS, CALLS = 15, 20_000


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


def large_job(store: str) -> None:
    pids, (formed, tell) = [], os.pipe()
    for rank in range(RANKS):
        if (pid := os.fork()) == 0:
            group = connect(store, rank, RANKS)
            group.barrier()
            os.write(tell, b".")
            if rank != HUNG:
                group.barrier()
            signal.pause()
        pids.append(pid)
    try:
        for _ in pids:
            os.read(formed, 1)
        time.sleep(4)
        for frozen in ([], FROZEN):
            for rank in frozen:
                os.kill(pids[rank], signal.SIGSTOP)
            times, suspects = zip(*(ask(pids[0]) for _ in range(5)))
            print(f"{RANKS} ranks, {len(frozen)} frozen: at most {max(times):.2f} s, suspects {suspects[-1]}")
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def small_job(store: str) -> None:
    own, other, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {own})
    rank = int((child := os.fork()) == 0)
    group, data, asking = connect(store, rank, 2), array("f", bytes(256 << 10)), threading.Event()

    def keep_asking() -> None:
        os.sched_setaffinity(0, {other})
        while asking.wait():
            time.sleep(max(0.1 - ask(child)[0], 0))

    def seconds(asked: bool) -> float:
        (asking.set if asked else asking.clear)()
        began = time.perf_counter()
        for _ in range(CALLS):
            group.allreduce(data)
        return time.perf_counter() - began

    if rank == 0:
        threading.Thread(target=keep_asking, daemon=True).start()
    ratio = median(seconds(True) / seconds(False) for _ in range(ROUNDS))
    if rank == 0:
        print(f"asked ten times a second, a job takes {ratio - 1:+.1%} longer")


for job in (large_job, small_job):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job(folder)
