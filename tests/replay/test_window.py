"""A window's objective: what `training_step` may do and return, and errors for what it may not."""

import itertools

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_qn import LBFGS, QuasiNewtonMixin
from tests.helpers.modules import (
    Softmax,
    assert_fit_matches_plain_optimizer,
    fit_model,
    make_digit_loader,
    record_plain_optimizer_iterates,
)
from tests.helpers.problems import flatten_weights, load_digit_rows, max_abs_error


def test_stop_iteration_in_replay_raises_runtime_error():
    class IteratorSoftmax(Softmax):
        batch_indices = iter(range(3))

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, next(self.batch_indices))

    with pytest.raises(RuntimeError, match="StopIteration"):
        fit_model(IteratorSoftmax(), make_digit_loader(40, 16))


def test_step_returning_none_skips_batch():
    class SkippingSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 2 else super().training_step(batch, batch_idx)

    assert_fit_matches_plain_optimizer(
        SkippingSoftmax(max_iter=5), make_digit_loader(40, 16), rows=32
    )


def test_batch_weight_sets_denominator_of_mean_loss():
    class MaskedSoftmax(Softmax):
        qn_precondition = False  # the input moments would include the masked rows

        def training_step(self, batch, batch_idx):
            return cross_entropy(self.layer(batch[0]), batch[1], ignore_index=-1)

        def batch_weight(self, batch):
            return (batch[1] >= 0).sum()

    inputs, labels = load_digit_rows(60)
    labels[21:] = -1
    batches = list(zip(inputs.split(16), labels.split(16), strict=True))
    assert_fit_matches_plain_optimizer(
        MaskedSoftmax(max_iter=5), DataLoader(batches, None), rows=21
    )


def test_initial_weights_are_projected_onto_bounds_before_first_step():
    class BoundCheckingSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            assert flatten_weights(self).abs().max() <= 0.05
            return super().training_step(batch, batch_idx)

    options = {"max_iter": 5, "bounds": (-0.05, 0.05)}
    model = BoundCheckingSoftmax(**options)
    fit_model(model, make_digit_loader(40, 16), max_epochs=2)
    expected = record_plain_optimizer_iterates(40, 2, **options)[-1]
    assert max_abs_error(flatten_weights(model), expected) < 1e-10


def test_step_may_differentiate_with_respect_to_batch():
    class SinePinn(QuasiNewtonMixin, LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(1, 10), nn.Tanh(), nn.Linear(10, 1))

        def forward(self, x):
            return x * self.net(x)

        def training_step(self, x):
            (slope,) = torch.autograd.grad(self(x.requires_grad_()).sum(), x, create_graph=True)
            return (slope - x.cos()).square().mean()

        def configure_optimizers(self):
            return LBFGS(self.parameters())

    model, points = SinePinn(), torch.linspace(-2, 2, 50, dtype=torch.float64).view(-1, 1)
    fit_model(model, DataLoader(points, 32), max_epochs=10)
    assert max_abs_error(model(points), points.sin()) < 1e-3


def test_non_repeatable_step_raises_and_leaves_weights_unchanged():
    call_counts = itertools.count(1)

    class NonRepeatableSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            return next(call_counts) * super().training_step(batch, batch_idx)

    model = NonRepeatableSoftmax()
    with pytest.raises(RuntimeError, match=r"not repeatable.*is_replaying"):
        fit_model(model, make_digit_loader(40, 16))
    assert torch.equal(flatten_weights(model), flatten_weights(NonRepeatableSoftmax()))


def test_rejects_unreduced_loss():
    class UnreducedSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            return self.layer(batch[0]).sum(1)

    with pytest.raises(TypeError, match=r"mean loss.*shape \(16,\)"):
        fit_model(UnreducedSoftmax(), make_digit_loader(40, 16))
