"""End-to-end tests of single runs of train.py."""

import csv
import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

from lightning_qn.cli.main import main
from lightning_qn.outputs.curve import read_curve
from lightning_qn.tasks.digits import DigitsDataModule
from tests.cli.digits import (
    compute_logits,
    compute_objective,
    compute_weight_decay_penalty,
    read_checkpoint_weights,
)
from tests.helpers.commands import TRAIN, TRAIN_SCRIPT, run_command, run_training
from tests.helpers.problems import fit_sklearn_softmax, max_abs_error
from tests.helpers.processes import FORKSERVER_CONTEXT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def optimum():
    inputs, labels = DigitsDataModule().train_rows
    return fit_sklearn_softmax(inputs.double(), labels)


def read_logged_values(name):
    (log_path,) = Path("run").glob("csv/*/metrics.csv")
    rows = csv.DictReader(log_path.read_text().splitlines())
    return [float(row[name]) for row in rows if row[name]]


@pytest.mark.parametrize(
    ("overrides", "world_size"),
    [
        ([], 1),
        (["optimizer=lbfgs", "trainer.devices=2", "checkpoint_seconds=0"], 2),
        (["optimizer=ssbroyden"], 1),
        pytest.param(["trainer=fsdp2"], 2, marks=pytest.mark.fsdp),
        (["trainer=ddp_spawn", "data.batch_size=200", "optimizer.shard_history=true"], 2),
    ],
)
def test_run_reaches_sklearn_optimum_and_writes_outputs(overrides, world_size, optimum):
    program = TRAIN if "optimizer=lbfgs" in overrides else None
    result, output = run_training(*overrides, program=program)
    assert max_abs_error(read_checkpoint_weights(), optimum) < 1e-5
    assert result["loss"] == pytest.approx(compute_objective(optimum), rel=1e-12)
    assert (result["reason"], result["world_size"]) == ("small_gradient", world_size)
    assert 0 < result["iterations"] < result["evaluations"]
    assert result["seconds"] > 0
    inputs, labels = DigitsDataModule().val_rows
    accuracy = (compute_logits(optimum, inputs).argmax(1) == labels).double().mean()
    assert result["metrics"]["val/accuracy"] == pytest.approx(accuracy)

    assert min(read_logged_values("qn/loss")) == pytest.approx(result["loss"], rel=1e-12)
    unpenalized_loss = compute_objective(optimum) - compute_weight_decay_penalty(optimum)
    assert read_logged_values("train/loss")[-1] == pytest.approx(unpenalized_loss, rel=1e-6)
    assert "650 parameters" in output
    assert "MiB of memory" in output
    assert not re.search("warn|deprecated", output, re.IGNORECASE)
    curve = read_curve(Path("run"))
    assert [row.iteration for row in curve] == list(range(1, result["iterations"] + 1))
    assert curve[-1].loss == pytest.approx(result["loss"], rel=1e-12)
    assert imread("run/convergence.png").std() > 0.05
    assert re.search(r"Stopped \(small_gradient\).*\nObjective 0.256.*\nFiles: .*run\n", output)
    if world_size > 1:
        assert f"{max(1, len(os.sched_getaffinity(0)) // world_size)} thread(s) each" in output


@pytest.mark.parametrize("overrides", [["optimizer=adam", "trainer=ddp"], ["optimizer=adamax"]])
def test_first_order_optimizers_approach_same_objective(overrides, optimum):
    result, _ = run_training(*overrides)
    assert result["loss"] == pytest.approx(compute_objective(read_checkpoint_weights()), rel=1e-12)
    assert 1 < result["loss"] / compute_objective(optimum) < 1.05
    assert result["reason"] == "max_epochs"
    assert read_curve(Path("run"))[-1].loss == pytest.approx(result["loss"], rel=0.05)


@pytest.mark.parametrize(
    "overrides", [["optimizer=adam_lbfgs"], ["optimizer=adam_ssbroyden", "trainer=ddp"]]
)
def test_phases_reach_same_optimum(overrides, optimum):
    result, output = run_training(*overrides, "optimizer.phases.adam.epochs=3")
    assert result["loss"] == pytest.approx(compute_objective(optimum), rel=1e-12)
    assert result["converged"]
    assert "in epoch 3 and after 3 steps" in output
    assert [row.iteration for row in read_curve(Path("run"))[:6]] == [1, 2, 3, 4, 5, 6]


def test_preconditioning_can_be_disabled():
    enabled, _ = run_training("qn_precondition=null", run_directory="enabled")
    disabled, _ = run_training("qn_precondition=false", run_directory="disabled")
    assert enabled["loss"] == pytest.approx(disabled["loss"], rel=1e-12)
    assert enabled["evaluations"] < disabled["evaluations"]


def test_run_resumes_from_ckpt_path():
    first, _ = run_training("trainer.max_epochs=1", run_directory="first")
    assert (first["reason"], first["iterations"]) == ("max_epochs", 20)
    second, _ = run_training("ckpt_path=first/checkpoints/last.ckpt", "trainer.max_epochs=2")
    assert second["iterations"] == 40
    assert second["loss"] < first["loss"]


def get_torch_settings():
    return {
        "default_dtype": str(torch.get_default_dtype()),
        "grad_enabled": torch.is_grad_enabled(),
        "thread_count": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "matmul_precision": torch.get_float32_matmul_precision(),
        "onednn_enabled": torch.backends.mkldnn.enabled,
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
    }


def record_torch_settings_around_command(output_directory, overrides):
    os.chdir(output_directory)
    torch.set_float32_matmul_precision("medium")  # Makes the optimizer override it temporarily.
    settings_before = get_torch_settings()
    sys.argv = [TRAIN_SCRIPT, *overrides]
    main(str(Path(TRAIN_SCRIPT).with_name("configs")))
    Path("settings.json").write_text(json.dumps([settings_before, get_torch_settings()]))


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_run_leaves_global_torch_settings_unchanged(precision, tmp_path):
    overrides = ["trainer.accelerator=cpu", f"trainer.precision={precision}", "trainer.max_steps=1"]
    process = FORKSERVER_CONTEXT.Process(
        target=record_torch_settings_around_command, args=(tmp_path, overrides)
    )
    process.start()
    process.join()
    settings_before, settings_after = json.loads(Path("settings.json").read_text())
    assert settings_after == settings_before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer=lbgfs", "Did you mean 'lbfgs'?\nValid choices: adam, adam_lbfgs, adam_ss"),
        ("task=mnist", "Valid choices: burgers, digits"),
        ("trainer=dpp", "ddp, ddp_spawn, default"),
        ("optimiser=adam", "Did you mean 'optimizer'?"),
        ("optimizer.history=5", "Did you mean 'history_size'?"),
        ("+optimizer.momentum=0.9", "There is no optimizer option 'momentum'"),
        ("optimizer.line_search_fn=wolfe", "'strong_wolfe', 'backtracking' or None"),
        ("optimizer.lr=-1", "lr must be a finite number of at least 0, got -1"),
        ("trainer.max_epochs=ten", "max_epochs must be an integer"),
        ("trainer.precision=bf16-true", "Use precision='bf16-mixed'"),
        ("data.batch_size=0", "batch_size must be an integer of at least 1"),
        ("trainer=multi_node", "under torchrun --nnodes"),
        ("metric=val/acuracy", "Did you mean 'val/accuracy'?"),
        ("ckpt_path=missing.ckpt", "Error: ckpt_path must be an existing file, got"),
        ("seed=1.5", "Error: seed must be an integer, got 1.5."),
        ("direction=up", "Error: direction must be one of 'minimize', 'maximize', got 'up'."),
    ],
)
def test_invalid_override_gives_short_error_and_no_result(override, message):
    completed = run_command(override)
    assert completed.returncode == 1
    assert message in completed.stderr
    assert len(completed.stderr.partition("Error: ")[2].splitlines()) <= 2
    assert "Traceback" not in completed.stderr
    assert not list(Path().glob("**/result.json"))
