"""Mini-batch training, in which a window is a fixed number of batches."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_qn import LBFGS, SSBroyden
from tests.helpers.modules import (
    Softmax,
    fit_model,
    get_status,
    make_digit_loader,
    record_plain_optimizer_iterates,
)
from tests.helpers.problems import (
    compute_softmax_objective,
    fit_sklearn_softmax,
    flatten_weights,
    load_digit_rows,
    max_abs_error,
)
from tests.helpers.processes import run_on_ranks

ROW_COUNT = 100


def fit_with_window(window_size, loader, model=None, **options):
    """Fit with `qn_window = window_size`, and return the weights, status and step count."""
    model = model or Softmax()
    model.qn_window = window_size
    trainer = fit_model(model, loader, **options)
    return flatten_weights(model), get_status(trainer), trainer.global_step


def compute_optimal_loss():
    return compute_softmax_objective(fit_sklearn_softmax(*load_digit_rows(ROW_COUNT)), ROW_COUNT)


@pytest.mark.slow
@pytest.mark.parametrize("method", [LBFGS, SSBroyden])
def test_damped_steps_approach_full_batch_optimum_and_undamped_steps_do_not(method):
    optimal_loss, relative_excess = compute_optimal_loss(), {}
    for damping in (True, False):
        model = Softmax(method)
        model.qn_damping = damping
        weights, status, step_count = fit_with_window(
            2, make_digit_loader(ROW_COUNT, 5, shuffle=True), model, max_epochs=12
        )
        relative_excess[damping] = compute_softmax_objective(weights, ROW_COUNT) / optimal_loss - 1
        assert (status.iterations <= 3 * step_count) == damping
    assert relative_excess[True] < 0.2
    assert relative_excess[False] > 5 * relative_excess[True]


def test_damping_does_not_depend_on_loss_scale():
    class ScaledSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            return self.scale * super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return LBFGS(self.parameters(), line_search_fn="backtracking")

    final_weights = []
    for scale in (2.0**-20, 2.0**20):
        ScaledSoftmax.scale = scale
        weights, *_ = fit_with_window(1, make_digit_loader(40, 8), ScaledSoftmax(), max_epochs=2)
        final_weights.append(weights)
    assert max_abs_error(*final_weights) < 1e-9


def test_window_covering_entire_epoch_is_not_damped():
    weights, *_ = fit_with_window(9, make_digit_loader(40, 16), Softmax(max_iter=5), max_epochs=2)
    assert max_abs_error(weights, record_plain_optimizer_iterates(40, 2, max_iter=5)[-1]) < 1e-10


def fit_with_distributed_sampler(batch_size):
    sampler = torch.utils.data.DistributedSampler(range(48), shuffle=False)
    return fit_with_window(2, make_digit_loader(48, batch_size, sampler=sampler), max_epochs=2)[0]


@pytest.mark.slow
def test_two_ranks_match_one_rank_with_double_batch_size():
    expected, *_ = fit_with_window(2, make_digit_loader(48, 8), max_epochs=2)
    assert max_abs_error(run_on_ranks(2, fit_with_distributed_sampler, 4)[0], expected) < 1e-9


def test_approaches_optimum_on_infinite_stream():
    class InfiniteStream(IterableDataset):
        def __iter__(self):
            return itertools.cycle(make_digit_loader(ROW_COUNT, 10))

    weights, _, step_count = fit_with_window(3, DataLoader(InfiniteStream(), None), max_steps=60)
    assert step_count == 60
    assert compute_softmax_objective(weights, ROW_COUNT) < 1.1 * compute_optimal_loss()
