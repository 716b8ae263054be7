"""Loss weights that are detached functions of the terms, kept until the optimizer has finished.

Such weights feed back on themselves. With `w_k = 1 / t_k`, a term that is ahead after a few
iterations gains weight, and so gets further ahead. Updates between unfinished steps thus drive the
easiest term to 0 and ignore the others: a PINN ends at a trivial solution of its equation. Updates
between finished minimizations, as in iteratively reweighted least squares, have the same fixed
points, and do not react to which term happens to fall first.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.replay.terms.call_sites import Slot
from lightning_qn.replay.terms.graph import LossGraph, Node
from lightning_qn.replay.terms.planning import BatchPlan, WindowPlan
from lightning_qn.replay.terms.samples import Sample


class HeldRatios(NamedTuple):
    """The weights of one window.

    Attributes:
        values: Each weight as a number or a nested list, by its slot.
        checksum: Covers the slots and the constants in the weights' expressions, so that a schedule
            or a moving average still takes effect in every window.
    """

    values: Mapping[Slot, Any] = {}
    checksum: int = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the weights as values that load with `weights_only=True`."""
        values = [[slot.call, slot.position, value] for slot, value in self.values.items()]
        return {"values": values, "checksum": self.checksum}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any] | None) -> "HeldRatios":
        """Return the weights that `state_dict` described, or for None no weights."""
        if state is None:
            return cls()
        values = {Slot(call, position): value for call, position, value in state["values"]}
        return cls(values, state["checksum"])


def hold_ratios(
    samples: Sequence[Sample], plan: WindowPlan, previous: HeldRatios, communicator: Communicator
) -> tuple[WindowPlan, HeldRatios]:
    """Put `previous` in `plan` if it fits, and return the plan and its weights. A collective."""
    current = _gather_ratios(samples, plan, communicator)
    if not (previous.values and previous.checksum == current.checksum):
        return plan, current
    return plan._replace(batches=[_replace_ratios(b, previous) for b in plan.batches]), previous


def _gather_ratios(
    samples: Sequence[Sample], plan: WindowPlan, communicator: Communicator
) -> HeldRatios:
    """Return the weights in `plan`, or none if they differ between batches."""
    local_values: list[tuple[Slot, Any]] = []
    local_constants: set[str] = set()
    for sample, (weight, substitutions) in zip(samples, plan.batches, strict=True):
        if sample.graph is None or not weight:
            continue
        for slot, leaves in _iter_ratio_leaves(sample.graph):
            value = torch.as_tensor(substitutions.by_slot[slot].value)
            local_values.append((slot, value.tolist()))
            constants = [n.value.tolist() for n in leaves if not (n.has_gradient or n.sources)]
            local_constants.add(repr((slot, value.shape, constants)))
    values: dict[Slot, Any] = {}
    all_constants: set[str] = set()
    for rank_values, rank_constants in communicator.all_gather_objects(
        (local_values, local_constants)
    ):
        if any(values.setdefault(slot, value) != value for slot, value in rank_values):
            return HeldRatios()
        all_constants |= rank_constants
    return HeldRatios(values, zlib.crc32(repr(sorted(all_constants)).encode()))


def _iter_ratio_leaves(graph: LossGraph) -> Iterator[tuple[Slot, list[Node]]]:
    """Yield the slot of each weight that is a function of the terms, with its leaves."""
    for node in graph.nodes if graph.adaptive_operands else ():
        for slot, operand in node.edges:
            if slot in graph.adaptive_operands:
                ancestors = graph.find_ancestors([operand], is_final=lambda _: False)
                leaves = [ancestor for ancestor in ancestors if ancestor.call is None]
                has_term = any(leaf.has_gradient and leaf.sources for leaf in leaves)
                if has_term and not any(leaf.is_adaptive for leaf in leaves):
                    yield slot, leaves


def _replace_ratios(batch: BatchPlan, ratios: HeldRatios) -> BatchPlan:
    values = [
        value.new_tensor(ratios.values[slot])
        if slot in ratios.values and isinstance(value, Tensor)
        else value
        for slot, (value, _) in batch.substitutions.by_slot.items()
    ]
    return batch._replace(substitutions=batch.substitutions.with_values(values))
