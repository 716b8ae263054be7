"""The initial inverse Hessian of a model that consists of linear layers on fixed inputs.

The Hessian of each output's weights is about `a M + c I`, where M holds the second moments of the
inputs and c is the weight decay. The initial estimate is `gamma (M + damping I)^-1`.

The ideal damping is c / a. But c may be part of the loss, and a decreases as a classifier becomes
confident. So a heuristic moves the damping, with each curvature pair, toward the value at which
`(M + damping I)^-1 y` is most nearly parallel to s.

A softmax is invariant to a shift that is added to all outputs. The curvature along such shifts is c
alone, so they get their own scale for as long as the pairs are consistent with that.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.layer_block import LayerBlock
from lightning_qn.optim.curvature.moments import InputMoments
from lightning_qn.optim.vectors.parameters import FlatParameters

_INITIAL_DAMPING = 0.2  # relative to the mean variance of the inputs
# The damping adapts on a log2 scale, relative to its initial value.
_MAX_LOG_DAMPING = 40.0
_ADAPTATION_RATE = 0.5
_MAX_ADAPTATION_STEP = 2.0
_WARM_UP_PAIR_COUNT = 8  # Each of the first pairs adapts it,
_ADAPTATION_INTERVAL = 4  # and later one in this many.
_SHIFT_TOLERANCE = 1e-2  # relative to a typical direction's part of y'y


class InputScale(NamedTuple):
    """The adjustments for inputs whose variances differ by many orders of magnitude.

    Attributes:
        scale: The scale of each weight, of shape (numel,). The preconditioner receives and returns
            vectors in the variables `x / scale`.
        variance: Replaces the mean variance, which only the largest input would determine.
    """

    scale: Tensor
    variance: float


class Preconditioner:
    """The matrix `gamma (M + damping I)^-1`, on full flat vectors and replicated on every rank.

    Args:
        flat: The layout of the vectors.
        communicator: The ranks, which keep the adapted scalars equal.
        layers: The input moments of layers that hold all trainable parameters.
        has_weight_decay: Whether each trainable parameter has a weight decay.
        input_scale: The adjustments for badly scaled inputs, if they need any.
    """

    def __init__(
        self,
        flat: FlatParameters,
        communicator: Communicator,
        layers: Sequence[InputMoments],
        has_weight_decay: list[bool],
        input_scale: InputScale | None = None,
    ) -> None:
        self._communicator, self._has_weight_decay = communicator, has_weight_decay
        self._eps = flat.eps
        offsets = accumulate((param.numel() for param in flat.params), initial=0)
        param_slices = [slice(start, stop) for start, stop in pairwise(offsets)]
        self._blocks = [
            LayerBlock(layer, param_slices, layer.bias is not None and has_weight_decay[layer.bias])
            for layer in layers
        ]
        mean_variance = torch.cat([block.variance for block in self._blocks]).mean().item()
        variance = mean_variance if input_scale is None else input_scale.variance
        self._initial_damping = _INITIAL_DAMPING * variance or 1.0
        self._input_scale = input_scale
        self._log_damping, self._gamma, self._pair_count = 0.0, 1.0, 0
        # For each block: 1 / c, or 0 while that is unknown, or None if shifts change the loss.
        self._shift_scales: list[float | None] = [
            0.0 if block.out_features > 1 else None for block in self._blocks
        ]
        self._factorization_key: tuple[float, bool] | None = None

    @property
    def _damping(self) -> float:
        return self._initial_damping * 2.0 ** round(self._log_damping)

    def update(self, s: Tensor, y: Tensor, free_mask: Tensor | None) -> None:
        """Adapt gamma, the damping and the shift scales to a curvature pair.

        Args:
            s: The step, of shape (numel,).
            y: The change in gradient, of shape (numel,).
            free_mask: The weights with no active constraint, or None if there are no constraints.
        """
        s, y = (vector.to(torch.float64, copy=True) for vector in (s, y))
        if self._input_scale is not None:
            s, y = s.mul_(self._input_scale.scale), y.div_(self._input_scale.scale)
        for index, block in enumerate(self._blocks):
            scale = self._shift_scales[index]
            if scale is None or free_mask is not None:
                self._shift_scales[index] = None
                continue
            self._shift_scales[index] = self._estimate_shift_scale(block, s, y, scale)
            if self._shift_scales[index] is not None:
                block.subtract_output_mean(s)
                block.subtract_output_mean(y)
        p, old_damping = self._solve(y, free_mask), self._damping
        self._pair_count += 1
        if self._pair_count <= _WARM_UP_PAIR_COUNT or self._pair_count % _ADAPTATION_INTERVAL == 0:
            self._adapt_damping(s, p)
        if self._damping != old_damping:
            p = self._solve(y, free_mask)
        sy, py = torch.stack([s.dot(y), p.dot(y)]).tolist()
        gamma = sy / py if min(sy, py) > 0 else self._gamma
        (self._gamma,) = self._communicator.sync_scalars([gamma])

    def _adapt_damping(self, s: Tensor, p: Tensor) -> None:
        """Increase the damping if `p` lies in directions of lower variance than `s` does."""
        forms = [block.compute_quadratic_forms(v) for block in self._blocks for v in (s, p)]
        totals = torch.cat(forms).view(-1, 4).sum(0).tolist()
        sms, ss, pmp, pp = self._communicator.sync_scalars(totals)
        if min(sms, ss, pmp, pp) > 0 and 0 < (ratio := pp / pmp * sms / ss) < math.inf:
            change = _clamp_magnitude(_ADAPTATION_RATE * math.log2(ratio), _MAX_ADAPTATION_STEP)
            self._log_damping = _clamp_magnitude(self._log_damping + change, _MAX_LOG_DAMPING)

    def _estimate_shift_scale(
        self, block: LayerBlock, s: Tensor, y: Tensor, old_scale: float
    ) -> float | None:
        """Return the inverse curvature along shifts, or None if the pair shows no invariance."""
        s_weight, y_weight = (block.view_by_output(vector)[0] for vector in (s, y))
        shifts = torch.stack([s_weight.mean(0), y_weight.mean(0)])
        sums = torch.cat([(shifts @ shifts.T).flatten(), y_weight.square().mean(0).sum()[None]])
        ss, sy, _, yy, mean_square = self._communicator.sync_scalars(sums.tolist())
        unexplained = yy - (sy / ss * sy if min(ss, sy) > 0 else 0)
        if unexplained > _SHIFT_TOLERANCE * mean_square / block.out_features:
            return None
        return ss / sy if yy > max(100 * unexplained, self._eps * mean_square) else old_scale

    def apply(self, vector: Tensor, free_mask: Tensor | None) -> Tensor:
        """Return the product with a (numel,) `vector`, restricted to the weights in `free_mask`."""
        right_side = vector.to(torch.float64, copy=True)
        if self._input_scale is not None:
            right_side.div_(self._input_scale.scale)
        default_scale = self._gamma / self._damping
        shifts = [
            (block, block.subtract_output_mean(right_side), scale or default_scale)
            for block, scale in zip(self._blocks, self._shift_scales, strict=True)
            if scale is not None and free_mask is None
        ]
        product = self._solve(right_side, free_mask).mul_(self._gamma)
        for block, means, scale in shifts:
            torch._foreach_add_(block.view_by_output(product), means, alpha=scale)
        if self._input_scale is not None:
            product.div_(self._input_scale.scale)
        return product.to(vector.dtype)

    def _solve(self, vector: Tensor, free_mask: Tensor | None) -> Tensor:
        key = (self._damping, free_mask is not None)
        if self._factorization_key != key:
            self._factorization_key = None  # An interrupt may leave only some blocks factorized.
            for block in self._blocks:
                block.factorize(*key)
            self._factorization_key = key
        solution = torch.empty_like(vector)
        for block in self._blocks:
            block.solve(vector, free_mask, solution)
        return solution

    def state_dict(self) -> dict[str, Any]:
        """Return the moments and the adapted scalars."""
        state: dict[str, Any] = {
            "layers": [_export_moments(block.moments) for block in self._blocks],
            "decayed": self._has_weight_decay,
            "learned": [self._log_damping, self._gamma, self._pair_count, *self._shift_scales],
        }
        if self._input_scale is not None:
            scale, variance = self._input_scale
            state["input_scale"] = {"scale": scale.to("cpu", copy=True), "variance": variance}
        return state

    @classmethod
    def from_state_dict(
        cls, flat: FlatParameters, communicator: Communicator, state: dict[str, Any]
    ) -> "Preconditioner":
        """Create a preconditioner from the result of `state_dict`."""
        layers = [_import_moments(saved, flat.device) for saved in state["layers"]]
        input_scale = None
        if saved_scale := state.get("input_scale"):
            input_scale = InputScale(saved_scale["scale"].to(flat.device), saved_scale["variance"])
        result = cls(flat, communicator, layers, state["decayed"], input_scale)
        result._log_damping, result._gamma, result._pair_count = state["learned"][:3]
        result._shift_scales = list(state["learned"][3:])
        return result


def _export_moments(moments: InputMoments) -> list[Any]:
    tensors = (moments.mean, moments.residual_variance, moments.factor)
    return [moments.weight, moments.bias, *(tensor.to("cpu", copy=True) for tensor in tensors)]


def _import_moments(saved: list[Any], device: torch.device) -> InputMoments:
    weight, bias, mean, residual_variance, factor = saved
    return InputMoments(
        weight=weight,
        bias=bias,
        mean=mean.to(device),
        residual_variance=residual_variance.to(device),
        factor=factor.to(device),
    )


def _clamp_magnitude(value: float, limit: float) -> float:
    return max(-limit, min(value, limit))
