"""Calibrate a classifier by fitting one bounded parameter, its temperature.

Run: python examples/temperature_scaling.py
"""

import torch
from lightning.pytorch import LightningModule, Trainer
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader, TensorDataset

from lightning_qn import LBFGS, QuasiNewtonMixin


class TemperatureScaling(QuasiNewtonMixin, LightningModule):
    def __init__(self):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        logits, labels = batch
        return torch.nn.functional.cross_entropy(logits / self.temperature, labels)

    def configure_optimizers(self):
        # The lower bound keeps the line search from dividing by zero.
        return LBFGS(self.parameters(), bounds=(0.05, None))


def compute_held_out_logits():
    pixels, labels = load_digits(return_X_y=True)
    classifier = LogisticRegression(solver="newton-cg").fit(pixels[:900], labels[:900])
    return torch.tensor(classifier.decision_function(pixels[900:])), torch.tensor(labels[900:])


if __name__ == "__main__":
    model = TemperatureScaling()
    trainer = Trainer(accelerator="cpu", precision="64-true", max_epochs=20)
    trainer.fit(model, DataLoader(TensorDataset(*compute_held_out_logits()), batch_size=256))
    print(f"Temperature: {model.temperature.item():.4f}")
