"""Periodic and atomic saving of a run's checkpoint."""

import shlex
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import STEP_OUTPUT
from typing_extensions import override

from lightning_qn.distributed.communicator import is_raised_on_all_ranks
from lightning_qn.optim.dispatch import get_closure_optimizer
from lightning_qn.optim.vectors.storage import export_history_views
from lightning_qn.outputs.files import WriteError, open_atomically
from lightning_qn.patching import wrap_methods
from lightning_qn.trainer.internals import (
    sync_epoch_metrics,
    uses_spawn_launcher,
    wrap_fit_loop_run,
)

_MAX_ITERATIONS_BETWEEN_POLLS = 50
_MIN_AUTOMATIC_INTERVAL_SECONDS = 30.0
_INTERVAL_PER_SAVE_DURATION = 25  # Periodic saves then add 4% to the time.
_ESTIMATED_BYTES_PER_SECOND = 5e8


class LastCheckpoint(Checkpoint):
    """A callback that saves one checkpoint periodically, at the end and on an exception.

    The interval is a time, because writing a history can take longer than an iteration. A failed
    write does not end the fit: the error is printed, and the previous checkpoint remains.

    Args:
        path: The checkpoint file, which each save replaces.
        interval_seconds: The minimum time between periodic saves. 0 saves after every iteration.
            None is 30 s, or 25 times the duration of a save if that is longer.
        defer_final_write: Whether the final checkpoint waits for `write_final_checkpoint`, so that
            the results can be written first. Under ddp_spawn, it waits until the end of the fit.
    """

    def __init__(
        self, path: Path, interval_seconds: float | None, *, defer_final_write: bool = False
    ) -> None:
        self._path = path
        self._interval_seconds = interval_seconds
        self._defer_final_write = defer_final_write
        self._pending_write: Callable[[], None] | None = None
        self._has_write_failed = False
        self._save_seconds: float | None = None
        self._last_save_time = 0.0
        self._last_poll_time = 0.0
        self._skipped_iterations = 0
        self._iterations_to_skip = 0
        self._last_global_step = 0
        self._patches = ExitStack()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not uses_spawn_launcher(trainer):
            return

        def run_and_save_on_exception(run: Callable[[], None]) -> None:
            # Under ddp_spawn, Lightning calls on_exception only in the parent of the ranks.
            with self._patches:
                try:
                    run()
                except BaseException as exception:
                    self.on_exception(trainer, pl_module, exception)
                    raise

        self._patches.enter_context(wrap_fit_loop_run(trainer, run_and_save_on_exception))

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_save_time = self._last_poll_time = time.monotonic()
        self._last_global_step = trainer.global_step

    def on_qn_iteration(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save a checkpoint if the interval has elapsed."""
        self._save_if_due(trainer)

    @override
    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
    ) -> None:
        has_stepped = trainer.global_step > self._last_global_step
        self._last_global_step = trainer.global_step
        if has_stepped and not trainer.is_last_batch:
            self._save_if_due(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sync_epoch_metrics(trainer)
        self._save_if_due(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._collect_checkpoint(trainer)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._defer_final_write or uses_spawn_launcher(trainer):
            self.write_final_checkpoint()

    def write_final_checkpoint(self) -> bool:
        """Write the checkpoint from the end of the fit, if any, and return False if that fails."""
        self._has_write_failed = False  # Print the error even if a periodic save has printed one.
        self._write_pending_checkpoint()
        return not self._has_write_failed

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if is_raised_on_all_ranks(exception):  # Saving is a collective.
            self._save_checkpoint(trainer)
            if self._path.exists():
                rank_zero_info(f"To resume, add ckpt_path={shlex.quote(str(self._path))}")

    def _save_if_due(self, trainer: Trainer) -> None:
        """Save if the interval has elapsed on rank 0's clock.

        Polling that clock is a collective. So rank 0 broadcasts how many iterations to skip before
        the next poll: half of those expected before the save is due, or a negative number if it is.
        """
        if self._skipped_iterations < self._iterations_to_skip:
            self._skipped_iterations += 1
            return
        now = time.monotonic()
        seconds_per_iteration = (now - self._last_poll_time) / (self._skipped_iterations + 1)
        remaining_seconds = self._last_save_time + self._get_interval_seconds(trainer) - now
        skip_count = remaining_seconds / 2 // max(seconds_per_iteration, 1e-6)
        self._iterations_to_skip = trainer.strategy.broadcast(
            int(min(skip_count, _MAX_ITERATIONS_BETWEEN_POLLS))
        )
        if self._iterations_to_skip < 0:
            self._save_checkpoint(trainer)
        self._last_poll_time = time.monotonic()
        self._skipped_iterations = 0

    def _get_interval_seconds(self, trainer: Trainer) -> float:
        if self._interval_seconds is not None:
            return self._interval_seconds
        save_seconds = self._save_seconds or _estimate_save_seconds(trainer)
        return max(_MIN_AUTOMATIC_INTERVAL_SECONDS, _INTERVAL_PER_SAVE_DURATION * save_seconds)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        start_time = time.monotonic()
        self._collect_checkpoint(trainer)
        self._write_pending_checkpoint()
        trainer.strategy.barrier()
        self._last_save_time = time.monotonic()
        self._save_seconds = self._last_save_time - start_time

    def _collect_checkpoint(self, trainer: Trainer) -> None:
        """Gather the checkpoint as a pending write on rank 0. This is a collective.

        It shares memory with the model and the optimizer, so write it before the next iteration.
        """

        def defer_write(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self._pending_write = partial(save, *args, **kwargs)

        checkpoint_io = trainer.strategy.checkpoint_io
        with export_history_views(), wrap_methods(checkpoint_io, save_checkpoint=defer_write):
            trainer.save_checkpoint(self._path, weights_only=False)

    def _write_pending_checkpoint(self) -> None:
        write, self._pending_write = self._pending_write, None
        if write is None:
            return
        try:
            write()
        except WriteError as error:
            if not self._has_write_failed:
                suffix = " The previous checkpoint is unchanged." if self._path.is_file() else ""
                print(f"Error: {error}{suffix}", file=sys.stderr, flush=True)
            self._has_write_failed = True
        else:
            self._has_write_failed = False


def _estimate_save_seconds(trainer: Trainer) -> float:
    """Estimate the duration of a save from the size of the full history, if there is one."""
    optimizer = get_closure_optimizer(trainer.optimizers[0])
    footprint = None if optimizer is None else optimizer.footprint
    if footprint is None:
        return 0.0
    shard_count = trainer.world_size if footprint.is_sharded else 1
    return footprint.history_bytes * shard_count / _ESTIMATED_BYTES_PER_SECOND


class AtomicCheckpointIO(TorchCheckpointIO):
    """A plugin that writes a checkpoint to a temporary file and then renames it.

    Lightning's default plugin first serializes the whole checkpoint in memory.
    """

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        with open_atomically(Path(path)) as file:
            torch.save(checkpoint, file)
