"""Products with sparse batches use a cached transpose and equal the dense products."""

import pytest
import torch
from scipy.sparse import coo_array
from torch import nn
from torch.utils.data import DataLoader

from lightning_qn import SparseRows
from tests.helpers.modules import SupervisedModule, fit_model
from tests.helpers.problems import flatten_weights, max_abs_error

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
FORWARD_FUNCTIONS = {
    "linear": lambda x, layer: layer(x).relu_(),
    "matmul": lambda x, layer: x @ layer.weight.T + layer.bias,
    "mm": lambda x, layer: torch.sparse.mm(x, layer.weight.T) + layer.bias,
    "vector": lambda x, layer: (x @ layer.weight[0])[:, None] + layer.bias,
    "in_place": lambda x, layer: x.mul_(2) @ layer.weight.T + layer.bias,
}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("operation", FORWARD_FUNCTIONS)
def test_torch_sparse_tensors_give_dense_iterates(operation, layout, monkeypatch):
    multiply, multiply_calls = SparseRows.multiply, []

    def record_multiply(*args):
        multiply_calls.append(1)
        return multiply(*args)

    monkeypatch.setattr(SparseRows, "multiply", record_multiply)
    inputs = torch.rand(40, 6).double() * (torch.rand(40, 6) < 0.4)
    targets, final_weights = torch.rand(40, 2).double(), []
    for batch_inputs in (inputs.clone(), inputs.to_sparse(layout=layout)):
        torch.manual_seed(0)
        model = SupervisedModule(nn.Linear(6, 2), max_iter=6)
        model.training_step = lambda batch, model=model: model.loss_fn(
            FORWARD_FUNCTIONS[operation](batch[0], model.net), batch[1]
        )
        fit_model(model, DataLoader([(batch_inputs, targets)], None), max_epochs=1)
        final_weights.append(flatten_weights(model))
    assert max_abs_error(*final_weights) < 1e-10
    assert bool(multiply_calls) == (operation != "in_place")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 3)])
def test_sparse_rows_have_first_and_second_derivatives(shape, device):
    rows = SparseRows(coo_array([[1, 0, 0, 2], [0, 0, 0, 0], [0, 3, 0, 4]]))
    weights = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    assert max_abs_error(rows @ weights, rows.to_dense().to(weights) @ weights) < 1e-14
    assert torch.autograd.gradgradcheck(lambda w: (rows @ w).sin(), [weights], nondet_tol=1e-12)
