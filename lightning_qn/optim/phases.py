"""An optimizer that runs several optimizers in sequence."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from typing_extensions import override

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.base import ClosureOptimizer
from lightning_qn.optim.migrations import migrate_pickled_attributes
from lightning_qn.optim.phase import Phase, PhaseProgress
from lightning_qn.optim.status import Reason, Status
from lightning_qn.optim.torch_interface import CustomStateOptimizer
from lightning_qn.optim.vectors.parameters import get_parameters
from lightning_qn.serialization import PHASES_KEY, get_validated_section, make_state_header
from lightning_qn.validation import check_choice, check_positive_integer


class _PhaseState(NamedTuple):
    """The state dicts of one phase's optimizer and scheduler."""

    optimizer: dict[str, Any]
    scheduler: dict[str, Any] | None


class Phases(CustomStateOptimizer):
    """An optimizer that runs its phases in sequence, typically Adam and then a quasi-Newton method.

    `param_groups` are those of the running phase. A scheduler that is built on this object controls
    the first phase only: `param_groups` then stay that phase's, so that it cannot shrink the steps
    of the next. `ReduceLROnPlateau` cannot be detected in the groups, so pass it to its `Phase`.

    Args:
        params: Parameters or groups, for every phase. A group's `lr` is for first-order phases.
        phases: The phases in order, as a list or as a mapping from names.
        weight_decay: If given, that of every phase, except in groups that set their own.
        maximize: Whether every phase maximizes the closure's loss.
        steps_per_epoch: The number of steps in an epoch, or None to call `end_epoch` yourself, as
            the mixin does.
        distributed: False keeps the optimizer to this process, even inside a process group.

    Attributes:
        index: The index of the running phase.
        optimizers: Each phase's optimizer.

    Example:
        >>> from functools import partial
        >>> from lightning_qn import LBFGS, Adam
        >>> x = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        >>> optimizer = Phases([x], [Phase(partial(Adam, lr=0.1), epochs=5), Phase(LBFGS)])
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (x - 3).cosh().sum()
        ...     loss.backward()
        ...     return loss
        >>> while not optimizer.status.finished:
        ...     _ = optimizer.step(closure)
        >>> type(optimizer.current).__name__, x.round(decimals=9).tolist()
        ('LBFGS', [3.0, 3.0])
    """

    def __init__(
        self,
        params: Any,
        phases: Sequence[Phase] | Mapping[str, Phase],
        *,
        weight_decay: float | None = None,
        maximize: bool = False,
        steps_per_epoch: int | None = 1,
        distributed: bool = True,
    ) -> None:
        self.phases = _read_phases(phases)
        self.optimizers: list[Optimizer] = []
        if steps_per_epoch is not None:
            steps_per_epoch = check_positive_integer("steps_per_epoch", steps_per_epoch)
        self.steps_per_epoch = steps_per_epoch
        self.distributed = distributed
        self._shared_options = {} if weight_decay is None else {"weight_decay": weight_decay}
        if check_choice("maximize", maximize, (True, False)):
            self._shared_options["maximize"] = True
        super().__init__(params, self._shared_options)
        self.optimizers = [_create_optimizer(phase, self.param_groups) for phase in self.phases]
        self._schedulers = []
        for phase, optimizer in zip(self.phases, self.optimizers, strict=True):
            is_last = optimizer is self.optimizers[-1]
            if not (phase.has_limit or is_last or isinstance(optimizer, ClosureOptimizer)):
                raise ValueError(
                    f"The {type(optimizer).__name__} phase would never end, and those after it "
                    "would never run. Give it epochs, steps or patience."
                )
            self._schedulers.append(phase.scheduler(optimizer) if phase.scheduler else None)
        self.index = 0
        self._progress = PhaseProgress()
        self._initial_states: dict[int, _PhaseState] = {}  # of the later phases that have started
        self._previous_status = Status()  # at the end of the previous phase
        self._last_loss: Any = math.nan
        self._activate_phase(0)
        self._advance_past_limits()

    @property
    def current(self) -> Optimizer:
        """The optimizer of the running phase."""
        return self.optimizers[self.index]

    @property
    def state(self) -> Any:
        """The `state` of the running phase's optimizer. Clearing it resets only that optimizer."""
        return self.current.state

    @state.setter
    def state(self, value: Any) -> None:
        if self.optimizers:
            self.current.state = value

    @property
    def method(self) -> str:
        """The name that identifies a saved state, such as "Phases(Adam, LBFGS)"."""
        return f"Phases({', '.join(type(optimizer).__name__ for optimizer in self.optimizers)})"

    @property
    def status(self) -> Status:
        """The status of the running phase, with totals over all phases. Only the last can finish.

        A first-order step counts as one iteration and one evaluation, and its `loss` is what the
        closure returned on this rank, negated under `maximize`.
        """
        previous, step_count = self._previous_status, self._progress.step_count
        if isinstance(self.current, ClosureOptimizer):
            status = self.current.status
        else:
            loss = float(self._last_loss)
            status = Status(
                Reason.ITERATION_LIMIT, loss, iterations=step_count, evaluations=step_count
            )
        if not (step_count or status.iterations):
            return replace(previous, reason=Reason.PHASE_LIMIT) if self.ended else previous
        reason = Reason.PHASE_LIMIT if self.ended and not status.finished else status.reason
        return replace(
            status,
            reason=reason if self._is_last_phase else Reason.ITERATION_LIMIT,
            iterations=previous.iterations + status.iterations,
            evaluations=previous.evaluations + status.evaluations,
        )

    @property
    def ended(self) -> bool:
        """Whether the last phase has reached one of its limits. A step then changes nothing."""
        return self._is_last_phase and self._progress.has_reached_limit(self.phases[-1])

    @property
    def _is_last_phase(self) -> bool:
        return self.index == len(self.phases) - 1

    @property
    def _monitors_loss(self) -> bool:
        has_plateau_scheduler = isinstance(self._schedulers[self.index], ReduceLROnPlateau)
        return has_plateau_scheduler or self.phases[self.index].patience is not None

    def step(self, closure: Any = None, **kwargs: Any) -> Any:
        """Take one step of the running phase.

        Args:
            closure: Computes the loss and its gradient. A first-order phase may run without one.
            **kwargs: Passed to the `step` of a quasi-Newton phase, such as `weight`.

        Returns:
            The loss before the step, or None without a closure.
        """
        optimizer = self.current
        if self.ended:
            with torch.enable_grad():
                return None if closure is None else closure()
        if closure is None and self._monitors_loss:
            raise TypeError("closure is required with patience or ReduceLROnPlateau, got None.")
        if isinstance(optimizer, ClosureOptimizer):
            optimizer.distributed = optimizer.distributed and self.distributed
            loss = optimizer.step(closure, **kwargs)
            self._last_loss = optimizer.status.loss
        else:
            loss = optimizer.step(closure)
            if loss is not None:
                self._last_loss = loss.detach() if isinstance(loss, Tensor) else loss
                if optimizer.param_groups[0].get("maximize"):
                    self._last_loss = -self._last_loss
        self._progress.record_step(self._last_loss)
        self._step_scheduler("step", self._last_loss)
        if self._progress.epoch_step_count == self.steps_per_epoch:
            self.end_epoch(isinstance(optimizer, ClosureOptimizer) and optimizer.status.finished)
        else:
            self._advance_past_limits()
        return loss

    def end_epoch(self, solved: bool = False) -> None:
        """Count an epoch, unless the running phase took no step in it.

        Args:
            solved: Whether the phase's optimizer is finished, which ends the phase too.
        """
        progress = self._progress
        if not progress.epoch_step_count:
            return
        loss = 0.0
        if self._monitors_loss:
            loss = self._average_over_ranks(progress.epoch_loss_sum / progress.epoch_step_count)
        progress.record_epoch(loss, self.phases[self.index].min_delta)
        self._step_scheduler("epoch", loss)
        if solved and not self._is_last_phase:
            self._advance_phase()
        self._advance_past_limits()

    def _average_over_ranks(self, loss: Any) -> float:
        """Return the mean of `loss` over the ranks, so that all switch phases together."""
        communicator = Communicator(get_parameters(self)[0].device, self.distributed)
        return sum(communicator.all_gather_scalar(float(loss))) / communicator.world_size

    def _step_scheduler(self, interval: str, loss: Any) -> None:
        scheduler = self._schedulers[self.index]
        if scheduler is None or self.phases[self.index].interval != interval:
            return
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(self._average_over_ranks(loss))
        else:
            scheduler.step()

    def _advance_past_limits(self) -> None:
        while not self._is_last_phase and self._progress.has_reached_limit(self.phases[self.index]):
            self._advance_phase()

    def _advance_phase(self) -> None:
        self._previous_status = self.status
        self.current.state.clear()
        if isinstance(self.current, ClosureOptimizer):
            self.current.release()
        self._activate_phase(self.index + 1)
        self._record_initial_state(self.index)

    def _activate_phase(self, index: int) -> None:
        self.index, self._progress = index, PhaseProgress()
        first = self.optimizers[0]
        has_outer_scheduler = "initial_lr" in first.param_groups[0] and not self._schedulers[0]
        exposed = first if has_outer_scheduler else self.current
        self.param_groups = exposed.param_groups
        self.defaults = exposed.defaults

    @override
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self.optimizers:  # `Optimizer.__init__` is collecting the groups.
            super().add_param_group(param_group)
            return
        params = param_group["params"]
        params = [params] if isinstance(params, Tensor) else list(params)
        for optimizer in self.optimizers:
            group = {**self._shared_options, **param_group, "params": params}
            is_first_order = not isinstance(optimizer, ClosureOptimizer)
            optimizer.add_param_group(group if is_first_order else _copy_without_lr(group))

    def consolidate_state_dict(self) -> None:
        """Gather a sharded history on rank 0. Call it on all ranks, before `state_dict`."""
        if isinstance(self.current, ClosureOptimizer):
            self.current.consolidate_state_dict()

    @override
    def _export_state(self) -> dict[str, Any]:
        """Return the state of the running phase's optimizer, and the progress of the run."""
        phase_state = self._get_phase_state(self.index)
        section = {
            **make_state_header(self.method, get_parameters(self)),
            "index": self.index,
            "before": self._previous_status.as_dict(),
            "loss": float(self._last_loss),
            "tally": self._progress.as_dict(),
            "scheduler": phase_state.scheduler,
        }
        return {**phase_state.optimizer, PHASES_KEY: section}

    @override
    def _import_state(self, state_dict: dict[str, Any]) -> None:
        """Restore the result of `state_dict`. The phases' limits stay as they are."""
        section = get_validated_section(state_dict, PHASES_KEY, self.method, get_parameters(self))
        index = section["index"]
        # A phase that has run already may have to run again.
        for started_index, initial_state in self._initial_states.items():
            self._set_phase_state(started_index, deepcopy(initial_state))
        self._record_initial_state(index)
        optimizer_state = {key: value for key, value in state_dict.items() if key != PHASES_KEY}
        self._set_phase_state(index, _PhaseState(optimizer_state, section["scheduler"]))
        self._activate_phase(index)
        self._progress = PhaseProgress.from_dict(section["tally"])
        self._last_loss = section["loss"]
        self._previous_status = Status.from_dict(section["before"])
        self._advance_past_limits()

    def _get_phase_state(self, index: int) -> _PhaseState:
        scheduler = self._schedulers[index]
        scheduler_state = None if scheduler is None else scheduler.state_dict()
        return _PhaseState(self.optimizers[index].state_dict(), scheduler_state)

    def _set_phase_state(self, index: int, state: _PhaseState) -> None:
        self.optimizers[index].load_state_dict(state.optimizer)
        scheduler = self._schedulers[index]
        if scheduler is not None and state.scheduler:
            scheduler.load_state_dict(state.scheduler)

    def _record_initial_state(self, index: int) -> None:
        if index:
            self._initial_states[index] = deepcopy(self._get_phase_state(index))

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler replaces `step` on the instance by a wrapper that cannot be pickled.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_pickled_attributes(state))
        states = self._initial_states.items()
        self._initial_states = {index: _PhaseState(*pair) for index, pair in states}


def _read_phases(option: Any) -> list[Phase]:
    phases = list(option.values()) if isinstance(option, Mapping) else option
    if not (isinstance(phases, Sequence) and phases and all(isinstance(p, Phase) for p in phases)):
        raise ValueError(f"phases must be a list of at least one Phase, got {option!r}.")
    return list(phases)


def _create_optimizer(phase: Phase, groups: list[dict[str, Any]]) -> Optimizer:
    optimizer = phase.optimizer([_copy_without_lr(group) for group in groups])
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, Phases):
        raise ValueError(f"A phase must build one optimizer, got {type(optimizer).__name__}.")
    for group, optimizer_group in zip(groups, optimizer.param_groups, strict=False):
        if "lr" in group and not isinstance(optimizer, ClosureOptimizer):
            optimizer_group["lr"] = group["lr"]
    return optimizer


def _copy_without_lr(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "lr"}
