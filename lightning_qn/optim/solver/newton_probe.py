"""A measurement of how much further the loss can decrease, in any units of the weights.

Near a minimum the remaining decrease is g'H^-1 g / 2, where H is the Hessian. It does not change
when a weight is rescaled, but a quasi-Newton estimate of it can be wrong by any factor. So the
probe solves H d = -g by conjugate gradients. A product with H is a difference of gradients,
y = H s, over a step s that is long enough for rounding not to matter. The accepted point is fixed.

The preconditioner is diag(1 / c^2), where c_i is a lower bound on sqrt(H_ii). Every pair gives one,
since y_i^2 <= H_ii s'y, and it scales with the units of weight i. If c_i is far too low, the next
direction consists mostly of weight i, and so corrects it.
"""

import math
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_qn.optim.solver.objective import Problem
from lightning_qn.optim.solver.state import SolverState
from lightning_qn.optim.vectors.norms import compute_max_norm

_MAX_PAIR_COUNT = 64
_PAIR_BUDGET_BYTES = 32 * 2**20
_MAX_FLOAT64_NUMEL = 2**20  # Larger models keep their own dtype, to save memory.
_MAX_LENGTH_TRIALS = 8
_LOSS_ULPS = 16  # the smallest decrease that is worth a step
# The range of s'y, relative to its target, in which a probe's length is accepted.
_MIN_RELATIVE_CURVATURE, _MAX_RELATIVE_CURVATURE = 1e-3, 1e3


class LossScales(NamedTuple):
    """The magnitudes with which the probe compares changes in loss.

    Attributes:
        eps: The relative rounding error of the loss.
        magnitude: The absolute value of the loss, or a positive floor.
        negligible: The decrease below which a run counts as converged, whatever the magnitude.
        initial_magnitude: The absolute value of the loss at the start of the run.
    """

    eps: float
    magnitude: float
    negligible: float
    initial_magnitude: float

    @property
    def noise(self) -> float:
        """The change in loss that the rounding of its terms can explain."""
        return float(self.eps ** (2 / 3) * self.magnitude) + self.negligible


class NewtonStep(NamedTuple):
    """The result of a probe.

    Attributes:
        direction: The step d, as a flat vector.
        decrease: The decrease that the quadratic model predicts for it.
        tolerance: The largest decrease that rounding errors can explain.
        weight_noise: The part of it that comes from rounding the weights.
        curvature_roots: The improved lower bounds c, as a flat vector.
        descent_step: A step of a probe's length along -g / c^2, for finite differences.
        residual_decrease: If H d = -g was not solved, the decrease that the best single weight
            still promises beyond d. Otherwise 0.
    """

    direction: Tensor
    decrease: float
    tolerance: float
    weight_noise: float
    curvature_roots: Tensor
    descent_step: Tensor
    residual_decrease: float


class _Pair(NamedTuple):
    s: Tensor
    y: Tensor
    sy: float
    decrease: float  # of the loss over s


class NewtonProbe:
    """One conjugate-gradient solve at `state.point`. All methods are collectives.

    With constraints, it stays in the box and the orthant: a weight that reaches their boundary is
    fixed there, and the solve restarts on the others.

    Args:
        state: The solver's state. Its trial point and the parameters are overwritten.
        problem: The objective.
        relative_roots: Lower bounds on sqrt(H_ii / |loss|), as a flat vector. Zero is unknown.
        scales: The magnitudes of the loss.
    """

    def __init__(
        self, state: SolverState, problem: Problem, relative_roots: Tensor, scales: LossScales
    ) -> None:
        self._state, self._problem, self._scales = state, problem, scales
        flat, point = state.flat, state.point
        is_small = flat.numel <= _MAX_FLOAT64_NUMEL and flat.device.type != "mps"
        self._dtype = torch.float64 if is_small else flat.dtype
        self._x = point.x.to(self._dtype)
        self._residual = point.pseudo.to(self._dtype, copy=True)  # g + H d
        self._direction = torch.zeros_like(self._x)
        self._decrease = 0.0
        self._roots = relative_roots.to(self._dtype) * math.sqrt(scales.magnitude)
        self._step_limits: tuple[Tensor, Tensor] | None = None
        self._is_free: Tensor | None = None
        if problem.constraints:
            low, high = problem.constraints.get_smooth_region(point)
            self._step_limits = low.to(self._dtype) - self._x, high.to(self._dtype) - self._x
            self._is_free = low < high
        pair_count = _PAIR_BUDGET_BYTES // (2 * flat.numel * self._dtype.itemsize)
        self._pairs: deque[_Pair] = deque(maxlen=max(1, min(pair_count, _MAX_PAIR_COUNT)))
        self._length_factor = 1.0  # corrects the next probe's length by the last one's error

    def solve(self, max_evaluations: int) -> NewtonStep:
        """Run until the residual is negligible, starting no probe after `max_evaluations`."""
        evaluation_limit = self._state.evaluations + max_evaluations
        is_solved = self._is_solved()
        while not is_solved and self._state.evaluations < evaluation_limit:
            pair = self._measure_conjugate_pair(self._compute_search_direction())
            if pair is None:
                break
            self._advance(pair)
            is_solved = self._is_solved()
        self._state.restore_weights()
        dtype = self._state.flat.dtype
        return NewtonStep(
            direction=self._direction.to(dtype),
            decrease=self._decrease,
            tolerance=self._compute_tolerance(),
            weight_noise=self._compute_weight_noise(),
            curvature_roots=self._get_safe_roots().to(dtype),
            descent_step=self._compute_descent_step(),
            residual_decrease=0.0 if is_solved else self._compute_residual_square(),
        )

    def _compute_descent_step(self) -> Tensor:
        """Return a step of a probe's length along the preconditioned negative gradient."""
        roots = self._get_safe_roots()
        direction = torch.where(roots > 0, -self._state.point.pseudo / roots / roots, 0)
        length = self._compute_unit_length(direction) * self._length_factor
        return (direction * length).to(self._state.flat.dtype)

    def _dot(self, first: Tensor, second: Tensor) -> float:
        communicator = self._state.communicator
        return communicator.sync_scalars([communicator.total(first.dot(second)).item()])[0]

    def _compute_scaled_square(self, vector: Tensor) -> float:
        """Return sum(c_i^2 v_i^2), an estimate of v'H v that ignores cancellation."""
        scaled = self._roots * vector
        return self._dot(scaled, scaled)

    def _get_safe_roots(self) -> Tensor:
        """Return c, raised so that no single weight is expected to remove more than the loss."""
        return self._roots.maximum(self._residual.abs() / math.sqrt(self._scales.magnitude))

    def _compute_weight_noise(self) -> float:
        """Return the increase in loss that rounding the weights can cause."""
        return 4 * self._state.flat.eps**2 * self._compute_scaled_square(self._x)

    def _compute_tolerance(self) -> float:
        eps, magnitude, negligible, _ = self._scales
        return _LOSS_ULPS * eps * magnitude + negligible + self._compute_weight_noise()

    def _compute_target_curvature(self) -> float:
        """Return the s'y of a step that is far above rounding error, and still local."""
        return (
            math.sqrt(self._scales.eps) * self._scales.magnitude + 100 * self._compute_tolerance()
        )

    def _compute_unit_length(self, direction: Tensor) -> float:
        """Return the multiple of `direction` at which c predicts the target curvature, or 0."""
        scaled = self._get_safe_roots() * direction
        square = self._dot(scaled, scaled)
        return math.sqrt(self._compute_target_curvature() / square) if square > 0 else 0.0

    def _divide_by_roots(self, vector: Tensor) -> Tensor:
        roots = self._get_safe_roots()
        quotient = torch.where(roots > 0, vector / roots, 0)
        return quotient if self._is_free is None else quotient.mul_(self._is_free)

    def _compute_residual_square(self) -> float:
        """Return the largest r_i^2 / c_i^2 of the free weights."""
        norm = compute_max_norm(self._divide_by_roots(self._residual), self._state.communicator)
        return norm * norm

    def _is_solved(self) -> bool:
        """Return whether the residual is too small to hide a decrease, even in a narrow valley."""
        eps, magnitude, negligible, _ = self._scales
        # Weights whose effects cancel indicate a condition number of at least this.
        condition = max(1.0, self._compute_scaled_square(self._x) / magnitude)
        threshold = max(max(eps ** (4 / 3), 1e-19) / condition, 4 * eps**2) * (
            magnitude + self._decrease
        )
        if self._compute_residual_square() <= threshold + negligible:
            return True
        return len(self._pairs) >= self._count_free_weights()

    def _count_free_weights(self) -> float:
        if self._is_free is None:
            return self._state.flat.numel
        is_free = self._is_free.to(self._dtype)
        is_free[self._state.flat.local_numel :] = 0
        return self._dot(is_free, is_free)

    def _compute_search_direction(self) -> Tensor:
        direction = self._divide_by_roots(self._divide_by_roots(self._residual)).neg_()
        for pair in (*self._pairs, *self._pairs):  # A second pass removes the first's rounding.
            direction -= pair.s * (self._dot(direction, pair.y) / pair.sy)
        return direction

    def _measure_conjugate_pair(self, direction: Tensor) -> _Pair | None:
        """Return a pair along `direction` that is conjugate to the others.

        If the curvature is not positive, return None and make the step the best one seen.
        """
        target = self._compute_target_curvature()
        pair = self._measure_pair(direction, target)
        if pair is None:
            return None
        if pair.sy > 0:
            self._roots = self._roots.maximum(pair.y.abs() / math.sqrt(max(pair.sy, target)))
        s, y = pair.s, pair.y
        for other in self._pairs:  # Rounding and the bounds have changed the step.
            coefficient = self._dot(s, other.y) / other.sy
            s, y = s - other.s * coefficient, y - other.y * coefficient
        sy = self._dot(s, y)
        if sy >= _MIN_RELATIVE_CURVATURE**2 * target:
            return _Pair(s, y, sy, pair.decrease)
        if pair.decrease > self._decrease:
            self._direction, self._decrease = pair.s, pair.decrease
        return None

    def _measure_pair(self, direction: Tensor, target: float) -> _Pair | None:
        """Search along `direction` for a step with s'y near `target`. Return the last pair."""
        unit_length = self._compute_unit_length(direction)
        length, too_short, too_long = unit_length * self._length_factor, 0.0, math.inf
        last_pair = None
        for _ in range(_MAX_LENGTH_TRIALS):
            # Beyond this length, rounding alone would give the target curvature.
            if not 0 < length < unit_length / self._scales.eps:
                break
            pair = self._evaluate_pair(direction * length)
            last_pair = pair or last_pair
            ratio = math.inf if pair is None else abs(pair.sy) / target
            if _MIN_RELATIVE_CURVATURE <= ratio <= _MAX_RELATIVE_CURVATURE:
                self._length_factor = min(1.0, length / unit_length / math.sqrt(ratio))
                break
            if pair is None or ratio > 1:
                too_long = length
            elif pair.decrease > 10 * target:  # The loss is linear here.
                break
            else:
                too_short = length
            length /= math.sqrt(min(max(ratio, 1e-6), 1e8))
            if not too_short < length < too_long:
                length = math.sqrt(too_short) * math.sqrt(too_long)
        return last_pair

    def _evaluate_pair(self, step: Tensor) -> _Pair | None:
        """Evaluate the gradient after `step`, and return None if it is not finite."""
        state, constraints = self._state, self._problem.constraints
        trial = state.trial
        trial.x.copy_(self._x + step)
        if constraints:
            constraints.clamp(trial.x)
        state.communicator.sync_vector(trial.x)
        state.flat.write_weights(trial)
        state.evaluate_trial(self._problem, torch.zeros_like(trial.x))
        if trial.loss == math.inf:
            return None
        s = trial.x.to(self._dtype) - self._x
        y = trial.grad.to(self._dtype) - state.point.grad
        return _Pair(s, y, self._dot(s, y), state.point.loss - trial.loss)

    def _advance(self, new_pair: _Pair) -> None:
        """Minimize the model along the new pair, and again along the earlier ones."""
        self._pairs.append(new_pair)
        step, change = torch.zeros_like(self._x), torch.zeros_like(self._x)
        for pair in reversed(self._pairs):
            coefficient = -self._dot(self._residual + change, pair.s) / pair.sy
            step += pair.s * coefficient
            change += pair.y * coefficient
        fraction = self._truncate_at_boundary(step)
        slope, curvature = self._dot(self._residual, step), self._dot(change, step)
        self._decrease -= fraction * (slope + fraction * curvature / 2)
        self._direction += step * fraction
        self._residual += change * fraction

    def _truncate_at_boundary(self, step: Tensor) -> float:
        """Return the feasible fraction of `step`, and fix the weights that limit it."""
        if self._step_limits is None or self._is_free is None:
            return 1.0
        limit = torch.where(step < 0, *self._step_limits)
        room = (limit - self._direction).abs()
        excess = torch.where(step != 0, step.abs() / room, 0)
        max_excess = compute_max_norm(excess, self._state.communicator)
        if max_excess <= 1:
            return 1.0
        is_blocked = excess >= max_excess
        # Overshoot slightly, so that the projection puts these weights exactly on the boundary.
        overshoot = limit * (1 + 4 * self._state.flat.eps)
        self._direction = torch.where(is_blocked, overshoot - step / max_excess, self._direction)
        self._is_free &= ~is_blocked
        self._pairs.clear()
        return 1 / max_excess
