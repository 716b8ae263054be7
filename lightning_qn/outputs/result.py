"""result.json: the final objective, the stop reason and the metrics of a run."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from lightning_qn.distributed.dtensor import gather_full_tensor
from lightning_qn.optim.dispatch import get_phase_schedule, get_status
from lightning_qn.optim.status import Reason
from lightning_qn.outputs.files import write_text_atomically
from lightning_qn.outputs.final_loss import compute_final_loss
from lightning_qn.outputs.scores import RESULT_FILENAME, check_metric_name, read_result
from lightning_qn.trainer.internals import get_total_batch_count


class ResultWriter(Callback):
    """A callback that writes result.json at the end of the fit.

    It is a callback because under ddp_spawn only the ranks have the optimizer.

    Args:
        output_directory: The directory of result.json.
        metric: The metric that the run returns. An unknown name raises `UsageError` in the first
            epoch, so that a typo costs little time.
    """

    def __init__(self, output_directory: Path, metric: str) -> None:
        self._output_directory = output_directory
        self._metric = metric
        self._start_time = math.nan
        self._initial_evaluation_count = math.inf  # until the first epoch, which may never start

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rank_zero_info(_describe_fit(trainer, pl_module))
        self._start_time = time.perf_counter()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._initial_evaluation_count = _get_evaluation_count(trainer)
        if not trainer.enable_validation:
            check_metric_name(self._metric, _compute_sparsity_metrics(trainer))

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and trainer.current_epoch == 0:
            logged_names = [name for name in trainer.callback_metrics if not name.startswith("qn/")]
            check_metric_name(self._metric, [*logged_names, *_compute_sparsity_metrics(trainer)])

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seconds = time.perf_counter() - self._start_time
        has_evaluated = _get_evaluation_count(trainer) > self._initial_evaluation_count
        result = {
            "loss": compute_final_loss(trainer, pl_module),
            **_describe_termination(trainer, has_evaluated=has_evaluated),
            "seconds": seconds,
            "world_size": torch.distributed.get_world_size() if trainer.world_size > 1 else 1,
            "metrics": _compute_sparsity_metrics(trainer),
        }
        if trainer.is_global_zero:
            self._write_result(result)

    def add_validation_metrics(self, metrics: Mapping[str, float]) -> dict[str, Any]:
        """Add `metrics` to result.json, and return its new contents."""
        result = read_result(self._output_directory)
        result["metrics"] = {**metrics, **result["metrics"]}
        self._write_result(result)
        return result

    def _write_result(self, result: dict[str, Any]) -> None:
        text = json.dumps(result, indent=2) + "\n"
        write_text_atomically(self._output_directory / RESULT_FILENAME, text)


def _describe_fit(trainer: Trainer, module: LightningModule) -> str:
    parameter_count = sum(param.numel() for param in module.parameters() if param.requires_grad)
    device_type = trainer.strategy.root_device.type
    threads = f", {torch.get_num_threads()} thread(s) each" if device_type == "cpu" else ""
    return (
        f"Training {parameter_count:,} parameters with {type(trainer.optimizers[0]).__name__} "
        f"on {trainer.world_size} {device_type} rank(s){threads}."
    )


def _compute_sparsity_metrics(trainer: Trainer) -> dict[str, int]:
    """Count the nonzero weights under an L1 penalty, if any. This is a collective under FSDP2."""
    param_groups = trainer.optimizers[0].param_groups
    params = [param for group in param_groups if group.get("l1") for param in group["params"]]
    if not params:
        return {}
    nonzero_count = sum(int(gather_full_tensor(param).count_nonzero()) for param in params)
    return {"nonzero_weights": nonzero_count}


def _get_evaluation_count(trainer: Trainer) -> int:
    status = get_status(trainer.optimizers[0])
    return get_total_batch_count(trainer) if status is None else status.evaluations


def _describe_termination(trainer: Trainer, *, has_evaluated: bool) -> dict[str, Any]:
    """Return the entries of result.json that say why and when the fit stopped.

    Args:
        trainer: The Trainer of the fit.
        has_evaluated: Whether the optimizer evaluated the objective in this fit. If not, its status
            is that of a checkpoint, whose data and options may have been different.
    """
    status = get_status(trainer.optimizers[0])
    phases = get_phase_schedule(trainer.optimizers[0])
    if status is not None and status.finished and has_evaluated:
        reason = status.reason.name.lower()
        message = status.message
    elif phases is not None and phases.ended:
        reason = Reason.PHASE_LIMIT.name.lower()
        message = Reason.PHASE_LIMIT.message
    else:
        reason = _get_reached_limit(trainer)
        message = f"The run reached trainer.{reason}. Increase it to train longer."
    return {
        "reason": reason,
        "message": message if has_evaluated else f"No step was taken. {message}",
        "converged": status is not None and status.converged and has_evaluated,
        "iterations": trainer.global_step if status is None else status.iterations,
        "evaluations": _get_evaluation_count(trainer),
    }


def _get_reached_limit(trainer: Trainer) -> str:
    """Return the name of the Trainer option that ended the fit."""
    if 0 <= trainer.max_steps <= trainer.global_step:
        return "max_steps"
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch:
        return "max_epochs"
    return "max_time"
