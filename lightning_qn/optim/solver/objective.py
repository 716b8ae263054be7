"""Evaluation of the objective: the closure on every rank, one all-reduce, then the penalties."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.solver.constraints import Constraints
from lightning_qn.optim.solver.domain_errors import is_linear_algebra_error, may_be_domain_error
from lightning_qn.optim.solver.gradient_mask import GradientMask
from lightning_qn.optim.solver.proximal import ProximalTerm
from lightning_qn.optim.vectors.parameters import FlatParameters, Point
from lightning_qn.optim.vectors.storage import get_padded_length

Closure = Callable[[], Any]

# The reduce buffer holds the gradient, a table, and the votes of `GradientMask`. The table has
# these columns and one row per rank. Each rank fills only its own row, so the sum delivers the
# values without rounding. The loss is sent in two parts, to keep more than float32 precision.
_COLUMN_COUNT = 4
_LOSS, _LOSS_REMAINDER, _WEIGHT, _ERROR_CODE = range(_COLUMN_COUNT)
# A linear algebra error only makes the loss infinite, so it has no code.
_NO_ERROR, _POSSIBLE_DOMAIN_ERROR, _FATAL_ERROR = range(3)

# The scalars that one device-to-host read fetches. Each group's squared norm follows them.
_SCALAR_COUNT = 8
(
    _CLOSURE_LOSS,
    _MIN_GRAD,
    _MAX_GRAD,
    _SLOPE,
    _L1_TERM,
    _PROJECTED_CHANGE,
    _IS_PROJECTED,
    _PROXIMAL_SQUARE,
) = range(_SCALAR_COUNT)


class Problem(NamedTuple):
    """The definition of the objective that one step minimizes.

    Attributes:
        closure: Computes this rank's loss and its gradient.
        weight: This rank's weight in the mean of the closures' losses.
        weight_decays: The weight decay of each parameter group.
        constraints: The L1 term and the bounds, if there are any.
        proximal: The proximal term of a damped step.
        maximize: Whether the objective has the negative of the closure's loss.
    """

    closure: Closure
    weight: float
    weight_decays: list[float]
    constraints: Constraints | None
    proximal: ProximalTerm | None = None
    maximize: bool = False


class Evaluation(NamedTuple):
    """The results of an evaluation that are not stored in the point.

    Attributes:
        closure_loss: The closure's loss, averaged over the ranks, without penalties.
        slope: The derivative of the objective along the direction.
        projected_change: As in `Trial`.
        error: The exception that made the loss infinite, if this rank raised one.
        has_unchecked_error: Whether any rank raised one that may be a domain error or a bug.
    """

    closure_loss: Any
    slope: float
    projected_change: float | None
    error: Exception | None
    has_unchecked_error: bool


class Objective:
    """Evaluates the weighted mean of the ranks' losses, plus the penalties.

    Attributes:
        projection_scalars: The output of `Constraints.project_step`. The next evaluation fetches
            it in the same device-to-host read as its own scalars.
        gradient_mask: The parameters that have no gradient, and therefore no penalty.
        penalty_offset: The penalty that parameters had when they first received a gradient in
            mid-step. It is subtracted until the step ends, which keeps the objective continuous.
    """

    def __init__(self, flat: FlatParameters, communicator: Communicator) -> None:
        self._flat, self._communicator = flat, communicator
        self._length = get_padded_length(flat, communicator)
        self._scalars = flat.new_zeros(_SCALAR_COUNT + len(flat.group_slices))
        self._scalar_views = self._scalars.unbind()
        self.projection_scalars = self._scalar_views[_PROJECTED_CHANGE : _IS_PROJECTED + 1]
        self._table_entries = slice(
            self._length, self._length + _COLUMN_COUNT * communicator.world_size
        )
        self.gradient_mask = GradientMask(flat, self._length)
        self.penalty_offset = 0.0

    def allocate_point(self) -> Point:
        """Allocate a point that `evaluate` accepts."""
        world_size = self._communicator.world_size
        scalar_count = _COLUMN_COUNT * world_size + self.gradient_mask.vote_count
        return self._flat.allocate_point(self._length, scalar_count if world_size > 1 else 0)

    def evaluate(self, problem: Problem, point: Point, direction: Tensor) -> Evaluation:
        """Store the objective and its gradient in `point`, whose `x` must equal the parameters.

        A non-finite loss or gradient, or a possible domain error, sets `point.loss` to infinity.
        Any other exception in the closure is raised on all ranks.
        """
        is_distributed = self._communicator.world_size > 1
        error: Exception | None = None
        try:
            closure_loss = self._call_closure(problem, point)
        except Exception as raised:
            closure_loss, error = math.inf, raised
        error_code = _NO_ERROR if error is None else self._classify_error(error)
        mask = self.gradient_mask
        votes = mask.get_votes(problem.weight, error is not None) if mask.can_change else None
        if is_distributed:
            votes = self._all_reduce(point, closure_loss, problem.weight, error_code, votes)
        elif error_code == _FATAL_ERROR:
            self._communicator.raise_on_all_ranks("The closure", error)
        self._flat.reduce_replicated_gradients(point)
        if problem.maximize:
            point.grad.neg_()
        if votes is not None and (newly_used := mask.update(votes)) is not None:
            self.penalty_offset += self._compute_penalty(problem, point, newly_used)

        self._add_penalty_gradients(problem, point, mask.vector)
        views = self._scalar_views
        torch.aminmax(point.pseudo, out=(views[_MIN_GRAD], views[_MAX_GRAD]))
        torch.dot(point.pseudo, direction, out=views[_SLOPE])
        if is_distributed:
            fatal_error = error if error_code == _FATAL_ERROR else None
            scalars, loss, error_code = self._fetch_reduced_scalars(point, fatal_error)
            is_tensor = isinstance(closure_loss, Tensor)
            closure_loss = closure_loss.new_tensor(loss) if is_tensor else loss
        else:
            scalars, loss = self._fetch_local_scalars(closure_loss)

        loss = _add_penalty_terms(problem, -loss if problem.maximize else loss, scalars)
        loss -= self.penalty_offset
        min_grad, max_grad = scalars[_MIN_GRAD], scalars[_MAX_GRAD]
        is_finite = math.isfinite(loss) and math.isfinite(min_grad) and math.isfinite(max_grad)
        point.loss = loss if is_finite and not error_code else math.inf
        point.grad_norm = max(max_grad, -min_grad)
        is_projected = problem.constraints and scalars[_IS_PROJECTED]
        projected_change = scalars[_PROJECTED_CHANGE] if is_projected else None
        return Evaluation(closure_loss, scalars[_SLOPE], projected_change, error, bool(error_code))

    def _classify_error(self, error: Exception) -> int:
        if is_linear_algebra_error(error):
            return _NO_ERROR
        # FSDP2 cannot continue after an exception in the middle of its collectives.
        if may_be_domain_error(error) and not self._communicator.has_sharded_parameters:
            return _POSSIBLE_DOMAIN_ERROR
        return _FATAL_ERROR

    def _call_closure(self, problem: Problem, point: Point) -> Any:
        with torch.enable_grad():
            loss = problem.closure()
        if loss is None or (isinstance(loss, Tensor) and loss.numel() != 1):
            received = "None" if loss is None else f"a tensor of shape {tuple(loss.shape)}"
            raise ValueError(f"The closure must return the loss as a scalar, got {received}.")
        has_gradient = self._flat.read_gradient(point)
        if problem.weight and not has_gradient:
            raise ValueError(
                "No parameter has a gradient after the closure ran. It must call loss.backward(), "
                "and the loss must depend on the optimizer's parameters."
            )
        return loss

    def _all_reduce(
        self, point: Point, loss: Any, weight: float, error_code: int, votes: list[float] | None
    ) -> list[float] | None:
        """Average the gradient, exchange the rows of the table, and return the summed `votes`."""
        scalars = point.reduce_buffer[self._length :].zero_()
        table = point.reduce_buffer[self._table_entries].view(-1, _COLUMN_COUNT)
        if votes is not None:
            scalars[-len(votes) :] = scalars.new_tensor(votes)
        row = table[self._communicator.rank]
        if weight:
            exact_loss = torch.as_tensor(loss, dtype=torch.float64, device=row.device).reshape(())
            row[_LOSS] = exact_loss
            row[_LOSS_REMAINDER] = exact_loss - row[_LOSS]
            row[_WEIGHT] = weight
        if error_code:
            row[_ERROR_CODE] = error_code
        if self._communicator.has_sharded_parameters:  # FSDP2 has averaged the gradient.
            self._communicator.all_reduce(scalars)
        else:
            if weight:
                point.grad.mul_(weight)
            else:
                point.grad.zero_()
            self._communicator.all_reduce(point.reduce_buffer)
            point.grad.div_(table[:, _WEIGHT].sum())
        return None if votes is None else scalars[-len(votes) :].tolist()

    def _compute_penalty(self, problem: Problem, point: Point, mask: Tensor) -> float:
        """Return the weight decay and L1 terms of the entries where `mask` is 1."""
        problem = problem._replace(proximal=None)
        self._add_penalty_gradients(problem, replace(point, grad=torch.zeros_like(mask)), mask)
        sums = self._communicator.total(self._scalars.clone())
        return _add_penalty_terms(problem, 0.0, self._communicator.sync_scalars(sums.tolist()))

    def _add_penalty_gradients(self, problem: Problem, point: Point, mask: Tensor | None) -> None:
        """Add the penalties to the gradient, and leave their sums in the scalars.

        Entries where `mask` is 0 count as zero weights, which have no penalty.
        """
        views = self._scalar_views
        penalized = point if mask is None else replace(point, x=point.x * mask)
        if problem.proximal:
            offset = point.x - problem.proximal.center
            point.grad.add_(offset, alpha=problem.proximal.strength)
            torch.dot(offset, offset, out=views[_PROXIMAL_SQUARE])
        for entries, weight_decay, squared_norm in zip(
            self._flat.group_slices, problem.weight_decays, views[_SCALAR_COUNT:], strict=True
        ):
            if weight_decay:
                weights = penalized.x[entries]
                point.grad[entries].add_(weights, alpha=weight_decay)
                torch.dot(weights, weights, out=squared_norm)
        point.pseudo = point.grad
        if problem.constraints:
            problem.constraints.compute_pseudo_gradient(penalized, views[_L1_TERM].zero_())
            point.pseudo = penalized.pseudo

    def _fetch_local_scalars(self, loss: Any) -> tuple[list[float], float]:
        """Return the scalars and the closure's loss, on a single rank."""
        scalars = self._scalars
        if not isinstance(loss, Tensor):
            return scalars.tolist(), float(loss)
        if loss.dtype == torch.float64:
            scalars = scalars.double()
        scalars[_CLOSURE_LOSS] = loss
        values = scalars.tolist()
        return values, values[_CLOSURE_LOSS]

    def _fetch_reduced_scalars(
        self, point: Point, fatal_error: Exception | None
    ) -> tuple[list[float], float, int]:
        """Return the scalars, the weighted mean loss and the highest error code, unless fatal."""
        communicator, scalars = self._communicator, self._scalars
        if communicator.has_sharded_parameters:
            per_rank = communicator.all_gather_tensor(scalars)
            scalars = per_rank.sum(0)
            scalars[_MIN_GRAD] = per_rank[:, _MIN_GRAD].min()
            scalars[_MAX_GRAD] = per_rank[:, _MAX_GRAD].max()
        table = point.reduce_buffer[self._table_entries]
        values = communicator.sync_scalars(torch.cat([scalars, table]).tolist())
        scalar_count = len(self._scalar_views)
        row_starts = range(scalar_count, len(values), _COLUMN_COUNT)
        rows = [values[start : start + _COLUMN_COUNT] for start in row_starts]
        error_code = int(max(row[_ERROR_CODE] for row in rows))
        if error_code == _FATAL_ERROR:
            communicator.raise_on_all_ranks("The closure", fatal_error)
        weights = [row[_WEIGHT] for row in rows]
        if communicator.has_sharded_parameters and len(set(weights)) > 1:
            raise ValueError(
                "FSDP averages the ranks' gradients equally, so their weights must be equal, got "
                f"{weights}. Multiply each rank's loss by its row count over the mean row count."
            )
        if sum(weights) == 0:
            raise ValueError("There is no data to fit: the weight is 0 on every rank.")
        loss_sum = sum((row[_LOSS] + row[_LOSS_REMAINDER]) * row[_WEIGHT] for row in rows)
        return values[:scalar_count], loss_sum / sum(weights), error_code


def _add_penalty_terms(problem: Problem, loss: float, scalars: list[float]) -> float:
    if problem.constraints:
        loss += scalars[_L1_TERM]
    if problem.proximal:
        loss += problem.proximal.strength / 2 * scalars[_PROXIMAL_SQUARE]
    squared_norms = scalars[_SCALAR_COUNT:]
    for weight_decay, squared_norm in zip(problem.weight_decays, squared_norms, strict=True):
        if weight_decay:
            loss += weight_decay / 2 * squared_norm
    return loss
