"""Train an existing classifier that has BatchNorm, dropout and metrics with L-BFGS.

Run: python examples/conv_classifier.py
"""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from lightning_qn import LBFGS, QuasiNewtonMixin


class Classifier(LightningModule):
    """The original module, unchanged."""

    def __init__(self):
        super().__init__()
        features = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
        self.net = nn.Sequential(*features, nn.Dropout(0.1), nn.Linear(8 * 6 * 6, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class QuasiNewtonClassifier(QuasiNewtonMixin, Classifier):
    def configure_optimizers(self):
        # A small max_iter resamples the dropout masks and updates BatchNorm's statistics often.
        return LBFGS(self.parameters(), max_iter=5, weight_decay=1e-4)


if __name__ == "__main__":
    seed_everything(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    dataset = TensorDataset(images, torch.tensor(digits.target))
    train_dataset, val_dataset = random_split(dataset, [0.8, 0.2])
    train_loader = DataLoader(train_dataset, batch_size=128, shuffle=True)
    val_loader = DataLoader(val_dataset, batch_size=128)
    trainer = Trainer(accelerator="cpu", max_epochs=10, log_every_n_steps=1)
    trainer.fit(QuasiNewtonClassifier(), train_loader, val_loader)
    print(f"Accuracy: {trainer.callback_metrics['accuracy']:.3f}")
