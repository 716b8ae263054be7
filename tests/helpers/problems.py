"""Problems with known solutions, and helpers to run an optimizer on them."""

import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy

from lightning_qn import LBFGS
from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.moments import LinearLayer, MomentSketch

WEIGHT_DECAY = 1e-3
SHARDED_ROW_COUNT = 301


def rosenbrock(x, b=100):
    return ((1 - x[:-1]) ** 2 + b * (x[1:] - x[:-1] ** 2) ** 2).sum()


def make_closure(optimizer, loss_fn):
    def closure():
        optimizer.zero_grad()
        loss = loss_fn()
        loss.backward()
        return loss

    return closure


def make_problem(function, start, dtype=torch.float64, method=LBFGS, **options):
    """Return a parameter `x` set to `start`, its optimizer, and a closure for `function(x)`."""
    x = torch.tensor(start, dtype=dtype, requires_grad=True)
    optimizer = method([x], **options)
    return x, optimizer, make_closure(optimizer, lambda: function(x))


def step_until_finished(optimizer, closure, **step_options):
    """Step until the run has finished, and return the final status."""
    for _ in range(500):
        optimizer.step(closure, **step_options)
        if optimizer.status.finished:
            return optimizer.status
    raise AssertionError(f"The run did not finish in 500 steps: {optimizer.status}")


def minimize(function, start, dtype=torch.float64, **options):
    """Minimize `function` from `start`, and return the solution and the final status."""
    x, optimizer, closure = make_problem(function, start, dtype, **options)
    status = step_until_finished(optimizer, closure)
    return x.detach(), status


def load_digit_rows(rows):
    """Return the first `rows` digits: float64 pixels in [0, 1] of shape (rows, 64), and labels."""
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels[:rows] / 16), torch.tensor(labels[:rows])


def make_softmax_layer(seed=0):
    """Return a 64 x 10 linear layer whose weights and biases sum to 0 over the classes.

    Softmax gradients preserve these sums, so the fit converges to scikit-learn's solution.
    """
    torch.manual_seed(seed)
    layer = torch.nn.Linear(64, 10, dtype=torch.float64)
    torch.nn.init.zeros_(layer.bias)
    layer.weight.data -= layer.weight.data.mean(0)
    return layer


def compute_input_moments(inputs, layer):
    sketch = MomentSketch(LinearLayer(0, None if layer.bias is None else 1, False), layer.weight)
    sketch.add(inputs)
    return sketch.compute_moments(Communicator(inputs.device, distributed=False))


def make_softmax_groups(layer):
    return [{"params": [layer.weight], "weight_decay": WEIGHT_DECAY}, {"params": [layer.bias]}]


def make_sharded_softmax_problem(device="cpu", **options):
    """Return this rank's layer, optimizer, closure and row count.

    The ranks have different initial weights and unequal shards of `SHARDED_ROW_COUNT` rows.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    split_indices = [40, 111][: world_size - 1]
    inputs, labels = (
        tensor.tensor_split(split_indices)[rank].to(device)
        for tensor in load_digit_rows(SHARDED_ROW_COUNT)
    )
    layer = make_softmax_layer(seed=rank).to(device)
    optimizer = LBFGS(make_softmax_groups(layer), **options)
    closure = make_closure(optimizer, lambda: cross_entropy(layer(inputs), labels))
    return layer, optimizer, closure, len(labels)


def compute_softmax_objective(weights, rows):
    """Return the float64 penalized loss of the flattened `weights` on the first `rows` digits."""
    inputs, labels = load_digit_rows(rows)
    weights = weights.double()
    matrix, bias = weights[:640].view(10, 64), weights[640:]
    loss = cross_entropy(inputs @ matrix.T + bias, labels)
    return (loss + WEIGHT_DECAY / 2 * matrix.square().sum()).item()


def fit_sklearn_softmax(inputs, labels, decay=WEIGHT_DECAY):
    """Return scikit-learn's solution as flattened weights followed by zero-mean intercepts."""
    model = LogisticRegression(C=1 / decay / len(inputs), solver="newton-cholesky", tol=1e-13)
    model.fit(inputs.numpy(), labels.numpy())
    return torch.tensor(np.append(model.coef_, model.intercept_ - model.intercept_.mean()))


def flatten_weights(module):
    return torch.cat([param.detach().flatten().cpu() for param in module.parameters()])


def max_abs_error(actual, expected):
    actual = torch.as_tensor(actual, dtype=torch.float64)
    expected = torch.as_tensor(expected, dtype=torch.float64)
    return (actual - expected).abs().max().item()
