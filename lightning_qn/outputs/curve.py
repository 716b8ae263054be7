"""curve.csv: the objective and the gradient norm over the course of a run."""

import csv
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch.optim import Optimizer
from typing_extensions import override

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.dispatch import get_closure_optimizer, get_penalized_groups, get_status
from lightning_qn.optim.penalties import compute_penalty
from lightning_qn.optim.vectors.parameters import get_parameters
from lightning_qn.replay.reduction import WeightedMeanReducer, extract_loss
from lightning_qn.trainer.communication import create_communicator
from lightning_qn.trainer.fsdp import is_fsdp2_strategy
from lightning_qn.trainer.internals import sync_epoch_metrics

_CURVE_FILENAME = "curve.csv"
_HEADER = "iteration,seconds,loss,grad_norm\n"
# Reading a first-order optimizer's loss or gradient synchronizes the device, so it is sampled.
_SAMPLING_INTERVAL = 20


class CurveRow(NamedTuple):
    """One row of curve.csv.

    Attributes:
        iteration: The number of iterations so far. A first-order step counts as one.
        seconds: The training time so far, including that before a resume.
        loss: The objective, including penalties.
        grad_norm: The largest absolute entry of the gradient.
    """

    iteration: float
    seconds: float
    loss: float
    grad_norm: float


def read_curve(output_directory: Path) -> list[CurveRow]:
    """Return the rows of a run's curve.csv, or none if it does not exist.

    A last line without a newline, which a crash may have truncated, is ignored.
    """
    path = output_directory / _CURVE_FILENAME
    if not path.exists():
        return []
    *complete_lines, _ = path.read_text().split("\n")
    return [
        CurveRow(
            iteration=float(cells["iteration"]),
            seconds=float(cells["seconds"]),
            loss=float(cells["loss"]),
            grad_norm=float(cells["grad_norm"]),
        )
        for cells in csv.DictReader(complete_lines)
    ]


class CurveWriter(Callback):
    """A callback that writes a row for each quasi-Newton iteration and each first-order epoch.

    A first-order row holds the weighted mean loss of the epoch's batches plus the penalty, and the
    gradient norm of a recent batch.

    Attributes:
        latest_row: The most recent values. Within a first-order epoch, they are those of one batch.
    """

    def __init__(self, output_directory: Path) -> None:
        self.latest_row = CurveRow(iteration=0, seconds=0.0, loss=math.nan, grad_norm=math.nan)
        self._output_directory = output_directory
        self._start_time = 0.0
        self._epoch_losses = WeightedMeanReducer()
        self._communicator: Communicator | None = None  # Requires the process group.
        self._file: TextIO | None = None
        self._is_closure_step = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed run keeps the rows up to its checkpoint, and continues their clock.
        iteration = _get_iteration_count(trainer)
        rows = [row for row in read_curve(self._output_directory) if row.iteration <= iteration]
        seconds = rows[-1].seconds if rows else 0.0
        self.latest_row = CurveRow(iteration, seconds, loss=math.nan, grad_norm=math.nan)
        self._start_time = time.perf_counter() - seconds
        if trainer.is_global_zero:
            self._file = (self._output_directory / _CURVE_FILENAME).open("w", buffering=1)
            self._file.write(_HEADER)
            for row in rows:
                self._write_row(row)

    def on_qn_iteration(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write a row if the optimizer has completed an iteration since the previous row."""
        status = get_status(trainer.optimizers[0])
        assert status is not None
        if status.iterations > self.latest_row.iteration and not math.isnan(status.grad_norm):
            self._update_latest_row(trainer, status.loss, status.grad_norm)
            self._write_row(self.latest_row)

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._is_closure_step = get_closure_optimizer(trainer.optimizers[0]) is not None

    @override
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._is_closure_step or is_fsdp2_strategy(trainer.strategy):
            return
        if trainer.global_step % _SAMPLING_INTERVAL == 0 or trainer.is_last_batch:
            self.latest_row = self.latest_row._replace(grad_norm=_compute_grad_norm(optimizer))

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: STEP_OUTPUT, batch: Any, batch_idx: int
    ) -> None:
        if self._is_closure_step:
            self.on_qn_iteration(trainer, pl_module)
        elif isinstance(outputs, Mapping) and "loss" in outputs:
            weight = pl_module.batch_weight(batch)
            loss = extract_loss(outputs)
            assert loss is not None
            loss = loss.detach() * trainer.accumulate_grad_batches  # Lightning has divided by it.
            self._epoch_losses.add(loss, weight)
            is_sampled = batch_idx % _SAMPLING_INTERVAL == 0
            displayed_loss = loss.item() if is_sampled else self.latest_row.loss
            self._update_latest_row(trainer, displayed_loss, self.latest_row.grad_norm)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sync_epoch_metrics(trainer)
        if self._communicator is None:
            self._communicator = create_communicator(trainer)
        mean_loss = self._epoch_losses.compute_global_mean(self._communicator)
        self._epoch_losses = WeightedMeanReducer()
        if mean_loss is not None:
            loss = mean_loss + compute_penalty(get_penalized_groups(trainer.optimizers[0]))
            self._update_latest_row(trainer, loss, self.latest_row.grad_norm)
            self._write_row(self.latest_row)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _update_latest_row(self, trainer: Trainer, loss: float, grad_norm: float) -> None:
        seconds = round(time.perf_counter() - self._start_time, 4)
        self.latest_row = CurveRow(_get_iteration_count(trainer), seconds, loss, grad_norm)

    def _write_row(self, row: CurveRow) -> None:
        if self._file is not None:
            self._file.write(f"{row.iteration:.0f},{row.seconds},{row.loss},{row.grad_norm}\n")


def _get_iteration_count(trainer: Trainer) -> int:
    status = get_status(trainer.optimizers[0])
    return trainer.global_step if status is None else status.iterations


def _compute_grad_norm(optimizer: Optimizer) -> float:
    """Return the largest absolute entry of the gradients, or NaN if there are none."""
    maxima = [
        param.grad.to_dense().abs().max().item()
        for param in get_parameters(optimizer)
        if param.grad is not None and param.numel()
    ]
    return max(maxima, default=math.nan)
