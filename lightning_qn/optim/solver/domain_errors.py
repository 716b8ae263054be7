"""Exceptions from a closure that mean "these weights are outside the domain of the loss".

Examples are the argument validation of torch.distributions, an ODE solver's step underflow and an
overflow. Their classes are also those of ordinary bugs, so the class only makes one a candidate.
`SolverState.evaluate_trial` then checks that the weights alone decide whether it is raised.
"""

import re
import traceback

import torch

_CANDIDATE_TYPES = (ArithmeticError, AssertionError, RuntimeError, ValueError)
_EXCLUDED_TYPES = (NotImplementedError, RecursionError, torch.OutOfMemoryError)
# torch raises resource errors and misuse of tensors as a plain RuntimeError.
_EXCLUDED_MESSAGES = re.compile(
    r"out of memory|allocate memory|not enough memory|bad_alloc|CUDA error|cuDNN|NCCL|gloo"
    r"|size|shape|dimension|subscript|dtype|scalar type|same device|to Scalar|requires? grad"
    r"|backward through|inplace",
    re.IGNORECASE,
)
_SHAPE_VALUE_ERRORS = re.compile(r"batch_size|[Tt]arget size|one element tensors|values to unpack")


def is_linear_algebra_error(error: BaseException | None) -> bool:
    """Return whether `error` reports a singular or indefinite matrix, which needs no check."""
    return isinstance(error, torch.linalg.LinAlgError)  # type: ignore[attr-defined]


def may_be_domain_error(error: Exception) -> bool:
    """Return whether the class and message of `error` allow it to be caused by the weights."""
    if not isinstance(error, _CANDIDATE_TYPES) or isinstance(error, _EXCLUDED_TYPES):
        return False
    if type(error) is RuntimeError:
        return not _EXCLUDED_MESSAGES.search(str(error).replace("step size", ""))
    return not _SHAPE_VALUE_ERRORS.search(str(error))


def describe_origin(error: Exception) -> str:
    """Return the class of `error` and the name of the function that raised it."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return f"{type(error).__name__} in {frame.f_code.co_name}"
