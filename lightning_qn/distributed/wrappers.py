"""The DDP and FSDP2 modules that wrap the optimizer's parameters.

A parameter has no reference to its module. So DDP modules are found when they run, and FSDP2
modules in torch's registry of composable modules.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def find_fsdp_modules() -> "weakref.WeakSet[Any]":
    """Return all modules to which `fully_shard` has been applied."""
    from torch.distributed._composable_state import _module_state_mapping

    fsdp_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return weakref.WeakSet(item for item in _module_state_mapping if isinstance(item, fsdp_class))


@contextmanager
def defer_ddp_collectives(params: list[Tensor]) -> Iterator[None]:
    """Turn off the collectives of every DDP module that runs inside and holds one of `params`.

    The optimizer's all-reduce replaces DDP's, which would weight all ranks equally, and would block
    on a rank whose closure raised. On a normal exit, the modules' buffers are broadcast and the
    gradients of their other parameters are averaged, as DDP would have done.

    This wraps a method of the DDP class. A global forward hook would miss direct calls of
    `forward`, slow down every module, and make `torch.compile` recompile.
    """
    ddp_class: Any = DistributedDataParallel
    run_pre_forward = ddp_class._pre_forward
    with ExitStack() as stack:
        deferral = _Deferral(params, stack)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def intercept_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            deferral.disable_collectives(module)
            return run_pre_forward(module, *args, **kwargs)

        ddp_class._pre_forward = intercept_forward
        stack.callback(setattr, ddp_class, "_pre_forward", run_pre_forward)
        yield
        deferral.run_collectives()


class _Deferral:
    """The DDP modules that have run during one step. `stack` restores them."""

    def __init__(self, params: list[Tensor], stack: ExitStack) -> None:
        self._param_ids, self._stack = set(map(id, params)), stack
        self._holds_params: dict[Any, bool] = {}
        self._deferred_modules: list[Any] = []

    def disable_collectives(self, module: Any) -> None:
        """Prepare `module` for a forward and a backward pass that involve no other rank."""
        if module not in self._holds_params:
            holds_params = any(id(param) in self._param_ids for param in module.parameters())
            if holds_params:
                self._register_module(module)
            self._holds_params[module] = holds_params
        if self._holds_params[module] and module.require_backward_grad_sync:
            if module not in self._deferred_modules:
                self._deferred_modules.append(module)
                self._stack.callback(setattr, module, "require_backward_grad_sync", True)
            module.require_backward_grad_sync = module.require_forward_param_sync = False

    def _register_module(self, module: Any) -> None:
        if module._delay_all_reduce_params:
            raise ValueError(
                "delay_all_reduce_named_params must not be set on a DistributedDataParallel module "
                "that holds the optimizer's parameters, because its all-reduce cannot be disabled."
            )
        # The next forward pass then broadcasts rank 0's buffers, as after any other step.
        self._stack.callback(setattr, module, "require_forward_param_sync", True)
        if module.static_graph:
            if module.process_group is not dist.group.WORLD:
                raise ValueError(
                    "static_graph must be False on a DistributedDataParallel module that holds the "
                    "optimizer's parameters and does not use the default process group."
                )
            module._static_graph_delay_allreduce_enqueued = True  # skips the first all-reduce
            self._stack.callback(_reset_static_graph, module)

    def run_collectives(self) -> None:
        """Broadcast the buffers, and average the gradients that the optimizer does not use."""
        for module in self._deferred_modules:
            module.require_forward_param_sync = True
            if module.will_sync_module_buffers():
                module._sync_buffers()
            for param in module._module_parameters:
                if param.requires_grad and id(param) not in self._param_ids:
                    _average_gradient(param, module.process_group)


def _average_gradient(param: Tensor, group: Any) -> None:
    """Set `param.grad` to its mean over `group`, unless it is None on all ranks."""
    gradient_count = torch.tensor(int(param.grad is not None), device=param.device)
    dist.all_reduce(gradient_count, group=group)
    if not gradient_count:
        return
    grad = torch.zeros_like(param) if param.grad is None else param.grad
    mean = grad.to_dense().contiguous() / group.size()
    dist.all_reduce(mean, group=group)
    param.grad = mean.to_sparse(grad.sparse_dim()) if grad.is_sparse else grad.copy_(mean)


def _reset_static_graph(module: Any) -> None:
    """Replace the reducer, which has recorded the step's backward passes as one static graph."""
    module.reducer._remove_autograd_hooks()
    module.__setstate__(module.__getstate__())
    module._static_graph_delay_allreduce_enqueued = False
    for hook, hook_state in module._comm_hooks:
        dist._register_comm_hook(module.reducer, hook_state, hook)  # type: ignore[attr-defined]
