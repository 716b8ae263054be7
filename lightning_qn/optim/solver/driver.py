"""The lifecycle of a run, for any `Iteration`: limits, convergence, callbacks and resuming.

Every branch here depends only on values that are equal on all ranks.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from lightning_qn.optim.options import Options
from lightning_qn.optim.solver.controls import StepControls
from lightning_qn.optim.solver.convergence import ConvergenceState
from lightning_qn.optim.solver.iteration import Iteration, Outcome
from lightning_qn.optim.solver.objective import Evaluation, Problem
from lightning_qn.optim.solver.proximal import ProximalTerm
from lightning_qn.optim.solver.state import SolverState
from lightning_qn.optim.solver.verification import ConvergenceVerifier
from lightning_qn.optim.status import Reason, Status

Callback = Callable[[Status], object]

_FAILURE_REASONS = {
    Outcome.NO_DECREASE: Reason.LINE_SEARCH_FAILED,
    Outcome.OUTSIDE_DOMAIN: Reason.DOMAIN_EDGE,
}

# The reasons that rest on a heuristic rather than on one of the user's tolerances.
_HEURISTIC_REASONS = (
    Reason.SMALL_GRADIENT,
    Reason.PRECISION_LIMIT,
    Reason.STALLED,
    *_FAILURE_REASONS.values(),
)


class Driver:
    """Runs an `iteration` on its `state` until a limit or a convergence test ends the step."""

    def __init__(self, state: SolverState, iteration: Iteration) -> None:
        self.state, self.iteration = state, iteration
        self._convergence = ConvergenceState(state.flat.eps)
        self._verifier = ConvergenceVerifier(state, iteration)
        self._proximal: ProximalTerm | None = None
        # The criteria under which the last step converged or failed, or "" if it did neither.
        self._finished_criteria = ""

    def run_step(
        self, problem: Problem, options: Options, callback: Callback | None, controls: StepControls
    ) -> Any:
        """Run one optimizer step, and return the closure's loss at its start."""
        state = self.state
        start = controls.start_status or state.status
        is_resumed = state.iterations > start.iterations and self._convergence.has_started
        if is_resumed:
            state.restore_weights()
            problem = problem._replace(proximal=self._proximal if controls.damped else None)
        evaluation = self.iteration.evaluate_start(problem)
        reason = self._accept_start(evaluation, options)
        if controls.on_first_evaluation:
            controls.on_first_evaluation()
        if not is_resumed:
            if controls.reset_history:
                self.iteration.clear_history()
            if controls.damped:
                problem = problem._replace(proximal=self._recenter_proximal())
            state.decrease = 0.0
        state.reason, self._finished_criteria = Reason.ITERATION_LIMIT, ""

        try:
            reason = reason or self._run_iterations(problem, options, callback, controls, start)
        except BaseException:
            state.restore_weights()
            self.iteration.abort()
            raise
        state.reason = reason or Reason.ITERATION_LIMIT
        status = state.status
        if status.converged or status.failed:
            self._finished_criteria = _describe_criteria(options)
        elif state.iterations >= (options.tolerances.rules.max_iterations or math.inf):
            state.reason = Reason.TOTAL_LIMIT
        return evaluation.closure_loss

    def _accept_start(self, evaluation: Evaluation, options: Options) -> Reason | None:
        """Accept the first evaluation of a step, and return the reason to stop there, if any."""
        state = self.state
        if state.trial.loss == math.inf:
            loss = torch.as_tensor(evaluation.closure_loss).item()
            raise ValueError(
                f"The loss or its gradient is not finite at the starting weights (loss {loss}, "
                f"largest gradient {state.trial.grad_norm}). "
                "Look for NaN or inf in the data, and check the initial weights."
            ) from evaluation.error
        outcome = self.iteration.accept_start(evaluation)
        if not self._convergence.has_started:
            self._convergence = ConvergenceState(
                eps=state.flat.eps,
                initial_loss=state.point.loss,
                initial_grad_norm=state.point.grad_norm,
                initial_max_weight=state.get_step_norms().max_weight,
            )
        if outcome is Outcome.SAME_START and self._finished_criteria == _describe_criteria(options):
            return state.reason
        state.detail = ""
        if outcome is Outcome.NEW_START:
            self._record_new_start(options)
        return self._check_outcome(outcome, options)

    def _record_new_start(self, options: Options) -> None:
        """Discard what the convergence tests know, if the loss changed by more than rounding."""
        old_loss, loss = self.state.trial.loss, self.state.point.loss
        scales = self._convergence.get_loss_scales(options.tolerances, loss)
        if abs(loss - old_loss) > scales.noise:
            self._convergence.forget_best_point()
            self._verifier.record_new_objective(abs(loss / old_loss) if old_loss else math.inf)

    def _run_iterations(
        self,
        problem: Problem,
        options: Options,
        callback: Callback | None,
        controls: StepControls,
        start: Status,
    ) -> Reason | None:
        """Iterate, and return the reason to stop, or None at an iteration limit."""
        state = self.state
        step_iterations = options.max_iter if options.lr else 0
        if problem.proximal:
            step_iterations = min(step_iterations, problem.proximal.max_iterations)
        step_limit = start.iterations + step_iterations
        iteration_limit = min(step_limit, options.tolerances.rules.max_iterations or math.inf)
        evaluation_limit = start.evaluations + (options.max_eval or math.inf)
        needs_final_loss = bool(controls.evaluate_final_point or callback or problem.constraints)

        while state.iterations < iteration_limit:
            iteration_count = state.iterations
            is_last = state.iterations + 1 == step_limit
            outcome = self.iteration.iterate(problem, options, is_last and not needs_final_loss)
            reason = self._check_outcome(outcome, options)
            is_check_due = outcome is Outcome.ACCEPTED and self._verifier.is_progress_check_due
            needs_verification = reason in _HEURISTIC_REASONS if reason else is_check_due
            if needs_verification and problem.proximal is None:
                reason = self._verify(problem, options, outcome, reason)
            if callback and state.iterations > iteration_count:
                reason = self._run_callback(callback, reason)
            if reason or is_last:
                return reason
            if state.evaluations >= evaluation_limit:
                return Reason.EVALUATION_LIMIT
            if controls.on_iteration:
                controls.on_iteration()
        return None

    def _check_outcome(self, outcome: Outcome, options: Options) -> Reason | None:
        """Record an accepted iteration, and return the reason to stop after `outcome`, if any."""
        convergence, tolerances = self._convergence, options.tolerances
        norms = self.state.get_step_norms()
        if outcome is Outcome.ACCEPTED:
            convergence.record_iteration(norms)
            self._verifier.record_iteration()
            return convergence.check_iteration(tolerances, norms)
        if outcome is Outcome.DEFERRED:
            return None
        if outcome is Outcome.NEGLIGIBLE:
            return Reason.SMALL_CHANGE
        if outcome in _FAILURE_REASONS:
            return convergence.classify_failure(tolerances, _FAILURE_REASONS[outcome], norms)
        return convergence.check_point(tolerances, norms)

    def _verify(
        self, problem: Problem, options: Options, outcome: Outcome, reason: Reason | None
    ) -> Reason | None:
        """Check a heuristic reason to stop, or slow progress, and return the reason that holds."""
        state, verifier, tolerances = self.state, self._verifier, options.tolerances
        scales = self._convergence.get_loss_scales(tolerances, state.point.loss)
        if reason is None:
            if tolerances.are_disabled or not verifier.improve_if_slow(problem, scales):
                return None
        elif self._convergence.check_point(tolerances, state.get_step_norms()):
            return reason  # One of the user's own tolerances is met.
        elif state.point.loss > self._convergence.best_loss + scales.magnitude / 2:
            return Reason.STALLED  # Fixed steps have diverged.
        else:
            failure = _FAILURE_REASONS.get(outcome, Reason.STALLED)
            if verified_reason := verifier.verify(problem, scales, reason, failure):
                return verified_reason
        if outcome is not Outcome.ACCEPTED:  # Otherwise the verifier's step extends the iteration.
            state.iterations += 1
        norms = state.get_step_norms()
        self._convergence.record_restart(norms)
        return self._convergence.check_iteration(tolerances, norms)

    def _run_callback(self, callback: Callback, reason: Reason | None) -> Reason | None:
        state = self.state
        state.reason = reason or Reason.ITERATION_LIMIT
        stop_requests = state.communicator.call_and_gather(
            "The callback", lambda: bool(callback(state.status))
        )
        return reason or (Reason.CALLBACK if any(stop_requests) else None)

    def _recenter_proximal(self) -> ProximalTerm:
        self._proximal = self._proximal or self._create_proximal()
        self._proximal.recenter(self.state.point, self.state.decrease)
        return self._proximal

    def _create_proximal(self) -> ProximalTerm:
        return ProximalTerm(self.state.flat, self.state.communicator, self.state.point.x.clone())

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the run. This is a collective if anything is sharded."""
        flat, point = self.state.flat, self.state.point
        saved = {
            "x": flat.export_vector(point.x),
            "grad": flat.export_vector(point.pseudo),
            "rules": self._finished_criteria,
            "progress": self._convergence.as_dict(),
            "domain_errors": list(self.state.domain_error_origins),
            "verifier": self._verifier.state_dict(),
            **self.iteration.state_dict(),
        }
        if self._proximal:
            saved["damping"] = self._proximal.state_dict()
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        flat, point = self.state.flat, self.state.point
        flat.import_vector(saved["x"], point.x)
        flat.import_vector(saved["grad"], point.grad)
        self._finished_criteria = saved["rules"]
        self._convergence = ConvergenceState.from_dict(saved["progress"])
        self.iteration.load_state_dict(saved)
        self.state.domain_error_origins = list(saved.get("domain_errors", ()))
        if "verifier" in saved:
            self._verifier.load_state_dict(saved["verifier"])
        if "damping" in saved:
            self._proximal = self._create_proximal()
            self._proximal.load_state_dict(saved["damping"])


def _describe_criteria(options: Options) -> str:
    """Return a string that changes with any option that could let a finished run continue.

    It is part of the saved state, so its form is fixed.
    """
    tolerances = options.tolerances
    rules = ", ".join(f"{key}={value!r}" for key, value in tolerances.rules.as_dict().items())
    return (
        f"({tolerances.grad!r}, {tolerances.change!r}, StopRules({rules}), "
        f"{tolerances.closure_eps!r}, {options.line_search.as_dict()!r})"
    )
