"""Errors for module and Trainer settings that the mixin does not support."""

import itertools

import pytest
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader, IterableDataset

from tests.helpers.modules import (
    Softmax,
    assert_fit_matches_plain_optimizer,
    fit_model,
    make_digit_loader,
)
from tests.helpers.problems import (
    load_digit_rows,
)


@pytest.mark.parametrize(
    ("attributes", "options", "message"),
    [
        ({"automatic_optimization": False}, {}, "Remove `automatic_optimization = False`"),
        ({"qn_window": "all"}, {}, "qn_window, if not 'epoch', must be an integer"),
        ({"qn_damping": "no"}, {}, "qn_damping must be"),
        ({"qn_cache": 2**30}, {}, "qn_cache must be a CacheBudget"),
        ({}, {"precision": "bf16-true"}, "Use precision='bf16-mixed'"),
    ],
)
def test_rejects_unsupported_configuration_before_training(attributes, options, message):
    model = Softmax()
    for name, value in attributes.items():
        setattr(model, name, value)
    with pytest.raises(ValueError, match=message):
        fit_model(model, make_digit_loader(40, 16), **options)


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy"])
def test_rejects_unsupported_strategy_and_suggests_alternative(name):
    """Neither strategy can be constructed on a CPU, so the test uses a stub with its name."""
    strategy = type(name, (SingleDeviceStrategy,), {})()
    with pytest.raises(ValueError, match=f"not support {name}. Use strategy='ddp'.*FSDP2"):
        fit_model(Softmax(), make_digit_loader(40, 16), strategy=strategy)


def test_infinite_stream_raises_error_that_suggests_qn_window(monkeypatch):
    class InfiniteStream(IterableDataset):
        def __iter__(self):
            return itertools.repeat(load_digit_rows(4))

    monkeypatch.setattr("lightning_qn.trainer.compatibility.MAX_STREAM_BATCHES", 50)
    with pytest.raises(ValueError, match="infinite stream, set qn_window"):
        fit_model(Softmax(), DataLoader(InfiniteStream(), None))
    assert_fit_matches_plain_optimizer(
        Softmax(max_iter=5), DataLoader(InfiniteStream(), None), rows=4, limit_train_batches=60
    )
