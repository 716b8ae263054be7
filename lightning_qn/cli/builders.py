"""Construction of the Trainer, data module, model and optimizer that a config describes.

Each function raises `UsageError` if its section of the config is invalid.
"""

from typing import Any

from hydra.utils import get_object, instantiate
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from omegaconf import DictConfig, OmegaConf

from lightning_qn import validation
from lightning_qn.cli.errors import check_option_names, check_option_types, wrap_config_errors
from lightning_qn.cli.process import SpawnedRankCallback
from lightning_qn.cli.run_directory import RunDirectory
from lightning_qn.cli.run_marker import VERSION_1_TARGETS
from lightning_qn.cli.strategies import resolve_strategy_options
from lightning_qn.cli.user_module import add_mixins
from lightning_qn.errors import UsageError
from lightning_qn.outputs.checkpoint import AtomicCheckpointIO, LastCheckpoint
from lightning_qn.outputs.curve import CurveWriter
from lightning_qn.outputs.progress import IterationProgressBar
from lightning_qn.outputs.result import ResultWriter
from lightning_qn.tasks.base import TaskDataModule
from lightning_qn.trainer.callback import QuasiNewtonCallback
from lightning_qn.trainer.internals import replace_hpc_checkpoints, uses_spawn_launcher


def build_checkpoint_callback(config: DictConfig, run_directory: RunDirectory) -> LastCheckpoint:
    """Return the callback that saves checkpoints/last.ckpt."""
    seconds = config.checkpoint_seconds
    if seconds is not None:
        with wrap_config_errors("checkpoint_seconds"):
            seconds = validation.check_non_negative("checkpoint_seconds", seconds)
    return LastCheckpoint(run_directory.checkpoint_path, seconds, defer_final_write=True)


def build_trainer(
    config: DictConfig,
    run_directory: RunDirectory,
    result_writer: ResultWriter,
    checkpoint_callback: LastCheckpoint,
) -> Trainer:
    """Return the Trainer, with the loggers and callbacks that write to `run_directory`."""
    with wrap_config_errors("logger"):
        loggers = [
            instantiate(node, save_dir=run_directory.path) for node in config.logger.values()
        ]
    with wrap_config_errors("trainer"):
        check_option_names("trainer", config.trainer, Trainer)
        options: dict[str, Any] = instantiate(config.trainer, _convert_="all")
        check_option_types(options, Trainer)
        options = resolve_strategy_options(options)
        curve_writer = CurveWriter(run_directory.path)
        callbacks: list[Callback] = [
            result_writer,
            SpawnedRankCallback(),
            *options.pop("callbacks", []),
            QuasiNewtonCallback(always=True),
            curve_writer,
        ]
        if options["enable_progress_bar"]:
            callbacks.append(IterationProgressBar(curve_writer))
        if options["enable_checkpointing"]:
            callbacks.append(checkpoint_callback)
        options["plugins"] = [AtomicCheckpointIO(), *options.get("plugins", [])]
        options.setdefault("logger", loggers)
        options.setdefault("default_root_dir", run_directory.path)
        trainer = Trainer(callbacks=callbacks, **options)
    replace_hpc_checkpoints(trainer, str(run_directory.checkpoint_path))
    return trainer


def build_data_module(config: DictConfig) -> LightningDataModule:
    """Return the data module, with no data loaded yet."""
    data_module = instantiate_section(config, "data")
    if not isinstance(data_module, LightningDataModule):
        raise UsageError(
            "data: _target_ must instantiate a LightningDataModule, "
            f"got {type(data_module).__name__}."
        )
    return data_module


def load_data(data_module: LightningDataModule, trainer: Trainer) -> dict[str, Any]:
    """Load this rank's rows of a built-in task, and return the model arguments that they imply."""
    if not isinstance(data_module, TaskDataModule):
        return {}
    with wrap_config_errors("data"):
        if uses_spawn_launcher(trainer):  # Each spawned rank receives a copy of all rows.
            return data_module.load(0, 1)
        return data_module.load(trainer.global_rank, trainer.world_size)


def build_model(config: DictConfig, data_arguments: dict[str, Any]) -> LightningModule:
    """Return the model, with both mixins and the config's `qn_*` options.

    Args:
        config: The config of the run.
        data_arguments: The constructor arguments that `load_data` returned.
    """
    with wrap_config_errors("model"):
        model = add_mixins(instantiate_section(config, "model", **data_arguments))
    for name in ("qn_compile", "qn_precondition"):
        with wrap_config_errors(name):
            value = validation.check_choice(name, config[name], (True, False, None))
            if value is not None:
                setattr(model, name, value)
    return model


def configure_optimizer(config: DictConfig, model: Any) -> Any:
    """Set `model.optimizer_config`, and return an optimizer built from it.

    The Trainer builds its own. This one reveals invalid options before any rank is launched.
    """
    with wrap_config_errors("optimizer"):
        check_option_names("optimizer", config.optimizer, get_object(config.optimizer._target_))
        model.optimizer_config = OmegaConf.to_container(config.optimizer, resolve=True)
        return model.configure_optimizers()


def instantiate_section(config: DictConfig, section: str, **arguments: Any) -> Any:
    """Call the `_target_` of `config[section]` with its options and the extra `arguments`."""
    with wrap_config_errors(section):
        # The `.hydra/config.yaml` of a run of version 0.2.0 names classes that have moved.
        target = VERSION_1_TARGETS.get(config[section]._target_, config[section]._target_)
        check_option_names(section, config[section], get_object(target))
        return instantiate(config[section], _target_=target, _convert_="all", **arguments)
