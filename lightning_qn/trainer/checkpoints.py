"""The format of the mixin's entry in a Lightning checkpoint, and the checks on loading one."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_qn import serialization

FORMAT_VERSION = 1
CHECKPOINT_KEY = "lightning_qn"


def read_checkpoint(load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    """Return `load(path, *args, **kwargs)`, if that is a checkpoint that this release can read.

    Raises:
        ValueError: If the file is corrupt, is not a Lightning checkpoint or has a newer format.
    """
    try:
        checkpoint = load(path, *args, **kwargs)
    except (FileNotFoundError, PermissionError):
        raise
    except (RuntimeError, OSError, EOFError, IndexError, pickle.UnpicklingError) as error:
        if "Unsupported global" in str(error) or "size mismatch" in str(error).lower():
            raise  # the file is intact, and torch's message names the cause
        raise ValueError(
            f"{path} is truncated, corrupt or not a checkpoint. Resume from another file."
        ) from error
    if not isinstance(checkpoint, dict) or "pytorch-lightning_version" not in checkpoint:
        raise ValueError(f"{path} is not a Lightning checkpoint.")
    version = checkpoint.get(CHECKPOINT_KEY, {}).get("version", 0)
    serialization.check_version(str(path), version, FORMAT_VERSION)
    for state in checkpoint.get("optimizer_states", []):
        serialization.check_state_version(state)
    return checkpoint


def has_optimizer_state(checkpoint: Mapping[str, Any], optimizer: Optimizer) -> bool:
    """Return whether `checkpoint` holds the state of an optimizer of the same kind."""
    states = checkpoint.get("optimizer_states")
    if not states:
        return False
    saved_class_name = checkpoint.get(CHECKPOINT_KEY, {}).get("optimizer")
    saved_method = serialization.get_saved_method(states[0]) or saved_class_name
    return bool(saved_method == getattr(optimizer, "method", type(optimizer).__name__))


def convert_to_hydra_node(config: Any) -> Any:
    """Return an optimizer config as plain values, which Hydra builds and `weights_only` loads."""
    if isinstance(config, type):
        config = partial(config)
    if isinstance(config, partial):
        arguments = {"_partial_": True, "_args_": list(config.args), **config.keywords}
        return {"_target_": _get_import_path(config.func), **convert_to_hydra_node(arguments)}
    if is_dataclass(config):  # its fields are the arguments of its constructor
        arguments = {field.name: getattr(config, field.name) for field in fields(config)}
        return {"_target_": _get_import_path(type(config)), **convert_to_hydra_node(arguments)}
    if isinstance(config, Mapping):
        return {key: convert_to_hydra_node(value) for key, value in config.items()}
    if type(config).__name__ in ("list", "tuple", "ListConfig"):  # without importing OmegaConf
        return [convert_to_hydra_node(value) for value in config]
    return config


def _get_import_path(target: Any) -> str:
    return f"{target.__module__}.{target.__qualname__}"
