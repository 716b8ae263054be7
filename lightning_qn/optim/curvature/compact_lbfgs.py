"""The L-BFGS curvature model, in the compact form of Byrd, Nocedal and Schnabel (1994).

With the steps as the columns of S, the gradient changes as those of Y, R the upper triangle of S'Y
in order of age, D its diagonal and gamma = s'y / y'y of the newest pair:

    a = R^-1 S'g      b = R^-T (D a + gamma (Y'Y a - Y'g))      H g = gamma g + S b - gamma Y a

This is what the two-loop recursion computes. R^-1 is stored instead of R: dropping the oldest pair
deletes its row and column, and adding a pair appends a column, so the small matrices can stay in
the order of the ring buffer's slots and no triangular solve is needed.

With a preconditioner P in place of gamma, which may change in every iteration:

    r = P (g - Y a)      b = R^-T (D a - Y'r)      H g = r + S b
"""

import math
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.preconditioner import Preconditioner
from lightning_qn.optim.vectors.parameters import FlatParameters, Point
from lightning_qn.optim.vectors.storage import Array, VectorStore


class CompactLBFGS:
    """A `Curvature` with a ring buffer of pairs. Slot i has s in row 2i and y in row 2i + 1.

    Args:
        flat: The layout of the vectors.
        communicator: The ranks that share the model.
        capacity: The maximum number of pairs.
        sharded: Whether each rank holds only some columns of the pairs.
    """

    def __init__(
        self, flat: FlatParameters, communicator: Communicator, capacity: int, sharded: bool
    ) -> None:
        self.store = VectorStore(flat, communicator, 2 * capacity, sharded, scalar_count=4)
        self.nbytes = self.store.data.nbytes
        self.preconditioner: Preconditioner | None = None
        self._flat, self._communicator, self._capacity = flat, communicator, capacity
        limits = torch.finfo(flat.dtype)
        self._eps: float = limits.eps
        self._max_grad_norm: float = limits.max**0.3
        self._grad_scale = 1.0  # multiplies every g and y, to keep their squares in range
        self._uses_preconditioner_only = False  # for the next direction, as there is no pair yet
        self._slot_order: deque[int] = deque()  # the slots that hold a pair, oldest first
        self._slots: list[tuple[Tensor, Tensor]] = []
        self._r_inverse: Array = np.zeros((0, 0))
        self._yy: Array = np.zeros((0, 0))
        self._sy: Array = np.zeros(0)
        self._projection: Array = np.zeros(0)  # each row's inner product with the current gradient
        self._gamma, self._gg = 1.0, 0.0

    @property
    def empty(self) -> bool:
        """Whether there is neither a pair nor an unused preconditioner."""
        return not (self._slot_order or self._uses_preconditioner_only)

    def set_preconditioner(self, preconditioner: Preconditioner) -> None:
        """Discard the pairs, and use `preconditioner` as the initial estimate from now on."""
        self.clear()
        self.preconditioner, self._uses_preconditioner_only = preconditioner, True

    def clear(self) -> None:
        """Discard the pairs. The preconditioner is used again once there is a new pair."""
        self._uses_preconditioner_only = False
        self._slot_order.clear()
        self._slots.clear()
        self._r_inverse, self._yy = np.zeros((0, 0)), np.zeros((0, 0))
        self._sy, self._projection = np.zeros(0), np.zeros(0)
        self._gamma, self._gg = 1.0, 0.0
        self.store.resize(0)

    def rebase(self, point: Point) -> None:
        """Recompute the inner products with the gradient at `point`."""
        self._update_grad_scale(point.grad_norm)
        if not self.empty:
            grad = self._get_scaled_gradient(point)
            torch.dot(grad, grad, out=self.store.scalars[0])
            (self._gg, *_), self._projection = self.store.project(grad)

    def learn(self, old: Point, new: Point, predicted_change: float) -> None:
        """Add the pair of the step from `old` to `new`, unless its curvature is not positive."""
        self._update_grad_scale(max(old.grad_norm, new.grad_norm))
        self._uses_preconditioner_only = False
        store, slot = self.store, self._allocate_slot()
        s, y = self._slots[slot]
        torch.sub(store.get_local_shard(new.x), store.get_local_shard(old.x), out=s)
        torch.sub(store.get_local_shard(new.grad), store.get_local_shard(old.grad), out=y)
        has_constraints = new.has_constraints
        if has_constraints:
            # Zero y where s == 0, so active constraints do not affect the free weights' curvature.
            y.mul_(s.sign().abs_())
        if self._grad_scale != 1:
            y.mul_(self._grad_scale)
        grad = self._get_scaled_gradient(new)
        for left, right, out in zip((grad, s, s, y), (grad, s, y, y), store.scalars, strict=True):
            torch.dot(left, right, out=out)
        old_projection, old_gg = self._projection, self._gg
        (self._gg, ss, sy, yy), self._projection = store.project(grad)

        if not (yy > 0 and math.inf > sy > self._eps * math.sqrt(ss) * math.sqrt(yy)):
            store.data[2 * slot : 2 * slot + 2] = 0
            self._projection[2 * slot : 2 * slot + 2] = 0
            return
        # The products with y are the change in the products with g, unless that cancels too much.
        if has_constraints or yy < math.sqrt(self._eps) * max(self._gg, old_gg):
            _, y_projection = store.project(y)
        else:
            y_projection = self._projection - old_projection
        self._r_inverse[:, slot] = self._r_inverse.dot(y_projection[::2]) / -sy
        self._r_inverse[slot, slot] = 1 / sy
        self._yy[slot] = self._yy[:, slot] = y_projection[1::2]
        self._yy[slot, slot] = yy
        self._sy[slot] = sy
        self._gamma = sy / yy
        self._slot_order.append(slot)
        if self.preconditioner:
            full_s, full_y = store.gather_full(s), store.gather_full(y)
            self.preconditioner.update(full_s, full_y, self._get_free_mask(new))

    def direction(self, point: Point, out: Tensor) -> float:
        """Write -H g to `out` and return -g'H g."""
        gamma, projection = self._gamma, self._projection
        a = self._r_inverse.dot(projection[::2])
        if self.preconditioner:
            return self._compute_preconditioned_direction(self.preconditioner, point, a, out)
        coefficients = np.empty_like(projection)
        right_side = gamma * (projection[1::2] - self._yy.dot(a)) - self._sy * a
        coefficients[::2] = right_side.dot(self._r_inverse)
        coefficients[1::2] = gamma * a
        self.store.combine(coefficients, self._get_scaled_gradient(point), -gamma, out)
        return (float(coefficients.dot(projection)) - gamma * self._gg) / self._grad_scale

    def _compute_preconditioned_direction(
        self, preconditioner: Preconditioner, point: Point, a: Array, out: Tensor
    ) -> float:
        store = self.store
        s_rows, y_rows = store.view_alternate_rows(0), store.view_alternate_rows(1)
        grad = self._get_scaled_gradient(point)
        q = torch.empty_like(grad)
        y_rows.combine_local(-a, grad, 1, q)
        full_r = preconditioner.apply(store.gather_full(q), self._get_free_mask(point))
        r = store.select_local(full_r)
        torch.dot(q, r, out=y_rows.scalars[0])
        (qr, *_), yr = y_rows.project(r)
        if self._uses_preconditioner_only:
            # Heuristic: scale the step so that its predicted decrease is the whole loss.
            store.combine(a, r, -abs(point.loss) * self._grad_scale / (qr or 1), out)
            return -abs(point.loss) if qr > 0 else 0.0
        s_rows.combine((yr - self._sy * a).dot(self._r_inverse), r, -1, out)
        return -(qr + float(self._sy.dot(a * a))) / self._grad_scale

    def _get_free_mask(self, point: Point) -> Tensor | None:
        """Return a (numel,) mask of the weights with no active constraint, or None for all."""
        if not point.has_constraints:
            return None
        return self.store.gather_full(self.store.get_local_shard(point.pseudo)) != 0

    def first_trial(self, slope: float) -> float:
        """Return 1, since gamma already scales the direction."""
        return 1.0

    def _allocate_slot(self) -> int:
        """Return a slot whose row and column of R^-1 are zero, so that it has no effect."""
        slot_count = len(self._slots)
        if len(self._slot_order) < slot_count:  # A rejected pair left its slot free.
            return (set(range(slot_count)) - set(self._slot_order)).pop()
        if slot_count == self._capacity:
            slot = self._slot_order.popleft()
            self._r_inverse[slot] = self._r_inverse[:, slot] = 0
            return slot
        self._grow_slots(slot_count + 1)
        self._r_inverse, self._yy = _pad_end(self._r_inverse, 1), _pad_end(self._yy, 1)
        self._sy, self._projection = _pad_end(self._sy, 1), _pad_end(self._projection, 2)
        return slot_count

    def _grow_slots(self, slot_count: int) -> None:
        rows = self.store.data
        self._slots += [(rows[2 * i], rows[2 * i + 1]) for i in range(len(self._slots), slot_count)]
        self.store.resize(2 * slot_count)

    def _update_grad_scale(self, grad_norm: float) -> None:
        """Rescale the gradient and discard the pairs if its square could overflow or underflow."""
        limit = self._max_grad_norm
        if grad_norm and not 1 / limit < grad_norm * self._grad_scale < limit:
            self.clear()
            self._grad_scale = 2.0 ** -round(math.log2(max(grad_norm, limit**-3)))

    def _get_scaled_gradient(self, point: Point) -> Tensor:
        grad = self.store.get_local_shard(point.pseudo)
        return grad if self._grad_scale == 1 else grad * self._grad_scale

    def state_dict(self) -> dict[str, Any]:
        """Return the pairs and the small matrices. This is a collective if they are sharded."""
        return {
            "rows": self.store.export_rows(),
            "ages": list(self._slot_order),
            "untried": self._uses_preconditioner_only,
            "preconditioner": self.preconditioner.state_dict() if self.preconditioner else None,
            "inverse": torch.tensor(self._r_inverse, device="cpu"),
            "yy": torch.tensor(self._yy, device="cpu"),
            "sy": torch.tensor(self._sy, device="cpu"),
            "projection": torch.tensor(self._projection, device="cpu"),
            "gamma": self._gamma,
            "gg": self._gg,
            "unit": self._grad_scale,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`. The preconditioner's keys are optional."""
        self.clear()
        self.store.import_rows(state["rows"])
        self._grow_slots(len(self.store) // 2)
        self._slot_order.extend(state["ages"])
        if saved := state.get("preconditioner"):
            self.preconditioner = Preconditioner.from_state_dict(
                self._flat, self._communicator, saved
            )
            self._uses_preconditioner_only = state["untried"]
        self._r_inverse, self._yy, self._sy, self._projection = (
            state[key].numpy(force=True).copy() for key in ("inverse", "yy", "sy", "projection")
        )
        self._gamma, self._gg, self._grad_scale = state["gamma"], state["gg"], state["unit"]


def _pad_end(array: Array, count: int) -> Array:
    """Append `count` zeros along each axis, at a tenth of the cost of `np.pad`."""
    padded = np.zeros([size + count for size in array.shape])
    padded[tuple(map(slice, array.shape))] = array
    return padded
