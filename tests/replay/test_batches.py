"""Batches of any structure and origin are replayed unchanged."""

from threading import Lock
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tests.helpers.modules import (
    DataclassBatch,
    Softmax,
    assert_fit_matches_plain_optimizer,
    make_digit_loader,
)
from tests.helpers.problems import load_digit_rows


def test_step_may_modify_batch_in_place():
    class InPlaceSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0].mul_(2) / 2, batch[1]), batch_idx)

    assert_fit_matches_plain_optimizer(InPlaceSoftmax(max_iter=5), make_digit_loader(40, 16))


def test_loader_may_reuse_its_buffers():
    class BufferReusingDataset(IterableDataset):
        def __iter__(self):
            inputs, labels = torch.empty(10, 64).double(), torch.empty(10).long()
            for batch in zip(*(tensor.split(10) for tensor in load_digit_rows(40)), strict=True):
                yield inputs.copy_(batch[0]), labels.copy_(batch[1])

        def __len__(self):
            return 4

    assert_fit_matches_plain_optimizer(Softmax(max_iter=5), BufferReusingDataset())


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, y: {"name": "a", "x": x, "y": y}, lambda batch: (batch["x"], batch["y"])),
        (lambda x, y: {"x": x, "y": y}, lambda batch: (batch.pop("x"), batch.pop("y"))),
        (lambda x, y: SimpleNamespace(x=x, y=y, lock=Lock()), lambda batch: (batch.x, batch.y)),
        (DataclassBatch, lambda batch: (batch.inputs, batch.labels)),
        (lambda x, y: [torch.tensor(0), [x], y], lambda batch: (batch[1][0], batch[2])),
    ],
    ids=["dict", "mutated_dict", "unpicklable_namespace", "dataclass", "nested_list"],
)
def test_replays_batches_of_any_structure(pack, unpack):
    class UnpackingSoftmax(Softmax):
        def training_step(self, batch):
            return {"loss": super().training_step(unpack(batch), 0), "other": 1}

    batches = [pack(*batch) for batch in make_digit_loader(40, 16)]
    assert_fit_matches_plain_optimizer(UnpackingSoftmax(max_iter=5), DataLoader(batches, None))


def test_graph_batch_weight_is_target_count():
    class GraphBatch:
        """A batch in PyTorch Geometric's layout, in which each graph has `label + 1` nodes."""

        def __init__(self, inputs, labels):
            self.batch = torch.repeat_interleave(labels + 1)
            self.x, self.y, self.num_graphs = inputs[self.batch], labels, len(labels)

    class PoolingSoftmax(Softmax):
        def training_step(self, graphs, batch_idx):
            graphs.x = graphs.x / (graphs.y + 1)[graphs.batch, None]  # reassigns an attribute
            pooled = torch.zeros(graphs.num_graphs, 64).index_add(0, graphs.batch, graphs.x)
            return super().training_step((pooled, graphs.y), batch_idx)

    loader = make_digit_loader(40, 16, collate_fn=lambda rows: GraphBatch(*default_collate(rows)))
    assert_fit_matches_plain_optimizer(PoolingSoftmax(max_iter=5), loader)


def test_replays_batches_from_multiple_loaders():
    class MultiLoaderSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch["inputs"], batch["labels"]), batch_idx)

    inputs, labels = load_digit_rows(40)
    loaders = {"inputs": DataLoader(inputs, 16), "labels": DataLoader(labels, 16)}
    assert_fit_matches_plain_optimizer(MultiLoaderSoftmax(max_iter=5), loaders)


def test_replays_batches_created_in_inference_mode():
    with torch.inference_mode():
        batches = [(inputs.clone(), labels.clone()) for inputs, labels in make_digit_loader(40, 16)]

    class CloningSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            return super().training_step([tensor.clone() for tensor in batch], batch_idx)

    assert_fit_matches_plain_optimizer(CloningSoftmax(max_iter=5), DataLoader(batches, None))
