"""Measure the peak memory and the time that checkpoints add to a fit of train.py.

Run: python -m benchmarks.checkpointing [--parameters 5000000] [--epochs 10]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule, LightningModule

from benchmarks.command import TRAIN_SCRIPT
from benchmarks.table import print_header, print_row

TASK_CONFIG = """# @package _global_
model: {{_target_: benchmarks.checkpointing.Quadratic, parameter_count: {parameter_count}}}
data: {{_target_: benchmarks.checkpointing.SingleBatch}}
"""


class Quadratic(LightningModule):
    """An ill-conditioned quadratic, on which the history fills long before convergence."""

    def __init__(self, parameter_count: int) -> None:
        super().__init__()
        self.weights = torch.nn.Parameter(torch.ones(parameter_count))
        self.register_buffer("curvature", torch.logspace(-6, 0, parameter_count), persistent=False)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.curvature * self.weights.square()).sum()


class SingleBatch(LightningDataModule):
    """One batch, which the loss does not depend on."""

    def train_dataloader(self) -> torch.utils.data.DataLoader:
        return torch.utils.data.DataLoader(torch.zeros(1, 1))


def measure_run(parameter_count: int, *overrides: str) -> tuple[float, float]:
    """Return the peak resident memory in GB and the wall time of one run, on Linux."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "task", "quadratic.yaml")
        config_path.parent.mkdir()
        config_path.write_text(TASK_CONFIG.format(parameter_count=parameter_count))
        command = [sys.executable, TRAIN_SCRIPT, "--config-dir", directory, "task=quadratic"]
        command += [f"hydra.run.dir={directory}/run", "trainer.accelerator=cpu", *overrides]
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        raise RuntimeError(f"train.py failed with wait status {status}.")
    return usage.ru_maxrss * 1024 / 1e9, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=5_000_000)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    title = f"Checkpoints with {options.parameters:,} parameters"
    print_header(title, ["enable_checkpointing", "Peak memory, GB", "Command, s"])
    for is_enabled in ("false", "true"):
        overrides = [
            f"trainer.max_epochs={options.epochs}",
            f"trainer.enable_checkpointing={is_enabled}",
        ]
        print_row(is_enabled, *measure_run(options.parameters, *overrides))


if __name__ == "__main__":
    main()
