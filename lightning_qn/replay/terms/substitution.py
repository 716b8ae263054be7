"""The mode that replaces and scales operands while a batch is replayed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_qn.replay.terms import operations
from lightning_qn.replay.terms.call_sites import FINAL_CALLS, CallSiteMode, Slot, find_site_prefixes
from lightning_qn.torch_settings import FORCE_EAGER


class Substitution(NamedTuple):
    """The change of one operand.

    Attributes:
        value: The operand's new value, which is a tensor, or the factor by which it is scaled.
        is_factor: Whether `value` is a factor. A factor of 0 also removes a NaN.
    """

    value: Tensor | float
    is_factor: bool = False

    def apply(self, operand: Any) -> Any:
        """Return the changed operand."""
        value = self.value
        if not isinstance(operand, Tensor):
            return value
        if not self.is_factor:
            assert isinstance(value, Tensor)
            if value.shape != operand.shape:
                return operand
            return value.to(operand.device, operand.dtype, copy=True)
        if isinstance(value, Tensor):
            return torch.where(value != 0, operand * value.to(operand.dtype), 0)
        if value == 0:  # keeps the backward pass, and so FSDP2's collectives
            return torch.where(torch.zeros_like(operand, dtype=torch.bool), operand, 0)
        return operand if value == 1 else operand * value


class _CallIndex(NamedTuple):
    """What the mode looks up for each call. All replays of a batch share it."""

    by_call: dict[str, dict[int, Substitution]]
    function_names: frozenset[str]
    site_prefixes: frozenset[str]
    has_final_call: bool


class Substitutions:
    """The changes of one batch's operands.

    Args:
        by_slot: The change of each operand.
        uses_gradients: Whether the training step reads or writes `.grad`, as to weight its terms.
    """

    def __init__(
        self, by_slot: Mapping[Slot, Substitution], *, uses_gradients: bool = False
    ) -> None:
        self.by_slot = by_slot
        self.uses_gradients = uses_gradients
        by_call: dict[str, dict[int, Substitution]] = {}
        for slot, substitution in by_slot.items():
            by_call.setdefault(slot.call, {})[slot.position] = substitution
        self._index = _CallIndex(
            by_call=by_call,
            function_names=frozenset(slot.function_name for slot in by_slot),
            site_prefixes=find_site_prefixes(by_call),
            has_final_call=any(call in by_call for call in FINAL_CALLS),
        )

    def __bool__(self) -> bool:
        return bool(self.by_slot)

    def run(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        """Return `compute_loss()` with these changes, outside `torch.compile`."""
        if not self:
            return compute_loss()
        with FORCE_EAGER:
            return _SubstitutionMode(self._index).run(compute_loss)

    def compute_signature(self) -> Hashable:
        """Return a key that is equal for substitutions that differ only in their values."""
        return tuple((slot, change.is_factor) for slot, change in self.by_slot.items())

    def create_tensors(self, device: torch.device) -> list[Tensor]:
        """Return the values as tensors, so that a compiled trace can take them as inputs."""
        number_dtype = torch.float32 if device.type == "mps" else torch.float64
        return [
            value.to(device, copy=True)
            if isinstance(value, Tensor)
            else torch.tensor(value, dtype=number_dtype, device=device)
            for value, _ in self.by_slot.values()
        ]

    def with_values(self, values: Sequence[Tensor | float]) -> "Substitutions":
        """Return the same changes with other values, in the order of `create_tensors`."""
        pairs = zip(self.by_slot.items(), values, strict=True)
        by_slot = {slot: old._replace(value=value) for (slot, old), value in pairs}
        return Substitutions(by_slot, uses_gradients=self.uses_gradients)


NO_SUBSTITUTIONS = Substitutions({})


class _SubstitutionMode(CallSiteMode):
    def __init__(self, index: _CallIndex) -> None:
        super().__init__(appends_calls=index.has_final_call, site_prefixes=index.site_prefixes)
        self._function_names = index.function_names
        self._by_call = index.by_call

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, is_in_place = operations.describe_function(func)
        if name in self._function_names:
            substitutions = self._by_call.get(self._register_call(name))
            if substitutions is not None:
                operands = operations.flatten_operands(args, kwargs or {})
                for position, substitution in substitutions.items():
                    changed = substitution.apply(operands[position])
                    if is_in_place and position == 0 and changed is not operands[0]:
                        changed = operands[0].copy_(changed)
                    operands[position] = changed
                args, kwargs = operations.unflatten_operands(operands, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)
