"""Line searches, which choose the step length along a direction. They operate on scalars only."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, NamedTuple

from typing_extensions import override

from lightning_qn.optim.interpolation import Trial, have_opposite_signs, propose_step
from lightning_qn.validation import check_fraction, check_non_negative, check_positive_integer

_MAX_FIXED_STEP_HALVINGS = 100
_MIN_STEP_FRACTION = 1e-6  # of the bracket's width
_FAST_TRIAL_COUNT = 10  # after which a search assumes that it is off by orders of magnitude


class LineFunction(NamedTuple):
    """The objective as a function of the step length along one direction.

    Attributes:
        evaluate: Evaluates a step length. An infinite loss means that the step is too long.
        start: The trial at step 0. Its slope is negative.
        eps: The machine epsilon of the weights.
        is_steepest_descent: Whether the direction is the negative gradient, of arbitrary scale.
    """

    evaluate: Callable[[float], Trial]
    start: Trial
    eps: float = 0.0
    is_steepest_descent: bool = False

    def predict_change(self, trial: Trial) -> float:
        """Return the change in loss that the initial gradient predicts for `trial`."""
        if trial.projected_change is None:
            return trial.step * self.start.slope
        return trial.projected_change


@dataclass(frozen=True)
class LineSearch(ABC):
    """A rule for the step length. Its fields are its constants."""

    name: ClassVar[str]

    @abstractmethod
    def search(self, line: LineFunction, step: float) -> Trial | None:
        """Search along `line`, starting at `step`.

        Returns:
            The accepted trial, which is the last one evaluated, or None if the search failed.
        """

    def get_gradient_scale(self, l1_norm: float, l2_norm: float) -> float:
        """Return the multiple of a gradient with these norms to try while there is no curvature."""
        return min(1.0, 1 / l1_norm)

    def as_dict(self) -> dict[str, Any]:
        """Return the name and the constants, in the mapping form of `line_search_fn`."""
        return {"name": self.name}


@dataclass(frozen=True)
class _ArmijoSearch(LineSearch):
    """A search that requires sufficient decrease: f(t) <= f(0) + c1 t f'(0).

    Where f(t) is within `noise` times |f(0)| of f(0), the difference may be rounding error. The
    trapezoid rule on the two slopes then replaces it, and `delta` replaces `c1`. That is Hager and
    Zhang's approximate Wolfe test. `noise=None` is the weights' epsilon to the power 2/3.
    """

    c1: float = 1e-4
    _: KW_ONLY
    delta: float = 0.1
    noise: float | None = None

    def __post_init__(self) -> None:
        check_fraction("c1", self.c1)
        check_fraction("delta", self.delta)
        check_non_negative("noise", self.noise or 0, below=1)

    @override
    def as_dict(self) -> dict[str, Any]:
        return {**super().as_dict(), "c1": self.c1, "delta": self.delta, "noise": self.noise}

    def _check_sufficient_decrease(self, line: LineFunction, trial: Trial) -> tuple[Trial, bool]:
        """Return `trial` with its loss relative to the start, and whether it decreased enough."""
        start, predicted = line.start, line.predict_change(trial)
        noise = (line.eps ** (2 / 3) if self.noise is None else self.noise) * abs(start.loss)
        change, required_fraction = trial.loss - start.loss, self.c1
        trapezoid_change = predicted * (1 + trial.slope / start.slope) / 2
        if abs(change) <= noise and abs(trapezoid_change) <= noise:
            change, required_fraction = trapezoid_change, self.delta
        return Trial(trial.step, change, trial.slope), change <= required_fraction * predicted < 0


@dataclass(frozen=True)
class StrongWolfe(_ArmijoSearch):
    """A search for a step t with f(t) <= f(0) + c1 t f'(0) and |f'(t)| <= c2 |f'(0)|.

    It brackets and zooms by the rules of Moré and Thuente, "Line search algorithms with guaranteed
    sufficient decrease" (1994). If it ends early, it accepts the lowest trial that meets the first
    condition. A projected path may have its minimum at a kink, so there any positive slope passes.

    Attributes:
        c1: The constant of the sufficient decrease condition.
        c2: The constant of the curvature condition.
        width_tolerance: The search ends when the bracket is narrower than this times its upper end.
        max_trials: The maximum number of evaluations.
        first_c2: Replaces a higher `c2` while there is no curvature estimate. A more accurate first
            minimum gives a better initial scale.
        delta: Replaces `c1` where the change in loss is estimated from the slopes.
        noise: The relative change in loss below which that happens. None is the weights' machine
            epsilon to the power 2/3.

    Example:
        >>> line = LineFunction(lambda t: Trial(t, (t - 3) ** 2, 2 * (t - 3)), Trial(0, 9, -6))
        >>> StrongWolfe(c2=0.1).search(line, step=1.0).step
        3.0
    """

    name: ClassVar[str] = "strong_wolfe"
    c2: float = 0.9
    width_tolerance: float = 1e-9
    max_trials: int = 25
    first_c2: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.c1 > check_fraction("c2", self.c2):
            raise ValueError(f"c1 must not exceed c2, got c1={self.c1} and c2={self.c2}.")
        check_fraction("first_c2", self.first_c2)
        check_non_negative("width_tolerance", self.width_tolerance, below=1)
        check_positive_integer("max_trials", self.max_trials)

    @override
    def as_dict(self) -> dict[str, Any]:
        return {
            **super().as_dict(),
            "c2": self.c2,
            "width_tolerance": self.width_tolerance,
            "max_trials": self.max_trials,
            "first_c2": self.first_c2,
        }

    @override
    def get_gradient_scale(self, l1_norm: float, l2_norm: float) -> float:
        # A step much shorter than 1e-6 would be lost to rounding and waste trials.
        return max(super().get_gradient_scale(l1_norm, l2_norm), 1e-6 / l1_norm)

    @override
    def search(self, line: LineFunction, step: float) -> Trial | None:
        start = line.start
        bracket = _Bracket(Trial(0.0, 0.0, start.slope), self.c1 * start.slope)
        c2 = max(self.c1, min(self.c2, self.first_c2)) if line.is_steepest_descent else self.c2
        fallback = trial = start
        for _ in range(int(self.max_trials)):
            previous, trial = trial, line.evaluate(step)
            relative_trial, has_sufficient_decrease = self._check_sufficient_decrease(line, trial)
            if has_sufficient_decrease:
                is_straight = trial.projected_change is None
                if (abs(trial.slope) if is_straight else -trial.slope) <= -c2 * start.slope:
                    return trial
                if trial.loss < fallback.loss:
                    fallback = trial
            is_below_resolution = bracket.far is not None and _are_identical(previous, trial)
            step = bracket.update(relative_trial)
            if is_below_resolution and not bracket.spans_magnitudes:
                break
            if not bracket.contains(step, self.width_tolerance):
                break
        if fallback is start:
            return None
        if fallback is not trial:
            trial = line.evaluate(fallback.step)
        return trial if trial.loss < math.inf else None


class _Bracket:
    """The interval of a strong Wolfe search. Losses are relative to the start.

    Attributes:
        best: The end with the lower loss.
        far: The other end, or None while no minimum is bracketed.
    """

    def __init__(self, start: Trial, required_slope: float) -> None:
        self.best = start
        self.far: Trial | None = None
        self._required_slope = required_slope
        self._previous_widths = (math.inf, math.inf)
        self._trial_count = 0

    def update(self, new: Trial) -> float:
        """Update the ends with a trial, and return the next step length."""
        best, far = self.best, self.far
        self._trial_count += 1
        if new.loss == math.inf:
            self.far = new
            return self._bisect()

        # After an insufficient decrease, interpolate the auxiliary function f(t) - c1 t f'(0).
        is_insufficient = self._required_slope * new.step < new.loss <= best.loss
        slope = self._required_slope if is_insufficient else 0.0
        shifted_best, shifted_new = _subtract_line(best, slope), _subtract_line(new, slope)
        shifted_far = None if far is None else _subtract_line(far, slope)
        # Heuristic: an unchanged slope means that the step is orders of magnitude too short.
        has_same_slope = abs(new.slope - best.slope) <= 1e-3 * abs(best.slope)
        growth = 100 if has_same_slope else 4
        max_step = new.step + growth * (new.step - best.step)
        step = propose_step(shifted_best, shifted_new, shifted_far, max_step)

        if shifted_new.loss > shifted_best.loss:
            self.far = new
        else:
            self.best = new
            if have_opposite_signs(shifted_best.slope, shifted_new.slope):
                self.far = best
        if self.far is None:
            return step
        width = abs(self.far.step - self.best.step)
        # A huge loss at the far end makes the interpolation return the best step again and again.
        is_stuck = has_same_slope and abs(step - self.best.step) < _MIN_STEP_FRACTION * width
        is_late = self._trial_count > _FAST_TRIAL_COUNT
        if is_stuck or (is_late and self.spans_magnitudes):
            return self._bisect()
        if is_late and self.best.step == 0:
            return min(step, self._bisect())
        shrinks_slowly = width >= 0.66 * self._previous_widths[0]
        self._previous_widths = (self._previous_widths[1], width)
        if shrinks_slowly or not self.contains(step, width_tolerance=0):
            return (self.best.step + self.far.step) / 2
        return step

    @property
    def spans_magnitudes(self) -> bool:
        """Whether the far end is orders of magnitude beyond a nonzero best step."""
        return self.far is not None and 0 < 100 * self.best.step < self.far.step

    def _bisect(self) -> float:
        """Return a step inside the interval without interpolating, on a log scale if it is wide."""
        assert self.far is not None
        best, far = self.best.step, self.far.step
        if best == 0:
            return far * 0.1 ** max(1, self._trial_count - _FAST_TRIAL_COUNT)
        if self.spans_magnitudes:
            return math.sqrt(best) * math.sqrt(far)
        return best + (far - best) / 2

    def contains(self, step: float, width_tolerance: float) -> bool:
        """Return whether `step` is inside the interval and the interval is wide enough."""
        if self.far is None:
            return self.best.step < step < math.inf
        low, high = sorted((self.best.step, self.far.step))
        return low < step < high and high - low > width_tolerance * high


@dataclass(frozen=True)
class Backtracking(_ArmijoSearch):
    """A search that shortens the step t until f(t) <= f(0) + c1 t f'(0), the Armijo condition.

    While there is no curvature estimate, it starts from a step of Euclidean length `lr`.

    Attributes:
        c1: The constant of the Armijo condition.
        factor: Multiplies the step after each rejected trial.
        first_factor: Replaces `factor` while there is no curvature estimate.
        max_trials: The maximum number of evaluations.
        delta: As in `StrongWolfe`.
        noise: As in `StrongWolfe`.
    """

    name: ClassVar[str] = "backtracking"
    factor: float = 0.5
    first_factor: float = 0.1
    max_trials: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("factor", self.factor)
        check_fraction("first_factor", self.first_factor)
        check_positive_integer("max_trials", self.max_trials)

    @override
    def as_dict(self) -> dict[str, Any]:
        return {
            **super().as_dict(),
            "factor": self.factor,
            "first_factor": self.first_factor,
            "max_trials": self.max_trials,
        }

    @override
    def get_gradient_scale(self, l1_norm: float, l2_norm: float) -> float:
        return 1 / l2_norm

    @override
    def search(self, line: LineFunction, step: float) -> Trial | None:
        start = line.start
        for _ in range(int(self.max_trials)):
            trial = line.evaluate(step)
            # An increase counts as rounding error only if the slope has also flattened.
            is_plausible = trial.loss <= start.loss or trial.slope >= 0.9 * start.slope
            if is_plausible and self._check_sufficient_decrease(line, trial)[1]:
                return trial
            step *= self.first_factor if line.is_steepest_descent else self.factor
        return None


@dataclass(frozen=True)
class FixedStep(LineSearch):
    """No search: the given step, halved only while the loss is not finite."""

    name: ClassVar[str] = "fixed"

    @override
    def search(self, line: LineFunction, step: float) -> Trial | None:
        for halving_count in range(_MAX_FIXED_STEP_HALVINGS):
            trial = line.evaluate(step / 2**halving_count)
            if trial.loss < math.inf:
                return trial
        return None


_LINE_SEARCHES: dict[str, type[LineSearch]] = {
    StrongWolfe.name: StrongWolfe,
    Backtracking.name: Backtracking,
    FixedStep.name: FixedStep,
}
LineSearchOption = str | LineSearch | Mapping[str, Any] | None


def create_line_search(option: LineSearchOption) -> LineSearch:
    """Return the line search for a value of `line_search_fn`."""
    if isinstance(option, LineSearch):
        return option
    if option is None:
        return FixedStep()
    constants = dict(option) if isinstance(option, Mapping) else {"name": option}
    name = constants.pop("name", None)
    if not isinstance(name, str) or name not in _LINE_SEARCHES:
        raise ValueError(
            f"Unknown line_search_fn {option!r}. Choose 'strong_wolfe', 'backtracking' or None "
            "(null in a config). For constants, pass StrongWolfe(...), Backtracking(...) or a "
            "mapping such as {name: strong_wolfe, c2: 0.5}."
        )
    valid = [field.name for field in fields(_LINE_SEARCHES[name])]
    if unknown := sorted(constants.keys() - set(valid)):
        raise ValueError(f"The {name} line search has no constant {unknown[0]!r}. It has {valid}.")
    return _LINE_SEARCHES[name](**constants)


def _subtract_line(trial: Trial, slope: float) -> Trial:
    return Trial(trial.step, trial.loss - slope * trial.step, trial.slope - slope)


def _are_identical(first: Trial, second: Trial) -> bool:
    """Return whether two steps on a straight path gave the same finite loss and the same slope."""
    is_straight = first.projected_change is None and second.projected_change is None
    return is_straight and first.loss == second.loss < math.inf and first.slope == second.slope
