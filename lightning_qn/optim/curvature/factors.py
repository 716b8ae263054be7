"""Two representations of a factor J of the inverse Hessian estimate: dense, or on a subspace."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.broyden_update import FactorUpdate
from lightning_qn.optim.vectors.parameters import FlatParameters, Point
from lightning_qn.optim.vectors.storage import Array, VectorStore

_RETAINED_FRACTION = 0.5  # of a full basis, when it is compressed


class DenseFactor:
    """J as a (numel, numel) matrix. Row i of the store is column i of J."""

    def __init__(self, flat: FlatParameters, communicator: Communicator, sharded: bool) -> None:
        self.store = VectorStore(flat, communicator, flat.numel, sharded, scalar_count=0)
        self.store.resize(flat.numel)

    def reset(self, scale: float) -> None:
        """Set J to `scale` times the identity."""
        self.store.data.zero_().scatter_(0, self.store.get_global_indices().view(1, -1), scale)

    def copy_from(self, source: "SubspaceFactor") -> None:
        """Set J to the matrix that `source` represents."""
        self.reset(source.scale)
        core = source.core.clone()
        core.diagonal().sub_(source.scale)
        local_basis = source.store.data[: len(source.store)]
        full_basis = source.store.gather_full(local_basis)
        self.store.data.addmm_(full_basis.T @ core.to(local_basis), local_basis)

    def project_gradient(self, point: Point, tolerance: float = 0.0) -> Array:
        """Return J'g, of shape (numel,). `tolerance` is unused."""
        return self.store.project(self.store.get_local_shard(point.grad))[1]

    def multiply(self, vector: Array, out: Tensor) -> None:
        """Write J times `vector` to the flat vector `out`."""
        self.store.combine(vector, self.store.get_local_shard(out), 0, out)

    def apply_update(self, update: FactorUpdate) -> None:
        """Replace J by J N."""
        update.multiply_in_place(self.store.data)

    def state_dict(self) -> dict[str, Any]:
        """Return J'. This is a collective if it is sharded."""
        return {"rows": self.store.export_rows()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.store.import_rows(state["rows"])


class SubspaceFactor:
    """J = scale (I - Z'Z) + Z' L Z, where the rows of Z are an orthonormal basis.

    Every gradient extends the basis, so that steps and gradient changes lie in its span and an
    update changes only the small matrix L. A vector in J's coordinates has one entry per row of Z.
    """

    def __init__(
        self, flat: FlatParameters, communicator: Communicator, capacity: int, sharded: bool
    ) -> None:
        self.store = VectorStore(flat, communicator, capacity, sharded, scalar_count=1)
        self.scale = 1.0
        self._communicator = communicator
        self._core_buffer = torch.empty(capacity, capacity, dtype=torch.float64, device="cpu")

    @property
    def core(self) -> Tensor:
        """L', of shape (basis size, basis size), in float64 on the CPU."""
        return self._core_buffer[: len(self.store), : len(self.store)]

    @property
    def is_full(self) -> bool:
        """Whether the basis has no room for another vector."""
        return len(self.store) == len(self._core_buffer)

    def reset(self, scale: float) -> None:
        """Set J to `scale` times the identity."""
        self.scale = scale
        self.store.resize(0)

    def project_gradient(self, point: Point, tolerance: float = 0.0) -> Array:
        """Extend the basis to span the gradient, and return J'g, of shape (basis size,).

        Args:
            point: The point that has the gradient.
            tolerance: The relative norm below which a component outside the basis is ignored.
        """
        store, size = self.store, len(self.store)
        grad_scale = point.grad_norm or 1.0  # Unscaled squares could overflow.
        residual = torch.div(store.get_local_shard(point.grad), grad_scale, out=store.data[size])
        _, coordinates = store.project(residual)
        store.combine_local(-coordinates, residual, 1, residual)
        # Gram-Schmidt is repeated, since most of a gradient is in the span and cancels.
        torch.dot(residual, residual, out=store.scalars[0])
        (first_pass_square,), correction = store.project(residual)
        coordinates += correction
        residual_square, spanned_square = self._communicator.sync_scalars(
            [first_pass_square - correction.dot(correction), coordinates.dot(coordinates)]
        )
        underflow_limit = torch.finfo(residual.dtype).tiny ** 0.75
        threshold = max(first_pass_square / 2, tolerance**2 * spanned_square, underflow_limit)
        if residual_square > threshold:
            norm = math.sqrt(residual_square)
            store.combine_local(-correction / norm, residual, 1 / norm, residual)
            store.resize(size + 1)
            self._core_buffer[size, :size] = self._core_buffer[:size, size] = 0
            self._core_buffer[size, size] = self.scale
            coordinates = np.append(coordinates, norm)
        return self.core.mv(torch.from_numpy(coordinates * grad_scale)).numpy()

    def multiply(self, vector: Array, out: Tensor) -> None:
        """Write J times `vector` to the flat vector `out`."""
        coefficients = self.core.T.mv(torch.from_numpy(vector)).numpy()
        self.store.combine(coefficients, self.store.get_local_shard(out), 0, out)

    def apply_update(self, update: FactorUpdate) -> None:
        """Replace J by J N."""
        self.scale *= update.scale
        update.multiply_in_place(self.core)

    def compress(self) -> None:
        """Drop the eigenvectors of H whose eigenvalues are nearest to that outside the basis."""
        _, singular_values, vectors = torch.linalg.svd(self.core)
        for tensor in (singular_values, vectors):  # Another rank's LAPACK may choose other signs.
            self._communicator.broadcast(tensor)
        log_values = singular_values.clamp_min(1e-30 * singular_values[0]).log()
        order = (log_values - math.log(self.scale)).abs().argsort(descending=True, stable=True)
        retained_count = min(int(_RETAINED_FRACTION * len(order)), len(order) - 2)
        retained, dropped = order[:retained_count], order[retained_count:]
        self.scale = log_values[dropped].mean().exp().item()
        self.store.transform(vectors[retained])
        self.core.copy_(log_values[retained].exp().diag())

    def state_dict(self) -> dict[str, Any]:
        """Return Z, L' and the scale. This is a collective if Z is sharded."""
        return {"rows": self.store.export_rows(), "core": self.core.clone(), "scale": self.scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.store.import_rows(state["rows"])
        self.core.copy_(state["core"])
        self.scale = state["scale"]
