"""Storage of a window's batches for replay: on the device, then on the host, then on disk."""

import gc
import io
import shutil
import tempfile
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_qn import validation
from lightning_qn.replay.batches import FlatBatch

_SLAB_BYTES = 2**26
_MIN_SLAB_TENSOR_BYTES = 2**16  # smaller tensors are allocated individually
_MIN_REUSED_TENSOR_BYTES = 2**18  # smaller tensors are always copied
_ALIGNMENT_BYTES = 64
_SPARSE_INDEX_BYTES = 16  # two int64 indices per stored value


@dataclass(frozen=True)
class CacheBudget:
    """The bytes of cached batches that each rank may keep in each storage tier.

    Attributes:
        device: The budget in GPU memory. None means a quarter of that memory.
        host: The budget in host memory.
        disk: The budget in an unnamed temporary file, which a crash cannot leave behind. None
            means half of the free disk space.
        folder: The directory of that file. None means the system's temporary directory.
    """

    device: float | None = None
    host: float = 2 * 2**30
    disk: float | None = None
    folder: str | None = None

    def __post_init__(self) -> None:
        if self.device is not None:
            validation.check_non_negative("CacheBudget.device", self.device)
        validation.check_non_negative("CacheBudget.host", self.host)
        if self.disk is not None:
            validation.check_non_negative("CacheBudget.disk", self.disk)


class FileSpan(NamedTuple):
    """A range of bytes in the cache's file."""

    offset: int
    size: int


class CacheEntry(NamedTuple):
    """A cached batch.

    Attributes:
        batch: The cached copy. If it is on disk, only its `objects` are filled in.
        placements: Each tensor's original device and `requires_grad`.
        file_span: The location on disk, or None if the batch is in memory.
    """

    batch: FlatBatch
    placements: list[tuple[torch.device, bool]]
    file_span: FileSpan | None = None


class BatchCache:
    """The copies of one window's batches.

    Args:
        budget: The size limit of each storage tier.
        device: The device that the model runs on.
        unmodified_tensors: A weak set, shared by the caches of one fit, of the tensors in earlier
            windows' last batches that the training step did not modify. If one of them recurs,
            as the data of a full-batch fit does, the cache keeps a reference instead of a copy.
    """

    def __init__(
        self, budget: CacheBudget, device: torch.device, unmodified_tensors: WeakTensorKeyDictionary
    ) -> None:
        self._budget = budget
        self._unmodified_tensors = unmodified_tensors
        self._directory = budget.folder or tempfile.gettempdir()
        self._free_device_bytes = budget.device or 0.0
        if budget.device is None and device.type == "cuda":
            self._free_device_bytes = torch.cuda.get_device_properties(device).total_memory / 4
        self._free_host_bytes = budget.host
        self._max_file_bytes = 0.0
        self._free_slab = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._file: IO[bytes] | None = None

    @property
    def uses_disk(self) -> bool:
        """Whether any batch has been written to disk."""
        return self._file is not None

    def add(self, batch: FlatBatch, *, is_last: bool) -> CacheEntry:
        """Copy `batch` into the fastest tier that has space for it.

        Args:
            batch: The batch, before the training step has run on it.
            is_last: Whether it is the window's last batch. That one stays in memory whatever the
                budget, since the training loop holds it there anyway.

        Raises:
            RuntimeError: If all tiers are full.
        """
        placements = [(tensor.device, tensor.requires_grad) for tensor in batch.tensors]
        device_bytes = sum(_count_bytes(tensor) for tensor in batch.tensors if not tensor.is_cpu)
        stays_on_device = is_last or device_bytes <= self._free_device_bytes
        if not stays_on_device:
            device_bytes = 0
        host_bytes = len(batch.structure) + sum(map(_count_bytes, batch.tensors)) - device_bytes
        tensors = [tensor.detach() for tensor in batch.tensors]
        if not is_last and host_bytes > self._free_host_bytes:
            host_tensors = [tensor.to("cpu", copy=True) for tensor in tensors]
            file_span = self._write_to_disk(batch.structure, host_tensors)
            return CacheEntry(FlatBatch(b"", [], batch.objects), placements, file_span)

        self._free_device_bytes -= device_bytes
        self._free_host_bytes -= host_bytes
        for index, tensor in enumerate(tensors):
            if is_last and batch.tensors[index] in self._unmodified_tensors:
                continue
            if stays_on_device and not tensor.is_cpu:
                tensors[index] = tensor.clone()
            else:
                tensors[index] = self._copy_to_host(tensor)
        return CacheEntry(FlatBatch(batch.structure, tensors, batch.objects), placements)

    def record_modifications(self, last_batch: FlatBatch, modified: list[bool]) -> None:
        """Record which tensors of the window's last batch the training step modified in place.

        Raises:
            RuntimeError: If it modified a tensor of which the cache holds no copy.
        """
        for tensor, is_modified in zip(last_batch.tensors, modified, strict=True):
            if is_modified:
                if tensor in self._unmodified_tensors:
                    raise RuntimeError(
                        "training_step modified in place a tensor that the data loader yields in "
                        "every epoch, so the batch cannot be replayed. Modify a copy instead."
                    )
            elif _count_bytes(tensor) >= _MIN_REUSED_TENSOR_BYTES and _is_dense(tensor):
                self._unmodified_tensors[tensor] = True

    def read(self, entry: CacheEntry, *, copy: bool) -> FlatBatch:
        """Return a batch as it was added. Unless `copy` is set, it may share the cache's memory."""
        structure, tensors, objects = entry.batch
        if entry.file_span is not None and self._file is not None:
            self._file.seek(entry.file_span.offset)
            serialized = io.BytesIO(self._file.read(entry.file_span.size))
            structure, tensors = torch.load(serialized, weights_only=False)
        tensors = [tensor.detach() for tensor in tensors]
        for index, (device, requires_grad) in enumerate(entry.placements):
            if copy or requires_grad or tensors[index].device != device:
                tensors[index] = tensors[index].to(device, copy=copy).requires_grad_(requires_grad)
        return FlatBatch(structure, tensors, objects)

    def close(self) -> None:
        """Delete the cache's file, if it has one."""
        if self._file is not None:
            self._file.close()

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` into a large slab, since heap fragmentation can double the memory use."""
        # Keep the original alignment, which can affect rounding.
        offset = tensor.data_ptr() % _ALIGNMENT_BYTES if _is_dense(tensor) else 0
        size = -(-(offset + _count_bytes(tensor)) // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        if size < _MIN_SLAB_TENSOR_BYTES or not _is_plain_strided(tensor):
            return tensor.to("cpu", copy=True)
        if size > len(self._free_slab):
            # NumPy requests huge pages, which halves the time of the copy.
            slab = np.empty(max(size, _SLAB_BYTES) + _ALIGNMENT_BYTES, np.uint8)
            self._free_slab = torch.from_numpy(slab[-slab.ctypes.data % _ALIGNMENT_BYTES :])
        destination = self._free_slab[offset:size].view(tensor.dtype)
        self._free_slab = self._free_slab[size:]
        strides = torch.empty_like(tensor, device="meta").stride()
        return destination.as_strided(tensor.shape, strides).copy_(tensor)

    def _write_to_disk(self, structure: bytes, tensors: list[Tensor]) -> FileSpan:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            free_bytes = shutil.disk_usage(self._directory).free
            disk_budget = self._budget.disk
            self._max_file_bytes = free_bytes / 2 if disk_budget is None else disk_budget
        serialized = io.BytesIO()
        torch.save((structure, tensors), serialized)
        gc.collect(1)  # torch 2.6 leaves the tensors in a reference cycle
        offset = self._file.seek(0, io.SEEK_END)
        if offset + serialized.tell() > self._max_file_bytes:
            raise RuntimeError(
                f"The window's batches exceed the cache budgets in memory and in {self._directory} "
                f"({self._max_file_bytes / 2**20:,.0f} MiB). Set qn_window to a number of batches, "
                "or raise the budgets with qn_cache = CacheBudget(host=..., disk=..., folder=...)."
            )
        return FileSpan(offset, self._file.write(serialized.getbuffer()))


def _is_plain_strided(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided


def _is_dense(tensor: Tensor) -> bool:
    """Return whether a copy of `tensor` would have the same strides."""
    if not _is_plain_strided(tensor):
        return False
    return tensor.stride() == torch.empty_like(tensor, device="meta").stride()


def _count_bytes(tensor: Tensor) -> int:
    if tensor.layout == torch.strided:
        return tensor.numel() * tensor.element_size()
    values = tensor._values() if tensor.is_sparse else tensor.values()
    return values.numel() * (values.element_size() + _SPARSE_INDEX_BYTES)
