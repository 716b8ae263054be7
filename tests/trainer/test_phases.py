"""Phases and changing objectives under the Trainer."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader

from lightning_qn import LBFGS, Adam, Phase, Phases, QuasiNewtonMixin, Reason, SSBroyden
from tests.helpers.modules import (
    Softmax,
    StockSoftmax,
    WeightRecorder,
    fit_model,
    get_status,
    make_digit_loader,
)
from tests.helpers.problems import (
    fit_sklearn_softmax,
    flatten_weights,
    load_digit_rows,
    max_abs_error,
)
from tests.helpers.processes import run_on_ranks

ADAM = partial(Adam, lr=0.02)
SHORT_SSBROYDEN = partial(SSBroyden, max_iter=4)
FIRST_ORDER_OPTIONS = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}


class StockScheduledSoftmax(StockSoftmax):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = OneCycleLR(optimizer, 0.05, total_steps=9)  # raises on a tenth step
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ScheduledSoftmax(QuasiNewtonMixin, StockScheduledSoftmax):
    pass


def fit_with_adam_warmup(second_method, rows, **options):
    """Fit three epochs of stock Adam, and the same as a phase that precedes `second_method`.

    Return both runs' weights after each epoch, and the phased run's status and step count.
    """
    trajectories = []
    for model, epochs in [
        (StockScheduledSoftmax(ADAM), 3),
        (ScheduledSoftmax(Phases, phases=[Phase(ADAM, epochs=3), Phase(second_method)]), 100),
    ]:
        recorder, loader = WeightRecorder(), make_digit_loader(rows, 50)
        trainer = fit_model(
            model, loader, callbacks=[recorder], max_epochs=epochs, **FIRST_ORDER_OPTIONS, **options
        )
        trajectories.append(torch.stack(recorder.weights))
    return *trajectories, get_status(trainer), trainer.global_step


@pytest.mark.parametrize("second_method", [LBFGS, SSBroyden])
def test_first_order_phase_matches_stock_lightning_and_next_phase_converges(second_method):
    stock_iterates, iterates, status, step_count = fit_with_adam_warmup(second_method, 230)
    assert torch.equal(iterates[:3], stock_iterates)
    optimum = fit_sklearn_softmax(*load_digit_rows(230))
    intercept_offset = abs(iterates[-1, -10:].mean())  # Adam does not preserve the zero mean
    assert max_abs_error(iterates[-1], optimum) < 1e-5 + intercept_offset
    assert status.converged
    assert step_count == 9 + len(iterates) - 3 < 100


@pytest.mark.slow
def test_first_order_phase_matches_stock_lightning_and_next_phase_converges_on_two_ranks():
    results = run_on_ranks(2, fit_with_adam_warmup, SSBroyden, 460)
    (stock_iterates, iterates, status, _), (_, rank_1_iterates, _, _) = results
    assert torch.equal(iterates[:3], stock_iterates)
    assert torch.equal(iterates, rank_1_iterates)
    optimum = fit_sklearn_softmax(*load_digit_rows(460))
    assert max_abs_error(iterates[-1, :640], optimum[:640]) < 1e-5
    assert status.converged


class FitResult(NamedTuple):
    weights: torch.Tensor
    step_count: int
    epoch_count: int
    status_repr: str


def fit_three_phases(ckpt_path=None, **options):
    phases = [Phase(ADAM, epochs=2), Phase(SHORT_SSBROYDEN, epochs=2), Phase(ADAM, epochs=2)]
    model = ScheduledSoftmax(Phases, phases=phases)
    trainer = fit_model(
        model, make_digit_loader(101, 20), ckpt_path=ckpt_path, **FIRST_ORDER_OPTIONS, **options
    )
    return FitResult(
        flatten_weights(model),
        trainer.global_step,
        trainer.current_epoch,
        repr(get_status(trainer)),
    )


def fit_and_resume_near_switches(directory, **checkpoint_options):
    """Return the result of an uninterrupted fit, and those of fits resumed near phase switches."""
    checkpoint_callback = ModelCheckpoint(directory, save_top_k=-1, **checkpoint_options)
    expected = fit_three_phases(callbacks=[checkpoint_callback], enable_checkpointing=True)
    # Use epoch-end checkpoints: in mid-epoch Lightning restarts the loader, which is not exact.
    paths_by_step = {int(path.stem.split("=")[-1]): path for path in Path(directory).glob("*.ckpt")}
    epoch_steps = (expected.step_count - 2) // 4
    steps = [
        epoch_steps,
        2 * epoch_steps,
        2 * epoch_steps + 1,
        2 * epoch_steps + 2,
        3 * epoch_steps + 2,
    ]
    return expected, [fit_three_phases(paths_by_step[step]) for step in steps]


def assert_resumed_fits_match(expected, resumed):
    assert expected.epoch_count == 6
    assert repr(Reason.PHASE_LIMIT) in expected.status_repr
    for actual in resumed:
        assert torch.equal(actual.weights, expected.weights)
        assert actual.step_count == expected.step_count
        assert actual.epoch_count == expected.epoch_count


@pytest.mark.filterwarnings("ignore:Be aware", "ignore:Using ModelCheckpoint")
@pytest.mark.parametrize("checkpoint_options", [{}, {"every_n_train_steps": 1}])
def test_resumes_exactly_before_at_and_after_phase_switch(checkpoint_options, tmp_path):
    assert_resumed_fits_match(*fit_and_resume_near_switches(tmp_path, **checkpoint_options))


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_stay_synchronized_in_later_first_order_phase(tmp_path):
    (rank_0_result, resumed), (rank_1_result, _) = run_on_ranks(
        2, fit_and_resume_near_switches, tmp_path
    )
    assert_resumed_fits_match(rank_0_result, resumed)
    assert torch.equal(rank_0_result.weights, rank_1_result.weights)


def test_mid_epoch_switch_takes_no_step_on_remaining_batches():
    stock_model, recorder = StockSoftmax(ADAM), WeightRecorder()
    fit_model(stock_model, make_digit_loader(100, 20), max_steps=7)
    model = Softmax(Phases, phases=[Phase(ADAM, steps=7), Phase(SHORT_SSBROYDEN)])
    trainer = fit_model(model, make_digit_loader(100, 20), callbacks=[recorder], max_epochs=3)
    assert torch.equal(recorder.weights[1], flatten_weights(stock_model))
    assert (trainer.global_step, get_status(trainer).iterations) == (8, 11)


def test_plateau_and_convergence_each_advance_phase():
    loose_lbfgs = partial(LBFGS, tolerance_grad=1e-3)
    phases = [Phase(ADAM, patience=1, min_delta=0.2), Phase(loose_lbfgs), Phase(SSBroyden)]
    model = Softmax(Phases, phases=phases)
    trainer = fit_model(model, make_digit_loader(100, 20))
    assert trainer.optimizers[0].index == 2
    assert get_status(trainer).converged
    optimum = fit_sklearn_softmax(*load_digit_rows(100))
    assert max_abs_error(flatten_weights(model)[:640], optimum[:640]) < 1e-5


class MovingQuadratic(QuasiNewtonMixin, StockSoftmax):
    """An ill-conditioned quadratic whose minimum moves in each of the first six epochs."""

    def __init__(self, method):
        super().__init__(method)
        self.scales, self.evaluations_by_epoch = torch.logspace(0, 4, 10, dtype=torch.float64), []

    def train_dataloader(self):
        return DataLoader([torch.full((1,), min(self.current_epoch, 5) + 1.0)], None)

    def training_step(self, batch, batch_idx):
        return (self.scales * (self.layer.bias - batch) ** 2).sum()

    def configure_optimizers(self):
        return self.method([self.layer.bias])

    def on_train_epoch_end(self):
        total = get_status(self.trainer).evaluations
        self.evaluations_by_epoch.append(total - sum(self.evaluations_by_epoch))


@pytest.mark.parametrize("method", [LBFGS, SSBroyden])
@pytest.mark.parametrize("use_phases", [False, True])
def test_converged_window_continues_fit_and_next_window_reuses_curvature(method, use_phases):
    method = partial(method, max_iter=500, tolerance_grad=1e-6)
    phases = [Phase(method), Phase(ADAM, steps=1)]
    model = MovingQuadratic(partial(Phases, phases=phases) if use_phases else method)
    trainer = fit_model(model, reload_dataloaders_every_n_epochs=1)
    assert trainer.current_epoch == (8 if use_phases else 7)
    assert max_abs_error(model.layer.bias, 6) < (0.021 if use_phases else 1e-6)
    assert max(model.evaluations_by_epoch[1:6]) < model.evaluations_by_epoch[0] / 2
