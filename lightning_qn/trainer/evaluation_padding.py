"""Validation and test metrics that count each row once, on any number of ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_qn.patching import patch_attributes, wrap_methods
from lightning_qn.replay.module_snapshot import preserve_module_state
from lightning_qn.replay.padding import is_padding_batch
from lightning_qn.trainer import internals


class EvaluationPadding:
    """Runs an evaluation batch that holds only a sampler's duplicate row, without counting it.

    The batch cannot be skipped, since the other ranks wait in its collectives.

    Args:
        trainer: The Trainer.
        module: Its module.
        patches: Receives the patches of the Trainer, which last until it is closed.
    """

    def __init__(self, trainer: Trainer, module: LightningModule, patches: ExitStack) -> None:
        self._trainer = trainer
        self._module = module
        self._is_padding = False
        wrappers = {"validation_step": self._run_step, "test_step": self._run_step}
        patches.enter_context(wrap_methods(trainer.strategy, **wrappers))

    def start_batch(self, batch_index: int, loader_index: int) -> None:
        """Record whether the next batch is padding."""
        loaders = internals.get_current_evaluation_loaders(self._trainer, loader_index)
        self._is_padding = all(is_padding_batch(loader, batch_index) for loader in loaders)

    def _run_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_padding:
            return step(*args, **kwargs)
        with preserve_module_state(self._module), exclude_from_logs(self._module):
            return step(*args, **kwargs)


@contextmanager
def exclude_from_logs(module: Any) -> Iterator[None]:
    """Make `module.log` run its collectives only, so that the values count in no mean or sum."""
    with patch_attributes(module, log=partial(_log_with_zero_weight, module.log)):
        yield


def _log_with_zero_weight(
    log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any
) -> None:
    if kwargs.get("reduce_fx") in ("sum", sum, torch.sum) and not isinstance(
        value, torch.nn.Module
    ):
        value = value * 0
    log(name, value, *args, **{**kwargs, "batch_size": 0})
