"""The objective is the mean over all rows, however they are split into ranks and batches."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import SumMetric

from tests.helpers.modules import (
    Softmax,
    WeightRecorder,
    fit_model,
    get_status,
    make_digit_loader,
    record_plain_optimizer_iterates,
)
from tests.helpers.problems import (
    fit_sklearn_softmax,
    flatten_weights,
    load_digit_rows,
    max_abs_error,
)
from tests.helpers.processes import run_on_ranks

pytestmark = pytest.mark.slow
ROW_COUNT = 211  # prime, so that the ranks' shards and the batches have unequal sizes


def record_ten_iterates(loader, model=None, **options):
    recorder = WeightRecorder()
    fit_model(model or Softmax(max_iter=1), loader, max_epochs=10, callbacks=[recorder], **options)
    return torch.stack(recorder.weights)


def record_iterates_and_fit(batch_size, shard_history):
    """Return the first ten iterates, and the weights, status and epoch count of a complete fit."""
    loader, seed = make_digit_loader(ROW_COUNT, batch_size, shuffle=True), dist.get_rank()
    iterates = record_ten_iterates(
        loader, Softmax(seed=seed, max_iter=1, shard_history=shard_history)
    )
    model = Softmax(seed=seed, shard_history=shard_history)
    trainer = fit_model(model, loader)
    return iterates, flatten_weights(model), get_status(trainer), trainer.current_epoch


@pytest.mark.parametrize("batch_size", [7, 64, ROW_COUNT])
@pytest.mark.parametrize(
    ("world_size", "shard_history"), [(1, None), (2, None), (2, True), (3, None), (3, True)]
)
def test_iterates_and_optimum_do_not_depend_on_world_size_or_batch_size(
    world_size, shard_history, batch_size
):
    results = run_on_ranks(world_size, record_iterates_and_fit, batch_size, shard_history)
    iterates, weights, status, epochs = results[0]
    expected_iterates = record_plain_optimizer_iterates(ROW_COUNT, 10, max_iter=1)
    assert max_abs_error(iterates, expected_iterates) < 1e-9
    assert max_abs_error(weights, fit_sklearn_softmax(*load_digit_rows(ROW_COUNT))) < 1e-5
    assert status.converged
    assert epochs < 20
    assert all(torch.equal(rank_weights, weights) for _, rank_weights, _, _ in results)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["64-true", "32-true"])
def test_gpu_reaches_optimum(precision):
    is_float64 = precision == "64-true"
    inputs, labels = load_digit_rows(ROW_COUNT)
    model = Softmax() if is_float64 else Softmax().float()
    loader = DataLoader(TensorDataset(inputs if is_float64 else inputs.float(), labels), 64)
    fit_model(model, loader, accelerator="cuda", precision=precision)
    tolerance = 1e-5 if is_float64 else 1e-2
    assert max_abs_error(flatten_weights(model), fit_sklearn_softmax(inputs, labels)) < tolerance


class ReversedBatchSampler(torch.utils.data.BatchSampler):
    def __iter__(self):
        yield from reversed(list(super().__iter__()))


def make_loader_and_options(kind, rows):
    """Return this rank's loader of the given `kind`, and the Trainer options that it needs."""
    dataset = TensorDataset(*load_digit_rows(rows))
    if kind == "batch_size_1":
        return DataLoader(dataset, 1), {}
    if kind == "padding_only_last_batch":
        return DataLoader(dataset, rows // dist.get_world_size()), {}
    if kind == "pre_batched":
        batches = list(zip(*(tensor.tensor_split(5) for tensor in dataset.tensors), strict=True))
        return DataLoader(batches, batch_size=None), {}
    if kind == "custom_sampler":
        return DataLoader(dataset, 4, sampler=DistributedSampler(dataset)), {}
    if kind == "custom_batch_sampler":
        batch_sampler = ReversedBatchSampler(DistributedSampler(dataset), 4, drop_last=False)
        return DataLoader(dataset, batch_sampler=batch_sampler), {"use_distributed_sampler": False}
    if kind == "worker_process":
        worker_options = {
            "num_workers": 1,
            "persistent_workers": True,
            "multiprocessing_context": "fork",
        }
        return DataLoader(dataset, 4, **worker_options), {}
    if kind == "static_graph":
        return DataLoader(dataset, 4), {"strategy": DDPStrategy(static_graph=True)}
    assert kind == "unequal_shards"
    local_data = [tensor.tensor_split([3])[dist.get_rank()] for tensor in dataset.tensors]
    batches = list(zip(*(tensor.tensor_split(2) for tensor in local_data), strict=True))
    return DataLoader(batches, None), {"use_distributed_sampler": False}


def record_iterates_with_loader(kind, rows):
    loader, options = make_loader_and_options(kind, rows)
    return record_ten_iterates(loader, **options)


@pytest.mark.parametrize(
    "kind",
    [
        "batch_size_1",
        "padding_only_last_batch",
        "pre_batched",
        "custom_sampler",
        "custom_batch_sampler",
        "worker_process",
        "static_graph",
        "unequal_shards",
    ],
)
def test_each_row_counts_once_with_any_loader(kind):
    iterates = run_on_ranks(2, record_iterates_with_loader, kind, 23)[0]
    assert max_abs_error(iterates, record_plain_optimizer_iterates(23, 10, max_iter=1)) < 1e-9


def test_supports_more_ranks_than_rows():
    iterates = run_on_ranks(3, record_iterates_with_loader, "batch_size_1", 2)[0]
    assert max_abs_error(iterates, record_plain_optimizer_iterates(2, 10, max_iter=1)) < 1e-9


class RowCountingSoftmax(Softmax):
    def __init__(self):
        super().__init__(max_iter=3)
        self.row_count = SumMetric()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.row_count.update(len(batch[0]))
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss


def count_rows_in_one_epoch(batch_size, drop_last):
    model = RowCountingSoftmax()
    trainer = fit_model(model, make_digit_loader(23, batch_size, drop_last=drop_last), max_epochs=1)
    return model.row_count.compute().item(), trainer.callback_metrics["loss_epoch"].item()


@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 5), (2, 1), (2, 11), (3, 4)])
def test_logs_and_metrics_count_each_row_once(world_size, batch_size):
    inputs, labels = load_digit_rows(23)
    initial_loss = cross_entropy(Softmax().layer(inputs), labels).item()
    for row_count, loss in run_on_ranks(world_size, count_rows_in_one_epoch, batch_size, False):
        assert row_count == 23
        assert loss == pytest.approx(initial_loss, rel=1e-6)


def fit_overstated_length_with_progress_bar():
    class OverstatedLengthStream(torch.utils.data.IterableDataset):
        def __iter__(self):
            local_data = (
                tensor[dist.get_rank() :: 2].tensor_split(2) for tensor in load_digit_rows(23)
            )
            return zip(*local_data, strict=True)

        def __len__(self):
            return 9

    model = RowCountingSoftmax()
    fit_model(
        model, DataLoader(OverstatedLengthStream(), None), max_epochs=2, enable_progress_bar=True
    )
    return flatten_weights(model)


def test_epoch_shorter_than_reported_length_keeps_collectives_in_order():
    weights = run_on_ranks(2, fit_overstated_length_with_progress_bar, timeout=60)[0]
    assert max_abs_error(weights, record_plain_optimizer_iterates(23, 2, max_iter=3)[-1]) < 1e-9


def test_drop_last_matches_stock_lightning():
    assert run_on_ranks(2, count_rows_in_one_epoch, 5, True)[0][0] == 20


def fit_with_unequal_batch_counts(has_length, rows_on_rank_0):
    class BatchStream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(batches)

    local_data = [
        tensor.tensor_split([rows_on_rank_0])[dist.get_rank()] for tensor in load_digit_rows(23)
    ]
    batches = [
        batch
        for batch in zip(*(tensor.split(4) for tensor in local_data), strict=True)
        if len(batch[0])
    ]
    model, loader = RowCountingSoftmax(), DataLoader(batches if has_length else BatchStream(), None)
    model.layer.register_forward_hook(lambda *_: dist.barrier())  # like SyncBatchNorm's collectives
    model.layer.bias.register_hook(lambda _: dist.barrier())
    model.validation_step = lambda batch: model.log("val", 1.0, sync_dist=True)
    trainer = fit_model(
        model, loader, make_digit_loader(4, 2), max_epochs=2, use_distributed_sampler=False
    )
    return (
        flatten_weights(model),
        model.row_count.compute().item(),
        "val" in trainer.callback_metrics,
    )


@pytest.mark.parametrize(("has_length", "rows_on_rank_0"), [(True, 5), (False, 18), (False, 0)])
def test_supports_unequal_batch_counts_across_ranks(has_length, rows_on_rank_0):
    results = run_on_ranks(2, fit_with_unequal_batch_counts, has_length, rows_on_rank_0, timeout=60)
    for weights, row_count, validated in results:
        assert max_abs_error(weights, record_plain_optimizer_iterates(23, 2, max_iter=3)[-1]) < 1e-9
        assert (row_count, validated) == (2 * 23, True)


def fit_and_save_once(directory, epochs, resume):
    model = Softmax(seed=int(resume), max_iter=4, shard_history=True)
    checkpoint_path = directory / "saved.ckpt"
    trainer = fit_model(
        model,
        make_digit_loader(50, 8),
        max_epochs=epochs,
        ckpt_path=checkpoint_path if resume else None,
    )
    if not checkpoint_path.exists():
        trainer.save_checkpoint(checkpoint_path)
    return flatten_weights(model), trainer.global_step


def test_checkpoint_with_sharded_history_resumes_on_any_world_size(tmp_path):
    run_on_ranks(2, fit_and_save_once, tmp_path, 2, False)
    expected, _ = run_on_ranks(2, fit_and_save_once, tmp_path, 4, False)[0]
    for world_size in (1, 2, 3):
        weights, steps = run_on_ranks(world_size, fit_and_save_once, tmp_path, 4, True)[0]
        assert max_abs_error(weights, expected) <= (0 if world_size == 2 else 1e-9)
        assert steps == 4
