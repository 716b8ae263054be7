"""Short error messages, with the valid choices, for an invalid command line or config."""

import errno
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_qn.cli.hydra_internals import create_config_loader, parse_arguments
from lightning_qn.errors import UsageError, describe_unknown_choice
from lightning_qn.outputs.files import WriteError
from lightning_qn.tasks.paths import resolve_user_path

_TYPE_NAMES = {int: "an integer", float: "a number", bool: "true or false", type(None): "null"}


@contextmanager
def wrap_config_errors(key: str) -> Iterator[None]:
    """Re-raise any exception as a `UsageError` whose message starts with the config `key`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, HydraException) and error.__cause__ else error
        message = str(cause)
        if not message.startswith(f"{key} "):
            message = f"{key}: {message}"
        raise UsageError(message) from error


@contextmanager
def wrap_disk_full_errors(output_directory: Path) -> Iterator[None]:
    """Re-raise an OSError for a full disk, such as a logger's, as a `WriteError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        path = error.filename or f"to {output_directory}"
        raise WriteError(f"Could not write {path}: {error.strerror}.") from error


def check_option_names(section: str, names: Iterable[Any], target: Any) -> None:
    """Raise `UsageError` for an option, added with `+`, that is not a parameter of `target`."""
    parameters = inspect.signature(target).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    valid_names = [name for name in parameters if name != "params"]
    for name in names:
        if name not in valid_names and not name.startswith("_"):
            raise UsageError(describe_unknown_choice(f"{section} option", name, valid_names))


def check_option_types(options: Mapping[str, Any], target: Any) -> None:
    """Raise ValueError for an option whose type differs from its annotation in `target`.

    Only parameters annotated with int, float, bool, None or a union of these are checked.
    """
    parameters = inspect.signature(target).parameters
    for name, value in options.items():
        annotation = parameters[name].annotation
        types = get_args(annotation) or (annotation,)
        if all(type_ in _TYPE_NAMES for type_ in types) and not isinstance(value, types):
            expected = " or ".join(_TYPE_NAMES[type_] for type_ in types)
            raise ValueError(f"{name} must be {expected}, got {value!r}.")


def describe_composition_error(error: Exception, config_path: str, arguments: list[str]) -> str:
    """Return a short message for Hydra's error about an unknown config name or key.

    Args:
        error: The exception that Hydra raised while it composed the config.
        config_path: The primary config directory.
        arguments: The command line, without the program name.
    """
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return describe_unknown_choice(group, name, error.options)
    if match := re.match(r"Could not override '([\w.]+)'", str(error)):
        config = _compose_group_defaults(config_path, arguments)
        if message := _describe_unknown_key(config, match[1]):
            return message
    return str(error).split("\nConfig search path")[0].strip()


def _describe_unknown_key(config: DictConfig, dotted_key: str) -> str | None:
    """Return a message for the first component of `dotted_key` that `config` lacks, if any."""
    node = config
    keys = dotted_key.split(".")
    for depth, key in enumerate(keys):
        if not isinstance(node, DictConfig):
            break
        if key not in node:
            valid_keys = [str(name) for name in node if not str(name).startswith("_")]
            section = ".".join(keys[:depth])
            return describe_unknown_choice(f"{section} option".strip(), key, valid_keys)
        node = OmegaConf.select(node, key, throw_on_resolution_failure=False)
    return None


def _compose_group_defaults(config_path: str, arguments: list[str]) -> DictConfig:
    """Compose the config with only those overrides that select an option of a config group."""
    options = parse_arguments(arguments)
    config_directory = resolve_user_path(options.config_dir) if options.config_dir else None
    loader = create_config_loader(config_path, config_directory)
    groups = loader.list_groups("")
    group_overrides = [
        argument.split(",")[0]  # The first choice of a sweep.
        for argument in arguments
        if argument.partition("=")[0] in groups
    ]
    return loader.load_configuration(options.config_name or "config", group_overrides, RunMode.RUN)
