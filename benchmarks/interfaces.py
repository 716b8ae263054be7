"""Runners for a linear problem through each interface: the optimizer, the mixin and train.py."""

import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from sklearn.datasets import dump_svmlight_file
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import DataLoader

from benchmarks.command import run_train_script
from benchmarks.linear_problems import LinearProblem
from benchmarks.time_to_target import TargetTimer
from lightning_qn import LBFGS, QuasiNewtonMixin, SparseRows, Status
from lightning_qn.outputs.curve import read_curve


class LinearProbe(QuasiNewtonMixin, LightningModule):
    def __init__(self, problem: LinearProblem, callback=None) -> None:
        super().__init__()
        feature_count = problem.inputs.shape[1]
        self.layer = torch.nn.Linear(feature_count, problem.output_count, dtype=torch.float64)
        for param in self.parameters():
            torch.nn.init.zeros_(param)
        self.penalties = {"weight_decay": problem.weight_decay, "l1": problem.l1}
        self.callback = callback

    def training_step(self, batch):
        inputs, labels = batch
        logits = self.layer(inputs)
        if logits.shape[1] == 1:
            return binary_cross_entropy_with_logits(logits[:, 0], labels)
        return cross_entropy(logits, labels)

    def configure_optimizers(self):
        groups = [{"params": [self.layer.weight], **self.penalties}, {"params": [self.layer.bias]}]
        return LBFGS(groups, callback=self.callback)


def make_full_batch(problem: LinearProblem):
    """Return all inputs and labels as one batch."""
    if isinstance(problem.inputs, np.ndarray):
        inputs = torch.from_numpy(problem.inputs).to(problem.device)
    else:
        inputs = SparseRows(problem.inputs)
    labels = torch.from_numpy(problem.labels).to(problem.device)
    if problem.output_count == 1:
        labels = labels.double()
    return inputs, labels


def fit_full_batch(model: LinearProbe, batch, device: str) -> None:
    trainer = Trainer(barebones=True, accelerator=device, devices=1, max_epochs=-1)
    trainer.fit(model, DataLoader([batch], batch_size=None))


def compute_optimal_loss(problem: LinearProblem) -> float:
    """Fit to convergence, verify optimality with the NumPy objective, and return the minimum."""
    model = LinearProbe(problem)
    fit_full_batch(model, make_full_batch(problem), problem.device)
    x = np.append(model.layer.weight.T.numpy(force=True), model.layer.bias.numpy(force=True))
    _, grad = problem.make_smooth_objective()(x)
    l1 = np.full(len(x), problem.l1)
    l1[-problem.output_count :] = 0  # the biases are not penalized
    violations = np.where(x == 0, np.abs(grad) - l1, np.abs(grad + l1 * np.sign(x)))
    assert violations.max() < 1e-7
    return problem.compute_objective(x)


def _record_status(timer: TargetTimer, status: Status) -> None:
    timer.evaluation_count = status.evaluations - 1  # record_loss adds one
    timer.record_loss(status.loss)


def run_mixin(problem: LinearProblem, timer: TargetTimer) -> None:
    batch = make_full_batch(problem)
    timer.start()
    fit_full_batch(LinearProbe(problem, partial(_record_status, timer)), batch, problem.device)


def run_optimizer(problem: LinearProblem, timer: TargetTimer) -> None:
    batch = make_full_batch(problem)
    timer.start()
    model = LinearProbe(problem, partial(_record_status, timer)).to(problem.device)
    optimizer = model.configure_optimizers()

    def closure():
        optimizer.zero_grad()
        loss = model.training_step(batch)
        loss.backward()
        return loss

    while not optimizer.status.finished:
        optimizer.step(closure)


def measure_train_script(problem: LinearProblem, target_loss: float, max_iterations: int) -> float:
    """Return the seconds to `target_loss` in curve.csv, which excludes startup and loading."""
    with tempfile.TemporaryDirectory() as directory:
        if isinstance(problem.inputs, np.ndarray):
            data_path = Path(directory, "data.npz")
            np.savez(data_path, x=problem.inputs, y=problem.labels)
        else:
            data_path = Path(directory, "data.svm")
            dump_svmlight_file(problem.inputs, problem.labels, str(data_path))
        run_directory = Path(directory, "run")
        run_train_script(
            run_directory,
            "task=linear",
            f"data.path={data_path}",
            f"trainer.accelerator={problem.device}",
            f"optimizer.weight_decay={problem.weight_decay}",
            f"optimizer.l1={problem.l1}",
            f"optimizer.stop.max_iterations={max_iterations}",
        )
        curve = read_curve(run_directory)
    return min((row.seconds for row in curve if row.loss <= target_loss), default=math.inf)
