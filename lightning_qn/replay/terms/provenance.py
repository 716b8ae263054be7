"""Tracking of what each tensor of a training step derives from."""

import weakref
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import Tensor, nn

from lightning_qn.replay.terms.graph import Node


class Provenance(NamedTuple):
    """What a tensor derives from.

    Attributes:
        sources: The indices of the loaders.
        count_keys: The keys of the reductions without a gradient, as in `mask / mask.sum()`.
        uses_parameters: Whether it varies continuously with the trainable parameters.
        detachments: The identifiers of the operations that cut it off from their gradient.
        is_selection: Whether its rows may be selected by their values.
    """

    sources: frozenset[int] = frozenset()
    count_keys: frozenset[str] = frozenset()
    uses_parameters: bool = False
    detachments: frozenset[object] = frozenset()
    is_selection: bool = False


CONSTANT = Provenance()
_PARAMETER = Provenance(uses_parameters=True)


def merge_provenances(provenances: Iterable[Provenance]) -> Provenance:
    """Return the provenance of a tensor that derives from all of `provenances`."""
    merged = CONSTANT
    for other in provenances:
        if merged is CONSTANT:
            merged = other
        elif other is not CONSTANT and other != merged:
            merged = Provenance(
                sources=merged.sources | other.sources,
                count_keys=merged.count_keys | other.count_keys,
                uses_parameters=merged.uses_parameters or other.uses_parameters,
                detachments=merged.detachments | other.detachments,
                is_selection=merged.is_selection or other.is_selection,
            )
    return merged


class _Entry(NamedTuple):
    tensor: weakref.ref[Tensor]
    provenance: Provenance
    node: Node | None
    base: weakref.ref[Tensor] | None  # the tensor whose memory it may share


class ProvenanceTable:
    """The provenance of the tensors in one pass over a window. It keeps none of them alive.

    Args:
        frozen_ids: The ids of the parameters that get no gradient, and so will not change.
    """

    def __init__(self, frozen_ids: Collection[int] = ()) -> None:
        self._frozen_ids = frozen_ids
        self._entries: dict[int, _Entry] = {}
        self._untracked = _PARAMETER

    def start_batch(self, tensors_by_source: list[list[Tensor]]) -> None:
        """Register a batch. Of earlier batches, keep only the weights that they have adapted."""
        self._entries = {
            key: _Entry(entry.tensor, Provenance(detachments=detachments), None, None)
            for key, entry in self._entries.items()
            if (detachments := entry.provenance.detachments) and entry.tensor() is not None
        }
        for source, tensors in enumerate(tensors_by_source):
            for tensor in tensors:
                self.store(tensor, Provenance(sources=frozenset([source])))
        all_sources = frozenset(range(len(tensors_by_source)))
        self._untracked = Provenance(sources=all_sources, uses_parameters=True)

    def look_up(self, tensor: Tensor) -> tuple[Provenance, Node | None]:
        """Return the provenance of `tensor`, and its node if it has one."""
        entry = self._find_entry(tensor)
        if entry is not None:
            # The output of an autograd.Function gets its gradient after it has been recorded.
            is_current = entry.node is None or entry.node.has_gradient == tensor.requires_grad
            return entry.provenance, entry.node if is_current else None
        if not tensor.requires_grad or id(tensor) in self._frozen_ids:
            return CONSTANT, None
        if isinstance(tensor, nn.Parameter):
            return _PARAMETER, None
        # TorchScript and extensions compute tensors that no mode sees.
        return (CONSTANT if tensor.is_leaf else self._untracked), None

    def store(
        self,
        tensor: Tensor,
        provenance: Provenance,
        node: Node | None = None,
        base: Tensor | None = None,
    ) -> None:
        """Set the provenance and the node of `tensor`, which may be a view of `base`."""
        reference = None if base is None or base is tensor else weakref.ref(base)
        self._entries[id(tensor)] = _Entry(weakref.ref(tensor), provenance, node, reference)

    def store_in_place(self, tensor: Tensor, provenance: Provenance, node: Node | None) -> None:
        """Record a write to `tensor`, which also changes the tensors that it is a view of."""
        base = self._get_base(tensor)
        self.store(tensor, provenance, node, base)
        visited_ids = {id(tensor)}
        while base is not None and id(base) not in visited_ids:
            visited_ids.add(id(base))
            next_base = self._get_base(base)
            self.store(
                base, merge_provenances([self.look_up(base)[0], provenance]), None, next_base
            )
            base = next_base

    def _get_base(self, tensor: Tensor) -> Tensor | None:
        entry = self._find_entry(tensor)
        return None if entry is None or entry.base is None else entry.base()

    def _find_entry(self, tensor: Tensor) -> _Entry | None:
        entry = self._entries.get(id(tensor))
        return entry if entry is not None and entry.tensor() is tensor else None
