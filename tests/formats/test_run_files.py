"""model.pt and the unfinished run directories that release 35c6528 wrote."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.formats.comparison import (
    FIXTURE_DIRECTORY,
    assert_results_match,
    describe_schema,
    describe_type,
    find_differences,
)
from tests.formats.scenarios import (
    COMMAND_SCENARIOS,
    KILLED_EXIT_CODE,
    LINEAR_OVERRIDES,
    TABLE_FILE,
    summarize_command,
)
from tests.helpers.commands import run_command, run_training

pytestmark = pytest.mark.slow

PREDICT_SCRIPT = Path(__file__).parents[2] / "predict.py"
RUN_DIRECTORY = Path("run")


@pytest.fixture(autouse=True)
def _copy_table(tmp_path):
    shutil.copy(FIXTURE_DIRECTORY / TABLE_FILE, tmp_path)


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def test_saved_model_gives_release_predictions():
    arguments = [FIXTURE_DIRECTORY / "model.pt", TABLE_FILE, "-o", "predictions.csv"]
    subprocess.run([sys.executable, PREDICT_SCRIPT, *arguments], check=True)
    actual = np.array(read_csv(Path("predictions.csv")))
    expected = np.array(read_csv(FIXTURE_DIRECTORY / "predictions.csv"))
    assert actual[0].tolist() == expected[0].tolist()
    assert actual[:, 0].tolist() == expected[:, 0].tolist()
    np.testing.assert_allclose(
        actual[1:, 1:].astype(float), expected[1:, 1:].astype(float), rtol=1e-9
    )


def test_written_model_keeps_schema():
    run_training(*LINEAR_OVERRIDES)
    actual = torch.load(RUN_DIRECTORY / "model.pt", weights_only=True)
    expected = torch.load(FIXTURE_DIRECTORY / "model.pt", weights_only=True)
    assert find_differences(actual, expected, describe_schema) == []
    assert actual["linear_model"] == 3
    assert expected["linear_model"] == 2


@pytest.mark.parametrize("name", COMMAND_SCENARIOS)
def test_command_continues_unfinished_run(name):
    shutil.copytree(FIXTURE_DIRECTORY / name, RUN_DIRECTORY)
    run_training(*COMMAND_SCENARIOS[name].overrides)
    assert list(RUN_DIRECTORY.glob("earlier-*")) == []
    assert not (RUN_DIRECTORY / "unfinished.json").exists()
    earlier_rows = read_csv(FIXTURE_DIRECTORY / name / "curve.csv")
    assert read_csv(RUN_DIRECTORY / "curve.csv")[: len(earlier_rows)] == earlier_rows
    assert_results_match(summarize_command(RUN_DIRECTORY), name)


@pytest.mark.parametrize("name", COMMAND_SCENARIOS)
def test_unfinished_run_keeps_schema(name):
    overrides = COMMAND_SCENARIOS[name].get_interrupted_overrides()
    process = run_command(*overrides, f"hydra.run.dir={RUN_DIRECTORY}")
    assert process.returncode == KILLED_EXIT_CODE, process.stderr
    directories = (RUN_DIRECTORY, FIXTURE_DIRECTORY / name)

    actual, expected = (
        torch.load(directory / "checkpoints" / "last.ckpt", weights_only=True)
        for directory in directories
    )
    assert find_differences(actual, expected, describe_schema) == []

    # Only types are compared, because the `_target_` strings are module paths that may change.
    actual, expected = (
        json.loads((directory / "unfinished.json").read_text()) for directory in directories
    )
    assert find_differences(actual, expected, describe_type) == []

    actual, expected = (read_csv(directory / "curve.csv") for directory in directories)
    assert actual[0] == expected[0]


def test_command_accepts_class_paths_of_saved_config():
    result, _ = run_training(
        "data._target_=lightning_qn.app.digits.Digits",
        "model._target_=lightning_qn.app.linear.LinearModel",
    )
    assert result["converged"]
