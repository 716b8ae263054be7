"""Collection of batches into windows, and one optimizer step on each window."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.dispatch import get_closure_optimizer
from lightning_qn.optim.solver.controls import StepControls
from lightning_qn.optim.status import Reason, Status
from lightning_qn.optim.vectors.parameters import get_parameters
from lightning_qn.replay import preconditioning
from lightning_qn.replay.cache import BatchCache, CacheBudget
from lightning_qn.replay.compilation import ReplayCompiler
from lightning_qn.replay.evaluator import StepHooks, WindowEvaluator
from lightning_qn.replay.gradient_masks import (
    GradientMasks,
    compute_mask_checksum,
)
from lightning_qn.replay.loss_scaling import LossScaler
from lightning_qn.replay.module_snapshot import ModuleSnapshot
from lightning_qn.replay.objective import isolate_replays
from lightning_qn.replay.reduction import LossReducer, WeightedMeanReducer
from lightning_qn.replay.runner import BatchRunner
from lightning_qn.replay.step_state import StepperState, StepStartState
from lightning_qn.replay.terms.analyzer import TermAnalyzer
from lightning_qn.replay.terms.sources import BatchSource
from lightning_qn.replay.weight_guard import WeightGuard
from lightning_qn.replay.window import Window
from lightning_qn.replay.window_losses import WindowLosses
from lightning_qn.replay.window_state import RewindTable, WindowState

_DEFAULT_BUDGET = CacheBudget()
_INITIAL_STATE = StepperState()
_REQUESTED_STOPS = (Reason.TOTAL_LIMIT, Reason.CALLBACK)
_NO_HOOKS = StepHooks()


class WindowStepper:
    """Collects batches into a window, and steps a `ClosureOptimizer` on the window's objective.

    Call `add_batch` for each batch and then `step`, and repeat until `step` returns True. On
    several ranks, all must add equally many batches and step together.

    Args:
        module: The model. Replays leave its buffers, attributes and torchmetrics unchanged.
        optimizer: A `ClosureOptimizer`, or a `Phases` whose running phase is one.
        forward: Takes a batch and any further arguments of `add_batch`. Returns the batch's loss,
            a mapping with the loss under "loss", or None to skip the batch.
        backward: Takes a loss, and adds its gradient to the parameters' `.grad`.
        device: The device that the model runs on.
        communicator: The ranks that share the objective.
        make_reducer: Creates the `LossReducer` of one pass. The default is the weighted mean.
        is_sharded: Whether `backward` averages the gradient over ranks, as under FSDP2.
        closure_eps: The machine epsilon of the step's arithmetic, if larger than the weights'.
        loss_scaler: Unscales the gradients, if `backward` scales the loss.
        compiler: Compiles the replays. None runs them eagerly.
        analyzer: Finds the loss terms. None keeps the weighted mean of the batches' losses.
        state: The state to continue from, when resuming from a checkpoint.
        ignored_attributes: The names of the module's attributes that belong to the training loop.

    Attributes:
        losses: Compares the losses of successive windows.
        weight_guard: Detects changes to the weights that are not the optimizer's.
        evaluator: Evaluates the window of the step in progress, or else of the last step.

    Raises:
        TypeError: If the active optimizer is not a `ClosureOptimizer`.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        forward: Callable[..., Any],
        backward: Callable[[Tensor], object],
        *,
        device: torch.device,
        communicator: Communicator,
        make_reducer: Callable[[], LossReducer] | None = None,
        is_sharded: bool = False,
        closure_eps: float = 0.0,
        loss_scaler: LossScaler | None = None,
        compiler: ReplayCompiler | None = None,
        analyzer: TermAnalyzer | None = None,
        state: StepperState = _INITIAL_STATE,
        ignored_attributes: frozenset[str] = frozenset(),
    ) -> None:
        active_optimizer = get_closure_optimizer(optimizer)
        if active_optimizer is None:
            raise TypeError(
                f"optimizer must be a ClosureOptimizer, got {type(optimizer).__name__}."
            )
        self._module = module
        self._optimizer: Any = optimizer
        self._active_optimizer = active_optimizer
        self._forward = forward
        self._backward = backward
        self._device = device
        self._communicator = communicator
        self._make_reducer = make_reducer or partial(WeightedMeanReducer, is_sharded)
        self._is_sharded = is_sharded
        self._closure_eps = closure_eps
        self._loss_scaler = loss_scaler
        self._compiler = compiler
        self._step_start = state.step_start
        self._mask_checksum = state.mask_checksum
        self._ignored_attributes = ignored_attributes
        self.losses = WindowLosses(state.max_loss)
        self.weight_guard = WeightGuard(module, active_optimizer, communicator)
        self.evaluator = WindowEvaluator(
            module,
            active_optimizer,
            communicator,
            self.weight_guard,
            is_sharded=is_sharded,
            closure_eps=closure_eps,
            loss_scaler=loss_scaler,
            compiler=compiler,
            analyzer=analyzer,
            loss_terms=state.loss_terms,
            get_start_status=self._get_start_status,
        )
        self._rewind_table: RewindTable = {}
        self._window: Window | None = None
        self._unmodified_tensors = WeakTensorKeyDictionary()
        self._is_prepared = False

    @property
    def state(self) -> StepperState:
        """The state that a checkpoint must store. It is valid at any time, also inside a step."""
        return StepperState(
            self._step_start, self.losses.max_loss, self.evaluator.loss_terms, self._mask_checksum
        )

    @property
    def window(self) -> Window | None:
        """The open window, or None between a step and the next batch."""
        return self._window

    def open_window(self, cache_budget: CacheBudget = _DEFAULT_BUDGET) -> Window:
        """Start a window, in place of any open one. `add_batch` does so if none is open."""
        self.discard_window()
        if not self._is_prepared:
            self._active_optimizer.prepare()  # which gives all ranks the same weights
            self._is_prepared = True
        if self.weight_guard.check_not_clamped():
            self.losses.record_replaced_weights()
        self._active_optimizer.project_to_bounds()
        self.weight_guard.record_current_weights()
        self.evaluator.reset_statistics()
        self._module.zero_grad()
        params = get_parameters(self._active_optimizer)
        runner = BatchRunner(params, self._forward, self._backward, is_sharded=self._is_sharded)
        runner.set_transpose_linear(preconditioning.should_transpose_linear(self._active_optimizer))
        snapshot = ModuleSnapshot(self._module, self._ignored_attributes)
        self._window = window = Window(
            self._module,
            self._device,
            runner,
            BatchCache(cache_budget, self._device, self._unmodified_tensors),
            self._make_reducer,
            state=WindowState(snapshot, self._rewind_table),
            records_signatures=self._compiler is not None,
        )
        step_start = self._step_start or StepStartState()
        self._step_start = step_start._replace(buffers=window.state)
        return window

    def add_batch(
        self,
        batch: Any,
        *args: Any,
        weight: float,
        is_last: bool = False,
        sources: Sequence[BatchSource] = (),
    ) -> Any:
        """Run a batch live and add it to the window.

        Args:
            batch: The first argument of `forward`.
            *args: Its further arguments.
            weight: The batch's weight in the objective, usually its number of rows.
            is_last: Whether `step` follows. The batch then stays in memory whatever the budget.
            sources: The loaders that the batch comes from. The default is a single one.

        Returns:
            The output of `forward`.
        """
        window = self._window or self.open_window()
        output = window.run_live(batch, args, weight, is_last=is_last, sources=sources)
        if self._active_optimizer.status.evaluations and not is_last:
            self.evaluator.restore_statistics()  # the last step made them exact for these weights
        return output

    def add_padding_batch(self, batch: Any, *args: Any, is_last: bool = False) -> Any:
        """Run a batch that does not count, so that this rank joins the other ranks' collectives."""
        window = self._window or self.open_window()
        return window.run_padding(batch, args, is_last=is_last)

    def step(
        self,
        *,
        covers_dataset: bool = True,
        allow_damping: bool = True,
        allow_preconditioning: bool = True,
        hooks: StepHooks = _NO_HOOKS,
        masks: GradientMasks | None = None,
    ) -> bool:
        """Take one optimizer step on the window, which closes it.

        Args:
            covers_dataset: Whether the window holds a whole epoch.
            allow_damping: Whether a smaller window gets only a few damped iterations.
            allow_preconditioning: Whether the first step may precondition a linear probe.
            hooks: The functions to run inside the step.
            masks: The entries of the parameters that must not change.

        Returns:
            Whether the fit should stop: the optimizer has reached a limit or been told to stop, or
            it had already finished and a new whole-dataset window gave no significant decrease.
        """
        window = self._window or self.open_window()
        optimizer = self._active_optimizer
        start_status = self._record_step_start(window)
        is_resumed = optimizer.status.iterations > start_status.iterations
        collector = None
        is_first_step = not (self.evaluator.has_stepped or is_resumed)
        # A preconditioner would move masked weights.
        if allow_preconditioning and covers_dataset and is_first_step and not masks:
            collector = preconditioning.create_moment_collector(
                self._module, optimizer, self._communicator
            )
        precondition = None
        if collector is not None:
            precondition = partial(
                preconditioning.apply_preconditioner,
                collector,
                optimizer,
                window.runner,
                self._communicator,
            )
        mask_checksum = compute_mask_checksum(
            masks or {},
            get_parameters(optimizer),
            self._communicator,
            is_sharded=self._is_sharded,
            covers_dataset=covers_dataset,
        )
        controls = StepControls(
            evaluate_final_point=True,
            closure_eps=self._closure_eps,
            on_iteration=hooks.on_iteration,
            start_status=start_status,
            damped=allow_damping and not covers_dataset,
            on_first_evaluation=precondition,
            # The history of earlier steps would move entries that are masked now.
            reset_history=mask_checksum not in (0, self._mask_checksum),
        )
        with isolate_replays(window):
            closure, weight = self.evaluator.create_step_closure(
                window,
                hooks,
                masks or {},
                covers_dataset=covers_dataset,
                collector=collector,
                is_resumed=is_resumed,
            )
            self._optimizer.step(closure, weight=weight, controls=controls)
        self.evaluator.end_step()
        self._mask_checksum = mask_checksum
        self._step_start = self._window = None
        self.weight_guard.record_accepted_weights()
        if is_first_step and optimizer.status.finished:
            # Verifying convergence rewrites the weights, which hides a clamp in the step.
            self.evaluator.check_step_keeps_weights()
        self.evaluator.update_statistics()

        status = optimizer.status
        if self._loss_scaler is not None and not status.finished:
            self._loss_scaler.end_window()
        eps = self._get_eps()
        self.losses.record_step(status, eps, covers_dataset=covers_dataset)
        if status.reason in _REQUESTED_STOPS:
            return True
        is_finished_again = covers_dataset and start_status.finished and status.finished
        return is_finished_again and self.losses.is_negligible(status.decrease, status.loss, eps)

    def discard_window(self) -> None:
        """Free the open or last window. `state` still describes the start of an unfinished step."""
        if self._window is not None:
            self._window.cache.close()
        self._window = None
        self.evaluator.discard_window()

    def clear_step_start(self) -> None:
        """Record in `state` that no step is in progress."""
        self._step_start = None

    def _get_start_status(self) -> Status:
        """Return the optimizer's status before this step, also if the step is resumed."""
        restored_status = None if self._step_start is None else self._step_start.status
        return restored_status or self._active_optimizer.status

    def _record_step_start(self, window: Window) -> Status:
        """Save the state from which a checkpoint would repeat this step, and return its status."""
        status = self._get_start_status()
        weights = [param.detach().clone() for param in get_parameters(self._active_optimizer)]
        self._step_start = StepStartState(window.state, weights, status)
        return status

    def _get_eps(self) -> float:
        """Return the relative rounding error of the weights, or its equivalent under autocast."""
        params = get_parameters(self._active_optimizer)
        weight_eps = max(torch.finfo(param.dtype).eps for param in params if param.requires_grad)
        return max(weight_eps, self._closure_eps**2)
