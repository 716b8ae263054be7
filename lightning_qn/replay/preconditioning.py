"""The decision whether a window preconditions its optimizer, and the layout that follows."""

from torch import Tensor, nn

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.distributed.dtensor import get_local_tensor
from lightning_qn.optim.base import ClosureOptimizer
from lightning_qn.optim.vectors.parameters import get_parameters
from lightning_qn.replay.linear_probe import InputMomentCollector, may_be_linear_probe
from lightning_qn.replay.matmul import is_faster_transposed
from lightning_qn.replay.runner import BatchRunner


def create_moment_collector(
    module: nn.Module, optimizer: ClosureOptimizer, communicator: Communicator
) -> InputMomentCollector | None:
    """Return a collector, or None if the optimizer or the model cannot be preconditioned."""
    if not optimizer.accepts_preconditioner:
        return None
    params = [param for param in get_parameters(optimizer) if param.requires_grad]
    if hooked_params := [param for param in params if param._backward_hooks]:
        # A tensor hook may have masked the gradient, and a preconditioner would move those weights.
        has_zeros = any(map(_has_zero_gradient_entry, hooked_params))
        if any(communicator.all_gather_scalar(has_zeros)):
            return None
    return InputMomentCollector(module, params) if may_be_linear_probe(params) else None


def apply_preconditioner(
    collector: InputMomentCollector,
    optimizer: ClosureOptimizer,
    runner: BatchRunner,
    communicator: Communicator,
) -> None:
    """Precondition `optimizer` with the collected moments, if there are any. A collective."""
    if layers := collector.compute_moments(communicator):
        optimizer.precondition(layers)
        runner.set_transpose_linear(should_transpose_linear(optimizer))


def should_transpose_linear(optimizer: ClosureOptimizer) -> bool:
    """Return whether the model is a linear probe with a layer that is faster transposed."""
    return optimizer.preconditioned and any(map(is_faster_transposed, get_parameters(optimizer)))


def _has_zero_gradient_entry(param: Tensor) -> bool:
    return param.grad is not None and not get_local_tensor(param.grad).to_dense().all()
