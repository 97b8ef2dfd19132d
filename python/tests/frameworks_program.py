"""Fits a line with the framework that the argument names, and writes what this rank ends with."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
NETWORK, ROWS = nn.Linear(3, 1), torch.randn(21, 3)


def loss_of(network: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(network(rows), rows.sum(1, keepdim=True))


def with_accelerate() -> Any:
    from accelerate import Accelerator

    accelerator, optimizer = Accelerator(cpu=True), torch.optim.SGD(NETWORK.parameters(), 0.1)
    network, optimizer, loader = accelerator.prepare(NETWORK, optimizer, DataLoader(ROWS, 4))
    gathered = []
    for rows in loader:
        accelerator.backward(loss_of(network, rows))
        optimizer.step()
        optimizer.zero_grad()
        gathered += accelerator.gather_for_metrics(rows).tolist()
    return gathered


def with_lightning() -> Any:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = NETWORK

        def training_step(self, rows: torch.Tensor) -> torch.Tensor:
            return loss_of(self.network, rows)

        def validation_step(self, rows: torch.Tensor) -> None:
            self.log("loss", loss_of(self.network, rows), sync_dist=True)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, enable_progress_bar=False)
    trainer.fit(Module(), DataLoader(ROWS, 4), DataLoader(ROWS, 4))
    return trainer.callback_metrics["loss"].item()


metrics = {"accelerate": with_accelerate, "lightning": with_lightning}[sys.argv[1]]()
threads = [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
result = {
    "metrics": metrics,
    "weights": NETWORK.weight.tolist(),
    "ranks": dist.get_world_size(),
    "gloo_is_running": any("gloo" in name for name in threads),
}
Path(f"{os.environ['RANK']}.json").write_text(json.dumps(result))
