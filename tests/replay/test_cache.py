"""The batch cache: replay from host memory and disk is exact, and memory use stays bounded."""

import gc
import os
import resource
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import DataLoader, IterableDataset

from lightning_qn import LBFGS, CacheBudget, QuasiNewtonMixin
from tests.helpers.modules import (
    DataclassBatch,
    Softmax,
    StochasticNetwork,
    assert_fit_matches_plain_optimizer,
    fit_model,
    make_digit_loader,
)
from tests.helpers.problems import flatten_weights, load_digit_rows, max_abs_error
from tests.helpers.processes import run_on_ranks

MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux memory statistics")


def test_replays_nested_sparse_and_numpy_batches_from_disk(messages):
    class UnpackingSoftmax(Softmax):
        qn_cache = CacheBudget(host=0)

        def training_step(self, batch, batch_idx):
            inputs = batch["rows"].inputs.to_dense().mul_(batch["factor"][0]) / 2
            return super().training_step((inputs, batch["rows"].labels), batch_idx)

    factor = torch.tensor([2.0]).numpy()
    batches = [
        {"rows": DataclassBatch(x.to_sparse(), y), "factor": factor}
        for x, y in make_digit_loader(40, 16)
    ]
    assert_fit_matches_plain_optimizer(
        UnpackingSoftmax(max_iter=5),
        DataLoader(batches, None, collate_fn=lambda batch: batch),
        precision="32-true",
    )
    assert messages.text.count("replayed from disk") >= 1


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [CacheBudget(), CacheBudget(0), CacheBudget(10_000, 10_000)])
def test_replays_batches_on_gpu_from_host_and_disk(budget):
    model = Softmax(max_iter=5)
    model.qn_cache = budget
    assert_fit_matches_plain_optimizer(model, make_digit_loader(40, 8), accelerator="cuda")


def test_large_repeated_batch_is_copied_only_in_first_window():
    class CopyDetectingSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            is_copy = batch[0].data_ptr() != data[0].data_ptr()
            self.was_copied_by_epoch[self.current_epoch] |= is_copy
            return super().training_step(batch, batch_idx)

    data, model = load_digit_rows(600), CopyDetectingSoftmax(max_iter=5)
    model.was_copied_by_epoch = [False, False]
    assert_fit_matches_plain_optimizer(model, DataLoader([data], None), rows=600)
    assert model.was_copied_by_epoch == [True, False]


def test_exceeding_disk_budget_raises_error_with_remedies():
    model = Softmax()
    model.qn_cache = CacheBudget(host=0, disk=20_000)
    with pytest.raises(RuntimeError, match=r"qn_window.*CacheBudget"):
        fit_model(model, make_digit_loader(80, 16))


class RandomBatchStream(IterableDataset):
    """A stream of `batch_count` random batches of 2 MiB each."""

    def __init__(self, batch_count):
        self.batch_count = batch_count

    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        return (torch.rand(1024, 512, generator=generator) for _ in range(self.batch_count))


class LinearRegression(QuasiNewtonMixin, LightningModule):
    def __init__(self, budget):
        super().__init__()
        self.qn_cache, self.weights = budget, torch.nn.Parameter(torch.zeros(512))

    def training_step(self, batch):
        return (batch @ self.weights - batch[:, 0]).square().mean()

    def configure_optimizers(self):
        return LBFGS(self.parameters(), max_iter=2)


def fit_256_mib_epoch(host_budget):
    """Return the weights, the growth of peak memory in MiB, and the remaining cache files."""
    os.mkdir("cache")
    peak_mib = []
    for batch_count, budget in [(3, 0), (128, host_budget)]:  # the first fit is a warm-up
        model = LinearRegression(CacheBudget(host=budget, folder="cache"))
        loader = DataLoader(RandomBatchStream(batch_count), None)
        fit_model(model, loader, max_epochs=2, precision="32-true")
        peak_mib.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return flatten_weights(model), peak_mib[1] - peak_mib[0], os.listdir("cache")


@pytest.mark.slow
@linux_only
def test_epoch_of_four_times_host_budget_gives_same_iterates_within_budget():
    ((expected, unbounded_growth, _),) = run_on_ranks(1, fit_256_mib_epoch, 1024 * MIB)
    ((weights, growth, files),) = run_on_ranks(1, fit_256_mib_epoch, 64 * MIB)
    assert max_abs_error(weights, expected) == 0
    assert growth < 1.3 * 64 < 200 < unbounded_growth
    assert files == []


class MemoryRecorder(Callback):
    """A callback that records (resident bytes, Python object count) in two epochs."""

    def __init__(self):
        self.samples = []

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch in (199, 1999):
            gc.collect()
            object_count = len(gc.get_objects())  # first: this list itself takes megabytes
            page_count = int(Path("/proc/self/statm").read_text().split()[1])
            self.samples.append((page_count * resource.getpagesize(), object_count))


def record_memory_during_long_fit():
    model = StochasticNetwork(lambda params: LBFGS(params, max_iter=1, history_size=5))
    recorder = MemoryRecorder()
    fit_model(
        model,
        DataLoader(list(make_digit_loader(16, 8)), None),
        min_epochs=2000,
        max_epochs=2000,
        callbacks=recorder,
        limit_val_batches=0,
    )
    return recorder.samples


@pytest.mark.slow
@linux_only
def test_memory_does_not_grow_over_2000_epochs():
    (samples,) = run_on_ranks(1, record_memory_during_long_fit)
    (early_bytes, early_object_count), (late_bytes, late_object_count) = samples
    assert late_bytes - early_bytes < 2 * MIB
    assert late_object_count - early_object_count < 200
