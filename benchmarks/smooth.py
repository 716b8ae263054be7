"""Compare SSBroyden with torch.optim.LBFGS on smooth neural problems.

Run: python -m benchmarks.smooth [--device cuda] [--plot docs/smooth.png]
"""

import contextlib
import math
import warnings
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.arguments import make_device_parser
from benchmarks.clock import read_clock
from benchmarks.smooth_problems import ALL_PROBLEMS, HELD_OUT_PROBLEMS, SmoothProblem
from benchmarks.table import print_header, print_row
from lightning_qn import SSBroyden

BASELINE = "torch.optim.LBFGS"
OPTIMIZERS = {
    BASELINE: partial(
        torch.optim.LBFGS,
        max_iter=10**6,  # a single step, since each step begins with a repeated evaluation
        history_size=100,
        line_search_fn="strong_wolfe",
        tolerance_grad=0,
        tolerance_change=0,
    ),
    "SSBroyden": SSBroyden,
    "SSBroyden, equal memory": partial(SSBroyden, history_size=100),
}


class EvaluationLimitError(Exception):
    """Raised by the closure to end a run after its last evaluation."""


class LossCurve(NamedTuple):
    """The elapsed time and the lowest loss so far, each of shape (evaluations,)."""

    seconds: np.ndarray
    losses: np.ndarray

    @property
    def final_loss(self) -> float:
        return self.losses[-1]

    def get_seconds_to_reach(self, target_loss: float) -> float:
        """Return the first time at which the loss was at most `target_loss`, or infinity."""
        seconds = self.seconds[self.losses <= target_loss]
        return seconds[0] if len(seconds) else math.inf


def record_loss_curve(
    make_optimizer, problem: SmoothProblem, seed: int, evaluation_count: int, device: str = "cpu"
) -> LossCurve:
    network, compute_loss = problem.build_network_and_loss(seed, device)
    compute_loss().backward()  # warm-up
    # Not timed, since the first optimizer of a process triggers about a second of imports.
    optimizer = make_optimizer(network.parameters())
    samples, start_time = [], read_clock(device)

    def closure():
        if len(samples) == evaluation_count:
            raise EvaluationLimitError
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        samples.append((loss.item(), read_clock(device) - start_time))
        return loss

    with contextlib.suppress(EvaluationLimitError):
        while True:
            optimizer.step(closure)
    losses, seconds = np.array(samples).T
    return LossCurve(seconds, np.fmin.accumulate(losses))


def compare_curves(
    curves: list[LossCurve], baseline_curves: list[LossCurve]
) -> tuple[list[float], list[float]]:
    """Return, per seed, the speedup to the baseline's final loss and the ratio of final losses."""
    speedups, loss_ratios = [], []
    for curve, baseline in zip(curves, baseline_curves, strict=True):
        target_loss = baseline.final_loss
        baseline_seconds = baseline.get_seconds_to_reach(target_loss)
        speedups.append(baseline_seconds / curve.get_seconds_to_reach(target_loss))
        loss_ratios.append(target_loss / curve.final_loss)
    return speedups, loss_ratios


def compute_geometric_mean(values) -> float:
    """Return the geometric mean, or 0 if any value is 0, which `statistics` rejects."""
    return geometric_mean(values) if all(values) else 0.0


def save_plot(path: str, curves_by_problem: dict[str, dict[str, list[LossCurve]]]) -> None:
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    all_axes = figure.subplots(2, 3).flat
    for axes, (problem_name, curves) in zip(all_axes, curves_by_problem.items(), strict=False):
        for name, color in [(BASELINE, "0.45"), ("SSBroyden", "C0")]:
            for seed_index, curve in enumerate(curves[name]):
                label = name if seed_index == 0 else None
                axes.semilogy(curve.seconds, curve.losses, color, linewidth=1.2, label=label)
        axes.set(title=problem_name, xlabel="seconds", ylabel="loss")
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def print_problem_row(name: str, curves: dict[str, list[LossCurve]]) -> list[list[float]]:
    """Print one problem's row, and return the per-seed values of its four ratio columns."""
    problem, baseline_curves = ALL_PROBLEMS[name], curves[BASELINE]
    ratios = [
        *compare_curves(curves["SSBroyden"], baseline_curves),
        *compare_curves(curves["SSBroyden, equal memory"], baseline_curves),
    ]
    network, _ = problem.build_network_and_loss(seed=0)
    parameter_count = sum(param.numel() for param in network.parameters())
    baseline_seconds = [curve.get_seconds_to_reach(curve.final_loss) for curve in baseline_curves]
    print_row(
        f"{name} (held out)" if name in HELD_OUT_PROBLEMS else name,
        f"{parameter_count:,} {str(problem.dtype).removeprefix('torch.')}",
        compute_geometric_mean(baseline_seconds),
        f"{compute_geometric_mean([curve.final_loss for curve in baseline_curves]):.1e}",
        *map(compute_geometric_mean, ratios),
    )
    return ratios


def main() -> None:
    parser = make_device_parser(__doc__)
    parser.add_argument("--evaluations", type=int, default=1500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--plot", help="the output path of a plot of loss against time")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_header(
        f"{options.evaluations} evaluations on {options.device}, geometric means over the seeds",
        [
            "Problem",
            "Parameters",
            "torch time, s",
            "torch final loss",
            "Speedup",
            "Loss ratio",
            "Speedup, equal memory",
            "Loss ratio, equal memory",
        ],
    )
    curves_by_problem, all_ratios = {}, []
    for problem_name, problem in ALL_PROBLEMS.items():
        curves = curves_by_problem[problem_name] = {name: [] for name in OPTIMIZERS}
        for seed in options.seeds:
            for name, make_optimizer in OPTIMIZERS.items():
                curve = record_loss_curve(
                    make_optimizer, problem, seed, options.evaluations, options.device
                )
                curves[name].append(curve)
        all_ratios.append(print_problem_row(problem_name, curves))
    ratio_columns = np.concatenate(all_ratios, axis=1).tolist()
    print_row("Geometric mean", "", "", "", *map(compute_geometric_mean, ratio_columns))
    print_row("Minimum over all seeds", "", "", "", *map(min, ratio_columns))
    if options.plot:
        save_plot(options.plot, curves_by_problem)


if __name__ == "__main__":
    main()
