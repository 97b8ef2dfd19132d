"""Fits a line by gradient descent with NumPy, and carries on when a rank is killed.

allhands run -n 4 --min-ranks 2 -- python python/examples/survive.py --kill 2
"""

import argparse
import os
import signal

import numpy as np

import allhands

STEPS = 200
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kill", type=int, metavar="RANK", help="have this rank kill itself halfway")
victim = parser.parse_args().kill

points = np.random.default_rng(0).normal(size=(10_000, 3))
targets = points @ [2.0, -3.0, 0.5]

with allhands.Group.from_env() as group:
    is_victim = group.rank == victim
    # A failed call may have ended on some ranks only, so the weights of the step before are kept too.
    step, weights, has_failed = 0, {0: np.zeros(3)}, False
    while step < STEPS or has_failed:
        try:
            if has_failed:
                group.shrink()
                step, has_failed = group.agree_on_step(step) or 0, False
            if is_victim and step == STEPS // 2:
                os.kill(os.getpid(), signal.SIGKILL)
            mine = slice(group.rank, None, group.size)
            gradient = points[mine].T @ (points[mine] @ weights[step] - targets[mine])
            group.allreduce(gradient)
            weights = {step: weights[step], step + 1: weights[step] - 0.1 * gradient / len(points)}
            step += 1
        except allhands.Error as error:
            # Only a lost rank or link is worth another try. Any other error would come again.
            if error.kind not in ("Exited", "Frozen", "Left", "Stalled"):
                raise
            print(f"lost {error.culprits}: {error}")
            has_failed = True
    if group.rank == 0:
        print(f"{group.size} ranks finished with the weights {weights[step].round(3).tolist()}")
