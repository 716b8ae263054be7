"""Flattening parameters of any dtype and memory layout, and changes to them between steps."""

import pytest
import torch

from tests.helpers.problems import flatten_weights, make_closure, max_abs_error, step_until_finished


def test_optimizes_mixed_dtypes_layouts_and_sparse_gradients(method):
    initial_values = [
        torch.randn(3),
        torch.randn(2, dtype=torch.complex128),
        torch.randn(2, 3, 2, 2, dtype=torch.float64).to(memory_format=torch.channels_last),
        torch.randn(3, 2, dtype=torch.float64).T,
        torch.randn((), dtype=torch.float64),
    ]
    params = [torch.nn.Parameter(value) for value in initial_values]
    targets = [torch.randn_like(param) for param in params]
    embedding = torch.nn.Embedding(3, 2, sparse=True)
    unused, frozen = torch.ones(2, requires_grad=True), torch.ones(1000)
    optimizer = method([*params, embedding.weight, unused, frozen])

    def compute_loss():
        errors = [
            (param - target).abs().square().sum()
            for param, target in zip(params, targets, strict=True)
        ]
        return sum(errors) + embedding(torch.tensor([1])).square().sum()

    step_until_finished(optimizer, make_closure(optimizer, compute_loss))
    for param, target in zip(params, targets, strict=True):
        torch.testing.assert_close(param, target, atol=1e-5, rtol=0)
    assert max_abs_error(embedding.weight[1], 0) < 1e-5
    assert unused.tolist() == [1, 1]
    assert optimizer.prepare().parameter_count < 100


def test_supports_freezing_new_groups_and_dtype_change_between_steps(method):
    first, second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)
    optimizer, inputs = method(first.parameters(), max_iter=2), torch.randn(20, 3)
    closure = make_closure(optimizer, lambda: (second(first(inputs)) - 1).square().mean())
    optimizer.step(closure)
    first.requires_grad_(False).double()
    optimizer.add_param_group({"params": second.double().parameters()})
    inputs, frozen_weights = inputs.double(), flatten_weights(first)
    assert step_until_finished(optimizer, closure).loss < 1e-20
    assert torch.equal(flatten_weights(first), frozen_weights)


@pytest.mark.parametrize(
    ("param", "message"),
    [
        (torch.zeros(1), "no parameter requires a gradient"),
        (torch.zeros(1, dtype=torch.float16, requires_grad=True), "float32 or float64"),
    ],
)
def test_rejects_unsupported_parameters(method, param, message):
    with pytest.raises(ValueError, match=message):
        method([param]).step(lambda: 0.0)
