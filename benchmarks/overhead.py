"""Measure the mixin's overhead over LBFGS alone, and over stock Lightning with Adam.

Run: python -m benchmarks.overhead [--device cuda]
"""

from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from benchmarks.arguments import make_device_parser, suppress_messages
from benchmarks.clock import read_clock
from benchmarks.interleaving import Baseline, InterleavedTimer
from benchmarks.table import print_header, print_row
from lightning_qn import LBFGS, QuasiNewtonMixin

EPOCH_COUNT = 40
CASES = {  # row count, layer sizes and batch count
    "Tiny network": (100, [8, 16, 1], 1),
    "Network": (3_000, [32, 128, 128, 1], 1),
    "Network, 8 batches": (4_000, [32, 128, 128, 1], 8),
    "Wide inputs": (8_000, [1_000, 8, 1], 1),
    "Large network": (8_000, [64, 256, 256, 1], 1),
}


class PlainModule(LightningModule):
    def __init__(self, layer_sizes: list[int], make_optimizer) -> None:
        super().__init__()
        torch.manual_seed(0)
        layers = []
        for input_size, output_size in pairwise(layer_sizes):
            layers += [torch.nn.Linear(input_size, output_size), torch.nn.Tanh()]
        self.network = torch.nn.Sequential(*layers[:-1])
        self.make_optimizer = make_optimizer

    def training_step(self, batch):
        inputs, targets = batch
        return (self.network(inputs) - targets).square().mean()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class MixinModule(QuasiNewtonMixin, PlainModule):
    pass


def fit_model(model, batches, device: str, epoch_count: int, *callbacks) -> None:
    options = {"accelerator": device, "devices": 1, "max_epochs": epoch_count}
    trainer = Trainer(barebones=True, callbacks=list(callbacks), **options)
    trainer.fit(model, DataLoader(batches, batch_size=None))


def generate_batches(row_count: int, feature_count: int, batch_count: int, device: str):
    inputs = torch.randn(row_count, feature_count, device=device)
    targets = inputs[:, :8].prod(1, keepdim=True).sin()
    return list(zip(inputs.chunk(batch_count), targets.chunk(batch_count), strict=True))


def print_overhead(name: str, baseline_times: np.ndarray, mixin_times: np.ndarray) -> None:
    """Print the median of each series of milliseconds, and the median of their paired ratios."""
    overhead = median(mixin_times / baseline_times) - 1
    print_row(name, median(baseline_times), median(mixin_times), f"{overhead:+.1%}")


def benchmark_lbfgs_overhead(
    name: str, row_count: int, layer_sizes: list[int], batch_count: int, device: str
) -> None:
    make_optimizer = partial(LBFGS, tolerance_grad=0, tolerance_change=0)
    batches = generate_batches(row_count, layer_sizes[0], batch_count, device)
    model = PlainModule(layer_sizes, make_optimizer).to(device)

    def compute_losses():
        losses = map(model.training_step, batches)
        return losses if batch_count == 1 else (loss / batch_count for loss in losses)

    timer = InterleavedTimer(device, Baseline(model.configure_optimizers(), compute_losses))
    fit_model(MixinModule(layer_sizes, make_optimizer), batches, device, EPOCH_COUNT, timer)
    mixin_timings, baseline_timings = timer.compute_timings()
    print_overhead(name, baseline_timings.per_evaluation, mixin_timings.per_evaluation)


def benchmark_adam_overhead(device: str) -> None:
    batch_count, epoch_count = 100, 3
    batches = generate_batches(6_400, 32, batch_count, device)
    milliseconds = {PlainModule: [], MixinModule: []}
    for round_index in range(60):
        order = (PlainModule, MixinModule) if round_index % 2 else (MixinModule, PlainModule)
        for module_class in order:
            start_time = read_clock(device)
            fit_model(module_class([32, 64, 1], torch.optim.Adam), batches, device, epoch_count)
            seconds = read_clock(device) - start_time
            milliseconds[module_class].append(1e3 * seconds / (batch_count * epoch_count))
    print_overhead(
        "Adam, per step", np.array(milliseconds[PlainModule]), np.array(milliseconds[MixinModule])
    )


def main() -> None:
    device = make_device_parser(__doc__).parse_args().device
    suppress_messages()
    print_header(
        f"Time per evaluation on {device}",
        ["Model", "Without mixin, ms", "With mixin, ms", "Median paired overhead"],
    )
    for name, case in CASES.items():
        benchmark_lbfgs_overhead(name, *case, device)
    benchmark_adam_overhead(device)


if __name__ == "__main__":
    main()
