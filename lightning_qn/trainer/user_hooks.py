"""The optimization hooks of the module and the callbacks, which run once for each window."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.vectors.parameters import get_parameters
from lightning_qn.patching import patch_attributes, wrap_methods
from lightning_qn.replay.gradient_masks import GradientMasks, MaskDetector, merge_masks
from lightning_qn.trainer import compatibility, internals
from lightning_qn.trainer.fsdp import is_fsdp2_strategy

_LIGHTNING_PACKAGES = {"lightning", "pytorch_lightning"}
_IGNORED_CHANGE_MESSAGE = (
    "A hook changed the gradient before the optimizer's step. Entries that it sets to zero keep "
    "their weights fixed, but clipping, scaling and added terms are ignored, since a line search "
    "needs the gradient of the loss. Add any penalty to the loss in training_step."
)


class UserHooks:
    """Runs the hooks of one window as automatic optimization would, and finds their gradient masks.

    Args:
        trainer: The Trainer of the fit.
        module: Its module.
        optimizer: The optimizer that the hooks receive.
        communicator: The ranks of the fit.

    Attributes:
        reads_gradient: Whether a hook before the step is overridden, and so needs the gradient.
    """

    def __init__(
        self, trainer: Trainer, module: Any, optimizer: Any, communicator: Communicator
    ) -> None:
        self._trainer = trainer
        self._module = module
        self._optimizer = optimizer
        self._communicator = communicator
        self._callbacks = internals.get_callbacks(trainer)
        self._has_backward_masks = _is_overridden(self._get_hooks("on_after_backward"))
        self._overrides_step = _is_overridden([module.optimizer_step])
        self.reads_gradient = self._overrides_step or _is_overridden(
            self._get_hooks("on_before_optimizer_step")
        )
        self._uses_strategy_backward = self._has_backward_masks or self._needs_strategy_backward()
        self._backward_masks = MaskDetector(get_parameters(optimizer))

    def run_zero_grad_hooks(self) -> None:
        """Call `on_before_zero_grad` and `optimizer_zero_grad`."""
        trainer, module = self._trainer, self._module
        self._call_hooks("on_before_zero_grad")
        if _is_overridden([module.optimizer_zero_grad]):
            batch_index = internals.get_batch_index(trainer)
            module.optimizer_zero_grad(trainer.current_epoch, batch_index, self._optimizer)

    def run_backward(self, loss: Tensor) -> None:
        """Run the backward pass of one batch, with its hooks."""
        if not self._uses_strategy_backward:
            loss.backward()
        elif self._module.is_replaying or not self._has_backward_masks:
            self._trainer.strategy.backward(loss, None)
        else:
            with wrap_methods(self._trainer.precision_plugin, post_backward=self._observe_hook):
                self._trainer.strategy.backward(loss, None)

    def run_step(self, step: Callable[[GradientMasks], None], loss: Tensor | None) -> None:
        """Call `step` with the hooks' masks, inside `optimizer_step`, which may also skip it.

        Args:
            step: Takes the optimizer's step.
            loss: The window's loss, with its mean gradient in `.grad`. Only if `reads_gradient`.
        """
        if not self.reads_gradient:
            step(self._compute_backward_masks())
            return
        detector = MaskDetector(get_parameters(self._optimizer))
        before_step = ExitStack()
        has_stepped = False

        def step_once(*args: Any, **kwargs: Any) -> Tensor | None:
            nonlocal has_stepped
            if has_stepped:
                raise RuntimeError("optimizer_step must call optimizer.step at most once.")
            has_stepped = True
            self._call_hooks("on_before_optimizer_step")
            before_step.close()
            if detector.has_other_changes:
                warnings.warn(_IGNORED_CHANGE_MESSAGE, stacklevel=1)
            step(merge_masks(self._compute_backward_masks(), self._compute_masks(detector)))
            return loss

        trainer, module = self._trainer, self._module
        wrapped_optimizer = module.optimizers()
        with before_step, patch_attributes(wrapped_optimizer, step=step_once):
            before_step.enter_context(detector.observe())
            before_step.enter_context(patch_attributes(self._optimizer, step=step_once))
            batch_index = internals.get_batch_index(trainer)
            module.optimizer_step(
                trainer.current_epoch, batch_index, wrapped_optimizer, lambda: loss
            )

    def _observe_hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        with self._backward_masks.observe():
            return hook(*args)

    def _compute_backward_masks(self) -> GradientMasks:
        return self._compute_masks(self._backward_masks) if self._has_backward_masks else {}

    def _compute_masks(self, detector: MaskDetector) -> GradientMasks:
        is_sharded = is_fsdp2_strategy(self._trainer.strategy)
        return detector.compute_masks(self._communicator, is_sharded=is_sharded)

    def _call_hooks(self, name: str) -> None:
        for callback in self._callbacks:
            getattr(callback, name)(self._trainer, self._module, self._optimizer)
        getattr(self._module, name)(self._optimizer)

    def _get_hooks(self, name: str) -> list[Any]:
        return [getattr(owner, name) for owner in (self._module, *self._callbacks)]

    def _needs_strategy_backward(self) -> bool:
        """Return whether a hook or a scaler rules out the faster `loss.backward()`."""
        if compatibility.get_grad_scaler(self._trainer) is not None:
            return True
        hooks = [self._module.backward, *self._get_hooks("on_before_backward")]
        for owner in (self._trainer.strategy, self._trainer.precision_plugin):
            hooks += [owner.pre_backward, owner.backward, owner.post_backward]
        return _is_overridden(hooks)


def _is_overridden(hooks: Iterable[Any]) -> bool:
    packages = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
    return not packages <= _LIGHTNING_PACKAGES
