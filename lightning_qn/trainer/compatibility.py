"""The supported strategies, precisions and options, and the checks that reject all others.

An unsupported setup would hang or give a wrong result, so it is rejected before training.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import Optimizer

from lightning_qn import validation
from lightning_qn.optim.dispatch import has_closure_phase
from lightning_qn.replay.cache import CacheBudget
from lightning_qn.trainer import internals
from lightning_qn.trainer.fsdp import is_fsdp2_strategy

MAX_STREAM_BATCHES = 10_000  # in an epoch of unknown length

_SUPPORTED_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
_UNSUPPORTED_STRATEGIES = {"DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy"}
_AUTOCAST_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


def check_setup(trainer: Trainer, module: Any) -> None:
    """Check the module's options, and the Trainer's strategy and precision.

    Raises:
        ValueError: If a quasi-Newton optimizer cannot run with them.
    """
    if module.qn_window != "epoch":
        validation.check_positive_integer("qn_window, if not 'epoch',", module.qn_window)
    validation.check_choice("qn_compile", module.qn_compile, (True, False))
    validation.check_choice("qn_damping", module.qn_damping, (True, False))
    validation.check_choice("qn_precondition", module.qn_precondition, (True, False))
    if not module.automatic_optimization:
        raise ValueError(
            "QuasiNewtonMixin runs backward and the optimizer itself. Remove "
            "`automatic_optimization = False` and return the loss from training_step, "
            "or remove the mixin and call optimizer.step(closure) yourself."
        )
    if internals.takes_dataloader_iter(module):
        raise ValueError(
            "QuasiNewtonMixin needs training_step(batch), got training_step(dataloader_iter)."
        )
    if not isinstance(module.qn_cache, CacheBudget):
        raise ValueError(f"qn_cache must be a CacheBudget, got {module.qn_cache!r}.")
    _check_strategy(trainer.strategy)
    if trainer.precision in ("16-true", "bf16-true"):
        raise ValueError(
            f"QuasiNewtonMixin does not support precision={trainer.precision!r}, since a line "
            "search needs weights of at least 32 bits. Use precision='bf16-mixed', '16-mixed' or "
            "'32-true'."
        )


def configure_and_check_optimizers(
    trainer: Trainer, configure_optimizers: Callable[[], Any]
) -> Any:
    """Return `configure_optimizers()`, after checking that `trainer` supports the optimizers.

    Any later check would be too late: DeepSpeed hides the optimizer in a wrapper, and `lr_find`
    runs before the mixin's other hooks.
    """
    result = configure_optimizers()
    optimizers: list[Optimizer] = []
    apply_to_collection(result, Optimizer, optimizers.append)
    if any(map(has_closure_phase, optimizers)):
        _check_strategy(trainer.strategy)
        if has_learning_rate_finder(trainer):
            raise ValueError(
                "QuasiNewtonMixin does not support lr_find with a quasi-Newton optimizer. Its line "
                "search chooses the step length, so keep lr=1. To tune a first-order phase, run "
                "lr_find with that phase's optimizer alone."
            )
    return result


def has_learning_rate_finder(trainer: Trainer) -> bool:
    """Return whether the fit starts with `lr_find`, from the Tuner or from a callback."""
    classes = [
        cls for callback in internals.get_callbacks(trainer) for cls in type(callback).__mro__
    ]
    return any(cls.__name__ == "LearningRateFinder" for cls in classes)


def is_strategy_supported(strategy: Any) -> bool:
    """Return whether a quasi-Newton optimizer can run under the class of `strategy`."""
    # Compare names, since `lightning.pytorch` and `pytorch_lightning` have separate classes.
    class_names = {cls.__name__ for cls in type(strategy).__mro__}
    if class_names & _UNSUPPORTED_STRATEGIES:
        return False
    return bool(class_names & _SUPPORTED_STRATEGIES)


def check_stream_length(trainer: Trainer, module: Any, batch_count: int) -> None:
    """Check that a window of `batch_count` batches is not waiting for an infinite epoch to end.

    Raises:
        ValueError: If an epoch of unknown length has reached `MAX_STREAM_BATCHES`.
    """
    if batch_count == MAX_STREAM_BATCHES and module.qn_window == "epoch":
        is_limited = isinstance(trainer.limit_train_batches, int)
        if trainer.num_training_batches == math.inf and not is_limited:
            raise ValueError(
                f"The training data has no length and has yielded {batch_count:,} batches, but "
                "qn_window='epoch' takes no step before the epoch ends. For an infinite stream, "
                "set qn_window to the number of batches in each step. For a finite one, give the "
                "dataset a __len__, or set Trainer(limit_train_batches=...) to an upper bound."
            )


def get_autocast_eps(trainer: Trainer) -> float:
    """Return the machine epsilon of the mixed precision's dtype, or 0 without mixed precision."""
    dtype = _AUTOCAST_DTYPES.get(trainer.precision)
    return 0.0 if dtype is None else torch.finfo(dtype).eps


def get_grad_scaler(trainer: Trainer) -> Any:
    """Return the precision plugin's `GradScaler`, or None."""
    return getattr(trainer.precision_plugin, "scaler", None)


def _check_strategy(strategy: Any) -> None:
    if not is_strategy_supported(strategy):
        raise ValueError(
            f"QuasiNewtonMixin does not support {type(strategy).__name__}. Use strategy='ddp', "
            "which shards the optimizer's history. To shard the weights too, use FSDP2: "
            "ModelParallelStrategy, with fully_shard in configure_model."
        )
    if is_fsdp2_strategy(strategy) and internals.get_tensor_parallel_size(strategy) != 1:
        raise ValueError(
            "QuasiNewtonMixin does not support tensor parallelism. Use ModelParallelStrategy("
            f"data_parallel_size={strategy.world_size}, tensor_parallel_size=1)."
        )
