"""A wall clock that includes asynchronous device work."""

import time

import torch


def read_clock(device: str) -> float:
    """Return the time in seconds, after all queued kernels on `device` have completed."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
