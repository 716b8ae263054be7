"""Measurement of the time that a solver takes to reach a target loss on a linear problem."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import median
from typing import Any

from benchmarks.clock import read_clock
from benchmarks.linear_problems import LinearProblem

RELATIVE_TOLERANCE = 1e-6  # of the target loss above the optimum
REPETITION_COUNT = 3
SINGLE_RUN_SECONDS = 10.0  # a run of at least this duration is not repeated


class StopRun(Exception):  # noqa: N818 (control flow, like StopIteration)
    """Raised inside a solver when it reaches the target loss or the timeout."""


class TargetTimer:
    """A timer that a runner starts once its data is ready, and then passes each loss to.

    Attributes:
        seconds_to_target: The time at which `target_loss` was reached, or infinity.
        evaluation_count: The evaluations so far.
    """

    def __init__(self, target_loss: float, timeout: float, device: str) -> None:
        self.target_loss = target_loss
        self.timeout = timeout
        self.seconds_to_target = math.inf
        self.evaluation_count = 0
        self._device = device
        self._start_time = math.nan

    def start(self) -> None:
        self._start_time = read_clock(self._device)

    def read_elapsed_seconds(self) -> float:
        return read_clock(self._device) - self._start_time

    def record_loss(self, loss: Any) -> None:
        """Count an evaluation, and raise `StopRun` at the target loss or after the timeout."""
        self.evaluation_count += 1
        if loss <= self.target_loss:
            self.seconds_to_target = self.read_elapsed_seconds()
        timed_out = time.perf_counter() > self._start_time + self.timeout
        if self.seconds_to_target < math.inf or timed_out:
            raise StopRun


Runner = Callable[[LinearProblem, TargetTimer], object]


def measure_time_to_target(
    runners: Sequence[Runner],
    problem: LinearProblem,
    optimal_loss: float,
    timeout: float = math.inf,
) -> TargetTimer:
    """Return the timer of the fastest runner, with `seconds_to_target` set to its median time.

    Args:
        runners: The configurations of one solver.
        problem: The problem to solve.
        optimal_loss: The minimum of the objective.
        timeout: The seconds after which a runner's first run is stopped.
    """

    def time_run(runner: Runner, run_timeout: float) -> TargetTimer:
        timer = TargetTimer(optimal_loss * (1 + RELATIVE_TOLERANCE), run_timeout, problem.device)
        try:
            runner(problem, timer)
        except StopRun:
            time.sleep(0.2)  # until the solver's threads stop busy-waiting
        return timer

    best_runner = runners[0]
    best_timer = time_run(best_runner, timeout)
    for runner in runners[1:]:
        timer = time_run(runner, min(timeout, best_timer.seconds_to_target))
        if timer.seconds_to_target < best_timer.seconds_to_target:
            best_runner, best_timer = runner, timer
    if best_timer.seconds_to_target < SINGLE_RUN_SECONDS:
        repetitions = [time_run(best_runner, math.inf) for _ in range(REPETITION_COUNT - 1)]
        timers = [best_timer, *repetitions]
        best_timer.seconds_to_target = median(timer.seconds_to_target for timer in timers)
    return best_timer


def select_fastest_runner(runners: Sequence[Runner], problem: LinearProblem) -> Runner:
    """Return the runner with the most evaluations per second. All must have the same iterates."""

    def measure_throughput(runner: Runner) -> float:
        timer = TargetTimer(target_loss=-math.inf, timeout=1.0, device=problem.device)
        with suppress(StopRun):
            runner(problem, timer)
        return timer.evaluation_count / timer.read_elapsed_seconds()

    return max(runners, key=measure_throughput)
