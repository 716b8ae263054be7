"""Compare this package's optimizers, including on problems where SSBroyden does not help.

Run: python -m benchmarks.choosing [--device cuda]
"""

import math
import warnings
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.arguments import make_device_parser
from benchmarks.smooth import LossCurve, record_loss_curve
from benchmarks.smooth_problems import (
    TUNING_PROBLEMS,
    SmoothProblem,
    compute_target_2d,
    make_regression_loss,
)
from benchmarks.table import print_header, print_row
from lightning_qn import LBFGS, Adam, Phase, Phases, SSBroyden
from lightning_qn.tasks.digits import DigitsDataModule

EVALUATION_COUNT = 1000
OPTIMIZERS = {
    "LBFGS": LBFGS,
    "SSBroyden": SSBroyden,
    "`ssbfgs`": partial(SSBroyden, update="ssbfgs"),
    "`bfgs`": partial(SSBroyden, update="bfgs"),
    "`history_size=10`": partial(SSBroyden, history_size=10),
    "200 Adam steps first": partial(
        Phases, phases=[Phase(partial(Adam, lr=3e-3), steps=200), Phase(SSBroyden)]
    ),
    "Adam": partial(Adam, lr=3e-3),
}


def make_digits_loss(network, sample_uniform):
    first_weight = network[0].weight
    inputs, labels = DigitsDataModule().train_rows
    inputs, labels = inputs.to(first_weight), labels.to(first_weight.device)
    weights = [param for param in network.parameters() if param.ndim > 1]

    def compute_loss():
        loss = cross_entropy(network(inputs), labels)
        return loss + 5e-4 * sum(weight.square().sum() for weight in weights)

    return compute_loss


make_2d_loss = partial(make_regression_loss, compute_target_2d, 1000)
PROBLEMS = {
    "Burgers PINN": TUNING_PROBLEMS["Burgers PINN"],
    "tanh regression": SmoothProblem([2, 40, 40, 1], torch.float64, make_2d_loss),
    "ReLU regression": SmoothProblem([2, 40, 40, 1], torch.float64, make_2d_loss, nn.ReLU),
    "Softmax on digits": SmoothProblem([64, 10], torch.float64, make_digits_loss),
    "tanh classifier on digits": SmoothProblem([64, 32, 10], torch.float64, make_digits_loss),
}


def format_result(curve: LossCurve, target_loss: float) -> str:
    """Format the final loss and, if the run reached `target_loss`, the seconds until then."""
    seconds = curve.get_seconds_to_reach(target_loss)
    if math.isfinite(seconds):
        return f"{curve.final_loss:.3g} ({seconds:.2f})"
    return f"{curve.final_loss:.3g}"


def main() -> None:
    device = make_device_parser(__doc__).parse_args().device
    warnings.simplefilter("ignore")
    print_header(
        f"Loss after {EVALUATION_COUNT} evaluations on {device} "
        "(seconds to within 1e-6 of the final loss of LBFGS)",
        ["Problem", *OPTIMIZERS],
    )
    for problem_name, problem in PROBLEMS.items():
        curves = {
            name: record_loss_curve(
                make_optimizer, problem, seed=1, evaluation_count=EVALUATION_COUNT, device=device
            )
            for name, make_optimizer in OPTIMIZERS.items()
        }
        target_loss = curves["LBFGS"].final_loss * (1 + 1e-6)
        print_row(problem_name, *(format_result(curve, target_loss) for curve in curves.values()))


if __name__ == "__main__":
    main()
