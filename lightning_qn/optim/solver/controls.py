"""The per-step settings that a training loop passes beside the closure."""

from collections.abc import Callable
from typing import NamedTuple

from lightning_qn.optim.status import Status


class StepControls(NamedTuple):
    """Settings for one `step`. They must be the same on every rank.

    Attributes:
        evaluate_final_point: Whether to evaluate after the last fixed step too, so that `status`
            describes the final weights. A line search always does.
        closure_eps: The machine epsilon of the closure's arithmetic, if larger than the weights'.
        on_iteration: Called between iterations, with the accepted weights in the parameters.
        start_status: The status before an unfinished step. The step then continues that one.
        damped: Whether the closure sees only a sample of the data, so that the step takes a few
            iterations with a proximal term.
        on_first_evaluation: Called once the step's first evaluation has succeeded on all ranks.
        reset_history: Whether to discard the curvature history at the start of the step.
    """

    evaluate_final_point: bool = False
    closure_eps: float = 0.0
    on_iteration: Callable[[], object] | None = None
    start_status: Status | None = None
    damped: bool = False
    on_first_evaluation: Callable[[], object] | None = None
    reset_history: bool = False
