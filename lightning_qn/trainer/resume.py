"""Saving and restoring the state that an exact resume needs beyond Lightning's own."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch.optim import Optimizer

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.dispatch import get_active_optimizer
from lightning_qn.optim.vectors.parameters import get_parameters
from lightning_qn.replay.step_state import StepperState, restore_step_start
from lightning_qn.replay.stepper import WindowStepper
from lightning_qn.replay.terms.analyzer import AnalyzerState
from lightning_qn.trainer import checkpoints, fsdp, internals
from lightning_qn.trainer.data_position import DataPositionTracker
from lightning_qn.trainer.protocols import OptimizerConfigModule


class FitCheckpointer:
    """Writes and reads the mixin's entry in the checkpoints of one fit.

    It outlives the fit, since `trainer.save_checkpoint` may be called afterwards.

    Args:
        trainer: The Trainer, before it has restored its training state.
        module: The module that it fits.
        communicator: The ranks of the fit.
        patches: Receives the patches of the Trainer, which last until it is closed.

    Attributes:
        data_position: Tracks this rank's position in the training data.
        restored_stepper_state: The initial state of the next stepper. It comes from the
            checkpoint for the first stepper of a resumed fit, and is empty otherwise.
    """

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        communicator: Communicator,
        patches: ExitStack,
    ) -> None:
        self._trainer = trainer
        self._module = module
        self._communicator = communicator
        self._stepper: WindowStepper | None = None
        self.data_position = DataPositionTracker(trainer, patches)
        self.restored_stepper_state = StepperState()
        patches.enter_context(internals.wrap_restore_training_state(trainer, self._restore_state))

    def track_stepper(self, stepper: WindowStepper) -> None:
        """Save the state of `stepper` from now on, in place of the restored state."""
        self._stepper = stepper
        self.restored_stepper_state = StepperState()

    def add_state(self, checkpoint: dict[str, Any]) -> None:
        """Add the mixin's entry to `checkpoint`. This is a collective."""
        state = self.restored_stepper_state if self._stepper is None else self._stepper.state
        # Between steps, a stateful loader restores its position faster than skipping batches does.
        needs_position = not internals.has_loader_state(checkpoint) or state.step_start is not None
        position = self.data_position.state_dict() if needs_position else None
        checkpoint[checkpoints.CHECKPOINT_KEY] = {
            "version": checkpoints.FORMAT_VERSION,
            "optimizer": type(self._trainer.optimizers[0]).__name__,
            "places": self._communicator.all_gather_objects(position),
            "opening": None if state.step_start is None else state.step_start.state_dict(),
            "largest_loss": state.max_loss,
            "mask_checksum": state.mask_checksum,
            "loss_terms": state.loss_terms.state_dict(),
        }
        hparams = checkpoint.get(self._module.CHECKPOINT_HYPER_PARAMS_KEY)
        has_config_mixin = isinstance(self._module, OptimizerConfigModule)
        if has_config_mixin and isinstance(hparams, dict) and "optimizer" in hparams:
            hparams["optimizer"] = checkpoints.convert_to_hydra_node(hparams["optimizer"])

    def _restore_state(self, restore_training_state: Callable[[], None]) -> None:
        trainer = self._trainer
        checkpoint = internals.get_loaded_checkpoint(trainer)
        if not checkpoint:
            return
        optimizer = trainer.optimizers[0]
        has_optimizer_state = checkpoints.has_optimizer_state(checkpoint, optimizer)
        if has_optimizer_state:
            restore_training_state()
            if fsdp.is_fsdp2_strategy(trainer.strategy):
                fsdp.restore_optimizer(optimizer, checkpoint["optimizer_states"][0])
        else:
            with internals.skip_optimizer_restore(trainer):
                restore_training_state()
            rank_zero_info(
                f"The checkpoint has no state for {type(optimizer).__name__}, which starts from "
                "the checkpoint's weights with an empty state."
            )
        internals.set_global_step(trainer, checkpoint["global_step"])

        entry = checkpoint.get(checkpoints.CHECKPOINT_KEY)
        if not entry:
            return
        positions = entry["places"]
        if position := positions[self._communicator.rank % len(positions)]:
            self.data_position.load_state_dict(position)
        # A fit that runs no further epoch must keep the saved weights, not the step's initial ones.
        if has_optimizer_state and not internals.is_fit_done(trainer):
            step_start = None
            if entry["opening"] and _has_same_history_size(checkpoint, optimizer):
                params = get_parameters(optimizer)
                step_start = restore_step_start(entry["opening"], self._module, params)
            loss_terms = AnalyzerState.from_state_dict(entry.get("loss_terms"))
            self.restored_stepper_state = StepperState(
                step_start, entry["largest_loss"], loss_terms, entry.get("mask_checksum", 0)
            )


def _has_same_history_size(checkpoint: dict[str, Any], optimizer: Optimizer) -> bool:
    """Return whether the saved history loads. If not, a new step starts at the saved weights."""
    saved_group = checkpoint["optimizer_states"][0]["param_groups"][0]
    group = get_active_optimizer(optimizer).param_groups[0]
    return bool(saved_group.get("history_size") == group.get("history_size"))
