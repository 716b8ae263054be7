"""Compare mini-batch L-BFGS with Adam after the same number of training_step calls.

Run: python -m benchmarks.mini_batch [--device cuda]
"""

import logging
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks.arguments import make_device_parser
from benchmarks.smooth_problems import compute_target_3d
from benchmarks.table import print_header, print_row
from lightning_qn import LBFGS, Adam, QuasiNewtonMixin
from lightning_qn.tasks.digits import DigitsDataModule

MAX_CALLS = 3000  # of training_step, including replays
BATCH_SIZE = 64
WEIGHT_DECAY = 1e-4
CONFIGURATIONS = {  # the optimizer, and the attributes to set on the module
    "Adam, `lr=1e-3`": (partial(Adam, lr=1e-3), {}),
    "Adam, `lr=1e-2`": (partial(Adam, lr=1e-2), {}),
    "`LBFGS`, `qn_window=1`": (LBFGS, {"qn_window": 1}),
    "`LBFGS`, `qn_window=4`": (LBFGS, {"qn_window": 4}),
    "`LBFGS`, `qn_window=4`, `qn_damping=False`": (LBFGS, {"qn_window": 4, "qn_damping": False}),
    '`LBFGS`, `qn_window="epoch"`': (LBFGS, {}),
}


class MiniBatchProblem(NamedTuple):
    make_data: Callable[[], tuple[Tensor, Tensor]]
    activation: type[nn.Module]
    output_count: int
    compute_loss: Callable[[Tensor, Tensor], Tensor]


def generate_noisy_data():
    inputs = 2 * torch.rand(20_000, 3) - 1
    return inputs, compute_target_3d(*inputs.T)[:, None] + 0.1 * torch.randn(len(inputs), 1)


PROBLEMS = {
    "ReLU classifier on digits": MiniBatchProblem(
        lambda: DigitsDataModule().train_rows, nn.ReLU, 10, cross_entropy
    ),
    "tanh regression, 20,000 noisy rows (held out)": MiniBatchProblem(
        generate_noisy_data, nn.Tanh, 1, mse_loss
    ),
}


class CallCountingModule(QuasiNewtonMixin, LightningModule):
    def __init__(self, network, compute_loss, make_optimizer) -> None:
        super().__init__()
        self.network = network
        self.compute_loss = compute_loss
        self.make_optimizer = make_optimizer
        self.call_count = 0

    def training_step(self, batch):
        self.call_count += 1
        inputs, targets = batch
        return self.compute_loss(self.network(inputs), targets)

    def configure_optimizers(self):
        options = {"weight_decay": WEIGHT_DECAY}
        if self.make_optimizer is LBFGS:
            options["callback"] = lambda status: self.call_count >= MAX_CALLS
        return self.make_optimizer(self.parameters(), **options)


class ShuffledLoader:
    def __init__(self, inputs, targets) -> None:
        self._inputs, self._targets = inputs, targets

    def __len__(self) -> int:
        return math.ceil(len(self._inputs) / BATCH_SIZE)

    def __iter__(self):
        for indices in torch.randperm(len(self._inputs)).tensor_split(len(self)):
            yield self._inputs[indices], self._targets[indices]


def measure_fit(
    problem: MiniBatchProblem, make_optimizer, attributes: dict, seed: int, device: str
) -> tuple[float, float]:
    """Return the final objective over all rows, and the seconds of the fit."""
    torch.manual_seed(0)
    inputs, targets = problem.make_data()
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(inputs.shape[1], 64), problem.activation(), nn.Linear(64, problem.output_count)
    )
    model = CallCountingModule(network, problem.compute_loss, make_optimizer)
    vars(model).update(attributes)
    trainer = Trainer(accelerator=device, devices=1, max_steps=MAX_CALLS, barebones=True)
    start_time = time.perf_counter()
    trainer.fit(model, ShuffledLoader(inputs.float(), targets))
    seconds = time.perf_counter() - start_time
    penalty = WEIGHT_DECAY / 2 * sum(param.square().sum() for param in network.parameters())
    return (problem.compute_loss(network(inputs.float()), targets) + penalty).item(), seconds


def main() -> None:
    device = make_device_parser(__doc__).parse_args().device
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print_header(
        f"Objective (seconds) after {MAX_CALLS} training_step calls on {BATCH_SIZE} rows each, "
        "medians of three seeds",
        ["Optimizer", *PROBLEMS],
    )
    for name, (make_optimizer, attributes) in CONFIGURATIONS.items():
        cells = []
        for problem in PROBLEMS.values():
            runs = [
                measure_fit(problem, make_optimizer, attributes, seed, device) for seed in (1, 2, 3)
            ]
            objectives, seconds = zip(*runs, strict=True)
            cells.append(f"{median(objectives):.4f} ({median(seconds):.1f})")
        print_row(name, *cells)


if __name__ == "__main__":
    main()
