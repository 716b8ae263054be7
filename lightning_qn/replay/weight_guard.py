"""Detection of code that modifies the weights outside the optimizer, such as a clamp.

The optimizer would keep minimizing without the constraint, and report the loss of other weights.
"""

import torch
from torch import Tensor, nn

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.distributed.dtensor import get_local_tensor
from lightning_qn.optim.base import ClosureOptimizer
from lightning_qn.optim.vectors.parameters import get_parameters

_MESSAGE = (
    "{source} modified the parameter {name}. A line search cannot follow a clamp or another "
    "projection, and would return other weights than it has fitted. To limit a parameter's range, "
    "give its parameter group bounds=(lower, upper). For any other constraint, use "
    "torch.nn.utils.parametrize."
)


class WeightGuard:
    """Compares the weights with those that the optimizer last left.

    Code between epochs may replace the weights, for example by their average. The optimizer then
    continues from the new ones.

    Args:
        module: The model, which names the parameters.
        optimizer: The optimizer.
        communicator: The ranks that share the objective.
    """

    def __init__(
        self, module: nn.Module, optimizer: ClosureOptimizer, communicator: Communicator
    ) -> None:
        self._module = module
        self._optimizer = optimizer
        self._communicator = communicator
        self._expected: list[tuple[Tensor, Tensor]] = []  # each parameter with its local values
        self._has_stepped = False
        self._replacement_count = 0  # of consecutive windows whose weights may have been clamped

    def record_current_weights(self) -> None:
        """Expect the present weights from now on."""
        if self._has_stepped:
            params = [param for param, _ in self._expected]
        else:
            params = [param for param in get_parameters(self._optimizer) if param.requires_grad]
        self._expected = [(param, get_local_tensor(param.detach()).clone()) for param in params]

    def record_accepted_weights(self) -> None:
        """Expect the optimizer's accepted weights, in the parameters that have a gradient."""
        pairs = self._optimizer.get_accepted_weights()
        self._expected = [(param, value) for param, value in pairs if param.grad is not None]
        self._has_stepped = True

    def has_modified_weights(self) -> bool:
        """Return whether any rank's weights differ from the expected ones. A collective."""
        return any(
            self._communicator.call_and_gather("A hook", lambda: bool(self._find_modified()))
        )

    def check_unmodified(self) -> None:
        """Raise a RuntimeError on all ranks if a weight has been modified. A collective."""

        def check() -> float:
            for param, _ in self._find_modified():
                raise self._create_error("training_step or a hook", param)
            return 0

        self._communicator.call_and_gather("A hook", check)

    def check_not_clamped(self) -> bool:
        """Return whether the weights were replaced, but raise if by a clamp. A collective."""

        def check() -> float:
            modified = self._find_modified()
            if not (modified and all(_may_be_clamped(*pair) for pair in modified)):
                self._replacement_count = 0
                return bool(modified)
            # A constant, such as a scalar, may just have been reset. A clamp recurs.
            self._replacement_count += 1
            for param, _ in modified:
                values = get_local_tensor(param.detach())
                if self._replacement_count > 1 or values.min() < values.max():
                    raise self._create_error("A hook", param)
            return True

        return any(self._communicator.call_and_gather("A hook", check))

    def _find_modified(self) -> list[tuple[Tensor, Tensor]]:
        return [
            (param, expected)
            for param, expected in self._expected
            if _is_modified(get_local_tensor(param), expected)
        ]

    def _create_error(self, source: str, param: Tensor) -> RuntimeError:
        names = [name for name, other in self._module.named_parameters() if other is param]
        name = repr(names[0]) if names else f"of shape {tuple(param.shape)}"
        return RuntimeError(_MESSAGE.format(source=source, name=name))


def _is_modified(values: Tensor, expected: Tensor) -> bool:
    if values.dtype != expected.dtype:  # the optimizer's vectors have the widest dtype
        expected = expected.to(values.dtype)
    return not torch.equal(values, expected)


def _may_be_clamped(param: Tensor, previous: Tensor) -> bool:
    """Return whether each changed entry has risen to the minimum or fallen to the maximum."""
    values = get_local_tensor(param.detach())
    if values.shape != previous.shape or values.is_complex():
        return False
    return torch.equal(values, previous.to(values.dtype).clamp(values.min(), values.max()))
