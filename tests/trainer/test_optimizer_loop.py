"""The optimizer loop together with the Trainer's limits, hooks, schedulers and repeated fits."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import (
    LambdaCallback,
)
from torch.utils.data import DataLoader, IterableDataset

from lightning_qn import (
    Adam,
)
from tests.helpers.modules import (
    Softmax,
    ValidatedSoftmax,
    assert_fit_matches_plain_optimizer,
    fit_model,
    get_status,
    make_digit_loader,
    make_trainer,
    record_plain_optimizer_iterates,
)
from tests.helpers.problems import (
    flatten_weights,
    max_abs_error,
)


def test_converged_window_does_not_stop_fit_on_changing_data():
    class ChangingLabelsSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0], batch[1].roll(self.current_epoch)), batch_idx)

    trainer = fit_model(
        ChangingLabelsSoftmax(max_iter=1000), make_digit_loader(20, 20), max_epochs=4
    )
    assert get_status(trainer).converged
    assert trainer.current_epoch == 4


@pytest.mark.parametrize(
    "options", [{"accumulate_grad_batches": 2}, {"gradient_clip_val": 1e-3}, {"barebones": True}]
)
def test_trainer_options_do_not_change_iterates(options):
    assert_fit_matches_plain_optimizer(Softmax(max_iter=5), make_digit_loader(40, 7), **options)


def test_mid_epoch_validation_does_not_change_iterates():
    model, loader = ValidatedSoftmax(max_iter=5), make_digit_loader(40, 7)
    fit_model(model, loader, loader, max_epochs=2, val_check_interval=2)
    expected = record_plain_optimizer_iterates(40, 2, max_iter=5)[-1]
    assert max_abs_error(flatten_weights(model), expected) < 1e-10


@pytest.mark.parametrize("length", [None, 3, 9])
def test_supports_iterable_dataset_with_correct_wrong_or_missing_length(length):
    class DigitStream(IterableDataset):
        def __iter__(self):
            return iter(make_digit_loader(40, 16))

    if length:
        DigitStream.__len__ = lambda self: length
    assert_fit_matches_plain_optimizer(Softmax(max_iter=5), DataLoader(DigitStream(), None))


def test_limit_train_batches_limits_objective():
    assert_fit_matches_plain_optimizer(
        Softmax(max_iter=5), make_digit_loader(40, 16), rows=32, limit_train_batches=2
    )


def test_window_of_k_batches_steps_every_k_batches():
    model = Softmax(max_iter=5)
    model.qn_window = 2
    assert fit_model(model, make_digit_loader(40, 8), max_epochs=2).global_step == 6
    model = Softmax(max_iter=5)
    model.qn_window, model.qn_damping = 2, False
    fit_model(model, make_digit_loader(40, 8), max_steps=1)
    expected = record_plain_optimizer_iterates(16, 1, preconditioned=False, max_iter=5)[-1]
    assert max_abs_error(flatten_weights(model), expected) < 1e-10


def test_backward_hooks_run_in_every_evaluation():
    calls = []
    callback = LambdaCallback(on_after_backward=lambda *_: calls.append(1))
    trainer = fit_model(
        Softmax(max_iter=3), make_digit_loader(40, 20), max_epochs=2, callbacks=callback
    )
    assert len(calls) == 2 * get_status(trainer).evaluations


def test_one_trainer_fits_with_adam_then_lbfgs():
    trainer, loader = make_trainer(max_epochs=1), make_digit_loader(40, 20)
    trainer.fit(Softmax(torch.optim.Adam), loader)
    trainer.fit_loop.max_epochs = 100
    trainer.fit(Softmax(), loader)
    assert get_status(trainer).converged


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_scheduler_steps_once_per_window(interval):
    class ScheduledSoftmax(Softmax):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

    trainer = fit_model(ScheduledSoftmax(max_iter=2), make_digit_loader(40, 16), max_epochs=3)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 1 / 8


def test_max_time_stops_fit_without_stepping_on_partial_window():
    model = Softmax()
    trainer = fit_model(model, make_digit_loader(40, 16), max_time={"microseconds": 1})
    assert trainer.global_step == 0
    assert torch.equal(flatten_weights(model), flatten_weights(Softmax()))


def test_module_is_restored_after_fit_and_can_be_fitted_again():
    model, loader = Softmax(max_iter=5), make_digit_loader(40, 16)
    trainer = make_trainer(max_epochs=1)
    trainer.fit(model, loader)
    first_loss = get_status(trainer).loss
    assert model.automatic_optimization
    assert not {"log", "training_step", "is_replaying"} & vars(model).keys()
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader)
    assert get_status(trainer).loss < first_loss
    assert trainer.global_step == 2
    model.method = partial(Adam)
    assert fit_model(model, loader, max_epochs=1).global_step == 3
