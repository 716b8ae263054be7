"""The scripts in examples/ print the results of independent reference implementations."""

import runpy
import sys
from pathlib import Path

import pytest
from scipy.optimize import minimize_scalar
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso, LinearRegression
from torch.nn.functional import cross_entropy

from tests.helpers.commands import run_command

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
TORCHRUN_ARGUMENTS = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=3",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def run_example(file_name, capsys):
    """Run an example in this process, and return its last printed value and its globals."""
    namespace = runpy.run_path(str(EXAMPLES_DIRECTORY / file_name), run_name="__main__")
    last_line = capsys.readouterr().out.splitlines()[-1]
    _, _, printed_value = last_line.rpartition(": ")
    return printed_value, namespace


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([EXAMPLES_DIRECTORY / "add_the_mixin.py", "2"], id="mixin"),
        pytest.param([*TORCHRUN_ARGUMENTS, EXAMPLES_DIRECTORY / "plain_pytorch.py"], id="torchrun"),
    ],
)
def test_distributed_example_prints_least_squares_optimum(arguments):
    inputs, targets = load_diabetes(return_X_y=True)
    residuals = LinearRegression().fit(inputs, targets).predict(inputs) - targets
    process = run_command(*arguments, program=[sys.executable])
    assert process.returncode == 0, process.stderr
    assert f"Mean squared error: {(residuals**2).mean():.6f}" in process.stdout


@pytest.mark.slow
def test_conv_classifier_is_accurate(capsys):
    accuracy, _ = run_example("conv_classifier.py", capsys)
    assert float(accuracy) > 0.95


def test_temperature_matches_scipy(capsys):
    temperature, namespace = run_example("temperature_scaling.py", capsys)
    logits, labels = namespace["compute_held_out_logits"]()
    expected = minimize_scalar(
        lambda value: cross_entropy(logits / value, labels).item(), bounds=(0.05, 100)
    )
    assert float(temperature) == pytest.approx(expected.x, abs=2e-4)


def test_sparse_model_selects_same_features_as_scikit_learn(capsys):
    expected_weights = Lasso(0.5, tol=1e-12).fit(*load_diabetes(return_X_y=True)).coef_
    feature_indices, _ = run_example("sparse_model.py", capsys)
    assert feature_indices == str(expected_weights.nonzero()[0].tolist())
