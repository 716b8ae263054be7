"""Preconditioning a linear probe reduces the evaluation count and preserves the optimum."""

import pytest
import torch
from scipy.sparse import csr_array
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from torch import nn
from torch.nn.functional import cross_entropy, linear, mse_loss
from torch.utils.data import DataLoader

from lightning_qn import SparseRows
from tests.helpers.modules import SupervisedModule, fit_model, get_status
from tests.helpers.problems import flatten_weights, max_abs_error
from tests.helpers.processes import run_on_ranks


def make_loader(inputs, targets, batch_count=1):
    batches = zip(inputs.chunk(batch_count), targets.chunk(batch_count), strict=True)
    return DataLoader(list(batches), None)


def make_correlated_data(row_count, width):
    """Return inputs with an offset and constant, zero and duplicate columns, and two targets."""
    torch.manual_seed(1)
    mixing = torch.randn(width, width).double() / torch.arange(1, width + 1)[:, None]
    inputs = torch.randn(row_count, width).double() @ mixing + 2
    inputs[:, 0], inputs[:, 1], inputs[:, 2] = 3, 0, inputs[:, 3]
    return inputs, inputs[:, 3:5].sin()


def make_param_groups(layer, weight_decay):
    return [{"params": [layer.weight], "weight_decay": weight_decay}, {"params": [layer.bias]}]


@pytest.mark.parametrize("load_dataset", [load_digits, load_breast_cancer])
@pytest.mark.parametrize("decay_in_loss", [False, True])
def test_halves_evaluations_on_unscaled_features(load_dataset, decay_in_loss):
    inputs, labels = (torch.tensor(array[:500]) for array in load_dataset(return_X_y=True))
    class_count, decay = int(labels.max()) + 1, 1e-2
    # With two classes, scikit-learn has one weight vector where the layer has two.
    inverse_strength = (2 if class_count == 2 else 1) / decay / 500
    reference = LogisticRegression(C=inverse_strength, solver="newton-cholesky", tol=1e-12)
    expected_probabilities = torch.tensor(reference.fit(inputs, labels).predict_proba(inputs))
    loss_decay, optimizer_decay = (decay, 0.0) if decay_in_loss else (0.0, decay)
    evaluations = {}
    for precondition in (True, False):
        layer = nn.Linear(inputs.shape[1], class_count)

        def compute_loss(logits, labels, layer=layer):
            return cross_entropy(logits, labels) + loss_decay / 2 * layer.weight.square().sum()

        model = SupervisedModule(layer, compute_loss, precondition, tolerance_grad=1e-7)
        model.param_groups = make_param_groups(layer, optimizer_decay)
        trainer = fit_model(model, make_loader(inputs, labels))
        evaluations[precondition] = get_status(trainer).evaluations
        assert max_abs_error(layer(inputs).softmax(1), expected_probabilities) < 1e-4
    assert evaluations[True] < evaluations[False] / 2


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 2e-2), ("64-true", 1e-6)])
def test_wide_inputs_with_large_offset_reach_ridge_optimum_quickly(precision, tolerance):
    inputs, targets = (tensor.float() for tensor in make_correlated_data(100, 600))
    inputs += 1000
    reference = Ridge(1.0, solver="svd").fit(inputs.double(), targets)
    layer = nn.Linear(600, 2)
    model = SupervisedModule(layer).float()
    model.param_groups = make_param_groups(layer, 1e-2)
    trainer = fit_model(model, make_loader(inputs, targets, 3), precision=precision)
    assert get_status(trainer).evaluations < 300
    assert max_abs_error(layer.weight, reference.coef_) < tolerance


def test_softmax_preserves_sum_of_intercepts():
    inputs, targets = make_correlated_data(100, 30)
    layer = nn.Linear(30, 2)
    model = SupervisedModule(layer, cross_entropy)
    model.param_groups = make_param_groups(layer, 1e-2)
    initial_sum = layer.bias.sum().item()
    assert get_status(fit_model(model, make_loader(inputs, targets.argmax(1)))).converged
    assert layer.bias.sum().item() == pytest.approx(initial_sum, abs=1e-6)


class TwoHeads(nn.Module):
    """One head that is an `nn.Linear`, and one that calls `linear` with keyword arguments."""

    def __init__(self):
        super().__init__()
        self.head, self.weight = nn.Linear(30, 1), nn.Parameter(torch.zeros(1, 20))

    def forward(self, inputs):
        outputs = [self.head(inputs), linear(weight=self.weight, input=inputs[:, :20])]
        return torch.cat(outputs, dim=1)


PROBE_FACTORIES = {
    "no_bias": lambda: nn.Linear(30, 2, bias=False),
    "two_heads": TwoHeads,
    "frozen_backbone": lambda: nn.Sequential(
        nn.Linear(30, 40).requires_grad_(False), nn.Linear(40, 2)
    ),
    "per_token": lambda: nn.Sequential(nn.Unflatten(1, (2, 15)), nn.Linear(15, 1), nn.Flatten()),
}


@pytest.mark.parametrize("architecture", PROBE_FACTORIES)
def test_halves_evaluations_for_other_probe_architectures(architecture):
    loader = make_loader(*make_correlated_data(200, 30), 3)
    evaluations, weights = {}, {}
    for precondition in (True, False):
        torch.manual_seed(0)
        net = PROBE_FACTORIES[architecture]()
        model = SupervisedModule(
            net, precondition=precondition, weight_decay=1e-4, tolerance_grad=1e-9
        )
        evaluations[precondition] = get_status(fit_model(model, loader)).evaluations
        weights[precondition] = flatten_weights(model)
    assert evaluations[True] < evaluations[False] / 2
    assert max_abs_error(weights[True], weights[False]) < 1e-4


@pytest.mark.parametrize(
    ("make_net", "options"),
    [
        (lambda: nn.Sequential(nn.Linear(30, 5), nn.Tanh(), nn.Linear(5, 2)), {}),
        (lambda: nn.Sequential(nn.Linear(30, 2), nn.PReLU()), {}),
        (lambda: nn.Linear(30, 2), {"line_search_fn": None, "lr": 0.1}),
    ],
    ids=["hidden_layer", "trainable_activation", "fixed_step"],
)
def test_nonlinear_models_and_fixed_steps_are_not_preconditioned(make_net, options):
    loader, final_weights = make_loader(*make_correlated_data(50, 30)), []
    for precondition in (True, False):
        torch.manual_seed(0)
        model = SupervisedModule(make_net(), precondition=precondition, **options)
        fit_model(model, loader, max_epochs=1)
        final_weights.append(flatten_weights(model))
    assert torch.equal(*final_weights)


def fit_ten_iterations(batch_count, loss_scale=1.0, width=600, **options):
    def compute_loss(outputs, targets):
        return loss_scale * mse_loss(outputs, targets)

    loader = make_loader(*make_correlated_data(300, width), batch_count)
    net = nn.Linear(width, 2)
    nn.init.zeros_(net.weight)
    nn.init.zeros_(net.bias)
    model = SupervisedModule(net, compute_loss, max_iter=5, **options)
    fit_model(model, loader, max_epochs=2)
    return flatten_weights(model)


def fit_with_sharded_history(width, options):
    return fit_ten_iterations(7, width=width, shard_history=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "options"), [(600, {}), (600, {"l1": 1e-3}), (30, {"l1": 1e-3})])
def test_iterates_do_not_depend_on_batching_or_world_size(width, options):
    expected = fit_ten_iterations(1, width=width, **options)
    unpreconditioned = fit_ten_iterations(1, width=width, precondition=False, **options)
    assert max_abs_error(expected, unpreconditioned) > 1e-3
    actual = run_on_ranks(2, fit_with_sharded_history, width, options)[0]
    assert max_abs_error(actual, expected) < 1e-8


def test_iterates_do_not_depend_on_loss_scale():
    assert max_abs_error(fit_ten_iterations(1, 2.0**20), fit_ten_iterations(1, 2.0**40)) < 1e-9


@pytest.mark.parametrize("width", [40, 700])
@pytest.mark.parametrize("positive", [False, True])
def test_sparse_lasso_matches_scikit_learn_weights_and_zeros(width, positive):
    scales = torch.logspace(-1, 1, width).double()
    inputs = torch.rand(900, width).double() * (torch.rand(900, width) < 0.05) * scales
    targets = inputs @ (torch.randn(width, 1) / scales[:, None]) + 0.1 * torch.randn(900, 1)
    reference = Lasso(1e-3, fit_intercept=False, tol=1e-13, positive=positive).fit(inputs, targets)
    options = {"l1": 2e-3, "bounds": (0 if positive else None, None)}
    model = SupervisedModule(nn.Linear(width, 1, bias=False), **options)
    trainer = fit_model(model, DataLoader([(SparseRows(csr_array(inputs)), targets)], None))
    assert max_abs_error(flatten_weights(model), reference.coef_) < 1e-6
    assert (flatten_weights(model) == 0).tolist() == (reference.coef_ == 0).tolist()
    assert get_status(trainer).evaluations < 130


@pytest.mark.parametrize(
    "accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize(
    "transform_inputs",
    [lambda x: x, lambda x: 0 * x, lambda x: x + 1e3, lambda x: x[:1]],
    ids=["unchanged", "all_zero", "large_offset", "single_row"],
)
def test_final_loss_is_no_higher_on_degenerate_float32_inputs(transform_inputs, accelerator):
    inputs, targets = make_correlated_data(100, 600)
    inputs, losses = transform_inputs(inputs).float(), {}
    for precondition in (True, False):
        torch.manual_seed(0)
        model = SupervisedModule(nn.Linear(600, 2), precondition=precondition, weight_decay=1e-2)
        loader = make_loader(inputs, targets[: len(inputs)].float())
        trainer = fit_model(model.float(), loader, precision="32-true", accelerator=accelerator)
        losses[precondition] = get_status(trainer).loss
    assert losses[True] <= 1.001 * losses[False]
