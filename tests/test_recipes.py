"""The scripts in docs/recipes.md reach independently known results."""

import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.linear_model import LogisticRegression

from tests.helpers.problems import flatten_weights, max_abs_error
from tests.helpers.regression import solve_least_squares
from tests.test_docs import RECIPES, read_code_blocks

pytestmark = pytest.mark.slow


def run_recipe(keyword):
    """Run the only script that contains `keyword`, and return its global variables."""
    (code,) = [code for code in read_code_blocks(RECIPES, "python") if keyword in code]
    namespace = {"__name__": __name__}
    exec(code, namespace)
    return namespace


def test_pinn_recovers_coefficient():
    assert run_recipe("InversePinn")["model"].k.item() == pytest.approx(4, abs=1e-2)


def test_gaussian_process_matches_scikit_learn():
    result = run_recipe("gpytorch")
    kernel = ConstantKernel() * RBF() + WhiteKernel(0.1)
    reference = GaussianProcessRegressor(kernel).fit(result["x"].numpy(), result["y"].numpy())
    gp = result["gp"]
    actual = [gp.kernel.outputscale, gp.kernel.base_kernel.lengthscale, gp.likelihood.noise]
    assert [value.log().item() for value in actual] == pytest.approx(
        reference.kernel_.theta, abs=1e-3
    )


def test_ode_fit_recovers_rates():
    rates = run_recipe("torchdiffeq")["model"].rates
    assert rates.tolist() == pytest.approx([1.5, 1.0, 3.0, 1.0], abs=1e-5)


def test_class_weighted_probe_matches_scikit_learn():
    result = run_recipe("class_weights")
    features, labels = result["features"], result["labels"]
    reference = LogisticRegression(C=1 / (1e-2 * len(labels)), class_weight="balanced", tol=1e-10)
    expected = reference.fit(features.numpy(), labels.numpy()).predict_proba(features.numpy())
    actual = result["model"].head(features).softmax(1)
    assert max_abs_error(actual, torch.from_numpy(expected)) < 1e-5


def test_fabric_loop_solves_least_squares():
    result = run_recipe("Fabric")
    expected = solve_least_squares(result["all_inputs"], result["all_targets"])
    assert max_abs_error(flatten_weights(result["layer"]).cpu(), expected) < 1e-5
