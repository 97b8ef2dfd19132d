"""Random calls, each made under Gloo and under allhands. A program must see the same of both."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.distributed as dist
from conftest import Job
from torch import Tensor
from torch_support import IS_NEW, world

from allhands.torch._tensors import flattened

Op = dist.ReduceOp
CALLS_PER_SEED = 300
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]

# Gloo takes any tensor's memory for its elements in order, so it always gets the first layout.
LAYOUTS: list[Callable[[Tensor], Tensor]] = [
    torch.clone,
    torch.clone,
    lambda values: values.t().clone(memory_format=torch.contiguous_format).t(),
    lambda values: torch.stack([values, values], -1)[..., 0].detach(),
]


@dataclass
class Draw:
    """The choices for one call, on which all ranks agree. The values are small, so every sum is exact."""

    rank: int
    size: int
    root: int
    op: Any
    dtype: torch.dtype
    shape: tuple[int, int]
    splits: list[list[int]]
    values: torch.Generator
    layout: Callable[[Tensor], Tensor]

    def tensor(self, rows: int | None = None) -> Tensor:
        shape = (self.shape[0] if rows is None else rows, self.shape[1])
        lowest = 0 if self.dtype == torch.uint8 else -2
        return self.layout(torch.randint(lowest, 4, shape, generator=self.values).to(self.dtype))

    def parts(self) -> list[Tensor]:
        return [self.tensor() for _ in range(self.size)]

    def parts_on_root(self) -> list[Tensor] | None:
        return self.parts() if self.rank == self.root else None

    def whole(self) -> Tensor:
        return self.tensor(self.size * self.shape[0])

    def uneven(self) -> tuple[Any, ...]:
        received, sent = [row[self.rank] for row in self.splits], self.splits[self.rank]
        return self.tensor(sum(received)), self.tensor(sum(sent)), received, sent


CALLS: list[tuple[Any, Callable[[Draw], tuple[Any, ...]]]] = [
    (dist.all_reduce, lambda it: (it.tensor(), it.op)),
    (dist.all_reduce, lambda it: (it.tensor().float().to_sparse(1),)),
    (dist.all_reduce_coalesced, lambda it: ([it.tensor(), it.tensor(2)], it.op)),
    (dist.broadcast, lambda it: (it.tensor(), it.root)),
    (dist.reduce, lambda it: (it.tensor(), it.root, it.op)),
    (dist.all_gather, lambda it: (it.parts(), it.tensor())),
    (dist.all_gather_into_tensor, lambda it: (it.whole(), it.tensor())),
    (dist.all_gather_coalesced, lambda it: ([[part] for part in it.parts()], [it.tensor()])),
    (dist.gather, lambda it: (it.tensor(), it.parts_on_root(), it.root)),
    (dist.scatter, lambda it: (it.tensor(), it.parts_on_root(), it.root)),
    (dist.all_to_all_single, lambda it: (it.whole(), it.whole())),
    (dist.all_to_all_single, Draw.uneven),
]
if IS_NEW:  # An older Gloo lacks these, or sums whatever the reduction.
    CALLS.append((dist.reduce_scatter_tensor, lambda it: (it.tensor(), it.whole(), it.op)))
    CALLS.append((dist.reduce_scatter, lambda it: (it.tensor(), it.parts(), it.op)))
    CALLS.append((dist.all_to_all, lambda it: (it.parts(), it.parts())))
HAS_RESULT = (dist.all_reduce, dist.broadcast, dist.all_gather, dist.all_gather_into_tensor, dist.gather, dist.scatter)


def observe(seed: int, group: Any, is_ours: bool) -> tuple[str, list[Tensor], list[bool]]:
    """Makes one call. Gives its description, every tensor that it leaves, and which have a new version."""
    choose, rank, size = random.Random(seed), dist.get_rank(), dist.get_world_size()
    (function, make_arguments), dtype = choose.choice(CALLS), choose.choice(FLOATS + INTEGERS)
    ops = [Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX]
    ops += [Op.BAND, Op.BOR, Op.BXOR] if dtype in INTEGERS else [Op.AVG] * (IS_NEW and function is dist.all_reduce)
    shape = choose.choice([1, 2, 7, 3000]), choose.choice([1, 3, 16])
    splits = [[choose.randrange(4) for _ in range(size)] for _ in range(size)]
    root, op, async_op = choose.randrange(size), choose.choice(ops), choose.random() < 0.5
    layout = random.Random(seed + rank).choice(LAYOUTS) if is_ours else LAYOUTS[0]
    values = torch.Generator().manual_seed(seed * size + rank)
    arguments = make_arguments(Draw(rank, size, root, op, dtype, shape, splits, values, layout))
    tensors = [item for item in flattened(arguments) if isinstance(item, Tensor)]
    versions, first = [tensor._version for tensor in tensors], tensors[0].clone()

    work = function(*arguments, group=group, async_op=async_op)
    if async_op:
        work.wait()
    changed = [tensor._version != version for tensor, version in zip(tensors, versions)]
    if function is dist.reduce and rank != root and not is_ours:
        tensors = [first]  # Gloo leaves partial sums there, and we leave the input.
    if async_op and function in HAS_RESULT and (IS_NEW or function is not dist.all_gather_into_tensor):
        tensors += work.get_future().wait()
    description = f"seed {seed}: {function.__name__}, {op}, {dtype}, {shape}, root {root}, async_op={async_op}"
    return description, [tensor.to_dense() for tensor in tensors], changed


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_calls_leave_gloos_values_versions_and_results(job: Job, size: int) -> None:
    def body(rank: int) -> None:
        ours = dist.new_group(backend="allhands")
        for seed in range(1000 * size, 1000 * size + CALLS_PER_SEED):
            description, expected, expected_changes = observe(seed, None, is_ours=False)
            _, actual, changes = observe(seed, ours, is_ours=True)
            torch.testing.assert_close(actual, expected, msg=lambda text, it=description: f"{it}\n{text}")
            assert changes == expected_changes, description

    world(job, size, body, "gloo")
