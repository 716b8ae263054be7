"""Train an existing LightningModule to its exact optimum with L-BFGS.

Run: python examples/add_the_mixin.py [devices]
"""

import sys

import torch
from lightning.pytorch import LightningModule, Trainer
from sklearn.datasets import load_diabetes
from torch.utils.data import DataLoader, TensorDataset

from lightning_qn import LBFGS, QuasiNewtonMixin


class Regression(LightningModule):
    """The original module, unchanged."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(10, 1)

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        return (self.linear(inputs).squeeze(1) - targets).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class QuasiNewtonRegression(QuasiNewtonMixin, Regression):
    def configure_optimizers(self):
        return LBFGS(self.parameters())


if __name__ == "__main__":
    dataset = TensorDataset(*map(torch.from_numpy, load_diabetes(return_X_y=True)))
    device_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1
    trainer = Trainer(accelerator="cpu", devices=device_count, precision="64-true", max_epochs=100)
    trainer.fit(QuasiNewtonRegression(), DataLoader(dataset, batch_size=64, shuffle=True))
    trainer.print(f"Mean squared error: {trainer.callback_metrics['qn/loss']:.6f}")
