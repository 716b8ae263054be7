"""State that `training_step` keeps on the module counts each batch once, guarded or not."""

from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch
from torch.nn.functional import mse_loss
from torch.nn.utils import prune

from tests.helpers.modules import fit_model, get_status
from tests.helpers.problems import flatten_weights, max_abs_error
from tests.helpers.regression import (
    Regression,
    make_regression_loader,
    make_regression_rows,
    solve_least_squares,
)


class AverageMeter:
    def __init__(self):
        self.total, self.count = 0.0, 0


def assert_solves_least_squares(model):
    trainer = fit_model(model, make_regression_loader(), max_epochs=4)
    expected = solve_least_squares(*make_regression_rows())
    assert max_abs_error(flatten_weights(model), expected) < 1e-6
    return trainer


def test_unguarded_updates_count_each_batch_once():
    class Collector(Regression):
        call_count = 0

        def __init__(self):
            super().__init__(max_iter=1)
            self.losses, self.recent, self.seen = [], deque(maxlen=6), set()
            self.history, self.counts = defaultdict(list), Counter()
            self.meters = {"loss": AverageMeter()}
            self.row_count, self.visits = torch.zeros(()), np.zeros(4)
            self.register_buffer("step_count", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.call_count += 1
            self.losses.append(loss.item())
            self.recent.append(loss.item())
            self.seen.add(loss.item())
            self.history[self.current_epoch].append(loss.item())
            self.counts["batches"] += 1
            self.meters["loss"].total += loss.item()
            self.row_count += len(batch[0])
            self.visits[batch_idx] += 1
            self.step_count.data.add_(1)
            self.last_loss = loss.item()
            return loss

    model, loader = Collector(), make_regression_loader()
    initial_losses = [mse_loss(model.net(inputs), targets).item() for inputs, targets in loader]
    fit_model(model, loader, max_epochs=2)
    assert model.losses[:4] == initial_losses
    assert model.call_count == len(model.losses) == model.counts["batches"] == model.step_count == 8
    assert list(model.recent) == model.losses[2:]
    assert model.seen == set(model.losses)
    assert model.history == {0: model.losses[:4], 1: model.losses[4:]}
    assert model.meters["loss"].total == pytest.approx(sum(model.losses))
    assert (model.row_count, model.visits.tolist()) == (80, [2] * 4)
    assert model.last_loss == model.losses[-1]


def test_unguarded_counter_in_loss_repeats_live_values():
    class Ramp(Regression):
        call_count = 0

        def training_step(self, batch, batch_idx):
            self.call_count += 1
            return self.call_count * super().training_step(batch, batch_idx)

    model, (inputs, targets) = Ramp(max_iter=100), make_regression_rows()
    fit_model(model, make_regression_loader(), max_epochs=1)
    scales = torch.arange(1.0, 5.0).double().repeat_interleave(10).sqrt()[:, None]
    design = torch.cat([inputs, torch.ones_like(targets)], dim=1)
    expected = torch.linalg.lstsq(scales * design, scales * targets).solution.flatten()
    assert max_abs_error(flatten_weights(model), expected) < 1e-6


@pytest.mark.parametrize("storage", ["attribute", "buffer", "buffer in place"])
def test_guarded_loss_weight_is_held_within_window(storage):
    class Guarded(Regression):
        def training_step(self, batch, batch_idx):
            if not self.is_replaying:
                if storage == "buffer in place":
                    self.loss_weight.add_(1)
                else:
                    self.loss_weight = self.loss_weight + 1
            return self.loss_weight * super().training_step(batch, batch_idx)

    model = Guarded()
    if storage == "attribute":
        model.loss_weight = torch.zeros(())
    else:
        model.register_buffer("loss_weight", torch.zeros(()))
    trainer = assert_solves_least_squares(model)
    assert model.loss_weight == 4 * trainer.current_epoch


def test_lazily_initialized_attribute_keeps_first_value():
    class Normalized(Regression):
        first_loss = None

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.first_loss is None:
                self.first_loss = loss.item()
            return loss / self.first_loss

    assert_solves_least_squares(Normalized())


def test_state_that_only_replays_change_is_left_alone():
    class ReplayCounter(Regression):
        replay_count = 0

        def training_step(self, batch, batch_idx):
            if self.is_replaying:
                self.replay_count += 1
            return super().training_step(batch, batch_idx)

    model = ReplayCounter()
    trainer = fit_model(model, make_regression_loader(40), max_epochs=1)
    assert model.replay_count >= get_status(trainer).evaluations - 1 > 0


@pytest.mark.parametrize(
    ("make_generator", "draw"),
    [
        (
            lambda: torch.Generator().manual_seed(0),
            lambda rng: torch.randint(1000, (), generator=rng).item() / 1000,
        ),
        (lambda: np.random.default_rng(0), lambda rng: rng.random()),
        (lambda: np.random.RandomState(0), lambda rng: rng.rand()),
    ],
)
def test_generator_attribute_advances_once_per_batch(make_generator, draw):
    class Noisy(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0] + draw(self.generator), batch[1]), batch_idx)

    model, reference = Noisy(), make_generator()
    model.generator = make_generator()
    fit_model(model, make_regression_loader(), max_epochs=1)
    assert draw(model.generator) == [draw(reference) for _ in range(5)][-1]


def test_pruned_weight_describes_fitted_parameters():
    model = Regression()
    prune.l1_unstructured(model.net, "weight", amount=1)
    fit_model(model, make_regression_loader(), max_epochs=1)
    assert torch.equal(model.net.weight, model.net.weight_orig * model.net.weight_mask)
