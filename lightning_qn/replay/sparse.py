"""Products of sparse rows and dense weights, whose backward pass uses a cached transpose.

Autograd would rebuild the transpose in every evaluation, at many times the cost of the product.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear


class SparseRows:
    """A SciPy sparse matrix that can be the input of `nn.Linear`, or the left operand of `@`.

    It is converted to the device and dtype of the weights on first use.

    Args:
        matrix: A SciPy sparse matrix or array of shape (rows, features), in any format.
    """

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix.tocsr()
        self._tensors: dict[tuple[bool, torch.device, torch.dtype], Tensor] = {}

    def __len__(self) -> int:
        return int(self._matrix.shape[0])

    def __getitem__(self, rows: slice | Tensor) -> "SparseRows":
        return SparseRows(self._matrix[rows.numpy() if isinstance(rows, Tensor) else rows])

    def __matmul__(self, weights: Tensor) -> Tensor:
        product: Tensor = _SparseMatmul.apply(self, weights, False)
        return product

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _compute_linear(*args, **(kwargs or {})) if func is linear else NotImplemented

    def to_dense(self) -> Tensor:
        """Return the matrix as a dense CPU tensor of shape (rows, features)."""
        return torch.from_numpy(self._matrix.toarray())

    def column_sums(self, like: Tensor) -> Tensor:
        """Return each column's sum and sum of squares.

        Args:
            like: A tensor with the device and dtype of the result.

        Returns:
            A tensor of shape (2, features).
        """
        columns = self._get_tensor(like, transposed=True)
        squares = _make_csr_tensor(
            columns.crow_indices(), columns.col_indices(), columns.values().square(), columns.shape
        )
        return torch.stack([matrix.mv(like.new_ones(len(self))) for matrix in (columns, squares)])

    def multiply(self, dense: Tensor, transposed: bool) -> Tensor:
        """Return the product of the matrix, or its transpose, and `dense`, outside autograd."""
        matrix = self._get_tensor(dense, transposed=transposed)
        with torch.autocast(dense.device.type, enabled=False):
            if dense.ndim == 1 or dense.shape[1] == 1:
                return matrix.mv(dense.reshape(-1).contiguous()).view(-1, *dense.shape[1:])
            return matrix.mm(dense.contiguous())

    def _get_tensor(self, like: Tensor, *, transposed: bool) -> Tensor:
        """Return the cached CSR tensor with the device and dtype of `like`."""
        key = (transposed, like.device, like.dtype)
        if key not in self._tensors:
            matrix = self._matrix.T.tocsr() if transposed else self._matrix
            # MKL would convert int64 indices to int32 in every product.
            index_dtype = np.int32 if max(matrix.nnz, *matrix.shape) < 2**31 else np.int64
            row_offsets = np.asarray(matrix.indptr, index_dtype)
            column_indices = np.asarray(matrix.indices, index_dtype)
            tensor = _make_csr_tensor(row_offsets, column_indices, matrix.data, matrix.shape)
            self._tensors[key] = tensor.to(like.device, like.dtype)
        return self._tensors[key]


def _make_csr_tensor(row_offsets: Any, column_indices: Any, values: Any, shape: Any) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")  # that CSR support is in beta
        return torch.sparse_csr_tensor(
            torch.as_tensor(row_offsets),
            torch.as_tensor(column_indices),
            torch.as_tensor(values),
            shape,
            check_invariants=False,
        )


def _compute_linear(input: SparseRows, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = input @ weight.t()
    return product if bias is None else product + bias


class _SparseMatmul(torch.autograd.Function):
    """`SparseRows.multiply`, differentiable to any order in the dense operand."""

    @staticmethod
    def forward(ctx: Any, rows: SparseRows, dense: Tensor, transposed: bool) -> Tensor:
        ctx.rows, ctx.transposed = rows, transposed
        # Autograd forbids in-place changes to a view that a custom function returns.
        return rows.multiply(dense, transposed).detach()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, _SparseMatmul.apply(ctx.rows, output_gradient, not ctx.transposed), None
