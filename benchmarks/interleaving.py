"""Timing of a fit's epochs interleaved with baseline steps, so that all see the same host load."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from lightning.pytorch import Callback
from torch import Tensor
from torch.optim import Optimizer

from benchmarks.clock import read_clock
from benchmarks.iteration import get_iteration_count


class Baseline:
    """An optimizer that runs without Lightning.

    Args:
        optimizer: `lightning_qn.LBFGS` or `torch.optim.LBFGS`.
        compute_losses: Returns the terms whose sum is the objective.
    """

    def __init__(
        self, optimizer: Optimizer, compute_losses: Callable[[], Iterable[Tensor]]
    ) -> None:
        self._optimizer = optimizer
        self._compute_losses = compute_losses
        self._evaluation_count = 0

    def take_step(self) -> tuple[int, int]:
        """Take one step, and return the total evaluations and iterations so far."""
        self._optimizer.step(self._evaluate_objective)
        return self._evaluation_count, get_iteration_count(self._optimizer)

    def _evaluate_objective(self) -> Tensor:
        self._evaluation_count += 1
        self._optimizer.zero_grad()
        total_loss = 0
        for loss in self._compute_losses():
            loss.backward()
            total_loss = total_loss + loss.detach()
        return total_loss


class Sample(NamedTuple):
    """The duration of one step, and the optimizer's cumulative counts after it."""

    seconds: float
    total_evaluations: int
    total_iterations: int


class Timings(NamedTuple):
    """One optimizer's milliseconds per evaluation and per iteration, each of shape (steps,)."""

    per_evaluation: np.ndarray
    per_iteration: np.ndarray


class InterleavedTimer(Callback):
    """A callback that times each epoch of a fit, and after it one step of each baseline.

    The first sample of the fit also includes everything since the constructor was called.
    """

    def __init__(self, device: str, *baselines: Baseline) -> None:
        self._device = device
        self._baselines = baselines
        self.fit_samples: list[Sample] = []
        self._baseline_samples: list[list[Sample]] = [[] for _ in baselines]
        self._timestamp = read_clock(device)

    def on_train_epoch_end(self, trainer, pl_module) -> None:
        status = trainer.optimizers[0].status
        self.fit_samples.append(self._take_sample(status.evaluations, status.iterations))
        for baseline, samples in zip(self._baselines, self._baseline_samples, strict=True):
            samples.append(self._take_sample(*baseline.take_step()))

    def _take_sample(self, total_evaluations: int, total_iterations: int) -> Sample:
        previous_timestamp = self._timestamp
        self._timestamp = read_clock(self._device)
        return Sample(self._timestamp - previous_timestamp, total_evaluations, total_iterations)

    def compute_timings(self, warm_up_steps: int = 1) -> list[Timings]:
        """Return the timings of the fit and then of each baseline. `warm_up_steps` must be >= 1."""
        timings = []
        for samples in (self.fit_samples, *self._baseline_samples):
            # The last warm-up sample supplies the counts at the start of the first timed step.
            seconds, total_evaluations, total_iterations = np.array(samples[warm_up_steps - 1 :]).T
            milliseconds = 1e3 * seconds[1:]
            timings.append(
                Timings(
                    per_evaluation=milliseconds / np.diff(total_evaluations),
                    per_iteration=milliseconds / np.diff(total_iterations),
                )
            )
        return timings
