"""A checksum of real arithmetic, which differs between hosts that round differently.

BLAS libraries choose their kernels by processor model, so equal names and versions prove nothing.
"""

import math
import zlib
from functools import cache

import numpy as np
import torch
from torch import Tensor

# Small and large, and no multiple of a vector width, so that the kernels' tails also run.
_SHAPES = ((7, 37), (61, 67), (24, 4099))


@cache
def compute_arithmetic_checksum(device: torch.device, thread_count: int) -> int:
    """Return a checksum of the solver's kinds of operation, on `device` and on the host.

    Args:
        device: The device of the solver's vectors.
        thread_count: The current number of threads, on which the order of summation depends.
    """
    results: list[np.ndarray] = []
    for row_count, column_count in _SHAPES:
        # Integer arithmetic and one division give the same inputs on every host.
        integers = np.arange(row_count * column_count, dtype=np.int64) ** 2 * 48271 % 65521
        array = (integers / 65521 - 0.5).reshape(row_count, column_count)
        results += [array.dot(array[0]), array[:, 0].dot(array), array[0].dot(array[1])]
        results.append(np.array([math.log(2 + x) ** 0.3 + math.exp(x) for x in array[:, 1]]))
        matrix = torch.from_numpy(array)
        results += _run_products(matrix) + _run_products(matrix.float().to(device))
        if device.type == "cuda":
            results += _run_products(matrix.to(device))
    return zlib.crc32(b"".join(result.tobytes() for result in results), thread_count)


def _run_products(matrix: Tensor) -> list[np.ndarray]:
    first, second = matrix[0], matrix[1]
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        products = matrix.mv(first)
        results = [
            products,
            first.dot(second),
            first.sum(),
            torch.add(first, second, alpha=0.3),
            torch.addmv(first, matrix.T, products, beta=0.3),
            torch.addr(matrix, products, first),
            matrix @ matrix.T,
        ]
    return [result.numpy(force=True) for result in results]
