"""Guesses at which dimensions of a batch hold its rows, and the split of a batch along them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_qn.replay.batches import FlatBatch
from lightning_qn.replay.terms.graph import get_size_key
from lightning_qn.replay.terms.sources import IndexedSource

_MIN_ROWS = 5  # fewer are repeated, since `squeeze` breaks a part of one row
_MAX_ROWS = 4096
_MAX_LAYOUTS = 8
_SPLIT_FRACTIONS = (0.25, 0.6, 0.4, 0.75)  # unequal, to tell different row counts apart

Layout = dict[int, int]
"""For each tensor of a loader that holds rows, by position, the dimension of the rows."""

SizeProfiles = Mapping[str, tuple[float, ...]]
"""For each size key, the size in every batch of the window."""


class SplitBatch(NamedTuple):
    """The batches of one `Measurement`: the whole, its two parts, and then `by_source`."""

    batches: list[FlatBatch]
    sources: Sequence[IndexedSource]
    size_keys: dict[str, int]


def get_sizes(batch: FlatBatch, sources: Sequence[IndexedSource]) -> dict[str, float]:
    """Return the size of each dimension of each tensor, by its size key."""
    return {
        get_size_key(source_index, position, dim): size
        for source_index, source in enumerate(sources)
        for position, index in enumerate(source.tensor_indices)
        if not batch.tensors[index].is_nested
        for dim, size in enumerate(batch.tensors[index].shape)
    }


def guess_layouts(
    batch: FlatBatch, sources: Sequence[IndexedSource], profiles: SizeProfiles
) -> list[list[Layout]]:
    """Return candidates for the layouts of all loaders, the most likely first."""
    data = batch.unflatten()
    if hasattr(data, "num_graphs") or hasattr(data, "input_id"):  # its tensors index each other
        return []
    by_source = []
    for source_index, source in enumerate(sources):
        profile_by_axis = {
            (position, dim): profiles.get(get_size_key(source_index, position, dim), ())
            for position, index in enumerate(source.tensor_indices)
            for dim in range(batch.tensors[index].ndim)
        }
        by_source.append(_guess_source_layouts(profile_by_axis, source.batch_size))
    count = min(max(map(len, by_source)), _MAX_LAYOUTS)
    return [
        [layouts[rank if rank < len(layouts) else 0] for layouts in by_source]
        for rank in range(count)
    ]


def _guess_source_layouts(
    profile_by_axis: Mapping[tuple[int, int], tuple[float, ...]], batch_size: int | None
) -> list[Layout]:
    """Group the dimensions that have equal sizes in every batch, and rank the groups."""
    first_dims: dict[tuple[float, ...], Layout] = {}
    last_dims: dict[tuple[float, ...], Layout] = {}
    for (position, dim), profile in profile_by_axis.items():
        first_dims.setdefault(profile, {}).setdefault(position, dim)
        last_dims.setdefault(profile, {})[position] = dim
    if not first_dims:
        return [{}]

    def score_profile(profile: tuple[float, ...]) -> tuple[bool, int, bool, int]:
        full_size = max(profile, default=0)
        has_short_batches = len(profile) / 2 <= profile.count(full_size) < len(profile)
        layout = first_dims[profile]
        return full_size == batch_size, len(layout), has_short_batches, -sum(layout.values())

    best, *others = sorted(first_dims, key=score_profile, reverse=True)
    if max(best, default=0) == batch_size:
        # Rows that are coupled could still add up along another dimension, such as the columns.
        others = [profile for profile in others if max(profile, default=0) == batch_size]
    leading = {p: profile for (p, dim), profile in profile_by_axis.items() if dim == 0}
    candidates = [
        first_dims[best],
        dict.fromkeys(leading, 0),
        {position: 0 for position, profile in leading.items() if len(set(profile)) > 1},
        *(first_dims[profile] for profile in others[:1]),
        last_dims[best],
        *({p: dim for p, dim in first_dims[best].items() if p != s} for s in first_dims[best]),
    ]
    return [c for index, c in enumerate(candidates) if c and c not in candidates[:index]]


def split_batch(
    batch: FlatBatch, sources: Sequence[IndexedSource], layouts: Sequence[Layout]
) -> SplitBatch:
    """Return copies of a sample of the rows of `batch`, and of parts of that sample."""
    whole, first_part, second_part = (list(batch.tensors) for _ in range(3))
    size_keys: dict[str, int] = {}
    fraction_by_size: dict[int, float] = {}
    for source_index, (source, layout) in enumerate(zip(sources, layouts, strict=True)):
        for position, dim in layout.items():
            index = source.tensor_indices[position]
            tensor = batch.tensors[index]
            size = tensor.shape[dim]
            if size == 0:
                continue
            count = min(max(size, _MIN_ROWS), _MAX_ROWS)
            rows = torch.arange(count, device=tensor.device) * size // count
            fraction = _SPLIT_FRACTIONS[len(fraction_by_size) % len(_SPLIT_FRACTIONS)]
            boundary = max(2, int(count * fraction_by_size.setdefault(size, fraction)))
            whole[index] = _select_rows(tensor, dim, rows)
            first_part[index] = _select_rows(tensor, dim, rows[:boundary])
            second_part[index] = _select_rows(tensor, dim, rows[boundary:])
            size_keys[get_size_key(source_index, position, dim)] = source_index
    variants = [whole, first_part, second_part]
    for source in sources if len(sources) > 1 else ():
        indices = range(len(whole))
        variants.append([(first_part if i in source.tensor_indices else whole)[i] for i in indices])
    batches = [batch._replace(tensors=[_copy_tensor(t) for t in v]) for v in variants]
    for variant in batches:
        for tensor, original in zip(variant.tensors, batch.tensors, strict=True):
            tensor.requires_grad_(original.requires_grad)
    return SplitBatch(batches, sources, size_keys)


def mix_batches(first: SplitBatch, second: SplitBatch) -> list[FlatBatch]:
    """Return two batches that each have a part of `first` and a part of `second`.

    Raises:
        RuntimeError: If their sizes differ in a dimension that does not hold rows.
    """
    mixed_batches = []
    for own_index, other_index in ((1, 2), (2, 1)):
        own, other = first.batches[own_index], second.batches[other_index]
        tensors = []
        triples = zip(first.batches[0].tensors, own.tensors, other.tensors, strict=True)
        for whole, part, other_part in triples:
            row_dims = [dim for dim in range(whole.ndim) if whole.shape[dim] != part.shape[dim]]
            mixed = torch.cat([part, other_part], row_dims[0]) if row_dims else part
            mixed = _inherit_attributes(_copy_tensor(mixed), part)
            tensors.append(mixed.requires_grad_(part.requires_grad))
        mixed_batches.append(own._replace(tensors=tensors))
    return mixed_batches


def _copy_tensor(tensor: Tensor) -> Tensor:
    return _inherit_attributes(torch.clone(tensor.detach()), tensor)


def _inherit_attributes(result: Tensor, original: Tensor) -> Tensor:
    """Give `result` the Python attributes of `original`, such as a subclass's column labels."""
    vars(result).update({**vars(original), **vars(result)})
    return result


def _select_rows(tensor: Tensor, dim: int, rows: Tensor) -> Tensor:
    if tensor.layout == torch.strided:
        return _inherit_attributes(torch.index_select(tensor, dim, rows), tensor)
    selected = tensor.to_sparse_coo().index_select(dim, rows).coalesce()
    converted: Tensor = selected.to_sparse(layout=tensor.layout)
    return converted
