"""Checkpoints under FSDP2, with optimizer states in the same format as under other strategies.

Lightning's own code steps the optimizer without a closure, and keeps only per-parameter state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_qn.distributed.dtensor import gather_full_tensor, shard_like
from lightning_qn.optim.dispatch import get_active_optimizer
from lightning_qn.trainer import internals

# Replaces "optimizer_states" in a distributed checkpoint, so that Lightning does not shard them.
_FULL_STATES_KEY = "whole_optimizer_states"


def is_fsdp2_strategy(strategy: object) -> bool:
    """Return whether `strategy` is a `ModelParallelStrategy` of either Lightning package."""
    return any(cls.__name__ == "ModelParallelStrategy" for cls in type(strategy).__mro__)


def install_checkpoint_format(strategy: Any) -> None:
    """Make `strategy` save and load full optimizer states, also after the fit has ended."""
    internals.replace_checkpoint_methods(
        strategy,
        optimizer_state=partial(_gather_optimizer_state, strategy),
        save=partial(_save_checkpoint, strategy),
        load=partial(_load_checkpoint, strategy),
    )


def restore_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load a full optimizer state, and shard its per-parameter tensors like their parameters."""
    optimizer.load_state_dict(state)
    for param, param_state in get_active_optimizer(optimizer).state.items():
        for name, value in param_state.items():
            if isinstance(value, Tensor) and value.shape == param.shape:
                param_state[name] = shard_like(param, value)


def _gather_optimizer_state(strategy: Any, optimizer: Optimizer) -> dict[str, Any]:
    """Return the full optimizer state, at least on rank 0. This is a collective."""
    if hasattr(optimizer, "consolidate_state_dict"):
        optimizer.consolidate_state_dict()
    is_consolidated = hasattr(get_active_optimizer(optimizer), "consolidate_state_dict")
    if is_consolidated and not strategy.is_global_zero:
        return {}
    state = optimizer.state_dict()
    state["state"] = {
        index: {name: gather_full_tensor(value) for name, value in param_state.items()}
        for index, param_state in state["state"].items()
    }
    return state


def _save_checkpoint(
    strategy: Any, save: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any
) -> None:
    if internals.saves_distributed_checkpoint(strategy) and "optimizer_states" in checkpoint:
        checkpoint[_FULL_STATES_KEY] = checkpoint.pop("optimizer_states")
    save(checkpoint, *args, **kwargs)


def _load_checkpoint(strategy: Any, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with internals.hide_optimizers(strategy):
        checkpoint = load(*args, **kwargs)
    if _FULL_STATES_KEY in checkpoint:
        checkpoint["optimizer_states"] = checkpoint.pop(_FULL_STATES_KEY)
    return checkpoint
