"""What the tests of the PyTorch backend share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch
import torch._dynamo  # Once here, and not in every rank.
import torch.distributed as dist
from conftest import Job
from torch import Tensor, nn

import allhands.torch

IS_NEW = torch.__version__ >= "2.14"
needs_backends = pytest.mark.skipif(not IS_NEW, reason="before PyTorch 2.14, a Backend cannot be written in Python")


def world(
    job: Job,
    size: int,
    body: Callable[[int], object],
    backend: str = "allhands",
    killed: Sequence[int] = (),
    **options: Any,
) -> list[Any]:
    """Runs `body` on each rank of a default group. The backend "switched" is "gloo", replaced."""

    def run(rank: int) -> object:
        if backend == "switched":
            allhands.torch.replace_gloo()
        name = "gloo" if backend == "switched" else backend
        dist.init_process_group(name, f"file://{job.store}", world_size=size, rank=rank, **options)
        job.await_formed(rank, size)
        result = body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return job.fork(size, run, killed)


def same(actual: Tensor, expected: Any) -> None:
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), check_stride=False)


def total(group: Any = None) -> float:
    """The sum of a 1 from each rank."""
    dist.all_reduce(data := torch.ones(1), group=group)
    return data.item()


def model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))


def batch(rank: int) -> Tensor:
    return torch.linspace(-1, 1 + rank, 24).view(4, 6)


def assert_trains(parallel: nn.Module, rank: int, tolerance: float = 1e-5) -> None:
    """`parallel` is a wrapped `model()` on one of two ranks, and must get the gradients of one process."""
    plain = model()
    for _ in range(3):
        ((plain(batch(0)).sum() + plain(batch(1)).sum()) / 2).backward()
        parallel(batch(rank)).sum().backward()
    for expected, actual in zip(plain.parameters(), parallel.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, atol=tolerance, rtol=tolerance)


def gloo_is_running() -> bool:
    return any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
