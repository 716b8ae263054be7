"""Hooks that read or mask the gradient, wrap the step, or modify the weights."""

import re

import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.nn.functional import mse_loss

from tests.helpers.modules import fit_model, get_status
from tests.helpers.problems import flatten_weights, max_abs_error
from tests.helpers.regression import (
    Regression,
    make_hidden_layer_net,
    make_regression_loader,
    make_regression_rows,
    solve_least_squares,
)


def compute_full_loss(model):
    inputs, targets = make_regression_rows()
    return mse_loss(model.net(inputs), targets)


def add_hook(name, function, **options):
    """Return a `Regression` that calls `function(module)` after the hook `name`."""

    def hook(self, *args, **kwargs):
        result = getattr(Regression, name)(self, *args, **kwargs)
        function(self)
        return result

    return type("Hooked", (Regression,), {name: hook})(**options)


def mask_first_weight(module):
    module.net.weight.grad.data[0, 0] = 0


def assert_solves_masked_problem(model, row_count=40):
    initial_weight = model.net.weight[0, 0].item()
    trainer = fit_model(model, make_regression_loader(7, row_count))
    inputs, targets = make_regression_rows(row_count)
    expected = solve_least_squares(inputs[:, 1:], targets - initial_weight * inputs[:, :1])
    assert get_status(trainer).converged
    assert model.net.weight[0, 0].item() == initial_weight
    assert max_abs_error(flatten_weights(model)[1:], expected) < 1e-6


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_gradient_mask_holds(hook):
    assert_solves_masked_problem(add_hook(hook, mask_first_weight))


@pytest.mark.parametrize("penalty", ["weight_decay", "l1"])
def test_gradient_mask_holds_under_penalty(penalty):
    model = add_hook("on_after_backward", mask_first_weight, **{penalty: 0.1})
    nn.init.constant_(model.net.weight, 0.5)
    assert get_status(fit_model(model, make_regression_loader())).converged
    assert model.net.weight[0, 0].item() == pytest.approx(0.5, abs=1e-12)


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step", "tensor"])
def test_gradient_mask_that_appears_and_changes_later_holds(hook):
    def mask_gradient(gradient):
        masked_count = min(model.current_epoch, 2)
        return gradient * (torch.arange(4) >= masked_count)

    def mask_in_place(module):
        module.net.weight.grad.copy_(mask_gradient(module.net.weight.grad))

    if hook == "tensor":
        model = Regression(max_iter=2)
        model.net.weight.register_hook(mask_gradient)
    else:
        model = add_hook(hook, mask_in_place, max_iter=2)
    weights_by_epoch = []
    recorder = callbacks.LambdaCallback(
        on_train_epoch_end=lambda *_: weights_by_epoch.append(flatten_weights(model).clone())
    )
    assert get_status(fit_model(model, make_regression_loader(7), callbacks=[recorder])).converged
    held_weights = torch.stack([weights_by_epoch[0][0], weights_by_epoch[1][1]])
    assert torch.equal(flatten_weights(model)[:2], held_weights)
    inputs, targets = make_regression_rows()
    expected = solve_least_squares(inputs[:, 2:], targets - inputs[:, :2] @ held_weights[:, None])
    assert max_abs_error(flatten_weights(model)[2:], expected) < 1e-6


def test_constant_gradient_mask_keeps_history():
    def fit_weights(max_iter, max_epochs):
        model = add_hook("on_after_backward", mask_first_weight, max_iter=max_iter)
        fit_model(model, make_regression_loader(7), max_epochs=max_epochs)
        return flatten_weights(model)

    assert max_abs_error(fit_weights(1, 3), fit_weights(3, 1)) < 1e-12


def test_gradient_mask_in_optimizer_step_holds():
    class Masked(Regression):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer_closure()
            mask_first_weight(self)
            optimizer.step()

    assert_solves_masked_problem(Masked())


def test_gradient_mask_in_tensor_hook_holds():
    model = Regression()
    model.net.weight.register_hook(lambda gradient: gradient * torch.tensor([0, 1, 1, 1]))
    assert_solves_masked_problem(model)


def test_gradient_mask_holds_on_entry_whose_gradient_starts_at_zero():
    def mask_hidden_layer(module):
        module.net[0].weight.grad[0] = 0

    model = add_hook("on_before_optimizer_step", mask_hidden_layer, make_net=make_hidden_layer_net)
    nn.init.zeros_(model.net[2].weight)
    initial_weights = model.net[0].weight.detach().clone()
    fit_model(model, make_regression_loader(), max_epochs=1)
    assert (model.net[0].weight != initial_weights).any(dim=1).tolist() == [False] + [True] * 5


def test_hook_sees_mean_gradient_once_per_window_and_can_log():
    def record_gradient(module):
        module.gradients.append(module.net.weight.grad.clone())
        module.log("norm", module.net.weight.grad.norm())

    model = add_hook("on_before_optimizer_step", record_gradient)
    model.gradients = []
    (expected,) = torch.autograd.grad(compute_full_loss(model), model.net.weight)
    trainer = fit_model(model, make_regression_loader(7), max_epochs=1)
    torch.testing.assert_close(model.gradients, [expected])
    assert trainer.callback_metrics["norm"].item() == pytest.approx(expected.norm().item())


def test_clipping_in_hook_is_ignored_with_warning():
    def clip_gradient(module):
        nn.utils.clip_grad_norm_(module.parameters(), 1e-3)

    model = add_hook("on_before_optimizer_step", clip_gradient)
    with pytest.warns(UserWarning, match="clipping, scaling and added terms are ignored"):
        fit_model(model, make_regression_loader())
    assert (
        max_abs_error(flatten_weights(model), solve_least_squares(*make_regression_rows())) < 1e-6
    )


def test_step_and_zero_grad_overrides_run_once_per_window_in_order():
    calls = []

    class Recorder(Regression):
        def on_before_zero_grad(self, optimizer):
            calls.append("on_before_zero_grad")

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            calls.append("optimizer_zero_grad")

        def on_before_optimizer_step(self, optimizer):
            calls.append("on_before_optimizer_step")

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            calls.append(optimizer.status.iterations)
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
            calls.append(optimizer.status.iterations)

    fit_model(Recorder(make_hidden_layer_net, max_iter=2), make_regression_loader(), max_epochs=2)
    zero_grad_hooks = ["on_before_zero_grad", "optimizer_zero_grad"]
    assert calls[:5] == [*zero_grad_hooks, 0, "on_before_optimizer_step", 2]
    assert calls[5:] == [*zero_grad_hooks, 2, "on_before_optimizer_step", 4]


def test_optimizer_step_may_skip_step():
    class Skipping(Regression):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            if epoch == 1:
                optimizer.step(closure=optimizer_closure)

    model = Skipping(make_hidden_layer_net, max_iter=2)
    assert get_status(fit_model(model, make_regression_loader(), max_epochs=3)).iterations == 2


@pytest.mark.parametrize(
    "hook",
    [
        "training_step",
        "optimizer_step",
        "on_train_batch_end",
        "on_before_zero_grad",
        "on_train_batch_start",
        "on_train_epoch_end",
    ],
)
def test_clamp_raises_error_that_names_bounds(hook):
    model = add_hook(hook, lambda module: module.net.weight.data.clamp_(min=-1))
    with pytest.raises(RuntimeError, match=r"'net\.weight'.*bounds="):
        fit_model(model, make_regression_loader(), max_epochs=2)


def test_clamp_after_loss_is_detected_in_first_window():
    class Clamping(Regression):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.net.weight.data.clamp_(min=-1)
            return loss

    with pytest.raises(RuntimeError, match="bounds="):
        fit_model(Clamping(), make_regression_loader(40), max_epochs=1)


@pytest.mark.parametrize("hook", ["training_step", "on_train_batch_end"])
def test_clamp_that_matches_bounds_is_accepted(hook):
    model = add_hook(hook, lambda module: module.net.weight.data.clamp_(min=-1), bounds=(-1, None))
    assert get_status(fit_model(model, make_regression_loader())).converged
    assert model.net.weight.min() == -1


def test_weights_may_be_replaced_between_epochs():
    def reset_weights(module):
        if module.current_epoch == 0:
            module.net.reset_parameters()

    model = add_hook("on_train_epoch_end", reset_weights)
    fit_model(model, make_regression_loader())
    assert (
        max_abs_error(flatten_weights(model), solve_least_squares(*make_regression_rows())) < 1e-6
    )


@pytest.mark.parametrize("name", ["EMAWeightAveraging", "StochasticWeightAveraging"])
def test_final_report_describes_averaged_weights(name, messages):
    if not hasattr(callbacks, name):
        pytest.skip(f"this Lightning has no {name}")
    options = {"swa_lrs": 1.0, "swa_epoch_start": 2} if name.startswith("Stochastic") else {}
    model, callback = Regression(make_hidden_layer_net), getattr(callbacks, name)(**options)
    trainer = fit_model(model, make_regression_loader(), max_epochs=4, callbacks=callback)
    expected = pytest.approx(compute_full_loss(model).item())
    assert float(re.search(r"returned weights are at loss (\S+)", messages.text)[1]) == expected
    assert trainer.callback_metrics["qn/loss"].item() == get_status(trainer).loss == expected


def test_batch_norm_epoch_of_swa_takes_no_step():
    model = Regression(lambda: make_hidden_layer_net(nn.BatchNorm1d(6)), max_iter=3)
    swa = callbacks.StochasticWeightAveraging(1.0, swa_epoch_start=2, device=None)
    trainer = fit_model(model, make_regression_loader(), max_epochs=4, callbacks=swa)
    assert (trainer.global_step, get_status(trainer).iterations) == (4, 12)
    average = swa.state_dict()["average_model_state"]
    for name, param in model.named_parameters():
        assert torch.equal(param, average[name].double())
    activations = model.net[0](make_regression_rows()[0])
    torch.testing.assert_close(model.net[1].running_mean, activations.mean(0))
