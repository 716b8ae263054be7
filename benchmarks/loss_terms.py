"""Measure what the loss on all rows costs per evaluation, against the plain weighted mean.

The baseline is the same fit without the analysis of loss terms. The times are those of whole fits
divided by their evaluations, so they include the analysis of each window.

Run: python -m benchmarks.loss_terms [--device cuda]
"""

from contextlib import nullcontext
from statistics import median
from unittest.mock import patch

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.arguments import make_device_parser, suppress_messages
from benchmarks.clock import read_clock
from benchmarks.table import print_header, print_row
from lightning_qn import LBFGS, QuasiNewtonMixin
from lightning_qn.replay.objective import WindowObjective

ROW_COUNT, BATCH_COUNT, EPOCH_COUNT, ROUND_COUNT = 2_400, 3, 10, 15


def compute_masked_mean(scores, labels):
    mask = labels > 1
    return (scores.square().mean(1) * mask).sum() / mask.sum()


LOSSES = {
    "Plain mean": lambda model, scores, labels: cross_entropy(scores, labels),
    "Class weights": lambda model, scores, labels: cross_entropy(scores, labels, model.weights),
    "Sum": lambda model, scores, labels: cross_entropy(scores, labels, reduction="sum"),
    "Class weights and a masked mean": lambda model, scores, labels: (
        cross_entropy(scores, labels, model.weights) + 0.01 * compute_masked_mean(scores, labels)
    ),
    "Sum and a penalty": lambda model, scores, labels: (
        cross_entropy(scores, labels, reduction="sum") + model.network[0].weight.square().sum()
    ),
}


class Classifier(QuasiNewtonMixin, LightningModule):
    def __init__(self, compute_loss) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.network = torch.nn.Sequential(
            torch.nn.Linear(32, 128), torch.nn.Tanh(), torch.nn.Linear(128, 8)
        )
        self.register_buffer("weights", torch.linspace(0.5, 2, 8))
        self.compute_loss = compute_loss

    def training_step(self, batch):
        inputs, labels = batch
        return self.compute_loss(self, self.network(inputs), labels)

    def configure_optimizers(self):
        return LBFGS(self.parameters(), tolerance_grad=0, tolerance_change=0)


def time_evaluation(compute_loss, batches, device: str, *, analyzes: bool) -> float:
    """Return the milliseconds per evaluation of one fit."""
    model = Classifier(compute_loss)
    trainer = Trainer(barebones=True, accelerator=device, devices=1, max_epochs=EPOCH_COUNT)
    disabled = patch.object(
        WindowObjective, "apply_analysis", lambda _, analyzer, state, run: state
    )
    with nullcontext() if analyzes else disabled:
        start_time = read_clock(device)
        trainer.fit(model, DataLoader(batches, batch_size=None))
        seconds = read_clock(device) - start_time
    return 1e3 * seconds / trainer.optimizers[0].status.evaluations


def main() -> None:
    device = make_device_parser(__doc__).parse_args().device
    suppress_messages()
    torch.manual_seed(0)
    inputs = torch.randn(ROW_COUNT, 32, device=device)
    labels = torch.randint(8, (ROW_COUNT,), device=device)
    batches = list(zip(inputs.chunk(BATCH_COUNT), labels.chunk(BATCH_COUNT), strict=True))
    print_header(
        f"Time per evaluation on {device}",
        ["Loss", "Weighted mean, ms", "Loss on all rows, ms", "Median paired overhead"],
    )
    for name, compute_loss in LOSSES.items():
        times = {False: [], True: []}
        for round_index in range(ROUND_COUNT):
            for analyzes in (True, False) if round_index % 2 else (False, True):
                times[analyzes].append(
                    time_evaluation(compute_loss, batches, device, analyzes=analyzes)
                )
        overhead = median(new / old for old, new in zip(times[False], times[True], strict=True)) - 1
        print_row(name, median(times[False]), median(times[True]), f"{overhead:+.1%}")


if __name__ == "__main__":
    main()
