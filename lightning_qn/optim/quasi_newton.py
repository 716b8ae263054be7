"""The base class of the line-search methods that estimate the inverse Hessian."""

from abc import abstractmethod
from typing import Any

from typing_extensions import override

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.base import ClosureOptimizer
from lightning_qn.optim.curvature.protocol import Curvature
from lightning_qn.optim.options import Options
from lightning_qn.optim.solver.driver import Callback
from lightning_qn.optim.solver.line_search_iteration import LineSearchIteration
from lightning_qn.optim.solver.state import SolverState
from lightning_qn.optim.solver.workspace import HistoryPlan
from lightning_qn.optim.vectors.memory import get_available_bytes_per_rank
from lightning_qn.optim.vectors.parameters import FlatParameters
from lightning_qn.validation import check_choice

DEFAULT_HISTORY_SIZE = 100
MIN_DEFAULT_HISTORY_SIZE = 3
HISTORY_BUDGET_BYTES = 2 * 2**30  # over all ranks, so that the iterates ignore the world size
MIN_SHARDED_HISTORY_BYTES = 32 * 2**20  # measured by benchmarks/sharding.py
# Beside the history, the solver holds points, a direction and temporaries.
_SOLVER_VECTOR_COUNT = 20
_DEFAULT_MEMORY_FRACTION = 0.5  # The model needs the rest.


class QuasiNewton(ClosureOptimizer):
    """A line-search optimizer. A subclass supplies the curvature model.

    Args:
        params: Parameters or parameter groups.
        defaults: The default options of the groups.
        callback: Called with the status after each iteration. Returning True ends the step.
        shard_history: Whether to shard the history across ranks. None decides by its size.
        distributed: False keeps the optimizer to this process, even inside a process group.
    """

    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        callback: Callback | None,
        shard_history: bool | None,
        distributed: bool,
    ) -> None:
        self.shard_history = check_choice("shard_history", shard_history, (None, True, False))
        super().__init__(params, defaults, callback, distributed)

    @abstractmethod
    def _curvature(
        self, flat: FlatParameters, communicator: Communicator, size: int, sharded: bool, /
    ) -> Curvature:
        """Return a new curvature model that holds at most `2 * size` vectors."""

    def _get_iteration(self) -> LineSearchIteration | None:
        """Return the iteration of the run, or None before the buffers are allocated."""
        iteration = None if self._workspace is None else self._workspace.driver.iteration
        return iteration if isinstance(iteration, LineSearchIteration) else None

    def _choose_history_size(self, flat: FlatParameters) -> int:
        """Return the size for `history_size=None`, if enough memory is available."""
        size_within_budget = HISTORY_BUDGET_BYTES // (2 * flat.numel * flat.dtype.itemsize)
        return min(DEFAULT_HISTORY_SIZE, max(MIN_DEFAULT_HISTORY_SIZE, size_within_budget))

    @override
    def _plan_history(
        self, flat: FlatParameters, communicator: Communicator, options: Options
    ) -> HistoryPlan:
        available_bytes = get_available_bytes_per_rank(flat.device, communicator)
        size = options.history_size or self._choose_history_size(flat)
        is_sharded = self._should_shard(flat, communicator, size)
        itemsize = flat.dtype.itemsize
        # Unlike the local lengths under FSDP2, these are equal on all ranks.
        vector_bytes = flat.numel * itemsize
        shard_bytes = -(-flat.numel // communicator.world_size) * itemsize
        row_bytes = shard_bytes if is_sharded else vector_bytes
        if options.history_size is None:
            solver_bytes = shard_bytes if communicator.has_sharded_parameters else vector_bytes
            free_bytes = available_bytes - _SOLVER_VECTOR_COUNT * solver_bytes
            size_within_memory = _DEFAULT_MEMORY_FRACTION * free_bytes / (2 * row_bytes)
            size = int(min(size, max(MIN_DEFAULT_HISTORY_SIZE, size_within_memory)))
        needed_bytes = self._count_history_vectors(flat, size) * row_bytes
        if needed_bytes > available_bytes:
            raise ValueError(
                f"history_size={size} needs {needed_bytes:,} bytes "
                f"({needed_bytes / 2**30:.3g} GiB) on {flat.device.type}, but only "
                f"{available_bytes:,.0f} are available. Set a lower history_size, or free memory."
            )
        return HistoryPlan(size, is_sharded)

    def _count_history_vectors(self, flat: FlatParameters, size: int) -> int:
        return 2 * size

    def _should_shard(self, flat: FlatParameters, communicator: Communicator, size: int) -> bool:
        should_shard = self.shard_history
        if should_shard is None:
            should_shard = 2 * size * flat.numel * flat.dtype.itemsize >= MIN_SHARDED_HISTORY_BYTES
        # Heterogeneous ranks would round a replicated direction differently, and diverge.
        must_shard = communicator.has_sharded_parameters or not communicator.is_homogeneous
        return communicator.world_size > 1 and (should_shard or must_shard)

    @override
    def _create_iteration(self, state: SolverState, plan: HistoryPlan) -> LineSearchIteration:
        curvature = self._curvature(state.flat, state.communicator, plan.size, plan.is_sharded)
        return LineSearchIteration(state, curvature)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "shard_history": self.shard_history}
