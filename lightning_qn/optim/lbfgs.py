"""The L-BFGS optimizer."""

from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.compact_lbfgs import CompactLBFGS
from lightning_qn.optim.curvature.moments import InputMoments
from lightning_qn.optim.line_search import FixedStep, LineSearchOption
from lightning_qn.optim.penalties import Bound
from lightning_qn.optim.quasi_newton import QuasiNewton
from lightning_qn.optim.rules import StopOption
from lightning_qn.optim.solver.driver import Callback
from lightning_qn.optim.vectors.parameters import FlatParameters


class LBFGS(QuasiNewton):
    """Limited-memory BFGS (Liu and Nocedal 1989), a replacement for `torch.optim.LBFGS`.

    It minimizes `loss + weight_decay / 2 * |w|^2 + l1 * |w|_1` within `bounds`. When
    `torch.distributed` is initialized, the loss is the mean over all ranks, and every rank must
    call `step`.

    Args:
        params: Parameters, or groups that may each set `lr`, `weight_decay`, `l1` and `bounds`.
        lr: The initial step length of a line search, or the fixed step length. If the groups
            differ, a line search takes the largest and a fixed step the smallest positive value.
            A group whose `lr` is 0 does not move.
        max_iter: The maximum number of iterations in one `step`.
        max_eval: The number of evaluations after which a `step` starts no new iteration. None is
            no limit.
        tolerance_grad: Converged when no gradient entry exceeds this. None is a scale-free rule,
            and 0 or less turns the test off.
        tolerance_change: Converged when the loss, or every weight, changes by less than this in an
            iteration. None is a scale-free rule, and 0 or less turns the test off.
        history_size: The number of curvature pairs to store. None is 100, or as many as fit in
            2 GiB and in half of the available memory (at least 3).
        line_search_fn: "strong_wolfe", "backtracking", None for fixed steps, or a `StrongWolfe` or
            `Backtracking` with its constants.
        maximize: Whether to maximize the closure's loss. The objective, and `status.loss`, then
            have `-loss` in place of `loss`, and `step` still returns the closure's own loss.
        weight_decay: The coefficient of the L2 penalty.
        l1: The coefficient of the L1 penalty, which sets weights to exactly zero (OWL-QN).
        bounds: `(low, high)`, each a number, a tensor or None. The closure never sees a weight
            outside them, and a start outside them is projected.
        stop: Additional stopping rules: a `StopRules`, or a mapping of its fields.
        callback: Called with the status after each iteration. Returning True ends the step.
        shard_history: Whether to shard the history across ranks. None does so from 32 MiB.
        distributed: False keeps the optimizer to this process, even inside a process group.

    Example:
        >>> import torch
        >>> x = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        >>> optimizer = LBFGS([x])
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        ...     loss.backward()
        ...     return loss
        >>> while not optimizer.status.finished:
        ...     _ = optimizer.step(closure)
        >>> optimizer.status.converged, x.round(decimals=9).tolist()
        (True, [1.0, 1.0])
    """

    method = "LBFGS"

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
        l1: float = 0,
        bounds: tuple[Bound, Bound] | None = None,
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
            "l1": l1,
            "bounds": bounds,
            "stop": stop,
            "maximize": maximize,
        }
        super().__init__(params, defaults, callback, shard_history, distributed)

    @override
    def _curvature(
        self, flat: FlatParameters, communicator: Communicator, size: int, sharded: bool
    ) -> CompactLBFGS:
        return CompactLBFGS(flat, communicator, size, sharded)

    def _get_history(self) -> CompactLBFGS | None:
        """Return the curvature model, unless there is none yet or a subclass has replaced it."""
        iteration = self._get_iteration()
        curvature = None if iteration is None else iteration.curvature.model
        return curvature if isinstance(curvature, CompactLBFGS) else None

    @property
    @override
    def preconditioned(self) -> bool:
        history = self._get_history()
        return history is not None and history.preconditioner is not None

    @property
    @override
    def accepts_preconditioner(self) -> bool:
        has_line_search = not isinstance(self._read_options().line_search, FixedStep)
        if not has_line_search or self._workspace is None or self.preconditioned:
            return False
        # The layers of a preconditioner are indexed by the parameters that require a gradient.
        requires_grad = [param.requires_grad for param in self._params]
        return self._get_history() is not None and self._workspace.trainable_mask == requires_grad

    @override
    def precondition(self, layers: list[InputMoments]) -> None:
        iteration = self._get_iteration()
        if iteration is None or self._workspace is None:
            raise RuntimeError("precondition needs the optimizer's buffers. Call prepare() first.")
        groups = [self.param_groups[index] for index in self._workspace.state.flat.group_indices]
        iteration.precondition(layers, [float(group["weight_decay"]) for group in groups])
