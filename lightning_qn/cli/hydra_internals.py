"""All access to Hydra's private API, and to how Hydra and Lightning inspect `__main__`.

tests/cli/test_hydra_internals.py has a contract test for each function.
"""

import argparse
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Parse a command line with Hydra's parser, allowing flags between the overrides.

    Returns:
        Hydra's options, including `overrides`, `multirun`, `config_dir` and `config_name`.
    """
    return get_args_parser().parse_intermixed_args(arguments)


def create_config_loader(config_path: str, config_directory: Path | None) -> ConfigLoader:
    """Return a loader with the search path that `hydra.main` would use.

    Args:
        config_path: The primary config directory, as an absolute path or a `pkg://` URL.
        config_directory: The absolute value of `--config-dir`, if any.
    """
    search_path = create_config_search_path(config_path)
    if config_directory is not None:
        anchor = SearchPathQuery(provider="schema")
        search_path.prepend("command-line", f"file://{config_directory}", anchor)
    return ConfigLoaderImpl(search_path)


def run_hydra_main(task_function: Callable[[DictConfig], Any], config_path: str) -> None:
    """Run `task_function` under `hydra.main` with the arguments in `sys.argv`.

    Args:
        task_function: Runs one job. Its `__module__` is overwritten.
        config_path: The primary config directory, as an absolute path or a `pkg://` URL.
    """
    # Hydra resolves config_path against the function's package, unless that is __main__.
    task_function.__module__ = "__main__"
    hydra.main(config_path, "config", version_base="1.3")(task_function)()


def export_hydra_config() -> dict[str, Any]:
    """Return the current job's `hydra` node as picklable containers.

    The launcher and the sweeper are omitted, because plugin configs may not be picklable.
    """
    node: Any = OmegaConf.to_container(HydraConfig.get())
    return {**node, "launcher": None, "sweeper": None}


def restore_hydra_config(node: dict[str, Any]) -> None:
    """Make `HydraConfig.get()` return an exported `node`, and register Hydra's resolvers."""
    setup_globals()
    config: Any = OmegaConf.create({"hydra": node})
    HydraConfig.instance().cfg = config


def set_rank_command(module_spec: ModuleSpec, arguments: list[str]) -> None:
    """Make Lightning start the other ranks with `python -m <module> <arguments>`.

    Lightning builds that command from `__main__.__spec__` and `sys.argv`, and appends Hydra
    overrides to it.
    """
    sys.modules["__main__"].__spec__ = module_spec
    sys.argv[1:] = arguments
