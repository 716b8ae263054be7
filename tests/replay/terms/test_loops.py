"""Losses that loop over classes, on batches that lack some classes."""

import logging

import pytest
import torch

from tests.helpers.loss_terms import (
    TermModule,
    assert_same_evaluation,
    evaluate_first_window,
    evaluate_one_batch,
    make_loader,
    make_rows,
)

FALLBACK_MESSAGE = "weighted mean of the batches' losses"


def add_unique_class_means(errors, labels):
    return sum(errors[labels == label].mean() for label in labels.unique())


def add_listed_class_means(errors, labels):
    return sum(errors[labels == label].mean() for label in set(labels.tolist()))


def average_guarded_class_means(errors, labels):
    masks = [labels == label for label in range(3)]
    return torch.stack([errors[mask].mean() for mask in masks if mask.any()]).mean()


def add_masked_class_means(errors, labels):
    masks = [labels == label for label in labels.unique()]
    return sum((errors * mask).sum() / mask.sum() for mask in masks)


def add_class_means_by_python_count(errors, labels):
    masks = [labels == label for label in labels.unique()]
    return sum((errors * mask).sum() / mask.sum().item() for mask in masks)


def add_unique_class_sums(errors, labels):
    return sum(errors[labels == label].sum() for label in labels.unique())


def add_all_class_means(errors, labels):
    masks = [labels == label for label in range(3)]
    return sum((errors * mask).sum() / mask.sum().clamp(min=1) for mask in masks)


def create_module(reduce_errors):
    return TermModule(
        lambda module, batch: reduce_errors(module.net(batch["x"]).square().sum(1), batch["label"])
    )


def make_class_rows():
    return {**make_rows(12), "label": torch.tensor([0] * 8 + [1] * 2 + [2] * 2)}


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@pytest.mark.parametrize(
    "reduce_errors",
    [
        add_unique_class_means,
        add_listed_class_means,
        average_guarded_class_means,
        add_masked_class_means,
        add_class_means_by_python_count,
    ],
)
def test_means_of_present_classes_fall_back_with_message(reduce_errors, batch_size, caplog):
    loader = make_loader(make_class_rows(), batch_size)
    with caplog.at_level(logging.INFO):
        loss, _ = evaluate_first_window(create_module(reduce_errors), loader)
    assert caplog.text.count(FALLBACK_MESSAGE) == 1
    module = create_module(reduce_errors)
    weighted_sum = sum(len(b["x"]) * module.compute_loss(module, b).item() for b in loader)
    assert loss == pytest.approx(weighted_sum / 12, rel=1e-12)


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("reduce_errors", [add_unique_class_sums, add_all_class_means])
def test_loop_without_shifting_denominators_matches_one_batch(reduce_errors, batch_size):
    rows = make_class_rows()
    actual = evaluate_first_window(create_module(reduce_errors), make_loader(rows, batch_size))
    assert_same_evaluation(actual, evaluate_one_batch(create_module(reduce_errors), rows))
