"""The mixins for a `LightningModule`.

They have no Lightning base class, so they work with `lightning.pytorch` and `pytorch_lightning`,
and importing them does not import Lightning.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_qn.replay.batches import count_rows
from lightning_qn.replay.cache import CacheBudget


class QuasiNewtonMixin:
    """Makes a LightningModule's ordinary `training_step` the closure of a quasi-Newton optimizer.

    The objective is what `training_step` would return for all rows of one window, on all ranks, as
    one batch. If rows are coupled, or `batch_weight` is overridden, it is the mean of the batches'
    losses, weighted by `batch_weight`. Each window is one `optimizer.step`. The Trainer stops when
    the optimizer has finished. With any other optimizer, training is as in stock Lightning.

    Attributes:
        qn_window: "epoch", or the number of batches per rank that make up one objective.
        qn_damping: Whether a window smaller than the epoch gets only a few damped iterations.
        qn_cache: How many bytes of a window's batches to keep on the device, the host and the disk.
        qn_precondition: Whether `LBFGS` is preconditioned with a linear probe's input moments.
        qn_compile: Whether replays run a compiled trace of the loss and gradient.
        is_replaying: True while the line search runs `training_step` again on a cached batch.
    """

    qn_window: str | int = "epoch"
    qn_damping: bool = True
    qn_cache: CacheBudget = CacheBudget()
    qn_precondition: bool = True
    qn_compile: bool = False
    is_replaying: bool = False

    def batch_weight(self, batch: Any) -> float:
        """Return the weight of `batch` in the objective: the number of items its loss averages.

        The default is the length of the batch's first tensor. For a graph batch it is the number
        of seed nodes, or else the length of `y`, or else the number of graphs. A placeholder, such
        as the 0 in the loader `[0]` of a fit without data, has weight 1.
        """
        try:
            return count_rows(batch)
        except ValueError:
            if _is_placeholder(batch):
                return 1
            raise

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Wrap `configure_callbacks`, so that an override without `super()` keeps the callback."""
        super().__init_subclass__(**kwargs)

        def call_inherited(self: Any) -> Any:
            return super(cls, self).configure_callbacks()  # type: ignore[misc]

        configure_user_callbacks = vars(cls).get("configure_callbacks", call_inherited)

        def configure_callbacks(self: Any) -> list[Any]:
            from lightning_qn.trainer.callback import add_quasi_newton_callback  # imports Lightning

            return add_quasi_newton_callback(self, configure_user_callbacks(self))

        cls.configure_callbacks = configure_callbacks  # type: ignore[attr-defined]


def _is_placeholder(batch: Any) -> bool:
    """Return whether a batch without rows is a single scalar, or an empty container."""
    if isinstance(batch, list | tuple | dict) and len(batch) <= 1:
        return all(map(_is_placeholder, batch.values() if isinstance(batch, dict) else batch))
    return batch is None or isinstance(batch, Tensor | int | float | str)


class OptimizerConfigMixin:
    """Supplies `configure_optimizers` from a Hydra node or a `functools.partial`.

    Attributes:
        optimizer_config: A callable that takes the parameters, or a node with a `_target_`. If it
            is not set, `hparams.optimizer` is used.
    """

    optimizer_config: Callable[..., Optimizer] | Mapping[str, Any] | None = None

    def optimizer_parameters(self) -> Any:
        """Return the first argument of the optimizer. Override it to return parameter groups."""
        return self.parameters()  # type: ignore[attr-defined]

    def configure_optimizers(self) -> Any:
        """Build the optimizer from `optimizer_config`.

        Raises:
            TypeError: If the config is neither callable nor a node with a `_target_`.
        """
        config = self.optimizer_config or self.hparams.get("optimizer")  # type: ignore[attr-defined]
        if isinstance(config, Mapping) and "_target_" in config:
            from hydra.utils import instantiate

            config = instantiate(config, _partial_=True, _convert_="all")
        if not callable(config):
            raise TypeError(
                f"{type(self).__name__}.optimizer_config must be a functools.partial of an "
                f"optimizer, or a Hydra node with a _target_, got {config!r}."
            )
        return config(self.optimizer_parameters())
