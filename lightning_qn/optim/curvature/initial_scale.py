"""Scales for the weights that are known before the first iteration."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.moments import InputMoments
from lightning_qn.optim.curvature.preconditioner import InputScale
from lightning_qn.optim.curvature.scaled import round_to_power_of_two
from lightning_qn.optim.vectors.parameters import FlatParameters, Point

_MIN_LOG_SPREAD = 0.6  # the standard deviation of log10 |x|
_MAX_SPREAD_RATIO = 0.6
_MAX_VARIANCE_RATIO = 1e8  # of the largest to the median input variance
_MAX_VARIANCE_RANGE = 1e12  # of the largest to the smallest


def infer_scale_from_start(
    point: Point, flat: FlatParameters, communicator: Communicator
) -> Tensor | None:
    """Return |x| if the starting weights evidently carry their units, and otherwise None.

    They do if their magnitudes differ widely and the gradient's differ inversely, as in a curve fit
    with a physical initial guess. For random weights, g * x varies more than g does.
    """
    x, grad = point.x[: flat.local_numel], point.grad[: flat.local_numel]
    log_x, log_grad = x.abs().log10_(), grad.abs().log10_()
    logs = (log_x, log_grad, log_x + log_grad)
    sums = torch.stack([total for log in logs for total in (log.sum(), log.square().sum())])
    means = torch.tensor(communicator.sync_scalars(communicator.total(sums).tolist())) / flat.numel
    x_spread, grad_spread, product_spread = (means[1::2] - means[::2].square()).sqrt().tolist()
    # A zero in x or g makes these NaN.
    if x_spread >= _MIN_LOG_SPREAD and product_spread <= _MAX_SPREAD_RATIO * grad_spread:
        return torch.where(point.x == 0, 1, point.x.abs())
    return None


def infer_scale_from_inputs(
    layers: Sequence[InputMoments], weight_decays: Sequence[float], flat: FlatParameters
) -> InputScale | None:
    """Return the scales of linear layers' weights, if the inputs' variances differ extremely.

    Args:
        layers: The input moments of layers that hold all trainable parameters.
        weight_decays: The weight decay of each trainable parameter.
        flat: The layout of the vectors.
    """
    variances = torch.cat(
        [layer.variance[~_find_constant_inputs(layer, flat.eps)] for layer in layers]
    )
    if not len(variances):
        return None
    if variances.max() <= min(
        _MAX_VARIANCE_RATIO * variances.median(), _MAX_VARIANCE_RANGE * variances.min()
    ):
        return None
    scales = [variances.new_ones(param.shape) for param in flat.params]
    for layer in layers:
        mean_square = layer.mean.square() + (layer.mean == 0)
        curvature = torch.where(_find_constant_inputs(layer, flat.eps), mean_square, layer.variance)
        scales[layer.weight] *= (curvature + weight_decays[layer.weight]).rsqrt()
    scale = round_to_power_of_two(torch.cat([part.flatten() for part in scales]), flat.dtype)
    return InputScale(scale, max(variances.min().item(), *weight_decays))


def damp_constant_inputs(layer: InputMoments, eps: float) -> InputMoments:
    """Give constant inputs a variance, as they duplicate the bias and amplify rounding error."""
    extra_variance = layer.mean.square() * _find_constant_inputs(layer, eps)
    return layer._replace(residual_variance=layer.residual_variance + extra_variance)


def _find_constant_inputs(layer: InputMoments, eps: float) -> Tensor:
    """Return whether each input varies by no more than the noise floor of its moments."""
    return layer.variance <= (128 * eps * layer.mean).square() + 2 * torch.finfo(torch.float32).tiny
