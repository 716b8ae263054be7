"""Saved values of the mutable locations that a module's attributes lead to."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_qn.replay.snapshots import RandomGenerator

Path = tuple[Hashable, ...]
"""The attribute names, keys and indices that lead from the module to a location."""

MISSING = object()
"""The saved value of a key that did not exist."""


class Slot(ABC):
    """One mutable location, with the value that it had at construction.

    Attributes:
        path: Identifies the location across windows, also if its container is replaced.
        target: The object that holds the value.
    """

    def __init__(self, path: Path, target: Any) -> None:
        self.path = path
        self.target = target

    @abstractmethod
    def is_changed(self) -> bool:
        """Return whether the location has been written to."""

    @abstractmethod
    def restore(self) -> None:
        """Write the saved value back."""

    @abstractmethod
    def capture(self) -> "Slot":
        """Return a slot for the same location, with its current value."""

    @property
    def has_value(self) -> bool:
        """Whether the value was saved. Otherwise the slot only detects changes."""
        return True


class ItemSlot(Slot):
    """The entry `path[-1]` of a dict, which may be an object's attributes."""

    def __init__(self, path: Path, target: dict[Any, Any], value: Any) -> None:
        super().__init__(path, target)
        self.value = value

    @override
    def is_changed(self) -> bool:
        return self.target.get(self.path[-1], MISSING) is not self.value

    @override
    def restore(self) -> None:
        if self.value is MISSING:
            self.target.pop(self.path[-1], None)
        else:
            self.target[self.path[-1]] = self.value

    @override
    def capture(self) -> "ItemSlot":
        return ItemSlot(self.path, self.target, self.target.get(self.path[-1], MISSING))


class CollectionSlot(Slot):
    """The elements of a list, a deque or a set."""

    def __init__(self, path: Path, target: Any) -> None:
        super().__init__(path, target)
        self._elements = list(target)

    @override
    def is_changed(self) -> bool:
        if len(self.target) != len(self._elements):
            return True
        return not all(map(operator.is_, self.target, self._elements))

    @override
    def restore(self) -> None:
        self.target.clear()
        if isinstance(self.target, set):
            self.target.update(self._elements)
        else:
            self.target.extend(self._elements)

    @override
    def capture(self) -> "CollectionSlot":
        return CollectionSlot(self.path, self.target)


class TensorSlot(Slot):
    """The values of a tensor. Without `should_copy`, only its version counter is saved."""

    def __init__(self, path: Path, target: Tensor, *, should_copy: bool = True) -> None:
        super().__init__(path, target)
        self.value = torch.clone(target.detach()) if should_copy else None
        self._version = get_version(target)

    @override
    def is_changed(self) -> bool:
        tensor, value = self.target, self.value
        if get_version(tensor) != self._version:
            return True
        # A write through `.data` leaves the version counter unchanged.
        if value is None or torch.equal(tensor, value):
            return False
        if tensor.shape != value.shape:
            return True
        return not ((tensor == value) | (tensor.isnan() & value.isnan())).all()

    @override
    def restore(self) -> None:
        if self.value is None:
            return
        if self.target.shape == self.value.shape:
            self.target.detach().copy_(self.value)
        else:
            self.target.data = self.value.clone()
        self._version = get_version(self.target)

    @override
    def capture(self) -> "TensorSlot":
        return TensorSlot(self.path, self.target)

    @property
    @override
    def has_value(self) -> bool:
        return self.value is not None


class ArraySlot(Slot):
    """The values of a NumPy array."""

    def __init__(self, path: Path, target: Any) -> None:
        super().__init__(path, target)
        self._value = target.copy()

    @override
    def is_changed(self) -> bool:
        return bool(self.target.tobytes() != self._value.tobytes())

    @override
    def restore(self) -> None:
        np.copyto(self.target, self._value)

    @override
    def capture(self) -> "ArraySlot":
        return ArraySlot(self.path, self.target)


class GeneratorSlot(Slot):
    """The state of a random number generator."""

    def __init__(self, path: Path, target: RandomGenerator) -> None:
        super().__init__(path, target)
        self._state = target.get_state()

    @override
    def is_changed(self) -> bool:
        return not self.target.are_states_equal(self._state, self.target.get_state())

    @override
    def restore(self) -> None:
        self.target.set_state(self._state)

    @override
    def capture(self) -> "GeneratorSlot":
        return GeneratorSlot(self.path, self.target)


def get_version(tensor: Tensor) -> int:
    """Return the tensor's version counter, which every in-place operation increments."""
    return 0 if tensor.is_inference() else tensor._version
