"""Keeping the configured options of an optimizer when a fit resumes from a checkpoint.

torch's `load_state_dict` replaces every option by the saved one. In a resumed fit, only those that
the run itself changed come from the checkpoint. To identify them, the optimizer's saved state lists
each changed option with a fingerprint of the value that it was configured with.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from lightning_qn import serialization
from lightning_qn.distributed.dtensor import get_local_tensor
from lightning_qn.optim.dispatch import get_phase_schedule
from lightning_qn.trainer import internals

_CHANGED_OPTIONS_KEY = "changed_options"
_PARAMETER_KEYS = ("params", "param_names")
# These determine which tensors a first-order optimizer's state holds, and on which device.
_STATE_LAYOUT_OPTIONS = ("amsgrad", "centered", "capturable", "fused")
_SCHEDULER_OPTIONS = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")


def preserve_configured_options(trainer: Trainer) -> None:
    """Make the Trainer's optimizers keep their current options when it restores a checkpoint.

    Any other call of `load_state_dict` restores the saved options, as in torch.
    """
    for optimizer in trainer.optimizers:
        phases = get_phase_schedule(optimizer)
        for phase_optimizer in [optimizer] if phases is None else phases.optimizers:
            if isinstance(phase_optimizer, Optimizer):  # DeepSpeed's wrappers are not
                options = _ConfiguredOptions(trainer, phase_optimizer)
                phase_optimizer.register_state_dict_post_hook(options.record_changes)
                phase_optimizer.register_load_state_dict_pre_hook(options.merge_into_state)


class _ConfiguredOptions:
    """The options of one optimizer's parameter groups at the start of a fit."""

    def __init__(self, trainer: Trainer, optimizer: Optimizer) -> None:
        self._trainer = trainer
        self._groups = [
            {
                name: value.detach().clone() if isinstance(value, Tensor) else value
                for name, value in group.items()
                if name not in _PARAMETER_KEYS
            }
            for group in optimizer.param_groups
        ]
        self._fingerprints = [
            {name: _compute_fingerprint(value) for name, value in group.items()}
            for group in self._groups
        ]

    def record_changes(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Add to `state`, for each group, the configured fingerprints of the changed options."""
        state[_CHANGED_OPTIONS_KEY] = [
            {
                name: fingerprint
                for name, fingerprint in fingerprints.items()
                if _compute_fingerprint(group.get(name)) != fingerprint
            }
            for fingerprints, group in zip(self._fingerprints, optimizer.param_groups, strict=False)
        ]

    def merge_into_state(self, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        """Return `state` with the configured options, if the Trainer is restoring a checkpoint."""
        checkpoint = internals.get_loaded_checkpoint(self._trainer)
        if not checkpoint:
            return state
        groups = [dict(group) for group in state["param_groups"]]
        changed_options = state.get(_CHANGED_OPTIONS_KEY)
        if changed_options is None:  # without a record, only a scheduler is known to change options
            names = ["lr"] if _has_scheduler_state(checkpoint) else []
            changed_options = [
                {name: fingerprints.get(name) for name in names}
                for fingerprints in self._fingerprints
            ]
        # A group that the run added has no record, and keeps all of its saved options.
        for index in range(min(len(groups), len(changed_options), len(self._groups))):
            self._merge_group(index, groups[index], changed_options[index])
        return {**state, "param_groups": groups}

    def _merge_group(
        self, index: int, saved_group: dict[str, Any], changed_options: Mapping[str, Any]
    ) -> None:
        """Write the configured options to `saved_group`, except those that are state of the run."""
        configured_group, fingerprints = self._groups[index], self._fingerprints[index]
        state_names = set(_STATE_LAYOUT_OPTIONS)
        # If the configured value of a changed option differs too, the new value takes precedence.
        state_names.update(
            name for name in changed_options if changed_options[name] == fingerprints.get(name)
        )
        if "initial_lr" in configured_group and "initial_lr" in saved_group:
            state_names.update(_SCHEDULER_OPTIONS)  # consistent with the scheduler's restored state
            if "max_momentum" in saved_group:
                state_names.update(("momentum", "betas"))
            if saved_group["initial_lr"] != configured_group["initial_lr"]:
                rank_zero_info(
                    f"The checkpoint's schedule continues at lr={saved_group['lr']}, so "
                    f"lr={configured_group['initial_lr']} has no effect."
                )
        for name, value in configured_group.items():
            if name not in state_names or name not in saved_group:
                saved_group[name] = value


def _has_scheduler_state(checkpoint: Mapping[str, Any]) -> bool:
    """Return whether the checkpoint has a scheduler that controls its running optimizer."""
    for state in checkpoint.get("optimizer_states", []):
        if phases := state.get(serialization.PHASES_KEY):
            has_outer_scheduler = phases["index"] == 0 and checkpoint.get("lr_schedulers")
            return bool(phases["scheduler"] or has_outer_scheduler)
    return bool(checkpoint.get("lr_schedulers"))


def _compute_fingerprint(value: Any) -> str:
    """Return a short string that is equal for equal option values."""
    if isinstance(value, Tensor):
        data = get_local_tensor(value.detach()).cpu().contiguous().flatten().view(torch.uint8)
        return hashlib.sha256(data.numpy().tobytes()).hexdigest()
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_compute_fingerprint, value))}]"
    return repr(value)
