"""The parts of `torch.optim.Optimizer`'s interface that need adapting to a state of our own."""

import warnings
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_qn.optim.status import Status
from lightning_qn.optim.vectors.parameters import get_parameters
from lightning_qn.patching import patch_attributes

_HOOK_ATTRIBUTES = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


class CustomStateOptimizer(Optimizer, ABC):
    """An optimizer with its own saved state, whose state_dict hooks see that state in full."""

    @abstractmethod
    def _export_state(self) -> dict[str, Any]:
        """Return the state. `Optimizer.state_dict` runs no hooks during this call."""

    @abstractmethod
    def _import_state(self, state_dict: dict[str, Any]) -> None:
        """Restore the state. `Optimizer.load_state_dict` runs no hooks during this call."""

    @property
    def _params(self) -> list[Tensor]:
        """All parameters. Code written for `torch.optim.LBFGS` indexes `state` with the first."""
        return get_parameters(self)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state that loads with `weights_only=True` on any number of ranks."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        with patch_attributes(self, **{name: {} for name in _HOOK_ATTRIBUTES}):
            state_dict = self._export_state()
        return self._apply_hooks(self._optimizer_state_dict_post_hooks, state_dict)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the result of `state_dict`.

        Raises:
            ValueError: If the state is from another method, another model or a newer release.
                The optimizer is then unchanged.
        """
        state_dict = self._apply_hooks(self._optimizer_load_state_dict_pre_hooks, dict(state_dict))
        with patch_attributes(self, **{name: {} for name in _HOOK_ATTRIBUTES}):
            self._import_state(state_dict)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _apply_hooks(self, hooks: dict[int, Any], state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in hooks.values():
            result = hook(self, state_dict)
            state_dict = state_dict if result is None else result
        return state_dict


class StateCounters:
    """The `n_iter` and `func_evals` that `torch.optim.LBFGS` keeps in `state[first_parameter]`.

    As in torch, removing them or setting `n_iter` to 0 requests a new run.
    """

    def __init__(self) -> None:
        self._key: Tensor | None = None
        self._entry: dict[str, Any] = {}
        self._iterations = 0

    def attach(self, optimizer: Optimizer, status: Status) -> None:
        """Put the counters of `status` into the state of `optimizer`."""
        self._key = get_parameters(optimizer)[0]
        self._entry = optimizer.state.setdefault(self._key, {})
        self.update(status.iterations, status.evaluations)

    def detach(self, optimizer: Optimizer) -> None:
        """Remove the counters from the state of `optimizer`."""
        if self._key is not None:
            optimizer.state.pop(self._key, None)
        self._key, self._entry = None, {}

    def update(self, iterations: int, evaluations: int) -> None:
        """Set the counters."""
        self._iterations = self._entry["n_iter"] = iterations
        self._entry["func_evals"] = evaluations

    def is_cleared(self, optimizer: Optimizer) -> bool:
        """Return whether the user has reset the counters in the state of `optimizer`."""
        if self._key is None:
            return False
        n_iter = optimizer.state.get(self._key, {}).get("n_iter")
        return n_iter is None or (n_iter == 0 and self._iterations > 0)


def warn_if_mixin_is_missing(optimizer_name: str, closure: object) -> bool:
    """Warn if `closure` is one batch of Lightning's automatic optimization, and return if so."""
    if getattr(getattr(closure, "func", None), "__name__", None) != "_wrap_closure":
        return False
    module = closure.args[0]  # type: ignore[attr-defined]
    if not module.automatic_optimization or module.trainer.num_training_batches == 1:
        return False
    warnings.warn(
        f"{optimizer_name} runs in a Trainer without QuasiNewtonMixin, so each batch is its own "
        "objective, and the fit will not reach the optimum of the whole dataset. Add the mixin: "
        "class Model(QuasiNewtonMixin, LightningModule).",
        stacklevel=2,
    )
    return True
