"""Everything that an optimizer allocates for one set of trainable parameters."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.distributed.dtensor import is_sharded
from lightning_qn.distributed.wrappers import defer_ddp_collectives
from lightning_qn.optim.options import Options
from lightning_qn.optim.solver.constraints import Constraints
from lightning_qn.optim.solver.driver import Driver
from lightning_qn.optim.solver.iteration import Iteration
from lightning_qn.optim.solver.state import SolverState
from lightning_qn.optim.status import Status
from lightning_qn.optim.vectors.parameters import FlatParameters, ParamGroups
from lightning_qn.optim.vectors.sharded_parameters import ShardedParameters


class HistoryPlan(NamedTuple):
    """The size of a method's history, in pairs of vectors, and whether the ranks shard it."""

    size: int
    is_sharded: bool


class MemoryFootprint(NamedTuple):
    """The size of a run.

    Attributes:
        parameter_count: The number of real trainable values.
        history_size: The number of pairs of vectors in the history.
        history_bytes: The size of this rank's part of the history, once it is full.
        is_sharded: Whether the ranks shard the history.
    """

    parameter_count: int
    history_size: int
    history_bytes: int
    is_sharded: bool


class SolverWorkspace:
    """The buffers and the driver of a run. Creating it is a collective that syncs the weights.

    Args:
        groups: The optimizer's parameter groups.
        trainable_mask: Whether each of their parameters is trained.
        options: Their validated options.
        status: The status from which the run continues.
        saved_run: A result of `state_dict` from which to restore the history, if it is for the same
            parameters. Its size then replaces the default one, which depends on the free memory.
        distributed: False ignores an initialized process group.
        plan_history: Chooses the size and sharding of the history.
        create_iteration: Builds the method's iteration.

    Raises:
        ValueError: If the ranks differ in their parameters, options or loaded state.
    """

    def __init__(
        self,
        groups: ParamGroups,
        trainable_mask: list[bool],
        options: Options,
        status: Status,
        *,
        saved_run: dict[str, Any] | None,
        distributed: bool,
        plan_history: Callable[[FlatParameters, Communicator, Options], HistoryPlan],
        create_iteration: Callable[[SolverState, HistoryPlan], Iteration],
    ) -> None:
        self.trainable_mask = trainable_mask
        self._params = [param for group in groups for param in group["params"]]
        groups = _select_trainable(groups, trainable_mask)
        self._layout = _describe_layout(groups, options)
        trainable = [param for group in groups for param in group["params"]]
        has_shards = any(map(is_sharded, trainable))
        device = trainable[0].device if trainable else torch.device("cpu")
        self._communicator = communicator = Communicator(device, distributed, has_shards)
        flat = ShardedParameters(groups, communicator) if has_shards else FlatParameters(groups)
        description = [trainable_mask, flat.numel, str(flat.dtype)]
        if saved_run is not None and options.history_size is None:
            *saved_description, saved_size = saved_run["contents"]
            if saved_description == description:
                options = options._replace(history_size=saved_size)
        plan = plan_history(flat, communicator, options)

        # A saved history is loaded only into a workspace with the same signature.
        self._signature = [*description, plan.size]
        settings = {
            "the parameters' requires_grad": trainable_mask,
            "the number of trainable values": flat.numel,
            "the parameters' dtype": flat.dtype,
            **options._asdict(),
            "history_size": plan.size,
            "shard_history": plan.is_sharded,
            "the loaded state's evaluation count": status.evaluations,
        }
        _check_same_on_all_ranks(communicator, settings)
        self.broadcast_weights()
        _raise_malloc_threshold()
        self.state = SolverState(flat, communicator, status)
        self.driver = Driver(self.state, create_iteration(self.state, plan))
        history_bytes = self.driver.iteration.nbytes
        self.footprint = MemoryFootprint(flat.numel, plan.size, history_bytes, plan.is_sharded)
        if saved_run is not None:
            self._load_run(saved_run)

    def matches_layout(
        self, groups: ParamGroups, trainable_mask: list[bool], options: Options
    ) -> bool:
        """Return whether the trainable parameters and `history_size` are still the same."""
        if trainable_mask != self.trainable_mask:
            return False
        return self._layout == _describe_layout(_select_trainable(groups, trainable_mask), options)

    def get_used_parameters(self) -> list[Tensor]:
        """Return the trainable parameters, except those that had no gradient in the last step."""
        unused_indices = self.state.objective.gradient_mask.unused_indices or ()
        params = self.state.flat.params
        return [param for index, param in enumerate(params) if index not in unused_indices]

    def defer_ddp_collectives(self) -> AbstractContextManager[None]:
        """Return the context for a step, in which DDP modules leave the averaging to the solver."""
        if self._communicator.world_size == 1:
            return nullcontext()
        return defer_ddp_collectives(self._params)

    def broadcast_weights(self) -> None:
        """Copy rank 0's values of all parameters that are not sharded to the other ranks."""
        for param in self._params:
            if not is_sharded(param):
                self._communicator.broadcast(param)

    def create_constraints(self, options: Options) -> Constraints | None:
        """Return the L1 coefficients and bounds as flat vectors, or None if there are none."""
        if all(group.is_smooth for group in options.penalties):
            return None
        return Constraints(self.state.flat, options.penalties, len(self.state.point.x))

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the run. This is a collective if the history is sharded."""
        unused_indices = self.state.objective.gradient_mask.unused_indices
        return {
            "contents": self._signature,
            "unused_indices": None if unused_indices is None else sorted(unused_indices),
            "status": self.state.status.as_dict(),
            "solver": self.driver.state_dict(),
        }

    def _load_run(self, run: dict[str, Any]) -> None:
        """Restore the history in `run`, unless it is for other parameters or another size."""
        if run["contents"] == self._signature:
            self.driver.load_state_dict(run["solver"])
            if run.get("unused_indices") is not None:
                self.state.objective.gradient_mask.set_unused(frozenset(run["unused_indices"]))


def _select_trainable(groups: ParamGroups, trainable_mask: list[bool]) -> ParamGroups:
    flags = iter(trainable_mask)
    return [{"params": [param for param in group["params"] if next(flags)]} for group in groups]


def _describe_layout(groups: ParamGroups, options: Options) -> object:
    layouts = [[(p.shape, p.dtype, p.device, id(p)) for p in group["params"]] for group in groups]
    return layouts, options.history_size


def _check_same_on_all_ranks(communicator: Communicator, settings: dict[str, Any]) -> None:
    if communicator.is_same_on_all_ranks(settings):
        return
    descriptions = {name: repr(value) for name, value in settings.items()}
    first, *others = communicator.all_gather_objects(descriptions)
    for rank, other in enumerate(others, start=1):
        for name in first:
            if other[name] != first[name]:
                raise ValueError(
                    f"The ranks disagree about {name}: rank 0 has {first[name]}, rank {rank} has "
                    f"{other[name]}. Give every rank the same parameters, options and loaded "
                    "state, or pass distributed=False to fit each rank separately."
                )


def _raise_malloc_threshold() -> None:
    """Allocate and free a block just below 32 MiB, so that glibc reuses smaller ones.

    Otherwise it maps and unmaps each evaluation's temporaries, which can take a third of its time.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")
