"""Helpers that run train.py in a subprocess, by default one that has the slow imports preloaded."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.helpers.processes import FORKSERVER_CONTEXT

TRAIN_SCRIPT = str(Path(__file__).parents[2] / "train.py")
TRAIN = [sys.executable, TRAIN_SCRIPT]
TIMEOUT_SECONDS = 200


def start_command(*arguments, output_paths=(), **environment):
    """Start train.py from the fork server, and return its `multiprocessing.Process`.

    Args:
        *arguments: The command line.
        output_paths: Existing files to append stdout and stderr to.
        **environment: Additional environment variables.
    """
    process = FORKSERVER_CONTEXT.Process(
        target=_run_train_script,
        args=(Path.cwd(), _build_environment(**environment), arguments, output_paths),
    )
    process.start()
    return process


def run_command(*arguments, program=None, **environment):
    """Run train.py, and return a `subprocess.CompletedProcess` with its output as text.

    Args:
        *arguments: The command line.
        program: A command to run instead, as a list. It starts without the fork server.
        **environment: Additional environment variables.
    """
    if program:
        return subprocess.run(
            [*program, *arguments],
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            env=_build_environment(**environment),
        )
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        process = start_command(*arguments, output_paths=(stdout.name, stderr.name), **environment)
        process.join(TIMEOUT_SECONDS)
        process.kill()
        return subprocess.CompletedProcess(
            arguments, process.exitcode, stdout.read(), stderr.read()
        )


def run_training(*arguments, run_directory="run", **options):
    """Run train.py successfully, and return its result.json and its stdout and stderr."""
    completed = run_command(*arguments, f"hydra.run.dir={run_directory}", **options)
    assert completed.returncode == 0, completed.stderr
    result = json.loads(Path(run_directory, "result.json").read_text())
    return result, completed.stdout + completed.stderr


def wait_until(condition, timeout_seconds=100):
    """Poll `condition` until it is true, or fail the test."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def _build_environment(**variables):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("OMP_NUM_THREADS", None)
    return {**environment, **variables}


def _run_train_script(working_directory, environment, arguments, output_paths):
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(output_paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = [TRAIN_SCRIPT, *map(str, arguments)]
    runpy.run_path(TRAIN_SCRIPT, run_name="__main__")
