"""A small least-squares problem with a known solution, for tests of hooks and loaders."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from lightning_qn import LBFGS, QuasiNewtonMixin


class Regression(QuasiNewtonMixin, LightningModule):
    """Least squares with `net`, which is linear by default. `options` go to LBFGS."""

    def __init__(self, make_net=None, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net = (make_net() if make_net else nn.Linear(4, 1)).double()
        self.options = options

    def training_step(self, batch, batch_idx):
        return mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return LBFGS(self.parameters(), **self.options)


def make_hidden_layer_net(*middle_layers):
    return nn.Sequential(nn.Linear(4, 6), *middle_layers, nn.Tanh(), nn.Linear(6, 1))


def make_regression_rows(row_count=40):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(row_count, 5, generator=generator, dtype=torch.float64)
    inputs, noise = rows[:, :4], rows[:, 4:]
    return inputs, inputs @ inputs.new_tensor([[1.0], [-2.0], [0.5], [3.0]]) + noise


def make_regression_loader(batch_size=10, row_count=40, **options):
    return DataLoader(TensorDataset(*make_regression_rows(row_count)), batch_size, **options)


def solve_least_squares(inputs, targets):
    """Return the optimal weights, followed by the bias."""
    design = torch.cat([inputs, torch.ones_like(targets)], dim=1)
    return torch.linalg.lstsq(design, targets).solution.flatten()
