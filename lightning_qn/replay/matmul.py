"""Faster forms of a training step's matrix products, with the same values up to rounding."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode

from lightning_qn.replay.sparse import SparseRows

_MATMUL_FUNCTIONS = (
    torch.mm,
    torch.matmul,
    torch.sparse.mm,
    Tensor.mm,
    Tensor.matmul,
    Tensor.__matmul__,
)
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_SIMD_LANES = 8
_MIN_TRANSPOSED_ROWS = 256
_MAX_TRANSPOSED_OUTPUTS = 128


def is_faster_transposed(weight: Tensor) -> bool:
    """Return whether a linear layer with this `weight` is faster as `(W @ x.T).T`.

    In float64 with few outputs, MKL can take three times as long for `x @ W.T`.
    """
    has_few_outputs = weight.ndim == 2 and _SIMD_LANES <= len(weight) <= _MAX_TRANSPOSED_OUTPUTS
    return has_few_outputs and weight.is_cpu and weight.dtype == torch.float64


def is_supported_sparse_matrix(tensor: Tensor) -> bool:
    """Return whether `SparseRows` can replace `tensor` in a matrix product."""
    return (
        tensor.layout in _SPARSE_LAYOUTS
        and tensor.is_cpu
        and not tensor.requires_grad
        and tensor.dense_dim() == 0
        and tensor.ndim == 2
        and tensor.dtype in (torch.float32, torch.float64)
    )


class LazySparseRows:
    """A cached sparse tensor that is converted to `SparseRows` on first use."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @cached_property
    def rows(self) -> SparseRows:
        """The converted matrix."""
        from scipy.sparse import csr_array

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")  # that CSR support is in beta
            csr = self._tensor.to_sparse_csr()
        arrays = (csr.values().numpy(), csr.col_indices().numpy(), csr.crow_indices().numpy())
        return SparseRows(csr_array(arrays, shape=tuple(csr.shape)))


class FastMatmulMode(TorchFunctionMode):
    """A mode that replaces the matrix products of one batch by faster equivalents.

    Args:
        tensors: The batch's tensors.
        sparse_matrices: The replacements of its sparse tensors, by index in `tensors`. One is not
            used after the training step has modified its tensor.
        transpose_linear: Whether to transpose the layers for which `is_faster_transposed` holds.
    """

    def __init__(
        self,
        tensors: list[Tensor],
        sparse_matrices: dict[int, LazySparseRows],
        transpose_linear: bool,
    ) -> None:
        super().__init__()
        self._tensors = tensors  # kept alive, so that no other tensor gets their ids
        self._matrix_by_id_and_version = {
            (id(tensors[index]), tensors[index]._version): matrix
            for index, matrix in sparse_matrices.items()
        }
        self._transpose_linear = transpose_linear

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_replaceable = not (kwargs or torch.compiler.is_compiling())
        if is_replaceable and (func is linear or (func in _MATMUL_FUNCTIONS and len(args) == 2)):
            left, right, *bias = args
            if _are_supported_operands(left, right):
                if left.layout != torch.strided:
                    if matrix := self._matrix_by_id_and_version.get((id(left), left._version)):
                        rows: Any = matrix.rows
                        return linear(rows, right, *bias) if func is linear else rows @ right
                elif (
                    func is linear
                    and self._transpose_linear
                    and len(left) >= _MIN_TRANSPOSED_ROWS
                    and is_faster_transposed(right)
                ):
                    return _compute_transposed_linear(*args)
        return func(*args, **(kwargs or {}))


def _compute_transposed_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    padded_weight = pad(weight, (0, 0, 0, -len(weight) % _SIMD_LANES))
    outputs = (padded_weight @ inputs.T)[: len(weight)].T.contiguous()
    return outputs if bias is None else outputs + bias


def _are_supported_operands(left: Any, right: Any) -> bool:
    """Return whether `left` is a matrix, and `right` a dense matrix or vector of the same dtype."""
    if not (type(left) is Tensor and type(right) in (Tensor, torch.nn.Parameter)):
        return False
    has_valid_shapes = left.ndim == 2 and right.ndim in (1, 2)
    return has_valid_shapes and right.layout == torch.strided and right.dtype == left.dtype
