"""The contents of checkpoints that `ModelCheckpoint` saves."""

from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
)
from torch.nn.functional import cross_entropy

from tests.helpers.modules import (
    Softmax,
    ValidatedSoftmax,
    fit_model,
    make_digit_loader,
    record_plain_optimizer_iterates,
)
from tests.helpers.problems import (
    load_digit_rows,
    max_abs_error,
)


def test_best_checkpoint_contains_validated_weights():
    checkpoint_callback, loader = ModelCheckpoint(".", monitor="val"), make_digit_loader(40, 40)
    fit_model(
        ValidatedSoftmax(max_iter=2),
        loader,
        loader,
        max_epochs=3,
        callbacks=checkpoint_callback,
        enable_checkpointing=True,
    )
    saved = torch.load(checkpoint_callback.best_model_path, weights_only=True)["state_dict"]
    inputs, labels = load_digit_rows(40)
    loss = cross_entropy(inputs @ saved["layer.weight"].T + saved["layer.bias"], labels)
    assert checkpoint_callback.best_model_score.item() == pytest.approx(loss.item())


@pytest.mark.filterwarnings("error::UserWarning:lightning.pytorch.callbacks")
@pytest.mark.parametrize(
    ("trigger", "steps"),
    [
        ({"every_n_train_steps": 2}, [2, 4]),
        ({"train_time_interval": timedelta(microseconds=1)}, [1, 2, 3, 4]),
    ],
)
def test_step_and_time_triggered_checkpoints_contain_post_step_weights(trigger, steps):
    checkpoint_callback = ModelCheckpoint("saved", "{step}", save_top_k=-1, **trigger)
    fit_model(
        Softmax(max_iter=2),
        make_digit_loader(40, 16),
        max_epochs=4,
        callbacks=checkpoint_callback,
        enable_checkpointing=True,
    )
    saved = [torch.load(path, weights_only=True) for path in sorted(Path("saved").iterdir())]
    assert [checkpoint["global_step"] for checkpoint in saved] == steps
    for step, checkpoint in zip(steps, saved, strict=True):
        weights = torch.cat([value.flatten() for value in checkpoint["state_dict"].values()])
        expected = record_plain_optimizer_iterates(40, step, max_iter=2)[-1]
        assert max_abs_error(weights, expected) < 1e-10
