"""Access to the tensors of a batch, whatever its structure.

A batch is flattened with pickle, which every container and graph class already supports. The
pickled bytes live no longer than their window, and are never read from another source.
"""

import io
import pickle
from collections.abc import Hashable, MutableMapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_PRIMITIVE_TYPES = {type(None), bool, int, float, str, bytes}


class FlatBatch(NamedTuple):
    """A batch, split into its containers and its leaves.

    Attributes:
        structure: The pickled containers, with an index in place of each leaf.
        tensors: The distinct tensors, in order of first occurrence.
        objects: The other leaves, which are kept by reference.
    """

    structure: bytes
    tensors: list[Tensor]
    objects: list[Any]

    def unflatten(self) -> Any:
        """Rebuild the batch in new containers, which the training step may modify."""
        return _BatchUnpickler(self).load()

    def compute_signature(self) -> Hashable:
        """Return a key that is equal for batches that differ only in their tensors' values."""
        return self.structure, describe_layouts(self.tensors), tuple(map(id, self.objects))


def flatten_batch(batch: Any) -> FlatBatch:
    """Split `batch` into its containers and its leaves, without copying any tensor."""
    file = io.BytesIO()
    pickler = _BatchPickler(file)
    pickler.dump(batch)
    return FlatBatch(file.getvalue(), pickler.tensors, pickler.objects)


def describe_layouts(tensors: list[Tensor]) -> Hashable:
    """Return a key made of each tensor's shape, dtype, device, `requires_grad` and strides."""
    return tuple(
        (
            tensor.shape,
            tensor.dtype,
            tensor.device,
            tensor.requires_grad,
            tensor.stride() if tensor.layout == torch.strided else None,
        )
        for tensor in tensors
    )


def count_rows(batch: Any) -> int:
    """Return the length of the batch's first non-scalar tensor, or of a graph batch's targets.

    Raises:
        ValueError: If the batch holds no such tensor.
    """
    if hasattr(batch, "input_id"):  # a sampled subgraph, whose loss is a mean over the seed nodes
        return len(batch.input_id)
    if hasattr(batch, "num_graphs"):
        targets = getattr(batch, "y", None)
        return len(targets) if isinstance(targets, Tensor) else int(batch.num_graphs)
    for tensor in flatten_batch(batch).tensors:
        if tensor.ndim:
            return tensor.shape[0]
    raise ValueError(
        f"Cannot infer the row count of a batch of type {type(batch).__name__}. Define "
        "batch_weight(self, batch) on the module, and return the number of items that the loss "
        "averages over."
    )


class _BatchPickler(pickle.Pickler):
    """A pickler that stores leaves as ids: `i` for `tensors[i]` and `-1 - i` for `objects[i]`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self._index_by_tensor_id: dict[int, int] = {}

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, Tensor):
            index = self._index_by_tensor_id.setdefault(id(item), len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(item)
            return index
        if type(item) in _PRIMITIVE_TYPES or _is_container(item):
            return None
        self.objects.append(item)
        return -len(self.objects)


class _BatchUnpickler(pickle.Unpickler):
    """The inverse of `_BatchPickler`."""

    def __init__(self, batch: FlatBatch) -> None:
        super().__init__(io.BytesIO(batch.structure))
        self._batch = batch

    def persistent_load(self, leaf_id: int) -> Any:
        return self._batch.tensors[leaf_id] if leaf_id >= 0 else self._batch.objects[-1 - leaf_id]


def _is_container(item: Any) -> bool:
    """Return whether `item` is pickled by value, so that the tensors inside it are found."""
    if isinstance(item, tuple | list | MutableMapping | np.ndarray):
        return True
    if isinstance(item, type | nn.Module) or (callable(item) and not hasattr(item, "to")):
        return False
    attributes = getattr(item, "__dict__", {}).values()
    holds_tensors = any(isinstance(value, Tensor) for value in attributes)
    return holds_tensors or is_dataclass(item) or hasattr(item, "to")
