"""The objective of the default task, computed independently of the command."""

from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from lightning_qn.tasks.digits import DigitsDataModule
from tests.helpers.problems import WEIGHT_DECAY

CHECKPOINT_PATH = Path("run/checkpoints/last.ckpt")


def read_checkpoint_weights():
    """Return the checkpoint's flat weights, with the bias centered to make it unique."""
    state_dict = torch.load(CHECKPOINT_PATH, weights_only=True)["state_dict"]
    bias = state_dict["linear.bias"]
    return torch.cat([state_dict["linear.weight"].flatten(), bias - bias.mean()])


def compute_logits(weights, inputs):
    return inputs.double() @ weights[:640].view(10, 64).T + weights[640:]


def compute_weight_decay_penalty(weights):
    return WEIGHT_DECAY / 2 * weights[:640].square().sum().item()


def compute_objective(weights):
    inputs, labels = DigitsDataModule().train_rows
    loss = cross_entropy(compute_logits(weights, inputs), labels).item()
    return loss + compute_weight_decay_penalty(weights)
