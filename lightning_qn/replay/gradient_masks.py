"""The gradient entries that hooks set to zero, so that those weights stay as they are."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.distributed.dtensor import get_local_tensor

GradientMasks = Mapping[Tensor, Tensor]
"""For each parameter with masked entries, a bool tensor in the shape of its local values."""


class MaskDetector:
    """Finds the entries that a hook sets to zero in every call.

    Args:
        params: The optimizer's parameters.

    Attributes:
        has_other_changes: Whether the hook has also changed an entry to a value other than zero.
    """

    def __init__(self, params: list[Tensor]) -> None:
        self._params = params
        self._masks: dict[Tensor, Tensor] = {}
        self.has_other_changes = False

    @contextmanager
    def observe(self) -> Iterator[None]:
        """Observe one call of the hook, which runs inside the context.

        Entries that are zero already hold a negligible marker meanwhile, so that a mask shows.
        """
        originals = {}
        for param in self._params:
            if (gradient := _get_dense_gradient(param)) is not None:
                gradient.masked_fill_(gradient == 0, _get_marker(gradient))
                originals[param] = gradient.clone()
        yield
        for param, original in originals.items():
            gradient = _get_dense_gradient(param)
            if gradient is None:
                gradient = torch.zeros_like(original)
            mask = gradient == 0
            if not (mask | (gradient == original) | original.isnan()).all():
                self.has_other_changes = True
            gradient.masked_fill_(gradient == _get_marker(gradient), 0)
            self._masks[param] = self._masks.get(param, mask) & mask

    def compute_masks(self, communicator: Communicator, *, is_sharded: bool) -> GradientMasks:
        """Return the entries that were masked in every call on every rank. A collective."""
        masks = {}
        for param in self._params:
            mask = self._masks.get(param)
            if communicator.world_size > 1 and not is_sharded and param.requires_grad:
                # A rank votes 1 for a masked entry, and vetoes any other that it has observed.
                votes = torch.zeros_like(param, dtype=torch.int32)
                if mask is not None:
                    votes += torch.where(mask, 1, -communicator.world_size)
                communicator.all_reduce(votes)
                mask = votes > 0
            if mask is not None and mask.any():
                masks[param] = mask
        return masks


def merge_masks(first: GradientMasks, second: GradientMasks) -> GradientMasks:
    """Return the entries that either argument masks."""
    merged = dict(first)
    for param, mask in second.items():
        merged[param] = merged.get(param, mask) | mask
    return merged


def compute_mask_checksum(
    masks: GradientMasks,
    params: list[Tensor],
    communicator: Communicator,
    *,
    is_sharded: bool,
    covers_dataset: bool,
) -> int:
    """Return a number that identifies the masked entries on all ranks, or 0 for none. A collective.

    The mask of a tensor hook shows only as zeros in `.grad`. Those count if the window covers the
    dataset, since in a smaller window they vary with the rows.
    """
    hooked_params = {param for param in params if covers_dataset and param._backward_hooks}
    checksum = 0
    for index, param in enumerate(params):
        candidates = [masks.get(param)]
        if param in hooked_params and (gradient := _get_dense_gradient(param)) is not None:
            candidates.append(gradient == 0)
        for mask in candidates:
            if mask is not None and mask.any():
                checksum = zlib.crc32(mask.cpu().numpy().tobytes(), checksum + index + 1)
    if is_sharded or hooked_params:
        return sum(communicator.all_gather_objects(checksum))
    return checksum


@torch.no_grad()
def apply_masks(masks: GradientMasks, optimizer: Optimizer) -> None:
    """Set the masked entries of each `.grad` so that they are zero once the penalties are added."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param in masks and param.grad is not None:
                values = get_local_tensor(param)
                penalty_gradient = (
                    group.get("weight_decay", 0) * values + group.get("l1", 0) * values.sgn()
                )
                param.grad = param.grad.clone()  # a compiled trace's gradients may alias each other
                gradient = get_local_tensor(param.grad)
                gradient.copy_(torch.where(masks[param], -penalty_gradient, gradient))


def average_gradients(params: list[Tensor], weight: float, communicator: Communicator) -> None:
    """Replace each `.grad` by its mean over the ranks, weighted by `weight`. A collective."""
    if communicator.world_size == 1:
        return
    has_gradient = [weight > 0 and param.grad is not None for param in params]
    by_rank = communicator.all_gather_objects((weight, has_gradient))
    total_weight = sum(rank_weight for rank_weight, _ in by_rank)
    for index, param in enumerate(params):
        if any(flags[index] for _, flags in by_rank):
            gradient = torch.zeros_like(param, memory_format=torch.contiguous_format)
            if has_gradient[index] and param.grad is not None:
                gradient.add_(param.grad, alpha=weight / total_weight)
            communicator.all_reduce(gradient)
            param.grad = torch.empty_like(param).copy_(gradient)


def _get_dense_gradient(param: Tensor) -> Tensor | None:
    if param.grad is None or param.grad.is_sparse:
        return None
    return get_local_tensor(param.grad.detach())


def _get_marker(gradient: Tensor) -> float:
    """Return a value too small to matter, which a rescaling of the gradient does not flush to 0."""
    return float(torch.finfo(gradient.dtype).tiny ** 0.5)
