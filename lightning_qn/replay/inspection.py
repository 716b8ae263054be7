"""Forward passes over a complete window, for other purposes than the optimizer's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_qn.replay.objective import WindowObjective, isolate_replays
from lightning_qn.replay.window import Window


class NonFiniteBatch(NamedTuple):
    """A batch whose loss or data holds NaN or infinity.

    Attributes:
        window_index: Its index in the window.
        in_loss: Whether its loss is not finite.
        in_data: Whether one of its tensors has an entry that is not finite.
    """

    window_index: int
    in_loss: bool
    in_data: bool


def run_forward_passes(
    window: Window,
    objective: WindowObjective,
    create_observer: Callable[[], AbstractContextManager[Any]],
) -> None:
    """Run each batch without side effects, and those that count inside `create_observer()`."""
    with isolate_replays(window), torch.enable_grad():
        for _ in objective.iter_losses(create_observer):
            pass


def find_non_finite_batches(window: Window, objective: WindowObjective) -> list[NonFiniteBatch]:
    """Return this rank's batches with a non-finite loss or non-finite data."""
    batches = []
    with isolate_replays(window), torch.enable_grad():
        for record, batch, loss in objective.iter_losses():
            in_loss = not _is_finite(loss)
            in_data = not all(map(_is_finite, batch.tensors))
            if record.weight and (in_loss or in_data):
                batches.append(NonFiniteBatch(record.index, in_loss, in_data))
    return batches


def _is_finite(tensor: Tensor) -> bool:
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce().values()
    elif tensor.layout != torch.strided:
        tensor = tensor.values()
    return bool(tensor.isfinite().all())
