"""The self-scaled Broyden optimizer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.broyden import Broyden
from lightning_qn.optim.curvature.broyden_update import UPDATE_RULES
from lightning_qn.optim.line_search import LineSearch, LineSearchOption, StrongWolfe
from lightning_qn.optim.options import Options
from lightning_qn.optim.quasi_newton import QuasiNewton
from lightning_qn.optim.rules import StopOption
from lightning_qn.optim.solver.driver import Callback
from lightning_qn.optim.vectors.parameters import FlatParameters
from lightning_qn.validation import check_choice

EXTENDED_BUDGET_BYTES = 128 * 2**20  # within which the default history may exceed L-BFGS's
MAX_DEFAULT_HISTORY_SIZE = 500  # unless the estimate is exact
# Self-scaling corrects a poor initial scale, and a short first step skips fewer local minima.
_STRONG_WOLFE = StrongWolfe(first_c2=StrongWolfe.c2)


class SSBroyden(QuasiNewton):
    """The self-scaled Broyden method, for smooth losses that must be minimized to high accuracy.

    It minimizes `loss + weight_decay / 2 * |w|^2`. Each iteration rescales the whole inverse
    Hessian estimate and updates it by a member of the Broyden family (Al-Baali 1998; Urbán,
    Stefanou and Pons 2025, arXiv 2405.04230). The estimate is exact for up to `2 * history_size`
    weights. For more, it is stored on a basis of that many vectors, which a heuristic compresses
    whenever it is full.

    The arguments are those of `LBFGS`, without `l1` and `bounds`, and with these differences.

    Args:
        history_size: Half the number of vectors to store. None gives the exact estimate if that
            fits in 128 MiB. Otherwise it is the size that fits there, at most 500 and at least the
            default of `LBFGS`.
        update: "ssbroyden", "ssbfgs" for self-scaled BFGS, or "bfgs".

    Example:
        >>> import torch
        >>> x = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        >>> optimizer = SSBroyden([x], max_iter=100)
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        ...     loss.backward()
        ...     return loss
        >>> optimizer.step(closure).item(), x.round(decimals=9).tolist()
        (1.0, [1.0, 1.0])
    """

    method = "SSBroyden"

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float | None = None,
        tolerance_change: float | None = None,
        history_size: int | None = None,
        line_search_fn: LineSearchOption = "strong_wolfe",
        *,
        maximize: bool = False,
        weight_decay: float = 0,
        update: str = "ssbroyden",
        stop: StopOption = None,
        callback: Callback | None = None,
        shard_history: bool | None = None,
        distributed: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
            "weight_decay": weight_decay,
            "update": update,
            "stop": stop,
            "maximize": maximize,
        }
        super().__init__(params, defaults, callback, shard_history, distributed)

    @override
    def _read_options(self) -> Options:
        options = super()._read_options()
        if not all(group.is_smooth for group in options.penalties):
            raise ValueError("SSBroyden takes neither l1 nor bounds. Use LBFGS for them.")
        check_choice("update", self.param_groups[0]["update"], list(UPDATE_RULES))
        return options

    @override
    def _create_line_search(self, option: Any) -> LineSearch:
        if option == StrongWolfe.name:
            return _STRONG_WOLFE
        if isinstance(option, Mapping) and option.get("name") == StrongWolfe.name:
            option = {"first_c2": _STRONG_WOLFE.first_c2, **option}
        return super()._create_line_search(option)

    @override
    def _choose_history_size(self, flat: FlatParameters) -> int:
        vector_count = EXTENDED_BUDGET_BYTES // (flat.numel * flat.dtype.itemsize)
        if vector_count >= flat.numel:
            return -(-flat.numel // 2)
        extended_size = min(vector_count // 2, MAX_DEFAULT_HISTORY_SIZE)
        return max(super()._choose_history_size(flat), extended_size)

    @override
    def _count_history_vectors(self, flat: FlatParameters, size: int) -> int:
        return min(2 * size, flat.numel)

    @override
    def _curvature(
        self, flat: FlatParameters, communicator: Communicator, size: int, sharded: bool
    ) -> Broyden:
        capacity = self._count_history_vectors(flat, size)
        exact = capacity == flat.numel
        return Broyden(flat, communicator, capacity, exact, sharded, self._apply_update_rule)

    def _apply_update_rule(self, a: float, b: float, numel: int) -> tuple[float, float]:
        return UPDATE_RULES[self.param_groups[0]["update"]](a, b, numel)
