"""Code that was written for torch.optim.LBFGS, and parameters that get no gradient."""

import copy
import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BackboneFinetuning
from torch.utils.data import DataLoader

from lightning_qn import LBFGS, Adam, AdaMax, Phase, Phases, QuasiNewtonMixin, SSBroyden
from lightning_qn.optim.dispatch import get_penalized_groups
from lightning_qn.optim.penalties import compute_penalty
from tests.helpers.problems import (
    flatten_weights,
    make_closure,
    make_problem,
    max_abs_error,
    minimize,
    rosenbrock,
    step_until_finished,
)
from tests.helpers.processes import run_on_ranks
from tests.helpers.serialization import save_and_load

START = [-1.2, 1.0, -0.5, 0.8]
METHODS = [LBFGS, SSBroyden, partial(Phases, phases=[Phase(LBFGS)])]


def make_parameter(value, requires_grad=True):
    return torch.tensor([value], dtype=torch.float64, requires_grad=requires_grad)


@pytest.mark.parametrize(
    "options",
    [
        {"tolerance_grad": -1, "tolerance_change": -math.inf},
        {"tolerance_grad": math.inf},
        {"max_eval": math.inf},
        {"max_eval": 3.5},
        {"max_eval": 0},
    ],
)
def test_limits_and_tolerances_stop_where_torch_does(options):
    results = []
    for method in (LBFGS, torch.optim.LBFGS):
        x, optimizer, closure = make_problem(
            lambda x: x.cosh().sum(), START, method=method, lr=0.3, line_search_fn=None, **options
        )
        optimizer.param_groups[0]["max_iter"] = 6
        optimizer.step(closure)
        results.append((x, optimizer.state[x]["n_iter"], optimizer.state[x]["func_evals"]))
    assert max_abs_error(results[0][0], results[1][0]) < 1e-12
    assert results[0][1:] == results[1][1:]


def test_infinite_max_iter_finishes_in_one_step():
    x, optimizer, closure = make_problem(rosenbrock, START[:2], max_iter=math.inf)
    optimizer.step(closure)
    assert max_abs_error(x, 1) < 1e-6


@pytest.mark.parametrize("method", METHODS)
def test_counters_are_current_inside_closure_and_copied_into_state_dict(method):
    x, optimizer, closure = make_problem(rosenbrock, START, method=method)
    evaluation_counts = []

    def record_evaluation():
        evaluation_counts.append(optimizer.state[optimizer._params[0]]["func_evals"])
        return closure()

    optimizer.step(record_evaluation)
    expected = {"n_iter": 20, "func_evals": len(evaluation_counts)}
    assert evaluation_counts == list(range(1, len(evaluation_counts) + 1))
    state = optimizer.state_dict()
    optimizer.step(closure)
    assert state["state"][0] == expected
    optimizer.load_state_dict(save_and_load(state))
    assert optimizer.state[x] == expected


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "clear_state",
    [
        lambda optimizer, x: optimizer.state.clear(),
        lambda optimizer, x: setattr(optimizer, "state", type(optimizer.state)(dict)),
        lambda optimizer, x: optimizer.state[x].update(n_iter=0),
    ],
)
def test_step_after_clearing_state_equals_that_of_new_optimizer(method, clear_state):
    x, optimizer, closure = make_problem(rosenbrock, START, method=method)
    optimizer.step(closure)
    clear_state(optimizer, x)
    assert optimizer.status.iterations == 0
    expected, new_optimizer, new_closure = make_problem(rosenbrock, x.tolist(), method=method)
    optimizer.step(closure)
    new_optimizer.step(new_closure)
    assert torch.equal(x, expected)
    assert optimizer.status == new_optimizer.status


@pytest.mark.parametrize("method", METHODS)
def test_state_dict_hooks_run_once_on_complete_state(method):
    _, optimizer, closure = make_problem(rosenbrock, START, method=method)
    optimizer.step(closure)
    calls = []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, state: {"payload": state}, prepend=True)
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["payload"])
    optimizer.register_load_state_dict_post_hook(lambda it: calls.append(it.status.iterations))
    state = optimizer.state_dict()
    optimizer.step(closure)
    optimizer.load_state_dict(state)
    assert (list(state), calls) == (["payload"], ["save", 20])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("has_other_parameter", [False, True])
@pytest.mark.parametrize("style", ["assign", "enable", "toggle"])
def test_closure_can_supply_gradient_of_plain_tensor(method, has_other_parameter, style):
    x, frozen = torch.tensor(START[:2], dtype=torch.float64), torch.ones(1000)
    other = make_parameter(0.0, requires_grad=has_other_parameter)
    optimizer, call_count = method([x, frozen, other], weight_decay=1e-12), 0

    def closure():
        nonlocal call_count
        call_count += 1
        optimizer.zero_grad()
        leaf = (x.detach() if style == "assign" else x).requires_grad_()
        loss = rosenbrock(leaf) + other.square().sum()
        loss.backward()
        x.grad = leaf.grad
        x.requires_grad_(style == "enable")
        return loss

    optimizer.step(closure)
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    assert step_until_finished(optimizer, closure).evaluations == call_count
    assert max_abs_error(x, 1) < 1e-6
    assert getattr(optimizer, "current", optimizer).prepare().parameter_count <= 3


@pytest.mark.parametrize("zeroes_gradient", [False, True])
def test_frozen_parameter_with_stale_gradient_stays_frozen(zeroes_gradient):
    x, frozen = make_parameter(0.0), make_parameter(5.0, requires_grad=False)
    frozen.grad = torch.ones_like(frozen)
    optimizer = LBFGS([x, frozen], weight_decay=2)

    def closure():
        x.grad = None
        if zeroes_gradient:
            optimizer.zero_grad(set_to_none=False)
        loss = (x - frozen).square().sum()
        loss.backward()
        return loss

    step_until_finished(optimizer, closure)
    assert (x.item(), frozen.item()) == (pytest.approx(2.5), 5)


def compute_peak(x):
    return (7 - (x - 3).square()).sum()


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (partial(LBFGS, l1=2), 1.0),
        (SSBroyden, 1.5),
        (partial(Phases, phases=[Phase(Adam, steps=2), Phase(AdaMax, steps=2), Phase(LBFGS)]), 1.5),
    ],
)
def test_maximize_negates_loss_but_not_penalties(method, expected):
    x, optimizer, closure = make_problem(
        compute_peak, [0.0], method=method, maximize=True, weight_decay=2
    )
    assert optimizer.step(closure).item() == -2
    assert x.item() > 0
    assert step_until_finished(optimizer, closure).converged
    assert x.item() == pytest.approx(expected)


def test_new_group_inherits_current_options_and_may_have_own_lr(method):
    params = [make_parameter(0.0) for _ in range(4)]
    optimizer = method(params[:1])
    closure = make_closure(optimizer, lambda: (torch.cat(params) - 2).cosh().sum())
    optimizer.step(closure)
    optimizer.param_groups[0].update(lr=0.9, max_iter=7, line_search_fn="backtracking")
    optimizer.add_param_group({"params": params[1]})
    optimizer.add_param_group({"params": params[2], "lr": 1e-9})
    with pytest.raises(ValueError, match="max_iter must be the same"):
        optimizer.add_param_group({"params": params[3], "max_iter": 1})
    optimizer.add_param_group({"params": params[3], "lr": 0, "weight_decay": 1})
    assert optimizer.lr == 0.9
    step_until_finished(optimizer, closure)
    assert max_abs_error(torch.cat(params), [2, 2, 2, 0]) < 1e-6


def test_fixed_step_takes_smallest_lr():
    groups = [{"params": [make_parameter(0.0)], "lr": lr} for lr in (0.5, 0.1, 0)]
    assert LBFGS(groups, line_search_fn=None).lr == 0.1


def test_line_search_name_and_mapping_are_equivalent(method):
    expected, _ = minimize(rosenbrock, START, method=method, stop={"max_iterations": 9})
    x, optimizer, closure = make_problem(
        rosenbrock, START, method=method, max_iter=9, line_search_fn={"name": "strong_wolfe"}
    )
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    optimizer.step(closure)
    assert torch.equal(x, expected)


@pytest.mark.parametrize("method", [partial(LBFGS, l1=2), SSBroyden, partial(Adam, lr=0.1)])
def test_parameter_without_gradient_does_not_move_and_adds_no_penalty(method):
    backbone, head = make_parameter(2.0), make_parameter(0.0)
    optimizer = method([backbone, head], weight_decay=2)
    optimizer.step(make_closure(optimizer, lambda: (head - backbone.detach()).square().sum()))
    optimizer.zero_grad()
    l1 = optimizer.defaults.get("l1", 0)
    expected_penalty = head.item() ** 2 + l1 * head.item()
    assert backbone.item() == 2
    assert compute_penalty(get_penalized_groups(optimizer)) == pytest.approx(expected_penalty)
    if not isinstance(optimizer, Adam):
        assert head.item() == pytest.approx(1 - l1 / 4)
        assert optimizer.status.loss == pytest.approx((head.item() - 2) ** 2 + expected_penalty)


def test_history_does_not_move_parameter_that_loses_its_gradient(method):
    a, b = make_parameter(-1.2), make_parameter(1.0)
    optimizer = method([a, b], max_iter=5)
    optimizer.step(make_closure(optimizer, lambda: rosenbrock(torch.cat([a, b]))))
    a, b, optimizer = copy.deepcopy((a, b, optimizer))
    expected = a.item()
    closure = make_closure(optimizer, lambda: rosenbrock(torch.cat([a.detach(), b])))
    step_until_finished(optimizer, closure)
    assert (a.item(), b.item()) == (expected, pytest.approx(expected**2))


def test_parameter_that_first_gets_gradient_in_mid_step_is_penalized(method):
    gate, expert = make_parameter(-1.0), make_parameter(30.0)
    optimizer = method([gate, expert], weight_decay=2, max_iter=200)

    def compute_loss():
        loss = (gate - 4).square()
        return (loss + 1e-3 * gate.square() * expert.square() if gate > 0 else loss).sum()

    optimizer.step(make_closure(optimizer, compute_loss))
    assert max_abs_error(torch.cat([gate, expert]), [2, 0]) < 1e-6
    assert optimizer.status.loss == pytest.approx(8)


def maximize_with_rank_specific_gradients():
    """Only rank 0 uses `first`, only rank 1 assigns the gradient of `plain`, none uses `unused`."""
    first, unused = make_parameter(0.0), make_parameter(5.0)
    plain = make_parameter(0.0, requires_grad=False)
    optimizer = LBFGS([first, unused, plain], maximize=True, weight_decay=1)

    def closure():
        optimizer.zero_grad()
        if dist.get_rank() == 1:
            plain.grad = -2 * (plain - 3)
            return compute_peak(plain)
        loss = compute_peak(first)
        loss.backward()
        return loss

    initial_loss = optimizer.step(closure).item()
    step_until_finished(optimizer, closure)
    return [initial_loss, first.item(), unused.item(), plain.item()]


@pytest.mark.slow
def test_gradient_on_any_rank_makes_parameter_trainable_on_all():
    results = run_on_ranks(2, maximize_with_rank_specific_gradients, timeout=60)
    assert results == [pytest.approx([-2, 1.5, 5, 1.5])] * 2


class Regression(pl.LightningModule):
    """A two-layer model whose step returns the negative squared error of y = 2x."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return -(self.head(self.backbone(batch).tanh()) - 2 * batch).square().mean()

    def configure_optimizers(self):
        return LBFGS(self.head.parameters(), maximize=True, weight_decay=1e-4)


class QuasiNewtonRegression(QuasiNewtonMixin, Regression):
    pass


def fit_regression(model, **options):
    trainer = pl.Trainer(accelerator="cpu", barebones=True, **options)
    trainer.fit(model, DataLoader(torch.linspace(-1, 1, 12).view(12, 1), batch_size=6))
    return trainer


@pytest.mark.slow
def test_mixin_maximizes_under_backbone_finetuning():
    model = QuasiNewtonRegression()
    initial_backbone = flatten_weights(model.backbone)
    trainer = fit_regression(model, max_epochs=8, min_epochs=8, callbacks=[BackboneFinetuning(1)])
    assert not torch.equal(flatten_weights(model.backbone), initial_backbone)
    assert 0 < trainer.optimizers[0].status.loss < 0.01


@pytest.mark.slow
def test_warns_once_in_trainer_without_mixin():
    with pytest.warns(UserWarning, match="without QuasiNewtonMixin") as records:
        fit_regression(Regression(), max_epochs=1)
    assert sum("QuasiNewtonMixin" in str(record.message) for record in records) == 1
