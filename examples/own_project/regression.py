"""An ordinary Lightning project that does not import lightning_qn."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from sklearn.datasets import load_diabetes
from torch.utils.data import DataLoader, TensorDataset


class Regression(LightningModule):
    def __init__(self, features: int = 10):
        super().__init__()
        self.linear = torch.nn.Linear(features, 1)

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        return (self.linear(inputs).squeeze(1) - targets).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Diabetes(LightningDataModule):
    def __init__(self, batch_size: int = 64):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        dataset = TensorDataset(*map(torch.from_numpy, load_diabetes(return_X_y=True)))
        return DataLoader(dataset, batch_size=self.batch_size, shuffle=True)
