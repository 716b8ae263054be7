"""BatchNorm's running statistics describe the accepted weights wherever they can be seen."""

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from tests.helpers.modules import EveryHookCheckpoint, fit_model
from tests.helpers.regression import (
    Regression,
    make_hidden_layer_net,
    make_regression_loader,
    make_regression_rows,
)


class NormalizedRegression(Regression):
    def __init__(self):
        super().__init__(lambda: make_hidden_layer_net(nn.BatchNorm1d(6)), max_iter=3)

    def validation_step(self, batch, batch_idx):
        pass


def assert_statistics_match_weights(state):
    activations = make_regression_rows()[0] @ state["net.0.weight"].T + state["net.0.bias"]
    torch.testing.assert_close(state["net.1.running_mean"], activations.mean(0))
    torch.testing.assert_close(state["net.1.running_var"], activations.var(0))


@pytest.mark.parametrize("batch_size", [40, 12])
def test_statistics_match_weights_in_every_validation(batch_size):
    steps = []

    class Checker(Callback):
        def on_validation_start(self, trainer, module):
            if trainer.global_step:
                assert_statistics_match_weights(module.state_dict())
                steps.append(trainer.global_step)

    model, loader = NormalizedRegression(), make_regression_loader(batch_size)
    fit_model(model, loader, loader, max_epochs=3, val_check_interval=1, callbacks=Checker())
    assert set(steps) == {1, 2, 3}
    assert_statistics_match_weights(model.state_dict())
    assert model.net[1].num_batches_tracked == 3 * len(loader)


def test_statistics_match_weights_in_checkpoints_inside_step(tmp_path):
    checkpoints = EveryHookCheckpoint(tmp_path)
    fit_model(
        NormalizedRegression(), make_regression_loader(40), max_epochs=1, callbacks=checkpoints
    )
    paths_after_live_pass = checkpoints.paths[2:]
    assert len(paths_after_live_pass) == 4
    for path in paths_after_live_pass:
        assert_statistics_match_weights(torch.load(path, weights_only=False)["state_dict"])


@pytest.mark.filterwarnings("ignore:Found 1 module")
def test_frozen_layer_keeps_statistics():
    model = NormalizedRegression()
    model.net[1].eval()
    fit_model(model, make_regression_loader(), max_epochs=1)
    assert model.net[1].running_var.tolist() == [1] * 6


def test_instance_norm_statistics_match_torch():
    def make_net():
        norm = nn.InstanceNorm1d(2, track_running_stats=True)
        layers = [nn.Linear(4, 6), nn.Unflatten(1, (2, 3)), norm, nn.Flatten(), nn.Linear(6, 1)]
        return nn.Sequential(*layers)

    model = Regression(make_net, max_iter=3)
    fit_model(model, make_regression_loader(12), max_epochs=1)
    expected = nn.InstanceNorm1d(2, momentum=1.0, track_running_stats=True).double()
    expected(model.net[:2](make_regression_rows()[0]))
    torch.testing.assert_close(model.net[2].running_mean, expected.running_mean)
    torch.testing.assert_close(model.net[2].running_var, expected.running_var)
