"""Helpers for saved optimizer states and checkpoints."""

import io

import torch


def save_and_load(state):
    """Return `state` after a round trip through `torch.save` and a weights-only `torch.load`."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def read_checkpoint_iterations(checkpoint):
    """Return the optimizer's iteration count from a loaded Lightning checkpoint."""
    return checkpoint["optimizer_states"][0]["quasi_newton"]["run"]["status"]["iterations"]
