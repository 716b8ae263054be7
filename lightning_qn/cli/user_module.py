"""Support for a user's own LightningModule, which needs no reference to this package."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_object
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_qn.cli.parameter_groups import extract_parameter_groups
from lightning_qn.optim.base import ClosureOptimizer
from lightning_qn.trainer.mixins import OptimizerConfigMixin, QuasiNewtonMixin

_USER_CONFIG_PROVIDERS = ("command-line", "hydra.searchpath in main")


def extend_import_path() -> None:
    """Add the working directory, the user's config directories and their parents to `sys.path`."""
    runtime = HydraConfig.get().runtime
    config_directories = [
        Path(source.path).resolve()
        for source in runtime.config_sources
        if source.provider in _USER_CONFIG_PROVIDERS and source.schema == "file"
    ]
    parent_directories = [directory.parent for directory in config_directories]
    for directory in (Path(runtime.cwd), *config_directories, *parent_directories):
        if str(directory) not in sys.path:
            sys.path.append(str(directory))


def add_mixins(model: object) -> LightningModule:
    """Make `model` an instance of `OptimizerConfigMixin` and `QuasiNewtonMixin`, and return it.

    If it lacks either, its class is replaced in place by a subclass of the same name.

    Raises:
        TypeError: If `model` is not a `lightning.pytorch.LightningModule`.
    """
    model_class: Any = type(model)
    if not isinstance(model, LightningModule):
        raise TypeError(
            "_target_ must instantiate a lightning.pytorch.LightningModule, got "
            f"{model_class.__name__}. If it imports pytorch_lightning, change that import."
        )
    if not isinstance(model, OptimizerConfigMixin) and is_overridden("configure_optimizers", model):
        rank_zero_info(
            f"optimizer= replaces {model_class.__name__}.configure_optimizers, and trains the "
            "parameter groups that it selects."
        )
    model.__class__ = _create_class_with_mixins(model_class)
    return model


@cache
def _create_class_with_mixins(model_class: Any) -> Any:
    bases = [model_class]
    if not issubclass(model_class, OptimizerConfigMixin):
        bases.insert(0, OptimizerConfigMixin)  # First, to override configure_optimizers.
    if not issubclass(model_class, QuasiNewtonMixin):
        bases.append(QuasiNewtonMixin)  # Last, so the model's qn_window or batch_weight applies.
    if len(bases) == 1:
        return model_class

    def reduce_instance(self: Any) -> Any:
        # ddp_spawn pickles the model, and pickle cannot import a dynamically created class.
        return _create_empty_instance, (model_class,), self.__getstate__()

    def select_parameters(self: Any) -> Any:
        return _select_parameter_groups(self, model_class) or self.parameters()

    namespace = {"__reduce__": reduce_instance, "__module__": model_class.__module__}
    has_own_optimizer = model_class.configure_optimizers is not LightningModule.configure_optimizers
    if has_own_optimizer and not issubclass(model_class, OptimizerConfigMixin):
        namespace["optimizer_parameters"] = select_parameters
    for name in ("configure_callbacks", "optimizer_parameters"):
        if hasattr(model_class, name):
            namespace[name] = getattr(model_class, name)
    return type(model_class.__name__, tuple(bases), namespace)


def _select_parameter_groups(model: Any, model_class: Any) -> list[dict[str, Any]]:
    """Return the groups of the user's `configure_optimizers`, or none if it cannot be called."""
    try:
        _ = model.trainer
    except RuntimeError:  # The options are being validated, and the method may need the Trainer.
        return []
    try:
        configured = model_class.configure_optimizers(model)
    except NotImplementedError:
        return []
    target = get_object(model.optimizer_config["_target_"])
    has_line_search = isinstance(target, type) and issubclass(target, ClosureOptimizer)
    return extract_parameter_groups(configured, keep_lr=not has_line_search)


def _create_empty_instance(model_class: Any) -> Any:
    return object.__new__(_create_class_with_mixins(model_class))
