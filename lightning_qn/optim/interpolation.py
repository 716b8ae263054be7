"""The next step of a line search: the safeguarded interpolation of Moré and Thuente (1994)."""

import math
from typing import NamedTuple


class Trial(NamedTuple):
    """The objective and its derivative along the search path, at one step length.

    Attributes:
        step: The step length.
        loss: The objective. It is infinite outside the objective's domain.
        slope: The derivative with respect to the step length.
        projected_change: If constraints changed the step, its inner product with the initial
            gradient. None if the path is straight.
    """

    step: float
    loss: float
    slope: float
    projected_change: float | None = None


def propose_step(best: Trial, new: Trial, far: Trial | None, max_step: float) -> float:
    """Return the next step length to evaluate.

    Args:
        best: The trial with the lowest loss before `new`.
        new: The latest trial.
        far: The other end of an interval that brackets a minimum, if one is known.
        max_step: The limit on extrapolation while there is no such interval.
    """
    cubic = _minimize_cubic(best, new)

    def get_distance(step: float) -> float:
        return abs(step - new.step)

    if new.loss > best.loss:
        quadratic = _minimize_quadratic(best, new)
        if cubic is None:
            return quadratic
        return cubic if get_distance(cubic) > get_distance(quadratic) else (cubic + quadratic) / 2

    if have_opposite_signs(best.slope, new.slope):
        secant = _find_secant_root(best, new)
        return secant if cubic is None else max(cubic, secant, key=get_distance)

    endpoint = max_step if far is None else far.step
    if abs(new.slope) < abs(best.slope):
        secant = _find_secant_root(best, new)
        if cubic is None or have_opposite_signs(cubic - new.step, new.step - best.step):
            cubic = endpoint
        if far is None:
            return min(max_step, max(cubic, secant, key=get_distance))
        return min(cubic, secant, new.step + 0.66 * (endpoint - new.step), key=get_distance)

    if far is None:
        return max_step
    cubic = _minimize_cubic(new, far)
    return (new.step + far.step) / 2 if cubic is None else cubic


def have_opposite_signs(a: float, b: float) -> bool:
    """Return whether `a * b < 0`, without a product that could underflow."""
    return a < 0 < b or b < 0 < a


def _minimize_cubic(a: Trial, b: Trial) -> float | None:
    """Return the local minimizer of the cubic that fits both losses and slopes, if it has one."""
    width = b.step - a.step
    theta = a.slope + b.slope - 3 * (b.loss - a.loss) / width
    scale = max(abs(theta), abs(a.slope), abs(b.slope))
    if not 0 < scale < math.inf:
        return None
    discriminant = (theta / scale) ** 2 - (a.slope / scale) * (b.slope / scale)
    if not discriminant > 0:
        return None
    root = math.copysign(scale * math.sqrt(discriminant), width)
    denominator = b.slope - a.slope + 2 * root
    return a.step + width * (root + theta - a.slope) / denominator if denominator else None


def _minimize_quadratic(a: Trial, b: Trial) -> float:
    """Return the minimizer of the parabola that fits both losses and the slope at `a`."""
    width = b.step - a.step
    excess_slope = (b.loss - a.loss) / width - a.slope
    return a.step - width * a.slope / excess_slope / 2 if excess_slope else a.step + width / 2


def _find_secant_root(a: Trial, b: Trial) -> float:
    """Return the step at which the linear interpolant of the slopes is zero."""
    return b.step + (a.step - b.step) * (b.slope / (b.slope - a.slope))
