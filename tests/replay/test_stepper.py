"""`WindowStepper` on a plain `nn.Module`, without a Trainer."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from lightning_qn import LBFGS, Adam
from lightning_qn.distributed.communicator import Communicator
from lightning_qn.replay.evaluator import StepHooks
from lightning_qn.replay.reduction import ReducedLoss, WeightedMeanReducer
from lightning_qn.replay.step_state import StepperState
from lightning_qn.replay.stepper import WindowStepper

CPU = torch.device("cpu")
BATCH_SIZES = [16, 3, 21]


def make_rows():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(sum(BATCH_SIZES), 4, generator=generator, dtype=torch.float64)
    return rows[:, :3], rows[:, 3:]


def make_batches():
    inputs, targets = make_rows()
    return list(zip(inputs.split(BATCH_SIZES), targets.split(BATCH_SIZES), strict=True))


def make_network(*middle_layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle_layers, nn.Tanh(), nn.Linear(4, 1)).double()


def make_stepper(module, optimizer, **options):
    return WindowStepper(
        module,
        optimizer,
        forward=lambda batch: mse_loss(module(batch[0]), batch[1]),
        backward=torch.Tensor.backward,
        device=CPU,
        communicator=Communicator(CPU, distributed=False),
        **options,
    )


def add_all_batches(stepper):
    for batch in make_batches():
        stepper.add_batch(batch, weight=len(batch[0]))


def step_with_closure(optimizer, compute_loss):
    def closure():
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    optimizer.step(closure)


def flatten_parameters(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def assert_same_parameters(actual, expected):
    torch.testing.assert_close(
        flatten_parameters(actual), flatten_parameters(expected), rtol=0, atol=1e-10
    )


class SumReducer:
    """The unweighted sum of the batches' losses."""

    total_weight = 1.0

    def __init__(self):
        self._sum = 0.0

    def add(self, loss, weight):
        self._sum = self._sum + loss.detach()
        return 1.0

    def reduce(self, total_weight):
        return ReducedLoss(self._sum)


def test_iterates_match_one_batch():
    module, reference = make_network(), make_network()
    stepper = make_stepper(module, LBFGS(module.parameters(), max_iter=4))
    reference_optimizer = LBFGS(reference.parameters(), max_iter=4)
    inputs, targets = make_rows()
    for _ in range(3):
        add_all_batches(stepper)
        assert not stepper.step()
        step_with_closure(reference_optimizer, lambda: mse_loss(reference(inputs), targets))
        assert_same_parameters(module, reference)


def test_custom_reducer_defines_the_objective():
    module, reference = make_network(), make_network()
    optimizer = LBFGS(module.parameters(), max_iter=4)
    stepper = make_stepper(module, optimizer, make_reducer=SumReducer)
    reference_optimizer = LBFGS(reference.parameters(), max_iter=4)

    def compute_summed_loss():
        return sum(mse_loss(reference(inputs), targets) for inputs, targets in make_batches())

    for _ in range(3):
        add_all_batches(stepper)
        stepper.step()
        step_with_closure(reference_optimizer, compute_summed_loss)
        assert_same_parameters(module, reference)
    assert optimizer.status.loss == pytest.approx(compute_summed_loss().item(), rel=1e-10)


def test_linear_model_stops_at_least_squares_solution():
    module = nn.Linear(3, 1, bias=False).double()
    optimizer = LBFGS(module.parameters())
    stepper = make_stepper(module, optimizer)
    for _ in range(10):
        add_all_batches(stepper)
        if is_solved := stepper.step():
            break
    assert is_solved
    assert optimizer.preconditioned
    expected = torch.linalg.lstsq(*make_rows()).solution.T
    torch.testing.assert_close(module.weight.detach(), expected, rtol=0, atol=1e-7)


def test_padding_batch_does_not_count():
    module, reference = make_network(), make_network()
    stepper = make_stepper(module, LBFGS(module.parameters(), max_iter=4))
    stepper.add_padding_batch(make_batches()[0])
    add_all_batches(stepper)
    stepper.step()
    inputs, targets = make_rows()
    step_with_closure(
        LBFGS(reference.parameters(), max_iter=4), lambda: mse_loss(reference(inputs), targets)
    )
    assert_same_parameters(module, reference)


def test_replays_leave_counters_and_random_state_unchanged():
    batch_norm = nn.BatchNorm1d(4)
    module = make_network(batch_norm, nn.Dropout(0.2))
    optimizer = LBFGS(module.parameters(), max_iter=4)
    stepper = make_stepper(module, optimizer)
    add_all_batches(stepper)
    random_state = torch.get_rng_state()
    stepper.step()
    assert optimizer.status.iterations == 4
    assert batch_norm.num_batches_tracked == len(BATCH_SIZES)
    torch.testing.assert_close(batch_norm.running_mean, module[0](make_rows()[0]).mean(0))
    assert torch.equal(torch.get_rng_state(), random_state)


def test_state_holds_step_start_only_during_a_step():
    module = make_network()
    initial_weight = module[0].weight.detach().clone()
    stepper = make_stepper(module, LBFGS(module.parameters(), max_iter=4))
    assert stepper.state == StepperState()
    add_all_batches(stepper)
    states = []
    stepper.step(hooks=StepHooks(on_iteration=lambda: states.append(stepper.state)))
    assert states
    assert all(torch.equal(state.step_start.weights[0], initial_weight) for state in states)
    assert stepper.state.step_start is None
    assert stepper.state.max_loss > 0
    assert stepper.window is None


def test_rejects_first_order_optimizer():
    module = make_network()
    with pytest.raises(TypeError, match="optimizer must be a ClosureOptimizer, got Adam"):
        make_stepper(module, Adam(module.parameters()))


def test_weighted_mean_without_gradients_ignores_zero_weights():
    reducer, communicator = WeightedMeanReducer(), Communicator(CPU, distributed=False)
    assert reducer.compute_global_mean(communicator) is None
    for loss, weight in [(torch.nan, 0), (1.0, 3), (5.0, 1)]:
        reducer.add(torch.tensor(loss), weight)
    assert reducer.compute_global_mean(communicator) == 2.0


@pytest.mark.slow
def test_fit_imports_neither_lightning_nor_torchmetrics():
    script = (
        "import sys\n"
        "from tests.replay.test_stepper import test_iterates_match_one_batch\n"
        "test_iterates_match_one_batch()\n"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True, timeout=200
    )
    assert not set(output.split()) & {"lightning", "pytorch_lightning", "torchmetrics"}
