"""Adam and AdaMax (Kingma and Ba 2015, arXiv 1412.6980), on torch's kernels."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam
from torch.optim.adamax import adamax
from typing_extensions import override

from lightning_qn.validation import check_non_negative


class _AdaptiveMomentOptimizer(Optimizer, ABC):
    """The base of both methods. It stores two moments per parameter, under torch's keys."""

    _second_moment_key: ClassVar[str]

    def __init__(
        self, params: Any, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @override
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = {**self.defaults, **param_group}
        for name in ("lr", "eps", "weight_decay"):
            check_non_negative(name, options[name])
        betas = options["betas"]
        if not hasattr(betas, "__len__") or len(betas) != 2:
            raise ValueError(f"betas must be two numbers, such as (0.9, 0.999), got {betas!r}.")
        param_group["betas"] = tuple(check_non_negative("betas", beta, below=1) for beta in betas)
        super().add_param_group(param_group)

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for (step, device, _), params in self._advance_and_group(group).items():
                    self._update_parameters(group, params, step, device)
        return loss

    def _advance_and_group(
        self, group: dict[str, Any]
    ) -> dict[tuple[int, torch.device, torch.dtype], list[Tensor]]:
        """Increment the step counts, and group the parameters by step count, device and dtype."""
        buckets = defaultdict(list)
        for param in group["params"]:
            if param.grad is None:
                continue
            if param.grad.is_sparse:
                raise ValueError(f"{type(self).__name__} does not support sparse gradients.")
            state = self.state[param]
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(param))
                state[self._second_moment_key] = torch.zeros_like(param)
            state["step"] = int(state["step"]) + 1
            buckets[state["step"], param.device, param.dtype].append(param)
        return buckets

    def _make_kernel_arguments(
        self,
        group: dict[str, Any],
        params: list[Tensor],
        step: int,
        step_device: torch.device | str,
    ) -> dict[str, Any]:
        """Return the arguments common to torch's kernels, which increment the step counts."""
        step_counts = torch.full((len(params),), step - 1, dtype=torch.float32, device=step_device)
        return {
            "params": params,
            "grads": [param.grad for param in params],
            "exp_avgs": [self.state[param]["exp_avg"] for param in params],
            f"{self._second_moment_key}s": [
                self.state[param][self._second_moment_key] for param in params
            ],
            "state_steps": list(step_counts.unbind()),
            "has_complex": params[0].is_complex(),
            "beta1": group["betas"][0],
            "beta2": group["betas"][1],
            "lr": float(group["lr"]),
            "weight_decay": group["weight_decay"],
        }

    @abstractmethod
    def _update_parameters(
        self, group: dict[str, Any], params: list[Tensor], step: int, device: torch.device
    ) -> None: ...


class Adam(_AdaptiveMomentOptimizer):
    """Adam, with eps added before the bias correction.

    With g the gradient of `loss + weight_decay / 2 * |w|^2`, step k is:

        m = beta1 m + (1 - beta1) g        v = beta2 v + (1 - beta2) g^2
        w -= lr sqrt(1 - beta2^k) / (1 - beta1^k) * m / (sqrt(v) + eps)

    That is `torch.optim.Adam` with `eps / sqrt(1 - beta2^k)` in place of its eps.

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (beta1, beta2) of the two moments.
        eps: The term that prevents division by zero. It is at least the smallest normal number of
            the parameter's dtype, or in float16 the smallest subnormal one.
        weight_decay: The coefficient of the L2 penalty.

    Example:
        >>> w = torch.ones(1, requires_grad=True)
        >>> w.square().backward()
        >>> Adam([w], lr=0.25).step()
        >>> round(w.item(), 5)
        0.75
    """

    _second_moment_key = "exp_avg_sq"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _update_parameters(
        self, group: dict[str, Any], params: list[Tensor], step: int, device: torch.device
    ) -> None:
        # The fused kernel ignores strides, so a weight and its gradient must be contiguous.
        fused = device.type in ("cpu", "cuda") and all(
            p.is_floating_point() and p.is_contiguous() and p.grad.is_contiguous()  # type: ignore[union-attr]
            for p in params
        )
        eps = group["eps"] / math.sqrt(1 - group["betas"][1] ** step)
        adam(
            **self._make_kernel_arguments(group, params, step, device if fused else "cpu"),
            eps=_clamp_eps(eps, params[0].dtype),
            max_exp_avg_sqs=[],
            fused=fused,
            foreach=not fused,
            amsgrad=False,
            maximize=group.get("maximize", False),
        )


class AdaMax(_AdaptiveMomentOptimizer):
    """Adam's variant with an infinity norm.

    With g the gradient of `loss + weight_decay / 2 * |w|^2`, step k is:

        m = beta1 m + (1 - beta1) g        u = max(beta2 u, |g| + eps)
        w -= lr / (1 - beta1^k) * m / u

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates (beta1, beta2) of the two moments.
        eps: The term that prevents division by zero. It is at least the smallest normal number of
            the parameter's dtype, or in float16 the smallest subnormal one.
        weight_decay: The coefficient of the L2 penalty.

    Example:
        >>> w = torch.tensor([1.0, 0.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> AdaMax([w], lr=0.25).step()
        >>> w.round(decimals=5).tolist()
        [0.75, 0.0]
    """

    _second_moment_key = "exp_inf"

    def __init__(
        self,
        params: Any,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-38,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _update_parameters(
        self, group: dict[str, Any], params: list[Tensor], step: int, device: torch.device
    ) -> None:
        eps = _clamp_eps(group["eps"], params[0].dtype)
        arguments = self._make_kernel_arguments(group, params, step, "cpu")
        adamax(**arguments, eps=eps, foreach=True, maximize=group.get("maximize", False))


def _clamp_eps(eps: float, dtype: torch.dtype) -> float:
    """Return `eps`, raised so that it cannot round or flush to 0, which would give 0 / 0."""
    limits = torch.finfo(dtype)
    # Kernels compute float16 in float32, so its subnormal numbers are never flushed.
    smallest: float = limits.tiny * limits.eps if dtype == torch.float16 else limits.tiny
    return max(eps, smallest)
