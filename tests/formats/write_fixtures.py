"""Write the fixtures, and in expected.json the results of continuing from each.

Run it from the `tests` directory, with a checkout of the release on the path:

    PYTHONPATH=<checkout of the release> python -m formats.write_fixtures formats/<commit>

Never rewrite a release's fixtures with later code: they stand for files that users already have.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import lightning_qn

from . import scenarios

RELEASE_DIRECTORY = Path(lightning_qn.__file__).parents[1]
TESTS_DIRECTORY = Path(__file__).resolve().parents[1]


def run_script(script_name, arguments, working_directory, expected_exit_code=0):
    """Run the release's train.py or predict.py."""
    python_path = os.pathsep.join([str(RELEASE_DIRECTORY), str(TESTS_DIRECTORY)])
    process = subprocess.run(
        [sys.executable, RELEASE_DIRECTORY / script_name, *arguments],
        cwd=working_directory,
        env={**os.environ, "PYTHONPATH": python_path, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    if process.returncode != expected_exit_code:
        raise RuntimeError(
            f"{script_name} must exit with code {expected_exit_code}, "
            f"got {process.returncode}:\n{process.stderr}"
        )


def write_table(path):
    """Write a CSV file with text labels and features of different scales."""
    inputs, targets = scenarios.make_dataset().tensors
    labels = ("ash", "birch", "cedar")
    lines = ["height,species,girth,age"]
    for (height, girth, age), target in zip(inputs.tolist(), targets.flatten(), strict=True):
        label = labels[int(target > 0.6) + int(target > 1.2)]
        lines.append(f"{20 + 10 * height:.1f},{label},{girth:.3f},{100 + 200 * age:.0f}")
    path.write_text("\n".join(lines) + "\n")


def write_saved_model(output_directory):
    """Write model.pt and its predictions for the table."""
    with tempfile.TemporaryDirectory() as working_directory:
        shutil.copy(output_directory / scenarios.TABLE_FILE, working_directory)
        overrides = [*scenarios.LINEAR_OVERRIDES, "hydra.run.dir=run"]
        run_script("train.py", overrides, working_directory)
        shutil.copy(Path(working_directory, "run", "model.pt"), output_directory)
    arguments = ["model.pt", scenarios.TABLE_FILE, "-o", "predictions.csv"]
    run_script("predict.py", arguments, output_directory)


def write_unfinished_run(name, scenario, output_directory):
    """Write the run directory of a killed command, and return the results of restarting it."""
    with tempfile.TemporaryDirectory() as working_directory:
        shutil.copy(output_directory / scenarios.TABLE_FILE, working_directory)
        run_directory = Path(working_directory, "run")
        overrides = [*scenario.get_interrupted_overrides(), "hydra.run.dir=run"]
        run_script("train.py", overrides, working_directory, scenarios.KILLED_EXIT_CODE)
        for file_name in scenarios.RUN_FILES:
            destination = output_directory / name / file_name
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(run_directory / file_name, destination)

        run_script("train.py", [*scenario.overrides, "hydra.run.dir=run"], working_directory)
        return scenarios.summarize_command(run_directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    print(f"Writing fixtures with the code in {RELEASE_DIRECTORY}")

    expected = {}
    for name, scenario in scenarios.FILE_SCENARIOS.items():
        scenario.write_file(output_directory / name)
        expected[name] = scenario.resume_run(output_directory / name)
    write_table(output_directory / scenarios.TABLE_FILE)
    write_saved_model(output_directory)
    for name, scenario in scenarios.COMMAND_SCENARIOS.items():
        expected[name] = write_unfinished_run(name, scenario, output_directory)
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
