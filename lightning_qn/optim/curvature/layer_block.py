"""One linear layer's block of the preconditioner: solves with `M + damping I`."""

import math

import torch
from torch import Tensor

from lightning_qn.optim.curvature.moments import InputMoments


class LayerBlock:
    """The matrix `M + damping I` of one layer, where M holds the second moments of its inputs.

    The bias is treated as the weight of a constant input. All vectors are full flat vectors of
    shape (numel,) in float64, of which the block reads and writes only its layer's entries.

    Args:
        moments: The moments of the layer's inputs.
        param_slices: The entries of each trainable parameter in a flat vector.
        damps_bias: Whether the damping also applies to the bias.

    Attributes:
        variance: The variance of each input, of shape (in_features,).
    """

    def __init__(self, moments: InputMoments, param_slices: list[slice], damps_bias: bool) -> None:
        self.moments, self._damps_bias = moments, damps_bias
        self.variance = moments.variance
        self._weight_slice = param_slices[moments.weight]
        self._bias_slice = None if moments.bias is None else param_slices[moments.bias]
        weight_numel = self._weight_slice.stop - self._weight_slice.start
        self.out_features = weight_numel // len(moments.mean)
        # `factorize` replaces these. The inverse is diag(_inverse_diagonal) less a low-rank term.
        self._covariance = moments.residual_variance, moments.factor
        self._inverse_pivot = 0.0
        self._inverse_diagonal = torch.ones_like(moments.mean)
        self._low_rank_factor = moments.factor[:0]

    def view_by_output(self, vector: Tensor) -> list[Tensor]:
        """Return views of the weight and of any bias, each with one row per output."""
        slices = (entries for entries in (self._weight_slice, self._bias_slice) if entries)
        return [vector[entries].view(self.out_features, -1) for entries in slices]

    def subtract_output_mean(self, vector: Tensor) -> list[Tensor]:
        """Subtract the mean over the outputs from `vector` in place, and return that mean."""
        views = self.view_by_output(vector)
        means = [view.mean(0) for view in views]
        torch._foreach_sub_(views, means)
        return means

    def _view_weight(self, vector: Tensor) -> Tensor:
        return vector[self._weight_slice].view(-1, len(self.moments.mean))

    def factorize(self, damping: float, has_constraints: bool) -> None:
        """Eliminate the bias, and prepare the Woodbury identity for the weight.

        With constraints only the variances are used. A step that accounts for correlations would
        no longer be valid once the projection has stopped one of the correlated weights.
        """
        moments = self.moments
        diagonal, factor = moments.residual_variance, moments.factor
        if has_constraints:
            diagonal, factor = self.variance, factor[:0]
        self._covariance = diagonal, factor
        if self._bias_slice is not None:
            self._inverse_pivot = 1 / (1 + damping) if self._damps_bias else 1.0
        if self._inverse_pivot < 1:
            factor = torch.cat([factor, math.sqrt(1 - self._inverse_pivot) * moments.mean[None]])
        self._inverse_diagonal = (diagonal + damping).reciprocal_()
        if not has_constraints and len(factor):
            scaled = factor * self._inverse_diagonal
            capacitance = scaled @ factor.T
            capacitance.diagonal().add_(1)
            root = torch.linalg.cholesky_ex(capacitance).L
            factor = torch.linalg.solve_triangular(root, scaled, upper=False)
        self._low_rank_factor = factor

    def solve(self, vector: Tensor, free_mask: Tensor | None, out: Tensor) -> None:
        """Write `(M + damping I)^-1 vector` to `out`, restricted to the weights in `free_mask`."""
        mean, factor, pivot = self.moments.mean, self._low_rank_factor, self._inverse_pivot
        bias = self._bias_slice
        right_side, solution = self._view_weight(vector), self._view_weight(out)
        if bias is not None:
            right_side = torch.addr(right_side, vector[bias], mean, alpha=-pivot)
        diagonal = self._inverse_diagonal
        if free_mask is not None:
            diagonal = diagonal * self._view_weight(free_mask)
        torch.mul(right_side, diagonal, out=solution)
        if len(factor) and free_mask is None:
            solution.addmm_(right_side @ factor.T, factor, alpha=-1)
        elif len(factor):  # The factor has one row, and each output has its own capacitance.
            scaled = diagonal * factor
            solution.addcmul_(solution @ factor.T / (1 + scaled @ factor.T), scaled, value=-1)
        if bias is not None:
            torch.addmv(vector[bias], solution, mean, beta=pivot, alpha=-pivot, out=out[bias])

    def compute_quadratic_forms(self, vector: Tensor) -> Tensor:
        """Return v'M v and the squared norm of the damped entries of v, with shape (2,)."""
        diagonal, factor = self._covariance
        weight = self._view_weight(vector)
        output_means, squares = weight @ self.moments.mean, weight.square()
        damped_square = squares.sum()
        if self._bias_slice is not None:
            bias = vector[self._bias_slice]
            output_means += bias
            if self._damps_bias:
                damped_square = damped_square + bias.dot(bias)
        output_variance = (squares @ diagonal).sum() + (weight @ factor.T).square().sum()
        return torch.stack([output_variance + output_means.dot(output_means), damped_square])
