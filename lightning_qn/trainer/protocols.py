"""The interfaces of the mixins, for the modules that the mixins themselves import."""

from typing import Any, Protocol, runtime_checkable

from lightning_qn.replay.cache import CacheBudget


@runtime_checkable
class QuasiNewtonModule(Protocol):
    """A module with `QuasiNewtonMixin`, which documents these members."""

    qn_window: str | int
    qn_damping: bool
    qn_cache: CacheBudget
    qn_precondition: bool
    qn_compile: bool
    is_replaying: bool

    def batch_weight(self, batch: Any) -> float:
        """Return the weight of `batch` in the objective."""


@runtime_checkable
class OptimizerConfigModule(Protocol):
    """A module with `OptimizerConfigMixin`, which documents these members."""

    optimizer_config: Any

    def optimizer_parameters(self) -> Any:
        """Return the first argument of the optimizer."""
