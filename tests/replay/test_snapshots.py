"""Replays see the RNG, buffer and metric state of the live pass, and do not change it."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import CatMetric
from torchmetrics.classification import MulticlassAccuracy

from tests.helpers.modules import (
    Softmax,
    fit_model,
    get_status,
    make_digit_loader,
)
from tests.helpers.problems import load_digit_rows
from tests.helpers.processes import run_on_ranks


def test_replays_repeat_random_numbers_and_do_not_advance_generators():
    class DropoutSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            sample = (torch.rand(()).item(), np.random.rand(), random.random())
            self.samples_by_batch.setdefault((self.current_epoch, batch_idx), set()).add(sample)
            return super().training_step((torch.dropout(batch[0], 0.2, True), batch[1]), batch_idx)

    samples_by_run = []
    for max_iter in (2, 9):
        np.random.seed(0)
        random.seed(0)
        model = DropoutSoftmax(max_iter=max_iter)
        model.samples_by_batch = {}
        trainer = fit_model(model, make_digit_loader(40, 16), max_epochs=2)
        assert get_status(trainer).iterations == 2 * max_iter
        samples_by_run.append(model.samples_by_batch)
    assert samples_by_run[0] == samples_by_run[1]
    assert len(set.union(*samples_by_run[0].values())) == len(samples_by_run[0]) == 6


class BatchNormSoftmax(Softmax):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(64, affine=False)

    def training_step(self, batch, batch_idx):
        return super().training_step((self.norm(batch[0]), batch[1]), batch_idx)


def test_batch_norm_statistics_count_each_batch_once():
    model, loader = BatchNormSoftmax(), make_digit_loader(40, 16)
    fit_model(model, loader, max_epochs=1)
    inputs, _ = load_digit_rows(40)
    assert model.norm.num_batches_tracked == len(loader)
    torch.testing.assert_close(model.norm.running_mean, inputs.mean(0))
    torch.testing.assert_close(model.norm.running_var, inputs.var(0))


def fit_batch_norm_model():
    model = BatchNormSoftmax()
    # Without its padding duplicate, one rank's last batch would have a single row.
    fit_model(model, make_digit_loader(35, 8), max_epochs=2)
    return model.state_dict()


@pytest.mark.slow
def test_ranks_end_with_identical_buffers():
    rank_0_state, rank_1_state = run_on_ranks(2, fit_batch_norm_model)
    torch.testing.assert_close(rank_0_state, rank_1_state, rtol=0, atol=0)
    assert rank_0_state["norm.num_batches_tracked"] == 6
    inputs, _ = load_digit_rows(35)
    torch.testing.assert_close(rank_0_state["norm.running_mean"], inputs.mean(0))
    torch.testing.assert_close(rank_0_state["norm.running_var"], inputs.var(0))


def test_metrics_work_in_replays_and_accumulate_only_live_pass():
    replay_flags = []

    class MetricSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            self.log("accuracy", self.accuracy(self.layer(batch[0]), batch[1]))
            self.labels.update(batch[1])
            replay_flags.append(self.is_replaying)
            return super().training_step(batch, batch_idx)

    model, (inputs, labels) = MetricSoftmax(), load_digit_rows(40)
    model.accuracy = MulticlassAccuracy(10, average="micro")
    model.labels = CatMetric()
    initial_accuracy = (model.layer(inputs).argmax(1) == labels).double().mean().item()
    fit_model(model, make_digit_loader(40, 16), max_epochs=1)
    assert model.accuracy.compute().item() == pytest.approx(initial_accuracy)
    assert model.labels.compute().tolist() == labels.tolist()
    assert replay_flags[:3] == [False] * 3
    assert set(replay_flags[3:]) == {True}
    assert not model.is_replaying
