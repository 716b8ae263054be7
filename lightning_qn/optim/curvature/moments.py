"""The mean and covariance of a linear layer's inputs, from one pass and in bounded memory.

The covariance is approximated as `diag(residual_variance) + factor' factor`. The factor is
Nyström's, from the covariance's product with a fixed random test matrix (Tropp, Yurtsever, Udell
and Cevher 2017). That product is a sum over rows, so it does not depend on batches or ranks.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.torch_settings import get_full_precision_override

_BASE_SKETCH_RANK = 256
_MAX_FACTOR_NUMEL = 2**22
_BLOCK_NUMEL = 2**18


class LinearLayer(NamedTuple):
    """A use of `linear` in the model.

    Attributes:
        weight: The index of its weight among the trainable parameters.
        bias: The index of its bias, if that is trainable.
        sparse: Whether its inputs are `SparseRows`.
    """

    weight: int
    bias: int | None
    sparse: bool


class InputMoments(NamedTuple):
    """The moments of a linear layer's inputs, in float64.

    Attributes:
        weight: The index of the layer's weight among the trainable parameters.
        bias: The index of its bias, if that is trainable.
        mean: Of shape (in_features,).
        residual_variance: The variance that `factor` does not explain, of shape (in_features,).
        factor: Of shape (sketch rank, in_features).
    """

    weight: int
    bias: int | None
    mean: Tensor
    residual_variance: Tensor
    factor: Tensor

    @property
    def variance(self) -> Tensor:
        """The variance of each input, of shape (in_features,)."""
        return self.residual_variance + self.factor.square().sum(0)


def _choose_sketch_rank(out_features: int, in_features: int, sparse: bool) -> int:
    """Return a rank at which the sketch costs about ten evaluations. This is a heuristic."""
    rank = _BASE_SKETCH_RANK if out_features < 32 else 2 * _BASE_SKETCH_RANK
    if in_features <= 2 * rank:  # The exact covariance takes one product, and a sketch takes two.
        return in_features
    return 0 if sparse or in_features * rank > _MAX_FACTOR_NUMEL else rank


class MomentSketch:
    """Running sums over a layer's input rows, taken about an origin near their mean.

    Sums about zero would cancel where the mean is much larger than the standard deviation.

    Args:
        layer: The layer whose inputs are added.
        weight: Its weight, of shape (out_features, in_features).
    """

    def __init__(self, layer: LinearLayer, weight: Tensor) -> None:
        out_features, in_features = weight.shape
        self._layer, self._dtype, self._in_features = layer, weight.dtype, in_features
        self._rank = _choose_sketch_rank(out_features, in_features, layer.sparse)
        # One buffer, for one all-reduce: the count, the sum, the sum of squares, and the sketch.
        self._sums = torch.zeros(
            3 + self._rank, in_features, dtype=torch.float64, device=weight.device
        )
        self._origin: Tensor | None = None  # None is zero.
        self._test_matrix: Tensor | None = None  # None is the identity.
        if self._rank < in_features:
            samples = np.random.default_rng(0).random((in_features, self._rank), np.float32) - 0.5
            self._test_matrix = torch.from_numpy(samples).to(weight.device, weight.dtype)

    @torch.no_grad()
    def add(self, inputs: Any) -> None:
        """Add `inputs`: a tensor of shape (..., in_features), or `SparseRows`."""
        (count, total, squares), products = self._sums[:3], self._sums[3:]
        rows = inputs if self._layer.sparse else inputs.reshape(-1, self._in_features)
        count += len(rows)
        if self._layer.sparse and not self._rank:
            self._sums[1:] += rows.column_sums(total.to(self._dtype))
            return
        device = products.device
        block_size = max(_BLOCK_NUMEL // self._in_features, self._rank, 1)
        with torch.autocast(device.type, enabled=False), get_full_precision_override(device):
            for start in range(0, len(rows), block_size):
                block = rows[start : start + block_size].to_dense().to(device, self._dtype)
                if self._origin is None:
                    self._origin = block.mean(0)
                block = block - self._origin
                total += block.sum(0)
                squares += block.square().sum(0)
                products += self._apply_test_matrix(block).T @ block

    def _apply_test_matrix(self, rows: Tensor) -> Tensor:
        return rows if self._test_matrix is None else rows @ self._test_matrix.to(rows.dtype)

    def compute_moments(self, communicator: Communicator) -> InputMoments | None:
        """Return the moments over all ranks, or None if they overflow. This is a collective."""
        mean, central_moments = self._reduce_central_moments(communicator)
        eps = torch.finfo(self._dtype).eps
        variance, sketch = central_moments[2].clamp(min=0), central_moments[3:]
        noise = math.sqrt(eps) * variance + (64 * eps * mean).square()
        noise += torch.finfo(torch.float32).tiny
        if self._test_matrix is None:
            core = sketch + noise.diag()
        else:
            core = self._apply_test_matrix(sketch + self._test_matrix.T * noise)
            core.diagonal().add_(eps * core.trace())  # The rounding error of the largest columns.
        root, error_code = torch.linalg.cholesky_ex(core)
        factor = torch.linalg.solve_triangular(root, sketch, upper=False)
        has_failed = bool(error_code or not central_moments.isfinite().all())
        if any(communicator.all_gather_scalar(has_failed)):
            return None
        residual_variance = (variance - factor.square().sum(0)).clamp_(min=0) + noise
        layer = self._layer
        return InputMoments(layer.weight, layer.bias, mean, residual_variance, factor.contiguous())

    def _reduce_central_moments(self, communicator: Communicator) -> tuple[Tensor, Tensor]:
        """Return the mean over all ranks, and the sums about it divided by the row count."""
        sums = self._sums.clone()
        (count, total, squares), products = sums[:3], sums[3:]
        origin = torch.zeros_like(total) if self._origin is None else self._origin.double()
        count_and_total = torch.stack([count, total + count * origin])
        communicator.all_reduce(count_and_total)
        global_count, global_total = count_and_total
        mean = global_total / global_count
        shift = origin - mean
        shifted_total = total + count * shift
        squares += shift * (total + shifted_total)
        if self._rank:
            products.addr_(self._apply_test_matrix(shifted_total), shift)
            products.addr_(self._apply_test_matrix(shift), total)
        communicator.all_reduce(sums)
        return mean, sums.div_(global_count)
