"""Writes steps.json: twenty steps of PyTorch's optimisers, for the tests of the built-in rules.

Run it in this folder, with `torch` installed.
"""

import importlib
import json
from pathlib import Path
from typing import Any

# The project's checks run without PyTorch, and would refuse a plain import.
torch = importlib.import_module("torch")

STEPS, ROWS, WIDTH = 20, 6, 2
DECAY = 0.1
OTHER: dict[str, Any] = {"betas": (0.8, 0.95), "eps": 1e-3}

torch.manual_seed(0)
first = torch.randn(ROWS, WIDTH) / 2
rates = [0.05 * min((step + 1) / 4, 0.9 ** (step - 3)) for step in range(STEPS)]
# Ids repeat, the last row comes late, and one step has no rows.
ids = [torch.randint(ROWS - (step < 9), (4 * (step != 6),)) for step in range(STEPS)]
# The second column is so small that the place of epsilon matters.
gradients = [torch.randn(len(rows), WIDTH) * torch.tensor([1, 1e-7]) for rows in ids]


def short(tensor: Any) -> list[float]:
    """The shortest decimals that give the same 32-bit floats."""
    return [float(str(value)) for value in tensor.detach().flatten().numpy()]


def run(name: str, sparse: bool, lazy_decay: float = 0, **settings: Any) -> list[list[float]]:
    """The values after every fifth step."""
    table = torch.nn.Parameter(first.clone())
    optimiser = getattr(torch.optim, name)([table], lr=1, **settings)
    seen = []
    for rate, rows, gradient in zip(rates, ids, gradients):
        optimiser.param_groups[0]["lr"] = rate
        summed = torch.sparse_coo_tensor(rows[None], gradient, first.shape, check_invariants=True)
        table.grad = summed.coalesce() if sparse else summed.to_dense()
        # PyTorch has no sparse AdamW, so the decay of the rows in the step is done here.
        table.data[rows.unique()] *= 1 - rate * lazy_decay
        optimiser.step()
        seen.append(short(table))
    return seen[4::5]


results = {
    "torch": torch.__version__,
    "first": short(first),
    "rates": rates,
    "ids": [rows.tolist() for rows in ids],
    "gradients": [short(gradient) for gradient in gradients],
    "dense sgd": run("SGD", False),
    "sparse sgd": run("SGD", True),
    "dense momentum": run("SGD", False, momentum=0.9),
    "sparse momentum": run("SGD", True, momentum=0.9),
    "dense adagrad": run("Adagrad", False),
    "sparse adagrad": run("Adagrad", True),
    "dense adam": run("Adam", False),
    "sparse adam": run("SparseAdam", True),
    "dense adamw": run("AdamW", False, weight_decay=DECAY),
    "sparse adamw": run("SparseAdam", True, DECAY),
    "dense adamw_with": run("AdamW", False, weight_decay=DECAY, **OTHER),
    "sparse adamw_with": run("SparseAdam", True, DECAY, **OTHER),
}
lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
Path("steps.json").write_text(f"{{\n{lines}\n}}\n")
