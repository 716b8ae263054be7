"""Measure the optimizer's time per iteration with a full history, excluding the closure.

Run: python -m benchmarks.iteration [--device cuda] [--dtype float64]
"""

import time
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import scipy.optimize
import torch

from benchmarks.arguments import make_device_parser
from benchmarks.clock import read_clock
from benchmarks.table import print_header, print_row, print_speedup_summary
from lightning_qn import LBFGS

TENSOR_COUNT = 12
ITERATIONS_PER_STEP = 20  # the default max_iter of both optimizers
ROUND_COUNT = 5
MAX_SCIPY_HISTORY_BYTES = 5 * 2**30  # SciPy's history is always float64


def make_hessian_diagonal(size: int) -> torch.Tensor:
    """Return the Hessian of a quadratic so ill-conditioned that no timed run converges."""
    return torch.logspace(-6, 0, size, dtype=torch.float64)[torch.randperm(size)]


def get_iteration_count(optimizer: torch.optim.Optimizer) -> int:
    """Return the total iterations of `lightning_qn.LBFGS` or `torch.optim.LBFGS`."""
    if isinstance(optimizer, torch.optim.LBFGS):
        first_param = optimizer.param_groups[0]["params"][0]
        return optimizer.state[first_param].get("n_iter", 0)
    return optimizer.status.iterations


class IterationTimer:
    """An optimizer on the ill-conditioned quadratic. The constructor fills its history."""

    def __init__(
        self, make_optimizer, size: int, history_size: int, dtype: torch.dtype, device: str
    ) -> None:
        self._diagonals = make_hessian_diagonal(size).to(device, dtype).tensor_split(TENSOR_COUNT)
        self._params = [diagonal.rsqrt().requires_grad_() for diagonal in self._diagonals]
        self._device = device
        self._closure_seconds = 0.0
        self._optimizer = make_optimizer(
            self._params,
            max_iter=ITERATIONS_PER_STEP,
            max_eval=1000,
            history_size=history_size,
            tolerance_grad=0,
            tolerance_change=0,
            line_search_fn="strong_wolfe",
        )
        for _ in range(history_size // ITERATIONS_PER_STEP + 1):
            self.measure_step()

    def _evaluate_quadratic(self) -> torch.Tensor:
        start_time, loss = read_clock(self._device), 0.0
        for param, diagonal in zip(self._params, self._diagonals, strict=True):
            param.grad = diagonal * param.detach()
            loss = loss + (param.grad * param.detach()).sum() / 2
        self._closure_seconds += read_clock(self._device) - start_time
        return loss

    def measure_step(self) -> float:
        """Take one step, and return the seconds per iteration spent outside the closure."""
        initial_count = get_iteration_count(self._optimizer)
        self._closure_seconds = 0.0
        start_time = read_clock(self._device)
        self._optimizer.step(self._evaluate_quadratic)
        seconds = read_clock(self._device) - start_time - self._closure_seconds
        assert get_iteration_count(self._optimizer) - initial_count == ITERATIONS_PER_STEP
        return seconds / ITERATIONS_PER_STEP


def measure_optimizers(
    optimizer_factories, size: int, history_size: int, dtype: torch.dtype, device: str
) -> list[float]:
    """Return each optimizer's median seconds per iteration, from interleaved steps."""
    timers = [
        IterationTimer(make_optimizer, size, history_size, dtype, device)
        for make_optimizer in optimizer_factories
    ]
    rounds = [[timer.measure_step() for timer in timers] for _ in range(ROUND_COUNT)]
    return [median(seconds) for seconds in zip(*rounds, strict=True)]


def compute_median_interval(timestamps: list[float]) -> float:
    return median(later - earlier for earlier, later in pairwise(timestamps))


def measure_scipy(size: int, history_size: int) -> float:
    """Return the median seconds per iteration of L-BFGS-B, excluding the objective."""
    diagonal = make_hessian_diagonal(size).numpy()
    closure_seconds, timestamps = 0.0, []

    def evaluate_quadratic(x):
        nonlocal closure_seconds
        start_time = time.perf_counter()
        grad = diagonal * x
        loss = float(np.sum(grad * x)) / 2
        closure_seconds += time.perf_counter() - start_time
        return loss, grad

    scipy.optimize.minimize(
        evaluate_quadratic,
        diagonal**-0.5,
        jac=True,
        method="L-BFGS-B",
        callback=lambda x: timestamps.append(time.perf_counter() - closure_seconds),
        options={"maxcor": history_size, "maxiter": history_size + 10, "ftol": 0, "gtol": 0},
    )
    time.sleep(1)  # until SciPy's BLAS threads stop busy-waiting
    return compute_median_interval(timestamps[history_size:])


def measure_history_reads(size: int, history_size: int, dtype: torch.dtype, device: str) -> float:
    """Return the seconds to read a history-sized buffer twice, by the fastest of three kernels."""
    history = torch.ones(2 * history_size, size, dtype=dtype, device=device)
    flat = history.view(-1)
    read_seconds = []
    for read_history in (flat.sum, partial(flat.dot, flat), partial(history.mv, history[0])):
        timestamps = []
        for _ in range(ROUND_COUNT + 2):
            read_history()
            timestamps.append(read_clock(device))
        read_seconds.append(compute_median_interval(timestamps))
    return 2 * min(read_seconds)


def benchmark_case(size: int, history_size: int, dtype: torch.dtype, device: str) -> float:
    """Print one table row, and return the speedup over `torch.optim.LBFGS`."""
    lbfgs_seconds, torch_seconds = measure_optimizers(
        [LBFGS, torch.optim.LBFGS], size, history_size, dtype, device
    )
    speedup = torch_seconds / lbfgs_seconds
    include_scipy = device == "cpu" and 16 * size * history_size <= MAX_SCIPY_HISTORY_BYTES
    print_row(
        f"{size:,}",
        history_size,
        1e3 * lbfgs_seconds,
        1e3 * torch_seconds,
        f"{speedup:.1f}x",
        1e3 * measure_scipy(size, history_size) if include_scipy else "",
        1e3 * measure_history_reads(size, history_size, dtype, device),
    )
    return speedup


def main() -> None:
    parser = make_device_parser(__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--sizes", nargs="+", type=float, default=[1e3, 1e4, 1e5, 1e6, 1e7])
    parser.add_argument("--histories", nargs="+", type=int, default=[10, 30, 100])
    options = parser.parse_args()
    torch.manual_seed(0)
    print_header(
        f"Optimizer time per iteration, {options.dtype} on {options.device}",
        [
            "Parameters",
            "History size",
            "LBFGS, ms",
            "torch, ms",
            "Speedup",
            "SciPy, ms",
            "Two history reads, ms",
        ],
    )
    speedups = [
        benchmark_case(int(size), history_size, getattr(torch, options.dtype), options.device)
        for size in options.sizes
        for history_size in options.histories
    ]
    print_speedup_summary(speedups)


if __name__ == "__main__":
    main()
