"""The base class of the optimizers that evaluate a closure many times per step."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.distributed.dtensor import is_sharded
from lightning_qn.optim.curvature.moments import InputMoments
from lightning_qn.optim.line_search import LineSearch, create_line_search
from lightning_qn.optim.migrations import migrate_pickled_attributes
from lightning_qn.optim.options import SHARED_OPTIONS, Options, read_options
from lightning_qn.optim.penalties import normalize_bounds
from lightning_qn.optim.rules import read_stop_rules
from lightning_qn.optim.solver.controls import StepControls
from lightning_qn.optim.solver.driver import Callback
from lightning_qn.optim.solver.iteration import Iteration
from lightning_qn.optim.solver.objective import Closure, Problem
from lightning_qn.optim.solver.state import SolverState
from lightning_qn.optim.solver.trainable import TrainableSelection
from lightning_qn.optim.solver.workspace import HistoryPlan, MemoryFootprint, SolverWorkspace
from lightning_qn.optim.status import Status
from lightning_qn.optim.torch_interface import (
    CustomStateOptimizer,
    StateCounters,
    warn_if_mixin_is_missing,
)
from lightning_qn.optim.vectors.parameters import FlatParameters, get_parameters
from lightning_qn.serialization import OPTIMIZER_KEY, get_validated_section, make_state_header
from lightning_qn.torch_settings import get_full_precision_override
from lightning_qn.validation import check_choice, check_non_negative

__all__ = ["ClosureOptimizer", "MemoryFootprint"]

_DEFAULT_CONTROLS = StepControls()


class ClosureOptimizer(CustomStateOptimizer):
    """An optimizer that minimizes the mean of a closure's loss over all ranks.

    It provides the status, limits, stopping rules, callback and saved state, and it is the class
    that the mixin recognizes. A subclass supplies the `Iteration`.

    Buffers are allocated at the first step, and again, with an empty history, whenever the
    trainable parameters change in number, shape, dtype or device.

    Args:
        params: Parameters or parameter groups.
        defaults: The default options of the groups. See `read_options`.
        callback: Called with the status after each iteration. Returning True ends the step.
        distributed: False keeps the optimizer to this process, even inside a process group.

    Attributes:
        method: The name that identifies the method in a saved state.
    """

    method: ClassVar[str]

    def __init__(
        self, params: Any, defaults: dict[str, Any], callback: Callback | None, distributed: bool
    ) -> None:
        if callback is not None and not callable(callback):
            raise ValueError(f"callback must be a function of the status, got {callback!r}.")
        self.callback = callback
        self.distributed = check_choice("distributed", distributed, (True, False))
        self._workspace: SolverWorkspace | None = None
        self._loaded_run: dict[str, Any] | None = None  # waits for the next workspace
        self._consolidated_run: dict[str, Any] | None = None
        self._trainable = TrainableSelection()
        self._counters = StateCounters()
        self._has_warned_about_mixin = False
        self._is_constructed = False
        super().__init__(params, defaults)
        self._is_constructed = True

    @override
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. It inherits the current `lr` and shared options, not the initial ones."""
        if self._is_constructed and self.param_groups and isinstance(param_group, dict):
            first = self.param_groups[0]
            for name in first.keys() & set(SHARED_OPTIONS):
                param_group.setdefault(name, first[name])
            param_group.setdefault("lr", self.lr or self.defaults["lr"])
        super().add_param_group(param_group)
        try:
            self._read_options()
        except ValueError:
            self.param_groups.pop()
            raise

    def _create_line_search(self, option: Any) -> LineSearch:
        return create_line_search(option)

    def _read_options(self) -> Options:
        return read_options(self.param_groups, self._create_line_search)

    def _plan_history(
        self, flat: FlatParameters, communicator: Communicator, options: Options
    ) -> HistoryPlan:
        """Return the size and the sharding of the method's history. By default it has none."""
        return HistoryPlan(size=0, is_sharded=communicator.has_sharded_parameters)

    @abstractmethod
    def _create_iteration(self, state: SolverState, plan: HistoryPlan) -> Iteration:
        """Return the method's iteration on `state`."""

    @property
    def lr(self) -> float:
        """The learning rate that a step uses. Setting it sets that of all groups."""
        return self._read_options().lr

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = check_non_negative("lr", value)

    @property
    def status(self) -> Status:
        """The progress of the run, which is the same on every rank."""
        if self._counters.is_cleared(self):
            return Status()
        if self._workspace is not None:
            return self._workspace.state.status
        if self._loaded_run is not None:
            return Status.from_dict(self._loaded_run["status"])
        return Status()

    def step(  # type: ignore[override]
        self, closure: Closure, *, weight: float = 1.0, controls: StepControls = _DEFAULT_CONTROLS
    ) -> Any:
        """Run up to `max_iter` iterations.

        Args:
            closure: Zeroes the gradients, computes the loss, calls backward and returns the loss.
            weight: This rank's weight in the mean over the ranks, usually its number of rows.
            controls: Settings from a training loop, such as the mixin's.

        Returns:
            The closure's loss before the step, without penalties. On several ranks, the weighted
            mean of their losses.
        """
        if not callable(closure):
            raise TypeError(f"step needs a closure that computes the loss, got {closure!r}.")
        options = self._read_options()
        if controls.closure_eps:
            tolerances = options.tolerances._replace(closure_eps=controls.closure_eps)
            options = options._replace(tolerances=tolerances)
        weight = check_non_negative("weight", weight)
        if not self._has_warned_about_mixin:
            self._has_warned_about_mixin = warn_if_mixin_is_missing(type(self).__name__, closure)
        had_failed = self.status.failed
        with torch.no_grad():
            self._trainable.assume_supplied_if_all_frozen(get_parameters(self))
            workspace = self._ensure_workspace(options)
            self._counters.attach(self, workspace.state.status)
            with workspace.defer_ddp_collectives():
                closure = self._select_trainable(workspace, closure, options, controls)
                loss = self._run_step(closure, weight, options, controls)
        if self.status.failed and not had_failed and workspace.state.communicator.rank == 0:
            warnings.warn(f"{type(self).__name__}: {self.status.message}", RuntimeWarning, 3)
        return loss

    def _select_trainable(
        self, workspace: SolverWorkspace, closure: Closure, options: Options, controls: StepControls
    ) -> Closure:
        """Find out whether `closure` trains frozen parameters, and return the closure to use."""
        state, start = workspace.state, controls.start_status
        is_resumed = start is not None and state.iterations > start.iterations
        if is_resumed or (all(workspace.trainable_mask) and not self._trainable.supplied_indices):
            return closure
        constraints = workspace.create_constraints(options)
        if constraints:
            state.read_trial_weights(constraints)
        params = get_parameters(self)
        cached_closure = self._trainable.observe_closure(closure, params, state.communicator)
        is_unchanged = self._ensure_workspace(options) is workspace
        # Bounds may move a newly trainable parameter, which outdates the cached result.
        has_bounds = any(group.bounds for group in options.penalties)
        return cached_closure if is_unchanged or not has_bounds else closure

    def _run_step(
        self, closure: Closure, weight: float, options: Options, controls: StepControls
    ) -> Any:
        workspace = self._workspace
        assert workspace is not None
        state, objective = workspace.state, workspace.state.objective
        precision = get_full_precision_override(state.flat.device)
        on_first_evaluation = controls.on_first_evaluation

        def call_user_function(function: Callable[..., Any], *args: Any) -> Any:
            self._counters.update(state.iterations, state.evaluations)
            return precision.call_suspended(function, *args)

        def finish_first_evaluation() -> None:
            if objective.gradient_mask.has_lost_parameters:
                workspace.driver.iteration.clear_history()  # It would keep moving them.
            if on_first_evaluation:
                on_first_evaluation()

        problem = Problem(
            closure=partial(call_user_function, closure),
            weight=weight,
            weight_decays=[group.weight_decay for group in options.penalties],
            constraints=workspace.create_constraints(options),
            maximize=options.maximize,
        )
        callback = None if self.callback is None else partial(call_user_function, self.callback)
        controls = controls._replace(on_first_evaluation=finish_first_evaluation)
        if controls.on_iteration:
            on_iteration = partial(call_user_function, controls.on_iteration)
            controls = controls._replace(on_iteration=on_iteration)
        objective.gradient_mask.start_step()
        try:
            with precision:
                return workspace.driver.run_step(problem, options, callback, controls)
        finally:
            state.point.loss += objective.penalty_offset
            objective.penalty_offset = 0.0
            self._counters.update(state.iterations, state.evaluations)
            self._consolidated_run = None  # It may date from the middle of this step.

    def get_accepted_weights(self) -> list[tuple[Tensor, Tensor]]:
        """Return each trainable parameter, with a view of its accepted local values.

        Under FSDP2, only rank 0 stores and returns the parameters that are not sharded.
        """
        if self._workspace is None:
            return []
        state = self._workspace.state
        pairs = zip(state.flat.params, state.point.x_views, strict=True)
        return [(param, view) for param, view in pairs if is_sharded(param) or view.numel()]

    def get_penalized_parameters(self) -> list[Tensor]:
        """Return the trainable parameters, except those that had no gradient in the last step."""
        if self._workspace is not None:
            return self._workspace.get_used_parameters()
        params = list(compress(get_parameters(self), self._trainable.get_mask(self.param_groups)))
        unused_indices = (self._loaded_run or {}).get("unused_indices") or ()
        return [param for index, param in enumerate(params) if index not in unused_indices]

    @property
    def footprint(self) -> MemoryFootprint | None:
        """The size of the run, or None before the buffers are allocated."""
        return None if self._workspace is None else self._workspace.footprint

    def prepare(self) -> MemoryFootprint:
        """Allocate the buffers and copy rank 0's weights to all ranks, before the first step."""
        previous = self._workspace
        workspace = self._ensure_workspace(self._read_options())
        if workspace is previous:  # A new workspace has copied them already.
            workspace.broadcast_weights()
        return workspace.footprint

    def project_to_bounds(self) -> None:
        """Move the weights inside their bounds, as the start of a step does."""
        if any(group.get("bounds") is not None for group in self.param_groups):
            options = self._read_options()
            with torch.no_grad():
                workspace = self._ensure_workspace(options)
                workspace.state.read_trial_weights(workspace.create_constraints(options))

    def release(self) -> None:
        """Free the buffers and discard the state of the run."""
        self._workspace = self._loaded_run = self._consolidated_run = None
        self._counters.detach(self)

    @property
    def preconditioned(self) -> bool:
        """Whether `precondition` has been applied."""
        return False

    @property
    def accepts_preconditioner(self) -> bool:
        """Whether `precondition` may be called now."""
        return False

    def precondition(self, layers: list[InputMoments]) -> None:
        """Initialize the method from the inputs of linear layers that hold all parameters."""
        raise NotImplementedError(f"{type(self).__name__} takes no preconditioner.")

    def _ensure_workspace(self, options: Options) -> SolverWorkspace:
        """Return the workspace, after replacing it if the parameters or `history_size` changed."""
        if self._counters.is_cleared(self):
            self.release()
        mask = self._trainable.get_mask(self.param_groups)
        if self._workspace is None or not self._workspace.matches_layout(
            self.param_groups, mask, options
        ):
            workspace = SolverWorkspace(
                self.param_groups,
                mask,
                options,
                self.status,
                saved_run=self._loaded_run,
                distributed=self.distributed,
                plan_history=self._plan_history,
                create_iteration=self._create_iteration,
            )
            self._workspace, self._loaded_run = workspace, None
        return self._workspace

    def consolidate_state_dict(self) -> None:
        """Gather a sharded history on rank 0. Call it on all ranks, before `state_dict`."""
        workspace = self._workspace
        if workspace is not None and workspace.footprint.is_sharded:
            run = workspace.state_dict()
            self._consolidated_run = run if workspace.state.communicator.rank == 0 else None

    def _get_run_state(self) -> dict[str, Any] | None:
        if self._counters.is_cleared(self):
            return None
        if self._workspace is None:
            return self._loaded_run
        if not self._workspace.footprint.is_sharded:
            return self._workspace.state_dict()
        if self._consolidated_run is None:
            raise RuntimeError(
                "The history is sharded across ranks. Call consolidate_state_dict() on every rank, "
                "then state_dict() on rank 0 only."
            )
        return self._consolidated_run

    @override
    def _export_state(self) -> dict[str, Any]:
        state = Optimizer.state_dict(self)
        state["state"] = {index: dict(entry) for index, entry in state["state"].items()}
        for group in state["param_groups"]:
            self._convert_to_plain_values(group)
        section = {
            **make_state_header(self.method, get_parameters(self)),
            "supplied_indices": sorted(self._trainable.supplied_indices),
            "run": self._get_run_state(),
        }
        return {**state, OPTIMIZER_KEY: section}

    def _convert_to_plain_values(self, group: dict[str, Any]) -> None:
        """Replace the objects in a saved group by values that `weights_only` can load."""
        if not isinstance(group.get("line_search_fn"), str | None):
            group["line_search_fn"] = self._create_line_search(group["line_search_fn"]).as_dict()
        if group["stop"]:
            group["stop"] = read_stop_rules(group["stop"]).as_dict()
        group["bounds"] = normalize_bounds(group.get("bounds"))

    @override
    def _import_state(self, state_dict: dict[str, Any]) -> None:
        params, previous_groups = get_parameters(self), self.param_groups
        section = get_validated_section(state_dict, OPTIMIZER_KEY, self.method, params)
        Optimizer.load_state_dict(self, {k: v for k, v in state_dict.items() if k != OPTIMIZER_KEY})
        for group, previous in zip(self.param_groups, previous_groups, strict=True):
            group.setdefault("maximize", previous.get("maximize", False))
        self._counters = StateCounters()
        self.release()
        self._trainable = TrainableSelection(frozenset(section.get("supplied_indices", ())))
        self._loaded_run = section["run"]
        if self._loaded_run is not None:
            self._counters.attach(self, self.status)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "callback": self.callback,
            "distributed": self.distributed,
            "_workspace": None,
            "_loaded_run": self._get_run_state(),
            "_consolidated_run": None,
            "_trainable": self._trainable,
            "_counters": self._counters,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_pickled_attributes(state))
        namespace = vars(self)  # A pickle may lack these attributes.
        namespace.setdefault("_trainable", TrainableSelection())
        namespace.setdefault("_counters", StateCounters())
        namespace.setdefault("_is_constructed", True)
        namespace.setdefault("_has_warned_about_mixin", False)
