"""Optimizing a model that is wrapped in DistributedDataParallel, in plain PyTorch."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from lightning_qn import LBFGS
from lightning_qn.distributed.wrappers import find_fsdp_modules
from tests.helpers.problems import (
    fit_sklearn_softmax,
    flatten_weights,
    load_digit_rows,
    make_closure,
    make_softmax_groups,
    make_softmax_layer,
    max_abs_error,
    step_until_finished,
)
from tests.helpers.processes import run_on_ranks

pytestmark = pytest.mark.slow


def fit_ddp_on_unequal_shards():
    inputs, labels = (tensor.tensor_split([70])[dist.get_rank()] for tensor in load_digit_rows(300))
    layer = make_softmax_layer()
    model, optimizer = DistributedDataParallel(layer), LBFGS(make_softmax_groups(layer))
    closure = make_closure(optimizer, lambda: cross_entropy(model(inputs), labels))
    step_until_finished(optimizer, closure, weight=len(labels))
    return flatten_weights(layer)


def test_ddp_model_reaches_optimum_with_unequal_shards():
    rank_0_weights, rank_1_weights = run_on_ranks(2, fit_ddp_on_unequal_shards)
    assert torch.equal(rank_0_weights, rank_1_weights)
    assert max_abs_error(rank_0_weights, fit_sklearn_softmax(*load_digit_rows(300))) < 1e-5


def fit_ddp_with_failing_trial():
    """Raise on rank 1 between forward and backward, where DDP's all-reduce would block rank 0."""
    model, rank = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False)), dist.get_rank()
    torch.nn.init.constant_(model.module.weight, 0.4)

    def compute_loss():
        x = model(torch.ones(1, 1))
        return -torch.linalg.cholesky(x).log().sum() if rank else 5 * x.sum()

    optimizer = LBFGS(model.parameters())
    closure = make_closure(optimizer, compute_loss)
    step_until_finished(optimizer, closure)
    closure()
    return model.module.weight.item(), model.module.weight.grad.item()


def test_failing_trial_does_not_deadlock_ddp_and_gradient_sync_is_restored():
    for weight, grad in run_on_ranks(2, fit_ddp_with_failing_trial, timeout=60):
        assert weight == pytest.approx(0.1)
        assert abs(grad) < 1e-4


class Offset(torch.nn.Module):
    """A model whose output is `weight + bias`, with a buffer for DDP to broadcast."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([7.0], dtype=torch.float64))
        self.bias = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
        self.register_buffer("call_count", torch.zeros(1))

    def forward(self, _):
        self.call_count += 1 + dist.get_rank()
        return self.weight + self.bias


def fit_weighted_mean(wrappers, params, run_forward=lambda wrapper: wrapper(torch.ones(1))):
    """Fit the outputs' sum to nine zeros on rank 0 and one 10 on rank 1, and return that sum."""
    target, row_count = [(0, 9), (10, 1)][dist.get_rank()]

    def closure():
        for wrapper in wrappers:
            wrapper.zero_grad()
        loss = (sum(map(run_forward, wrappers)) - target).square().sum()
        loss.backward()
        return loss

    assert step_until_finished(LBFGS(params), closure, weight=row_count).converged
    return sum((wrapper.module.weight + wrapper.module.bias).item() for wrapper in wrappers)


def check_stock_gradient_sync(model):
    for _ in range(3):
        model.zero_grad()
        (model(torch.ones(1)) * (1 + dist.get_rank())).sum().backward()
        assert model.module.weight.grad.item() == 1.5


def check_exception_on_one_rank(model, raises_before_forward):
    def closure():
        if dist.get_rank() == 1:
            if not raises_before_forward:
                model(torch.ones(1))
            raise OSError("disk full")
        loss = model(torch.ones(1)).sum()
        loss.backward()
        return loss

    with pytest.raises((OSError, RuntimeError), match="disk full"):
        LBFGS([model.module.weight]).step(closure)


def fit_all_wrapper_variants():
    original_pre_forward = DistributedDataParallel._pre_forward
    for options in ({}, {"static_graph": True}, {"find_unused_parameters": True}):
        model = DistributedDataParallel(Offset(), **options)
        gc.freeze()
        for raises_before_forward in (False, True):
            check_exception_on_one_rank(model, raises_before_forward)
        for _ in range(2):
            model.module.weight.data.fill_(7)
            assert fit_weighted_mean([model], [model.module.weight]) == pytest.approx(1)
            # The bias has DDP's unweighted mean gradient, for another optimizer to use.
            assert model.module.bias.grad.item() == pytest.approx(-8)
            call_counts = [None, None]
            dist.all_gather_object(call_counts, model.module.call_count.item())
            assert call_counts[0] == call_counts[1]
            check_stock_gradient_sync(model)

    models = [DistributedDataParallel(Offset(), process_group=dist.new_group()) for _ in range(2)]
    params = [model.module.weight for model in models]
    result = fit_weighted_mean(models, params, lambda wrapper: wrapper.forward(torch.ones(1)))
    assert result == pytest.approx(1)
    assert DistributedDataParallel._pre_forward is original_pre_forward

    model = torch.compile(DistributedDataParallel(Offset()), backend="eager")
    assert fit_weighted_mean([model], [model.module.weight]) == pytest.approx(1)

    gc.unfreeze()
    sharded = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    gc.freeze()
    assert sharded in find_fsdp_modules()


def test_weighted_mean_holds_for_subsets_static_graphs_and_several_wrappers():
    run_on_ranks(2, fit_all_wrapper_variants, timeout=90)
