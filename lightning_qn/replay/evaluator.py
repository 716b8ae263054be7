"""The evaluation of a complete window: before, during and after the step on it."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.base import ClosureOptimizer
from lightning_qn.optim.solver.controls import StepControls
from lightning_qn.optim.status import Status
from lightning_qn.optim.vectors.parameters import get_parameters
from lightning_qn.patching import noop
from lightning_qn.replay.compilation import ReplayCompiler
from lightning_qn.replay.gradient_masks import (
    GradientMasks,
    apply_masks,
    average_gradients,
)
from lightning_qn.replay.inspection import (
    NonFiniteBatch,
    find_non_finite_batches,
    run_forward_passes,
)
from lightning_qn.replay.linear_probe import InputMomentCollector
from lightning_qn.replay.loss_scaling import LossScaler
from lightning_qn.replay.module_snapshot import preserve_module_state
from lightning_qn.replay.normalization import RunningStatistics
from lightning_qn.replay.objective import WindowObjective, isolate_replays
from lightning_qn.replay.terms.analyzer import AnalyzerState, TermAnalyzer
from lightning_qn.replay.weight_guard import WeightGuard
from lightning_qn.replay.window import Window

Evaluate = Callable[[], Tensor | float]


class StepHooks(NamedTuple):
    """The functions that a training loop runs inside a step.

    Attributes:
        before_batch: Called before each replayed batch. It may raise `InterruptionError`.
        run_evaluation: If given, it receives each evaluation as a function, and returns its result.
        on_iteration: Called between iterations, with the accepted weights in the parameters.
    """

    before_batch: Callable[[], object] = noop
    run_evaluation: Callable[[Evaluate], Tensor | float] | None = None
    on_iteration: Callable[[], object] | None = None


class _CompleteWindow(NamedTuple):
    """A window whose live pass has ended, with its objective."""

    window: Window
    objective: WindowObjective
    covers_dataset: bool


class WindowEvaluator:
    """Builds the objective of each window whose live pass has ended, and evaluates it.

    The arguments are those of `WindowStepper`, with the active optimizer. `get_start_status`
    returns its status before the step, also if the step is resumed.

    Attributes:
        loss_terms: What the analysis of the loss had learned at the end of the last step.
        has_stepped: Whether a step has been completed.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: ClosureOptimizer,
        communicator: Communicator,
        weight_guard: WeightGuard,
        *,
        is_sharded: bool,
        closure_eps: float,
        loss_scaler: LossScaler | None,
        compiler: ReplayCompiler | None,
        analyzer: TermAnalyzer | None,
        loss_terms: AnalyzerState,
        get_start_status: Callable[[], Status],
    ) -> None:
        self._module = module
        self._optimizer = optimizer
        self._communicator = communicator
        self._weight_guard = weight_guard
        self._is_sharded = is_sharded
        self._closure_eps = closure_eps
        self._loss_scaler = loss_scaler
        self._compiler = compiler
        self._analyzer = analyzer
        self._get_start_status = get_start_status
        self._statistics = RunningStatistics(module)
        self._complete: _CompleteWindow | None = None  # it outlasts its step, until discarded
        self.loss_terms = self._next_loss_terms = loss_terms
        self.has_stepped = False

    def load_mean_gradient(
        self, window: Window, *, covers_dataset: bool, hooks: StepHooks
    ) -> Tensor:
        """Put the gradient over all ranks in `.grad`, before the step, and return the loss."""
        losses = []
        with isolate_replays(window):
            objective = self._get_objective(window, covers_dataset, hooks)
            closure = self._create_closure(objective, objective.evaluate, hooks, masks={})

            def evaluate() -> float:
                losses.append(float(closure()))
                return 0

            self._communicator.call_and_gather("training_step", evaluate)
        weight = self._get_rank_weight(objective)
        if not self._is_sharded:
            params = [param for param in get_parameters(self._optimizer) if param.requires_grad]
            average_gradients(params, weight, self._communicator)
        by_rank = self._communicator.all_gather_objects((weight, losses[0] if weight else 0.0))
        total_weight = sum(weight for weight, _ in by_rank) or 1.0
        return torch.tensor(sum(weight * loss for weight, loss in by_rank) / total_weight)

    def create_step_closure(
        self,
        window: Window,
        hooks: StepHooks,
        masks: GradientMasks,
        *,
        covers_dataset: bool,
        collector: InputMomentCollector | None,
        is_resumed: bool,
    ) -> tuple[Evaluate, float]:
        """Return the closure of a step and this rank's weight. Use it inside `isolate_replays`."""
        objective = self._get_objective(window, covers_dataset, hooks)
        evaluate_first = partial(self._evaluate_first, objective, collector, is_resumed)
        closure = self._create_closure(objective, evaluate_first, hooks, masks)
        return closure, self._get_rank_weight(objective)

    def end_step(self) -> None:
        """Keep what the analysis has learned, since the step on the window is complete."""
        self.has_stepped = True
        self.loss_terms = self._next_loss_terms

    def check_step_keeps_weights(self) -> None:
        """Run the window at the accepted weights, and raise if that modifies them. A collective."""
        if self._complete is not None:
            run_forward_passes(self._complete.window, self._complete.objective, nullcontext)
            self._weight_guard.check_unmodified()

    def reset_statistics(self) -> None:
        """Take the current BatchNorm statistics as those from before the window."""
        self._statistics = RunningStatistics(self._module)

    def restore_statistics(self) -> None:
        """Return the BatchNorm statistics to those from before the window."""
        self._statistics.restore()

    def update_statistics(self) -> None:
        """Make the BatchNorm statistics describe the current weights. This is a collective.

        It uses the window of the step in progress, or else of the last step, unless discarded.
        """
        if self._complete is not None:
            window, objective, covers_dataset = self._complete
            run_window = partial(run_forward_passes, window, objective)
            self._statistics.update(run_window, self._communicator, covers_dataset=covers_dataset)

    def evaluate_current_weights(self, hooks: StepHooks) -> bool:
        """Make the status and the BatchNorm statistics describe weights that a hook has replaced.

        Returns:
            Whether the last step's window was still there to evaluate them on.
        """
        if self._complete is None:
            return False
        window, objective, _ = self._complete
        closure = self._create_closure(objective, objective.replay, hooks, masks={})
        controls = StepControls(closure_eps=self._closure_eps)
        optimizer = self._optimizer
        self.reset_statistics()
        with ExitStack() as stack:
            for group in optimizer.param_groups:  # a step with lr=0 only evaluates
                stack.callback(group.update, lr=group["lr"])
                group["lr"] = 0.0
            stack.enter_context(preserve_module_state(self._module))
            stack.enter_context(isolate_replays(window))
            optimizer.step(closure, weight=self._get_rank_weight(objective), controls=controls)
        self.update_statistics()
        return True

    def find_non_finite_batches(self) -> list[NonFiniteBatch]:
        """Return the batches that may have made a step fail with a non-finite objective."""
        if self._complete is None:
            return []
        return find_non_finite_batches(self._complete.window, self._complete.objective)

    def discard_window(self) -> None:
        """Free the last evaluated window, if any."""
        if self._complete is not None:
            self._complete.window.cache.close()
        self._complete = None

    def _get_objective(
        self, window: Window, covers_dataset: bool, hooks: StepHooks
    ) -> WindowObjective:
        if self._complete is None:
            objective = self._create_objective(window, covers_dataset, hooks)
            self._complete = _CompleteWindow(window, objective, covers_dataset)
        else:
            self._weight_guard.check_unmodified()
        return self._complete.objective

    def _create_objective(
        self, window: Window, covers_dataset: bool, hooks: StepHooks
    ) -> WindowObjective:
        """Return the objective, after checking that its replays repeat the live pass."""
        objective = WindowObjective(window, self._combine_weights, hooks.before_batch)
        if self.has_stepped:
            self._weight_guard.check_unmodified()
        elif self._weight_guard.has_modified_weights():  # as by an initialization from the data
            self._weight_guard.record_current_weights()
            objective.discard_live_pass()

        def replay_forward() -> float:
            for _ in objective.iter_losses():
                pass
            return 0

        state, communicator = window.state, self._communicator
        if self._is_true_on_any_rank(state.has_unclassified_changes):
            if hooks.run_evaluation is not None:
                replay_forward = partial(hooks.run_evaluation, replay_forward)  # type: ignore[assignment]
            state.classify_changes(
                partial(communicator.call_and_gather, "training_step", replay_forward)
            )
        if self._is_true_on_any_rank(state.has_held_changes):
            objective.discard_live_pass()
        if self._analyzer is not None:
            run_guarded = hooks.run_evaluation or (lambda function: function())
            loss_terms, status = self.loss_terms, self._get_start_status()
            if status.finished or not (covers_dataset and status.evaluations):
                loss_terms = loss_terms.without_ratios()
            self._next_loss_terms = objective.apply_analysis(
                self._analyzer, loss_terms, run_guarded
            )
        return objective

    def _is_true_on_any_rank(self, condition: bool) -> bool:
        """Agree on a replay, which all ranks must run if the step has collectives."""
        if self._communicator.world_size == 1:
            return condition
        return any(self._communicator.all_gather_scalar(condition))

    def _combine_weights(self, local_weight: float) -> float:
        """Return the weight to normalize by. FSDP2 averages ranks equally, so they share one."""
        if not self._is_sharded:
            return local_weight
        weights = self._communicator.all_gather_scalar(local_weight)
        return sum(weights) / self._communicator.world_size

    def _get_rank_weight(self, objective: WindowObjective) -> float:
        """Return this rank's weight in the optimizer's mean over ranks."""
        if not self._is_sharded:
            return objective.total_weight
        return 1.0 if objective.total_weight > 0 else 0.0

    def _evaluate_first(
        self, objective: WindowObjective, collector: InputMomentCollector | None, is_resumed: bool
    ) -> Tensor | float:
        if is_resumed:  # the optimizer's accepted weights are not those of the live pass
            loss = objective.replay()
        else:
            loss = objective.evaluate()
            if not self.has_stepped:
                objective.check_repeatable(loss, collector)
        if self._compiler is not None:
            return self._compiler.install_traces(objective, loss)
        return loss

    def _create_closure(
        self,
        objective: WindowObjective,
        evaluate_first: Evaluate,
        hooks: StepHooks,
        masks: GradientMasks,
    ) -> Evaluate:
        evaluations = chain([evaluate_first], repeat(objective.replay))
        loss_scaler = self._loss_scaler

        def closure() -> Any:
            evaluate = next(evaluations)
            if loss_scaler is None:
                loss = evaluate()
            else:
                loss = loss_scaler.evaluate_unscaled(evaluate, objective.replay)
            if masks:
                apply_masks(masks, self._optimizer)
            return loss

        return closure if hooks.run_evaluation is None else partial(hooks.run_evaluation, closure)
