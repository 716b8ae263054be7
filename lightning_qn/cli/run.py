"""One training run: build what the config describes, validate it, fit and report."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig

from lightning_qn import validation
from lightning_qn.cli import builders
from lightning_qn.cli.direction import DIRECTIONS
from lightning_qn.cli.errors import wrap_config_errors, wrap_disk_full_errors
from lightning_qn.cli.process import (
    configure_lightning_logging,
    forward_sigterm_to_spawned_ranks,
    leave_process_group,
)
from lightning_qn.cli.rendezvous import init_restartable_process_group
from lightning_qn.cli.run_directory import RunDirectory
from lightning_qn.cli.user_module import extend_import_path
from lightning_qn.distributed.dtensor import gather_full_tensor
from lightning_qn.errors import UsageError
from lightning_qn.optim.dispatch import has_closure_phase
from lightning_qn.outputs.curve import read_curve
from lightning_qn.outputs.plots import save_convergence_plot
from lightning_qn.outputs.result import ResultWriter
from lightning_qn.outputs.scores import format_summary, get_metric_value
from lightning_qn.tasks.base import TaskDataModule
from lightning_qn.tasks.paths import resolve_user_path
from lightning_qn.trainer.checkpoints import read_checkpoint
from lightning_qn.trainer.compatibility import check_setup
from lightning_qn.trainer.fsdp import is_fsdp2_strategy


def run_training(config: DictConfig) -> float | None:
    """Train, and write the results to Hydra's output directory.

    Returns:
        The value of `config.metric` on rank 0, and None on the other ranks.

    Raises:
        UsageError: If the config is invalid.
    """
    configure_lightning_logging()
    extend_import_path()
    _set_seed(config)
    if config.direction is not None:  # Only a sweep needs it.
        with wrap_config_errors("direction"):
            validation.check_choice("direction", config.direction, DIRECTIONS)

    run_directory = RunDirectory(Path(HydraConfig.get().runtime.output_dir), config)
    result_writer = ResultWriter(run_directory.path, config.metric)
    checkpoint_callback = builders.build_checkpoint_callback(config, run_directory)
    trainer = builders.build_trainer(config, run_directory, result_writer, checkpoint_callback)
    with wrap_disk_full_errors(run_directory.path), ExitStack() as stack:
        if trainer.is_global_zero:
            stack.callback(run_directory.acquire_lock().release)
        try:
            result = _fit_and_write_results(config, trainer, run_directory, result_writer)
        finally:
            has_saved_checkpoint = checkpoint_callback.write_final_checkpoint()
        if result is None:
            return None
        run_directory.finish_run()
        _report_result(result, run_directory.path)
    if not has_saved_checkpoint and HydraConfig.get().mode != RunMode.MULTIRUN:
        sys.exit(1)  # The error has been printed. A sweep still ranks the job's result.
    return get_metric_value(result, config.metric)


def _fit_and_write_results(
    config: DictConfig, trainer: Trainer, run_directory: RunDirectory, result_writer: ResultWriter
) -> dict[str, Any] | None:
    """Return the contents of result.json on rank 0, and None on the other ranks."""
    data_module = builders.build_data_module(config)
    data_arguments = builders.load_data(data_module, trainer)
    model = builders.build_model(config, data_arguments)
    _prepare_fit(config, trainer, model, data_module)
    resume_path = _find_resume_checkpoint(config, run_directory, model, trainer.max_epochs)

    if trainer.is_global_zero:
        exported_files = (
            data_module.exported_files if isinstance(data_module, TaskDataModule) else ()
        )
        run_directory.start_run(resume_path, exported_files)
    init_restartable_process_group(trainer)
    with forward_sigterm_to_spawned_ranks(trainer):
        trainer.fit(model, datamodule=data_module, ckpt_path=resume_path)

    if isinstance(data_module, TaskDataModule):
        full_model = _gather_full_model(config, trainer, model, data_arguments)
        if trainer.is_global_zero:
            data_module.export(full_model, run_directory.path)
    metrics = _run_validation(trainer, model, data_module)
    leave_process_group()
    if not trainer.is_global_zero:
        return None
    return result_writer.add_validation_metrics(metrics)


def _set_seed(config: DictConfig) -> None:
    with wrap_config_errors("seed"):
        if not isinstance(config.seed, int):
            raise ValueError(f"seed must be an integer, got {config.seed!r}.")
        seed_everything(config.seed, verbose=False)


def _prepare_fit(
    config: DictConfig, trainer: Trainer, model: LightningModule, data_module: LightningDataModule
) -> None:
    """Configure `model` and `trainer` for each other, and reject unsupported combinations."""
    # Otherwise ddp_spawn rounds the trained weights when it copies them into the parent's model.
    trainer.precision_plugin.convert_module(model)
    if has_closure_phase(builders.configure_optimizer(config, model)):
        with wrap_config_errors("trainer"):
            check_setup(trainer, model)
    if not _supports_validation(model, data_module):
        trainer.limit_val_batches = 0
    if is_fsdp2_strategy(trainer.strategy) and not is_overridden("configure_model", model):
        raise UsageError(
            "trainer: fsdp2 requires a configure_model that shards the model, and "
            f"{type(model).__name__} has none. Use trainer=ddp, which shards the optimizer's "
            "history."
        )


def _supports_validation(model: LightningModule, data_module: LightningDataModule) -> bool:
    return bool(
        is_overridden("val_dataloader", data_module)
        and getattr(data_module, "has_validation", True)
        and is_overridden("validation_step", model)
    )


def _find_resume_checkpoint(
    config: DictConfig, run_directory: RunDirectory, model: LightningModule, max_epochs: int | None
) -> Path | None:
    """Return the checkpoint of the same interrupted run, or else `config.ckpt_path`, or None."""
    with wrap_config_errors("hydra.run.dir"):
        is_interrupted = run_directory.has_interrupted_run()
    path = run_directory.checkpoint_path if is_interrupted else config.ckpt_path
    if path is None:
        return None
    resolved_path = resolve_user_path(path)
    with wrap_config_errors("ckpt_path"):
        _check_checkpoint(resolved_path, model, max_epochs)
    return resolved_path


def _check_checkpoint(path: Path, model: LightningModule, max_epochs: int | None) -> None:
    """Raise ValueError unless `model` can load the checkpoint.

    This runs before any rank is launched and before any output file is moved.
    """
    if not path.is_file():
        raise ValueError(f"ckpt_path must be an existing file, got {path}.")
    load = partial(torch.load, map_location="cpu", mmap=True, weights_only=True)
    checkpoint = read_checkpoint(load, path)
    saved_shapes = _get_shapes(checkpoint["state_dict"])
    model_shapes = _get_shapes(model.state_dict())
    for name in model_shapes | saved_shapes:
        saved_shape = saved_shapes.get(name, "missing")
        model_shape = model_shapes.get(name, "missing")
        if saved_shape != model_shape:
            raise ValueError(
                f"{path} is from another model: {name} is {saved_shape} in the checkpoint and "
                f"{model_shape} in this model."
            )
    if max_epochs is not None and 0 <= max_epochs < checkpoint.get("epoch", 0):
        raise ValueError(
            f"trainer.max_epochs must be at least {checkpoint['epoch']}, the epoch of {path}, "
            f"got {max_epochs}."
        )


def _get_shapes(state_dict: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in state_dict.items()}


def _gather_full_model(
    config: DictConfig, trainer: Trainer, model: LightningModule, data_arguments: dict[str, Any]
) -> LightningModule:
    """Return `model`, or under FSDP2 an unsharded copy. All ranks must call this."""
    if not is_fsdp2_strategy(trainer.strategy):
        return model
    full_model: LightningModule = builders.instantiate_section(config, "model", **data_arguments)
    state_dict = {name: gather_full_tensor(tensor) for name, tensor in model.state_dict().items()}
    full_model.load_state_dict(state_dict, assign=True)
    return full_model


def _run_validation(
    trainer: Trainer, model: LightningModule, data_module: LightningDataModule
) -> Mapping[str, float]:
    """Return the metrics of the first validation loader, or none if validation is disabled."""
    trainer.loggers = []  # Under ddp_spawn, validate would start a second log version.
    if not trainer.limit_val_batches:
        return {}
    metrics_by_loader = trainer.validate(model, datamodule=data_module, verbose=False)
    return metrics_by_loader[0] if metrics_by_loader else {}


def _report_result(result: Mapping[str, Any], output_directory: Path) -> None:
    if HydraConfig.get().mode != RunMode.MULTIRUN:  # A sweep plots all of its curves at its end.
        curves = {"": read_curve(output_directory)}
        save_convergence_plot(output_directory / "convergence.png", curves, x_field="iteration")
    print(f"{format_summary(result)}\nFiles: {output_directory}")
