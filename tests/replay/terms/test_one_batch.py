"""The objective has the loss and the gradient that plain torch gives on one batch of all rows."""

import random

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

from tests.helpers.loss_terms import (
    TERMS,
    TermModule,
    add_terms,
    assert_same_evaluation,
    evaluate_first_window,
    evaluate_one_batch,
    make_loader,
    make_rows,
)
from tests.helpers.processes import run_on_ranks


def check_loss(compute_loss, loaders, rows, label="", **options):
    actual = evaluate_first_window(TermModule(compute_loss), loaders, **options)
    assert_same_evaluation(actual, evaluate_one_batch(TermModule(compute_loss), rows), label)


def check_random_compositions(seed, count, **options):
    generator = random.Random(seed)
    for _ in range(count):
        names = generator.sample(sorted(TERMS), generator.randint(2, 4))
        coefficients = [generator.uniform(0.1, 3) for _ in names]
        rows = make_rows(generator.randint(13, 25), seed=generator.randrange(1000))
        batch_size = generator.choice([1, 2, 3, 4, 7, 12])
        loader = make_loader(rows, batch_size)
        check_loss(add_terms(names, coefficients), loader, rows, (names, batch_size), **options)


def add_loader_terms(module, batch):
    interior, boundary = batch["interior"], batch["boundary"]
    loss = TERMS["sum_over_length"](module, module.net(interior["x"]), interior)
    loss = loss + TERMS["penalty"](module, None, None)
    output = module.net(boundary["x"])
    names = ("mean", "half_sum", "sum_over_length", "masked_mean")
    return loss + sum(TERMS[name](module, output, boundary) for name in names)


def check_unequal_loaders(keys, **options):
    rows = {"interior": make_rows(25), "boundary": make_rows(7, seed=1)}
    batch_sizes = {"interior": 3, "boundary": 2}
    loaders = {key: make_loader(rows[key], batch_sizes[key], shuffle=True) for key in keys}
    check_loss(add_loader_terms, loaders, rows, **options)


def check_on_ranks(world_size):
    options = {"strategy": "ddp", "devices": world_size}
    check_random_compositions(world_size, 8, **options)
    check_unequal_loaders(("boundary", "interior"), **options)
    rows = make_rows(2)  # so that a third rank has none
    check_loss(add_terms(["sum", "class_weights"]), make_loader(rows, 2), rows, **options)


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("name", TERMS)
def test_single_term_matches_one_batch(name, batch_size):
    rows = make_rows(11)
    check_loss(add_terms([name]), make_loader(rows, batch_size), rows)


@pytest.mark.slow
def test_random_compositions_match_one_batch():
    check_random_compositions(seed=1, count=20)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
def test_random_compositions_match_one_batch_on_several_ranks(world_size):
    run_on_ranks(world_size, check_on_ranks, world_size)


@pytest.mark.parametrize("keys", [("interior", "boundary"), ("boundary", "interior")])
def test_rows_of_cycled_loader_count_once(keys):
    check_unequal_loaders(keys)


@pytest.mark.parametrize("short_row_count", [3, 7, 15])
def test_rows_of_cycled_stream_count_once(short_row_count):
    class Stream(IterableDataset):
        def __init__(self, rows):
            self.loader = make_loader(rows, 4)

        def __iter__(self):
            return iter(self.loader)

    rows = {"interior": make_rows(20), "boundary": make_rows(short_row_count, seed=1)}
    loaders = {key: DataLoader(Stream(value), batch_size=None) for key, value in rows.items()}
    check_loss(add_loader_terms, loaders, rows)


def test_exhausted_loader_adds_nothing():
    def compute_loss(module, batch):
        return sum(add_terms(["mean"])(module, part) for part in batch.values() if part)

    rows = {"short": make_rows(7, seed=1), "long": make_rows(20)}
    loaders = {key: make_loader(value, 4) for key, value in rows.items()}
    check_loss(compute_loss, CombinedLoader(loaders, "max_size"), rows)


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum, lambda e: e.sum() / e.shape[1]])
def test_sequence_first_batches_match_one_batch(reduce):
    torch.manual_seed(0)
    inputs, targets = torch.randn(6, 17, 4).double(), torch.randn(6, 17, 3).double()
    batches = list(zip(inputs.split(7, dim=1), targets.split(7, dim=1), strict=True))

    def compute_loss(module, batch):
        return reduce((module.net(batch[0].cumsum(0)) - batch[1]).square())

    check_loss(compute_loss, DataLoader(batches, batch_size=None), (inputs, targets))


@pytest.mark.parametrize("row_count", [6, 8])
def test_first_tensor_need_not_hold_rows(row_count):
    rows, class_weights = make_rows(row_count), torch.tensor([1.0, 2.0, 7.0]).double()
    batches = [
        (class_weights, *pair)
        for pair in zip(rows["x"].split(3), rows["label"].split(3), strict=True)
    ]

    def compute_loss(module, batch):
        return functional.cross_entropy(module.net(batch[1]), batch[2], batch[0])

    loader = DataLoader(batches, batch_size=None)
    check_loss(compute_loss, loader, (class_weights, rows["x"], rows["label"]))


def test_one_loader_may_hold_two_sets_of_rows():
    inputs = make_rows(30)["x"]
    first, second = inputs[:18], inputs[18:]
    batches = list(zip(first.split([8, 8, 2]), second.split([2, 3, 7]), strict=True))

    def compute_loss(module, batch):
        return module.net(batch[0]).square().mean() + (module.net(batch[1]) - 1).square().mean()

    check_loss(compute_loss, DataLoader(batches, batch_size=None), (first, second))


def test_batch_may_hold_tensor_subclass():
    class Points(torch.Tensor):
        pass

    def compute_loss(module, batch):
        inputs = Points(batch[0].as_subclass(torch.Tensor) * 2)
        return module.net(inputs).square().sum().as_subclass(torch.Tensor)

    inputs = make_rows()["x"]
    batches = [(Points(part),) for part in inputs.split(10)]
    check_loss(compute_loss, DataLoader(batches, batch_size=None), (Points(inputs),))


def test_loop_over_rows_matches_one_batch():
    def compute_loss(module, batch):
        return sum(module.net(row).square().sum() for row in batch["x"])

    rows = make_rows()
    check_loss(compute_loss, make_loader(rows, 10), rows)


def test_stacked_terms_match_one_batch():
    def compute_loss(module, batch):
        output = module.net(batch["x"])
        terms = torch.stack(
            [TERMS[name](module, output, batch) for name in ("sum", "ignore_index")]
        )
        return (torch.tensor([0.5, 2.0]) * terms).mean()

    rows = make_rows()
    check_loss(compute_loss, make_loader(rows, 4), rows)


def test_terms_are_found_through_dropout():
    def compute_loss(module, batch):
        output = module.net(batch["x"])
        noise = functional.dropout(output, 0.5) + torch.randn_like(output)
        return TERMS["sum"](module, output, batch) + 1e-14 * noise.square().sum()

    rows = make_rows()
    check_loss(compute_loss, make_loader(rows, 4), rows)


def test_terms_are_found_under_autocast():
    def create_module():
        return TermModule(add_terms(["sum", "ignore_index"])).float()

    rows = {key: t.float() if t.is_floating_point() else t for key, t in make_rows().items()}
    actual = evaluate_first_window(create_module(), make_loader(rows, 4), precision="bf16-mixed")
    expected = evaluate_one_batch(create_module(), rows)
    assert actual[0] == pytest.approx(expected[0], rel=0.01)
    assert (actual[1] - expected[1]).norm() < 0.02 * expected[1].norm()


@pytest.mark.slow
def test_terms_are_found_in_compiled_code():
    compute_loss = add_terms(["sum", "ignore_index"])
    module, rows = TermModule(torch.compile(compute_loss, backend="eager")), make_rows(24)
    module.net[1] = torch.compile(nn.Tanh(), backend="eager")
    actual = evaluate_first_window(module, make_loader(rows, 6))
    assert_same_evaluation(actual, evaluate_one_batch(TermModule(compute_loss), rows))
