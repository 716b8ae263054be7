"""Loaders, hooks and validation give the same results on one rank and on several."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import SumMetric

from lightning_qn.trainer import signals, stop_requests
from tests.helpers.modules import fit_model, make_trainer
from tests.helpers.problems import flatten_weights, max_abs_error
from tests.helpers.processes import run_on_ranks
from tests.helpers.regression import (
    Regression,
    make_hidden_layer_net,
    make_regression_loader,
    make_regression_rows,
    solve_least_squares,
)
from tests.trainer.test_user_hooks import (
    add_hook,
    assert_solves_masked_problem,
    compute_full_loss,
    mask_first_weight,
)


def make_list_loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def split_rows(rows, batch_size):
    inputs, targets = (tensor[rows] for tensor in make_regression_rows())
    return list(zip(inputs.split(batch_size), targets.split(batch_size), strict=True))


def assert_solves_in_one_window(model, loader, **options):
    trainer = fit_model(model, loader, max_epochs=1, **options)
    assert trainer.global_step == 1
    assert (
        max_abs_error(flatten_weights(model), solve_least_squares(*make_regression_rows())) < 1e-7
    )


@pytest.mark.parametrize("index", [0, 2, 4])
@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
def test_none_batch_keeps_whole_epoch_in_one_window(index):
    class Validated(Regression):
        def validation_step(self, batch, batch_idx):
            assert self.global_step == 1

        def val_dataloader(self):
            return make_regression_loader(40)

    batches = split_rows(slice(None), 10)
    batches.insert(index, None)
    assert_solves_in_one_window(Validated(), make_list_loader(batches))


def check_estimated_stepping_batches():
    class Estimating(Regression):
        def configure_optimizers(self):
            self.estimate = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    assert_solves_in_one_window(Estimating(), make_regression_loader(7))
    model, rows = Estimating(), [slice(0, 25), slice(25, 35), slice(35, 40)][dist.get_rank()]
    loader = make_list_loader(split_rows(rows, 5))
    assert_solves_in_one_window(model, loader, use_distributed_sampler=False)
    assert model.estimate == 5


def check_none_batches():
    batches = split_rows(slice(dist.get_rank(), None, 3), 7)
    batches.insert(dist.get_rank(), None)  # first, in the middle and last
    model = Regression()
    model.net.register_forward_hook(lambda *_: dist.barrier())
    assert_solves_in_one_window(model, make_list_loader(batches), use_distributed_sampler=False)


def check_gradient_hooks():
    for hook in ("on_after_backward", "on_before_optimizer_step"):
        assert_solves_masked_problem(add_hook(hook, mask_first_weight))
    gradients = []
    model = add_hook("on_before_optimizer_step", lambda m: gradients.append(m.net.weight.grad + 0))
    expected = torch.autograd.grad(compute_full_loss(model), model.net.weight)
    fit_model(model, make_regression_loader(7), max_epochs=1)
    torch.testing.assert_close(gradients, expected)


def check_errors_reach_all_ranks():
    def clamp_on_one_rank(module):
        if module.global_rank == 1:
            module.net.weight.data.clamp_(min=0)

    with pytest.raises(RuntimeError, match="bounds="):
        fit_model(add_hook("on_train_batch_end", clamp_on_one_rank), make_regression_loader())
    batches = split_rows(slice(dist.get_rank(), None, 3), 7)
    if dist.get_rank() == 2:
        batches[1][0][0, 0] = torch.nan
    with pytest.raises(ValueError, match="in the data of batch 1 of rank 2 "):
        fit_model(Regression(), make_list_loader(batches), use_distributed_sampler=False)


class Evaluated(Regression):
    """A module whose evaluation batches are the values to average."""

    def __init__(self):
        super().__init__(max_iter=1)
        self.metric = SumMetric()

    def validation_step(self, batch, batch_idx):
        (values,) = batch
        self.metric.update(values.sum())
        self.log("mean", values.mean(), sync_dist=True)
        self.log("sum", values.sum(), sync_dist=True, reduce_fx="sum")
        self.log("metric", self.metric)

    test_step = validation_step


def check_evaluation_ignores_padding():
    for row_count, batch_size in [(4, 1), (7, 2), (1, 4)]:
        values = torch.arange(1.0, row_count + 1).square()
        loader = DataLoader(TensorDataset(values), batch_size)
        total = values.sum().item()
        expected = pytest.approx({"mean": total / row_count, "sum": total, "metric": total})
        options = {"max_epochs": 1, "num_sanity_val_steps": 2}
        trainer = fit_model(Evaluated(), make_regression_loader(), loader, **options)
        assert {
            name: trainer.callback_metrics[name].item() for name in expected.expected
        } == expected
        assert make_trainer().validate(Evaluated(), loader, verbose=False) == [expected]
        assert make_trainer().test(Evaluated(), loader, verbose=False) == [expected]


def run_checks():
    check_estimated_stepping_batches()
    check_none_batches()
    check_gradient_hooks()
    check_errors_reach_all_ranks()
    check_evaluation_ignores_padding()


@pytest.mark.slow
def test_three_ranks_match_one_process():
    run_on_ranks(3, run_checks, timeout=100)


def interrupt_long_evaluation(directory):
    """Return the number of batches that ran after SIGTERM, with and without collectives."""
    signals.EVALUATION_GRACE_SECONDS, stop_requests.POLL_SECONDS = 0.0, 0.05
    batch_counts = []
    for has_collectives in (False, True):

        class Slow(Regression):
            slow_batch_count = 0

            def training_step(self, batch, batch_idx, has_collectives=has_collectives):
                if self.is_replaying and self.global_step == 1:
                    if self.slow_batch_count == 0 and self.global_rank == 0:
                        os.kill(os.getpid(), signal.SIGTERM)
                    self.slow_batch_count += 1
                    time.sleep(0.1)
                    if has_collectives:
                        dist.barrier()
                return super().training_step(batch, batch_idx)

        model = Slow(make_hidden_layer_net, max_iter=1)
        checkpoint = OnExceptionCheckpoint(directory, filename=f"{has_collectives}")
        with pytest.raises(SystemExit):
            fit_model(
                model,
                make_regression_loader(1, 80),
                callbacks=checkpoint,
                enable_checkpointing=True,
            )
        batch_counts.append(model.slow_batch_count)
    return batch_counts


@pytest.mark.slow
def test_sigterm_to_one_rank_ends_long_evaluation_on_all_ranks(tmp_path):
    rank_0_counts, rank_1_counts = run_on_ranks(2, interrupt_long_evaluation, tmp_path, timeout=100)
    assert max(*rank_0_counts, *rank_1_counts) < 40  # the batches of one evaluation
    assert rank_0_counts[1] == rank_1_counts[1]
    assert {path.name for path in tmp_path.glob("*.ckpt")} == {"False.ckpt", "True.ckpt"}
