"""Temporary overrides of torch's process-wide settings that are safe to use from several threads.

Saving and restoring a setting in each thread fails when the threads interleave: one saves the
other's override and restores it last. So all threads share one reference-counted override.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Undo = Callable[[], None]

_HAS_FP32_PRECISION_API = torch.__version__ >= "2.9"
_REDUCED_PRECISIONS = ("tf32", "bf16")


class SharedOverride:
    """A context manager that keeps a setting overridden while any thread is inside it.

    Args:
        apply: Overrides the setting and returns the function that restores it, or returns None if
            the setting needs no change.
    """

    def __init__(self, apply: Callable[[], Undo | None]) -> None:
        self._apply = apply
        self._undo: Undo | None = None
        self._lock = threading.RLock()
        self._holder_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._holder_count == 0:
                self._undo = self._apply()
            self._holder_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holder_count -= 1
            if self._holder_count == 0 and self._undo is not None:
                self._undo()

    def call_suspended(self, function: Callable[..., T], *args: Any) -> T:
        """From inside the context, call `function` with this thread's override released."""
        self.__exit__()
        try:
            return function(*args)
        finally:
            self.__enter__()


def get_full_precision_override(device: torch.device) -> SharedOverride:
    """Return the override that keeps float32 matrix products on `device` out of TF32 and bfloat16.

    It changes nothing unless the user has allowed a reduced precision.
    """
    return _CUDA_FULL_PRECISION if device.type == "cuda" else _CPU_FULL_PRECISION


def _override_attribute(backend: object, name: str, value: object) -> Undo:
    undo = partial(setattr, backend, name, getattr(backend, name))
    setattr(backend, name, value)
    return undo


def _disable_reduced_cpu_precision() -> Undo | None:
    onednn: Any = torch.backends.mkldnn
    if _HAS_FP32_PRECISION_API:
        is_reduced = onednn.matmul.fp32_precision in _REDUCED_PRECISIONS
    else:
        is_reduced = torch.get_float32_matmul_precision() != "highest"
    return _override_attribute(onednn, "enabled", False) if is_reduced else None


def _disable_reduced_cuda_precision() -> Undo | None:
    matmul: Any = torch.backends.cuda.matmul
    if not _HAS_FP32_PRECISION_API:
        return _override_attribute(matmul, "allow_tf32", False) if matmul.allow_tf32 else None
    is_reduced = matmul.fp32_precision in _REDUCED_PRECISIONS
    return _override_attribute(matmul, "fp32_precision", "ieee") if is_reduced else None


def _disable_compilation() -> Undo:
    stack = ExitStack()
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    return stack.close


_CPU_FULL_PRECISION = SharedOverride(_disable_reduced_cpu_precision)
_CUDA_FULL_PRECISION = SharedOverride(_disable_reduced_cuda_precision)

FORCE_EAGER = SharedOverride(_disable_compilation)
"""Inside this context, functions wrapped by `torch.compile` run eagerly."""
