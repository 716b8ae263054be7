"""Fit the lasso, which sets the weights of unused features to exactly zero.

Run: python examples/sparse_model.py
"""

import torch
from lightning.pytorch import LightningModule, Trainer
from sklearn.datasets import load_diabetes
from torch.utils.data import DataLoader, TensorDataset

from lightning_qn import LBFGS, QuasiNewtonMixin


class Lasso(QuasiNewtonMixin, LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(10, 1)

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        return (self.linear(inputs).squeeze(1) - targets).square().mean() / 2

    def configure_optimizers(self):
        return LBFGS([{"params": self.linear.weight, "l1": 0.5}, {"params": self.linear.bias}])


if __name__ == "__main__":
    dataset = TensorDataset(*map(torch.from_numpy, load_diabetes(return_X_y=True)))
    model, trainer = Lasso(), Trainer(accelerator="cpu", precision="64-true", max_epochs=100)
    trainer.fit(model, DataLoader(dataset, batch_size=128))
    print("Features in use:", model.linear.weight[0].nonzero().flatten().tolist())
