"""Queries on any optimizer, so that code outside this package needs no concrete optimizer class."""

from torch.optim import Optimizer

from lightning_qn.optim.base import ClosureOptimizer
from lightning_qn.optim.phases import Phases
from lightning_qn.optim.status import Status
from lightning_qn.optim.vectors.parameters import ParamGroups, get_parameters


def get_phase_schedule(optimizer: object) -> Phases | None:
    """Return `optimizer` if it runs several optimizers in turn, and otherwise None."""
    return optimizer if isinstance(optimizer, Phases) else None


def get_active_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that takes the next step: the running phase's, or `optimizer` itself."""
    return optimizer.current if isinstance(optimizer, Phases) else optimizer


def get_closure_optimizer(optimizer: Optimizer) -> ClosureOptimizer | None:
    """Return the active optimizer if it is a `ClosureOptimizer`, and otherwise None."""
    active = get_active_optimizer(optimizer)
    return active if isinstance(active, ClosureOptimizer) else None


def has_closure_phase(optimizer: object) -> bool:
    """Return whether `optimizer`, or any of its phases, is a `ClosureOptimizer`."""
    optimizers = optimizer.optimizers if isinstance(optimizer, Phases) else [optimizer]
    return any(isinstance(candidate, ClosureOptimizer) for candidate in optimizers)


def get_penalized_groups(optimizer: Optimizer) -> ParamGroups:
    """Return the active optimizer's groups, without the parameters that get no gradient."""
    active = get_active_optimizer(optimizer)
    if isinstance(active, ClosureOptimizer):
        params = active.get_penalized_parameters()
    else:
        # A first-order optimizer creates a parameter's state when it first has a gradient.
        trainable = [param for param in get_parameters(active) if param.requires_grad]
        params = [p for p in trainable if p.grad is not None or active.state.get(p)] or trainable
    selected = set(params)
    return [
        {**group, "params": [param for param in group["params"] if param in selected]}
        for group in active.param_groups
    ]


def get_status(optimizer: object) -> Status | None:
    """Return the status of `optimizer`, or None for one that has none, such as Adam."""
    return optimizer.status if isinstance(optimizer, ClosureOptimizer | Phases) else None
