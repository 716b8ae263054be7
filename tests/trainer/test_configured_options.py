"""A resumed fit takes its options from the code, except those that the run itself changed."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from lightning_qn import LBFGS, Adam, Phase, Phases, SSBroyden
from tests.helpers.modules import Softmax, fit_model, get_status, make_digit_loader
from tests.helpers.problems import flatten_weights

CHECKPOINT_PATH = "saved.ckpt"


class ScheduledSoftmax(Softmax):
    def __init__(self, make_scheduler, *args, **options):
        super().__init__(*args, **options)
        self.make_scheduler = make_scheduler

    def on_train_epoch_start(self):
        self.log("constant", 1.0)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = {"scheduler": self.make_scheduler(optimizer), "monitor": "constant"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class IterationDoubler(Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        for group in trainer.optimizers[0].param_groups:
            group["max_iter"] *= 2


def fit_digits(model, **options):
    return fit_model(model, make_digit_loader(40, 20), **options)


def save_fit(model, *, has_record=True, **options):
    fit_digits(model, **options).save_checkpoint(CHECKPOINT_PATH, weights_only=False)
    if not has_record:
        checkpoint = torch.load(CHECKPOINT_PATH, weights_only=True)
        del checkpoint["optimizer_states"][0]["changed_options"]
        torch.save(checkpoint, CHECKPOINT_PATH)


def make_phases(params, **options):
    return Phases(params, [Phase(Adam, epochs=1), Phase(partial(LBFGS, **options))])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "has_record"), [(LBFGS, True), (LBFGS, False), (make_phases, True)]
)
def test_resumed_fit_minimizes_configured_objective(method, has_record):
    save_fit(Softmax(method), has_record=has_record)
    expected = get_status(fit_digits(Softmax(l1=0.01)))
    actual = get_status(fit_digits(Softmax(method, l1=0.01), ckpt_path=CHECKPOINT_PATH))
    assert actual.loss == pytest.approx(expected.loss, rel=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", [LBFGS, SSBroyden])
def test_resumed_fit_uses_configured_limits_and_tolerances(method):
    save_fit(Softmax(method, stop={"max_iterations": 3}))
    trainer = fit_digits(Softmax(method, stop={"max_iterations": 7}), ckpt_path=CHECKPOINT_PATH)
    assert get_status(trainer).iterations == 7
    save_fit(Softmax(method, tolerance_grad=1e-2))
    trainer = fit_digits(Softmax(method, tolerance_grad=1e-5), ckpt_path=CHECKPOINT_PATH)
    assert get_status(trainer).grad_norm <= 1e-5


@pytest.mark.parametrize("method", [Adam, torch.optim.SGD])
def test_first_order_optimizer_uses_configured_lr(method):
    source_model, model = Softmax(method, lr=0.1), Softmax(method, lr=0.0)
    save_fit(source_model, max_epochs=1)
    fit_digits(model, max_epochs=2, ckpt_path=CHECKPOINT_PATH)
    assert torch.equal(flatten_weights(model), flatten_weights(source_model))


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(
    "make_scheduler", [partial(ExponentialLR, gamma=0.5), partial(ReduceLROnPlateau, patience=0)]
)
def test_scheduled_lr_comes_from_checkpoint(make_scheduler, has_record):
    make_model = partial(ScheduledSoftmax, make_scheduler, Adam, lr=0.1)
    expected = fit_digits(make_model(), max_epochs=4).optimizers[0].param_groups[0]["lr"]
    save_fit(make_model(), max_epochs=2, has_record=has_record)
    trainer = fit_digits(make_model(eps=0.5), max_epochs=4, ckpt_path=CHECKPOINT_PATH)
    group = trainer.optimizers[0].param_groups[0]
    assert (group["lr"], group["eps"]) == (expected, 0.5)


@pytest.mark.parametrize(("max_iter", "expected"), [(1, 4), (3, 3)])
def test_option_changed_by_callback_is_kept_unless_reconfigured(max_iter, expected):
    save_fit(Softmax(max_iter=1), max_epochs=2, callbacks=IterationDoubler())
    trainer = fit_digits(Softmax(max_iter=max_iter), max_epochs=3, ckpt_path=CHECKPOINT_PATH)
    assert trainer.optimizers[0].param_groups[0]["max_iter"] == expected


def test_load_state_dict_outside_resume_restores_saved_options():
    saved_state = fit_digits(Softmax(max_iter=2), max_epochs=1).optimizers[0].state_dict()
    optimizer = fit_digits(Softmax(max_iter=3), max_epochs=1).optimizers[0]
    optimizer.load_state_dict(saved_state)
    assert optimizer.param_groups[0]["max_iter"] == 2
