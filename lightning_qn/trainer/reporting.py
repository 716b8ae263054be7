"""The messages and metrics that describe the progress of a quasi-Newton fit."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_qn.optim.base import MemoryFootprint
from lightning_qn.optim.dispatch import get_active_optimizer
from lightning_qn.optim.phases import Phases
from lightning_qn.optim.status import Status
from lightning_qn.patching import patch_attributes
from lightning_qn.replay.cache import CacheBudget
from lightning_qn.trainer import internals

_MAX_LISTED_BATCHES = 5


def log_optimizer_start(trainer: Trainer, optimizer_name: str, footprint: MemoryFootprint) -> None:
    """Log the problem size and the history's memory use, and any Trainer option that is ignored."""
    distribution = ""
    if trainer.world_size > 1:
        layout = "sharded" if footprint.is_sharded else "replicated"
        distribution = f" on each of {trainer.world_size} ranks ({layout})"
    rank_zero_info(
        f"{optimizer_name}: {footprint.parameter_count:,} parameters; a history of size "
        f"{footprint.history_size} takes {footprint.history_bytes / 2**20:,.2f} MiB of "
        f"memory{distribution}."
    )
    if trainer.gradient_clip_val:
        rank_zero_info("gradient_clip_val is ignored: a line search needs unclipped gradients.")


def log_phase_start(trainer: Trainer, phases: Phases) -> None:
    """Log which phase is starting."""
    optimizer_name = type(get_active_optimizer(phases)).__name__
    rank_zero_info(
        f"Phase {phases.index + 1} of {len(phases.phases)}: {optimizer_name}, "
        f"in epoch {trainer.current_epoch} and after {trainer.global_step} steps."
    )


def log_disk_use(budget: CacheBudget) -> None:
    """Log that the batch cache has started to use the disk."""
    rank_zero_info(
        f"The window's batches exceed {budget.host / 2**20:,.0f} MiB, so the rest are "
        "replayed from disk. If memory allows, qn_cache = CacheBudget(host=...) is faster."
    )


def log_status_metrics(trainer: Trainer, status: Status) -> None:
    """Publish the `qn/` metrics of a window in float64. `self.log` would round and subsample."""
    values = {
        "qn/loss": status.loss,
        "qn/grad_norm": status.grad_norm,
        "qn/step_length": status.step_length,
        "qn/iterations": status.iterations,
        "qn/evaluations": status.evaluations,
    }
    tensors = {
        name: torch.tensor(value, dtype=torch.float64, device="cpu")
        for name, value in values.items()
    }
    internals.publish_metrics(trainer, values, tensors)
    step = internals.get_logger_step(trainer)
    for logger in trainer.loggers:
        logger.log_metrics({**values, "epoch": trainer.current_epoch}, step=step)


def describe_non_finite_batches(batches: list[tuple[int, int, bool, bool]], world_size: int) -> str:
    """Return a sentence that names the likely causes of a non-finite objective, if any.

    Args:
        batches: The rank and the index in the epoch of each suspect batch, whether its loss is not
            finite, and whether its data is not.
        world_size: The number of ranks.
    """
    # Either alone can be valid: NaN may mark missing labels, and a mean over no rows is NaN.
    for subject, expected in (
        ("data", (True, True)),
        ("loss", (True, False)),
        ("data", (False, True)),
    ):
        names = [
            f"batch {index}" + (f" of rank {rank}" if world_size > 1 else "")
            for rank, index, in_loss, in_data in batches
            if (in_loss, in_data) == expected
        ]
        if names:
            listed = ", ".join(names[:_MAX_LISTED_BATCHES])
            if len(names) > _MAX_LISTED_BATCHES:
                listed += f" and {len(names) - _MAX_LISTED_BATCHES} more"
            return f"There is NaN or inf in the {subject} of {listed} (batch_idx counts from 0)."
    return ""


def set_up_displays(trainer: Trainer, patches: ExitStack) -> None:
    """Adapt the progress bar and the logging warnings to the fit, until `patches` is closed."""
    bar: Any = trainer.progress_bar_callback
    # The Rich bar's default format shows a converged loss or gradient as 0.000.
    if getattr(getattr(bar, "theme", None), "metrics_format", None) == ".3f":
        patches.enter_context(patch_attributes(bar, theme=replace(bar.theme, metrics_format=".5g")))

    def set_up_data(setup_data: Callable[[], None]) -> None:
        with internals.disable_log_interval_warning(trainer):  # every window is logged
            setup_data()

    patches.enter_context(internals.wrap_data_setup(trainer, set_up_data))
