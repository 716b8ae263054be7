"""A checkpoint from any hook resumes bit for bit, and an invalid one raises a clear error."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_qn import LBFGS, Adam, Phase, Phases, SSBroyden
from tests.helpers.modules import (
    EveryHookCheckpoint,
    Softmax,
    StochasticNetwork,
    StockSoftmax,
    fit_model,
    get_status,
    make_digit_loader,
)
from tests.helpers.problems import flatten_weights, max_abs_error
from tests.helpers.processes import run_on_ranks
from tests.helpers.serialization import read_checkpoint_iterations

METHODS = {
    "lbfgs": partial(LBFGS, max_iter=3, shard_history=True),
    "ssbroyden": partial(SSBroyden, max_iter=3, history_size=3),
    "phases": partial(Phases, phases=[Phase(Adam, steps=4), Phase(partial(LBFGS, max_iter=3))]),
}


def resume_from_every_hook(directory, method, window, use_loader_generator=False, **options):
    """Assert that every checkpoint of a fit resumes exactly, and return the checkpoint count."""

    def run_fit(seed, **run_options):
        model = StochasticNetwork(
            METHODS[method], window, seed + 2 * int(os.environ.get("LOCAL_RANK", 0))
        )
        generator = torch.Generator().manual_seed(0) if use_loader_generator else None
        loader = make_digit_loader(48, 8 if window == 2 else 16, shuffle=True, generator=generator)
        trainer = fit_model(
            model, loader, make_digit_loader(8, 8), max_epochs=3, **options, **run_options
        )
        counts = (
            trainer.global_step,
            trainer.fit_loop.total_batch_idx,
            get_status(trainer).iterations,
        )
        return model.state_dict(), counts

    checkpoint_callback = EveryHookCheckpoint(directory)
    expected, expected_counts = run_fit(0, callbacks=checkpoint_callback)
    for path in checkpoint_callback.paths:
        actual, actual_counts = run_fit(1, ckpt_path=path)
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, msg=lambda text, path=path: f"{path}: {text}"
        )
        assert actual_counts == expected_counts, path
    return len(checkpoint_callback.paths)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "window", "options"),
    [
        ("lbfgs", "epoch", {}),
        ("lbfgs", 2, {"use_loader_generator": True}),
        ("ssbroyden", "epoch", {"reload_dataloaders_every_n_epochs": 1}),
        ("phases", "epoch", {}),
    ],
)
def test_checkpoint_from_any_hook_resumes_exactly(tmp_path, method, window, options):
    assert resume_from_every_hook(tmp_path, method, window, **options) > 25


@pytest.mark.slow
def test_checkpoint_from_any_hook_resumes_exactly_on_two_ranks(tmp_path):
    assert run_on_ranks(2, resume_from_every_hook, tmp_path, "lbfgs", "epoch")[0] > 20


def fit_or_resume(directory, path):
    """Resume from `path`, or if it is None, fit from the start and save in every hook."""
    checkpoint_callback = EveryHookCheckpoint(directory)
    model = Softmax(max_iter=4, shard_history=True)
    fit_model(
        model,
        make_digit_loader(50, 8),
        max_epochs=2,
        ckpt_path=path,
        callbacks=[] if path else checkpoint_callback,
    )
    return flatten_weights(model)


@pytest.mark.slow
def test_mid_step_checkpoint_resumes_on_different_world_size(tmp_path):
    expected = run_on_ranks(2, fit_or_resume, tmp_path, None)[0]
    saved = {path: torch.load(path, weights_only=True) for path in tmp_path.glob("*.ckpt")}
    (path,) = (
        path for path, checkpoint in saved.items() if read_checkpoint_iterations(checkpoint) == 6
    )
    model = Softmax()
    fit_model(model, make_digit_loader(50, 8), max_epochs=1, ckpt_path=path)  # takes no step
    assert torch.equal(model.layer.weight, saved[path]["state_dict"]["layer.weight"])
    for world_size in (1, 3):
        actual = run_on_ranks(world_size, fit_or_resume, tmp_path, path)[0]
        assert max_abs_error(actual, expected) < 1e-9


class SingleGroupSoftmax(StockSoftmax):
    def configure_optimizers(self):
        return self.method(self.parameters())


@pytest.mark.parametrize(
    ("make_source_model", "weights_only"),
    [
        (partial(StockSoftmax, torch.optim.Adam, lr=0.01), False),
        (partial(StockSoftmax, torch.optim.Adam, lr=0.01), True),
        (partial(SingleGroupSoftmax, torch.optim.LBFGS, lr=0.01, max_iter=2), False),
        (partial(Softmax, SSBroyden, max_iter=2), False),
    ],
)
def test_fit_starts_from_checkpoint_of_different_optimizer(
    make_source_model, weights_only, messages
):
    source_model, loader = make_source_model(), make_digit_loader(40, 20)
    source_trainer = fit_model(source_model, loader, max_epochs=2)
    source_trainer.save_checkpoint("stock.ckpt", weights_only=weights_only)
    expected, model = Softmax(max_iter=3), Softmax(seed=1, max_iter=3)
    expected.load_state_dict(source_model.state_dict())
    fit_model(expected, loader, max_epochs=2)
    trainer = fit_model(model, loader, max_epochs=4, ckpt_path="stock.ckpt")
    assert torch.equal(flatten_weights(model), flatten_weights(expected))
    assert trainer.global_step == source_trainer.global_step + 2
    assert "no state for LBFGS" in messages.text


def set_future_version(checkpoint, *keys):
    for key in keys:
        checkpoint = checkpoint[key]
    checkpoint["version"] = 99


@pytest.mark.parametrize(
    ("corruption", "message"),
    [
        (0, "truncated"),
        (100, "truncated"),
        (-100, "truncated"),
        (lambda saved: set_future_version(saved, "lightning_qn"), "format version 99.*Upgrade"),
        (
            lambda saved: set_future_version(saved, "optimizer_states", 0, "quasi_newton"),
            "format version 99",
        ),
        (lambda saved: saved.pop("pytorch-lightning_version"), "not a Lightning checkpoint"),
    ],
)
def test_rejects_invalid_checkpoint_and_leaves_weights_unchanged(corruption, message):
    """`corruption` is a function that edits the checkpoint, or an index to truncate it at."""
    path, loader, model = Path("saved.ckpt"), make_digit_loader(40, 20), Softmax()
    fit_model(Softmax(), loader, max_epochs=1).save_checkpoint(path, weights_only=False)
    if callable(corruption):
        saved = torch.load(path, weights_only=True)
        corruption(saved)
        torch.save(saved, path)
    else:
        path.write_bytes(path.read_bytes()[:corruption])
    with pytest.raises(ValueError, match=message):
        fit_model(model, loader, ckpt_path=path)
    assert torch.equal(flatten_weights(model), flatten_weights(Softmax()))


def test_resumes_from_checkpoint_format_1():
    """The file was saved in step 1, iteration 2, of `Softmax(max_iter=3, history_size=1)`."""
    path, loader = Path(__file__).with_name("format_1.ckpt"), make_digit_loader(40, 16)
    resumed = Softmax(seed=1, max_iter=3, history_size=1)
    uninterrupted = Softmax(max_iter=3, history_size=1)
    preconditioned = Softmax()
    resumed.qn_precondition = uninterrupted.qn_precondition = False
    initial_weights = torch.load(path)["lightning_qn"]["opening"]["weights"]
    uninterrupted.layer.load_state_dict(dict(zip(("weight", "bias"), initial_weights, strict=True)))
    fit_model(uninterrupted, loader, max_epochs=2)
    fit_model(resumed, loader, max_epochs=2, ckpt_path=path)
    assert max_abs_error(flatten_weights(resumed), flatten_weights(uninterrupted)) < 1e-10
    optimal_loss = get_status(fit_model(Softmax(), loader)).loss
    status = get_status(fit_model(preconditioned, loader, ckpt_path=path))
    assert status.loss == pytest.approx(optimal_loss)
