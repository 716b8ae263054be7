"""A snapshot of a module's buffers and attributes, and of the containers and objects in them."""

import argparse
import operator
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_qn.replay.snapshots import (
    GENERATOR_TYPES,
    MetricSnapshot,
    adapt_generator,
    is_metric,
)
from lightning_qn.replay.state_slots import (
    MISSING,
    ArraySlot,
    CollectionSlot,
    GeneratorSlot,
    ItemSlot,
    Path,
    Slot,
    TensorSlot,
)

# Anything deeper, longer or larger than this is taken for data, which is not copied or searched.
_MAX_PATH_LENGTH = 6
_MAX_SEARCHED_LENGTH = 128
_MAX_COPIED_NUMEL = 2**20

_BUFFERS = "_buffers"
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, str, bytes})
# Instances of these packages' classes, and of their subclasses, are infrastructure.
_OPAQUE_PACKAGES = frozenset(
    {"lightning", "lightning_fabric", "pytorch_lightning", "omegaconf", "pandas", "scipy", "torch"}
)


class _SavedDict(NamedTuple):
    """A dict, a shallow copy of it, and the keys whose changes do not count."""

    target: dict[Any, Any]
    items: dict[Any, Any]
    ignored_keys: frozenset[str]


class ModuleSnapshot:
    """The state that a training step can change on a module, except parameters and torchmetrics.

    Args:
        module: The model, or None for an empty snapshot.
        ignored_names: The attributes that belong to the training framework.
    """

    def __init__(
        self, module: nn.Module | None, ignored_names: frozenset[str] = frozenset()
    ) -> None:
        self._ignored_names = _MODULE_INTERNALS | ignored_names
        self._dicts: dict[Path, _SavedDict] = {}
        self._slots: list[Slot] = []
        self._visited: dict[int, object] = {}  # the references keep the ids unique
        self._buffer_slots: dict[str, TensorSlot] = {}
        if module is not None:
            submodules = list(module.named_modules())
            self._visited.update((id(submodule), submodule) for _, submodule in submodules)
            for name, submodule in submodules:
                if not is_metric(submodule):
                    self._add_module((name,), submodule)

    @property
    def buffer_slots(self) -> dict[str, TensorSlot]:
        """The slots of the buffers, under the names that `named_buffers` gives them."""
        return self._buffer_slots

    def capture_new_objects(self, slots: Iterable[Slot]) -> "ModuleSnapshot":
        """Return a snapshot of the objects that `slots` hold and that this snapshot lacks."""
        snapshot = ModuleSnapshot(None, self._ignored_names)
        snapshot._visited = self._visited.copy()
        for slot in slots:
            if isinstance(slot, ItemSlot):
                snapshot._add_value(slot.path, slot.value)
        return snapshot

    def find_changes(self) -> list[Slot]:
        """Return the slots of the locations that have been written to since the snapshot."""
        changes = [slot for slot in self._slots if slot.is_changed()]
        for path, (target, items, ignored_keys) in self._dicts.items():
            has_same_values = all(map(operator.is_, target.values(), items.values()))
            if has_same_values and target.keys() == items.keys():
                continue
            for key in (target.keys() | items.keys()) - ignored_keys:
                value = items.get(key, MISSING)
                if target.get(key, MISSING) is not value:
                    changes.append(ItemSlot((*path, key), target, value))
        return changes

    def get_slots(self, keys: Iterable[tuple[type, Path]]) -> list[Slot]:
        """Return the slots with the given classes and paths, as far as they exist."""
        slots_by_key = {(type(slot), slot.path): slot for slot in self._slots}
        slots: list[Slot] = []
        for slot_class, path in keys:
            if slot_class is ItemSlot and path[:-1] in self._dicts:
                target, items, _ = self._dicts[path[:-1]]
                slots.append(ItemSlot(path, target, items.get(path[-1], MISSING)))
            elif (slot_class, path) in slots_by_key:
                slots.append(slots_by_key[slot_class, path])
        return slots

    def restore(self) -> None:
        """Undo all changes since the snapshot."""
        for slot in self.find_changes():
            slot.restore()

    def _add_module(self, path: Path, module: nn.Module) -> None:
        ignored_names = self._ignored_names
        if module._forward_pre_hooks:
            # Pruning and weight normalization derive these attributes from the current parameters.
            ignored_names |= {name.rpartition("_")[0] for name in module._parameters}
        buffers = module._buffers
        if buffers and isinstance(buffers, dict):
            self._dicts[(*path, _BUFFERS)] = _SavedDict(buffers, dict(buffers), frozenset())
        for name, buffer in buffers.items():
            if buffer is not None and _has_dense_values(buffer):
                slot = TensorSlot((*path, _BUFFERS, name), buffer)
                self._slots.append(slot)
                self._buffer_slots[f"{'.'.join(map(str, path))}.{name}".lstrip(".")] = slot
                self._visited[id(buffer)] = buffer
        self._add_dict(path, vars(module), ignored_names)

    def _add_dict(
        self, path: Path, target: dict[Any, Any], ignored_keys: frozenset[str] = frozenset()
    ) -> None:
        self._dicts[path] = _SavedDict(target, dict(target), ignored_keys)
        if ignored_keys or len(target) <= _MAX_SEARCHED_LENGTH:
            self._add_children(path, ((key, target[key]) for key in target.keys() - ignored_keys))

    def _add_children(self, path: Path, children: Iterable[tuple[Hashable, Any]]) -> None:
        for key, value in children:
            if type(value) not in _IMMUTABLE_TYPES:
                self._add_value((*path, key), value)

    def _add_value(self, path: Path, value: Any) -> None:
        if id(value) in self._visited or len(path) > _MAX_PATH_LENGTH:
            return
        self._visited[id(value)] = value
        if isinstance(value, Tensor):
            is_state = not (value.requires_grad or isinstance(value, nn.Parameter))
            if is_state and _has_dense_values(value):
                should_copy = value.numel() <= _MAX_COPIED_NUMEL
                self._slots.append(TensorSlot(path, value, should_copy=should_copy))
        elif isinstance(value, dict):
            self._add_dict(path, value)
        elif isinstance(value, list | tuple | deque | set):
            if not isinstance(value, tuple):
                self._slots.append(CollectionSlot(path, value))
            if len(value) <= _MAX_SEARCHED_LENGTH:
                self._add_children(path, enumerate(value))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.size <= _MAX_COPIED_NUMEL:
                self._slots.append(ArraySlot(path, value))
        elif isinstance(value, GENERATOR_TYPES):
            self._slots.append(GeneratorSlot(path, adapt_generator(value)))
        elif isinstance(value, nn.Module):  # not registered as a submodule
            self._add_module(path, value)
            self._add_children(path, value.named_children())
        elif _is_plain_class(type(value)) and isinstance(getattr(value, "__dict__", None), dict):  # type: ignore[arg-type]
            self._add_dict(path, vars(value))


@contextmanager
def preserve_module_state(module: nn.Module) -> Iterator[None]:
    """Undo on exit all changes to the buffers, attributes and torchmetrics of `module`."""
    snapshot, metrics = ModuleSnapshot(module), MetricSnapshot(module)
    metrics.use_temporary_state()
    try:
        yield
    finally:
        snapshot.restore()
        metrics.restore()


def _has_dense_values(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_meta or nn.parameter.is_lazy(tensor))


@lru_cache(maxsize=1024)
def _is_plain_class(cls: type) -> bool:
    """Return whether instances hold plain state, as a running average does, and no resource."""
    if cls in (SimpleNamespace, argparse.Namespace):
        return True
    packages = [str(base.__module__).partition(".")[0] for base in cls.__mro__]
    if packages[0] in sys.stdlib_module_names or not _OPAQUE_PACKAGES.isdisjoint(packages):
        return False
    is_resource = any(hasattr(cls, name) for name in ("close", "flush", "__exit__"))
    return not is_resource and packages[0] != "lightning_qn"
