"""Tests of train.py under kills, signals, restarts, several nodes and invalid checkpoints."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from tests.cli.digits import CHECKPOINT_PATH, compute_objective, read_checkpoint_weights
from tests.helpers.commands import (
    TRAIN,
    TRAIN_SCRIPT,
    run_command,
    run_training,
    start_command,
    wait_until,
)
from tests.helpers.serialization import read_checkpoint_iterations

pytestmark = pytest.mark.slow

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
SAVE_EVERY_ITERATION = "checkpoint_seconds=0"
# Almost unregularized, so that the final loss is still decreasing and depends on every iterate.
LONG_RUN = ["task.weight_decay=1e-9", "optimizer.history_size=5", "trainer.max_epochs=15"]


def get_checkpoint_mtime():
    try:
        return CHECKPOINT_PATH.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def wait_for_new_checkpoint(previous_mtime):
    wait_until(lambda: get_checkpoint_mtime() != previous_mtime)


def run_slurm_job(job_id, *overrides):
    completed = run_command(*overrides, SLURM_JOB_ID=job_id)
    assert completed.returncode == 0, completed.stderr
    return json.loads(next(Path().glob(f"outputs/job-{job_id}-*/result.json")).read_text())


@contextmanager
def start_session(*arguments):
    """Start a process in a new session, and terminate all of its processes on exit."""
    with subprocess.Popen(
        arguments,
        start_new_session=True,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


@pytest.mark.parametrize(
    ("overrides", "kill_count"),
    [
        ([*LONG_RUN, "data.batch_size=500"], 20),
        (["optimizer=adam", "trainer.max_epochs=8"], 3),
        (
            [
                "task=burgers",
                "data.points=50",
                "model.depth=1",
                "trainer.max_epochs=3",
                "task.max_iter=30",
            ],
            3,
        ),
    ],
)
def test_kills_at_random_times_do_not_change_result(overrides, kill_count):
    overrides = [SAVE_EVERY_ITERATION, *overrides]
    expected, _ = run_training(*overrides, run_directory="uninterrupted")
    generator = random.Random(0)
    temporary_path = Path(f"{CHECKPOINT_PATH}.partial")
    was_killed_while_saving = False
    for kill_index in range(kill_count):
        previous_mtime = get_checkpoint_mtime()
        process = start_command(*overrides, "hydra.run.dir=run")
        wait_for_new_checkpoint(previous_mtime)
        time.sleep(generator.uniform(0, 0.03))
        if kill_index % 2:
            wait_until(temporary_path.exists)
        process.kill()
        process.join()
        was_killed_while_saving |= temporary_path.exists()
    assert was_killed_while_saving or kill_count < 20
    assert not Path("run/result.json").exists()
    actual, _ = run_training(*overrides)
    assert (actual["loss"], actual["iterations"]) == (expected["loss"], expected["iterations"])
    assert not list(Path("run").glob("earlier*"))


def test_requeued_slurm_job_resumes_from_own_checkpoint():
    overrides = [SAVE_EVERY_ITERATION, *LONG_RUN]
    process = start_command(*overrides, SLURM_JOB_ID="77")
    wait_until(lambda: list(Path().glob("outputs/job-77-*/checkpoints/last.ckpt")))
    process.terminate()
    process.join(30)
    assert process.exitcode == 143
    resumed = run_slurm_job("77", *overrides)
    uninterrupted = run_slurm_job("78", *overrides)
    assert resumed["loss"] == uninterrupted["loss"]
    assert resumed["evaluations"] > uninterrupted["evaluations"]  # A resume adds an evaluation.


@pytest.mark.parametrize(
    ("send_signal", "signal_number", "strategy"),
    [
        (os.kill, signal.SIGTERM, "ddp_spawn"),
        (os.killpg, signal.SIGINT, "ddp"),
        pytest.param(os.kill, signal.SIGTERM, "fsdp2", marks=pytest.mark.fsdp),
    ],
)
def test_signal_stops_both_ranks_at_accepted_weights(send_signal, signal_number, strategy):
    overrides = [
        "optimizer.max_iter=100000",
        "optimizer.lr=1e-4",
        "optimizer.line_search_fn=backtracking",
        f"trainer={strategy}",
        "checkpoint_seconds=1",
        "hydra.run.dir=run",
    ]
    with start_session(*TRAIN, *overrides) as process:
        wait_until(CHECKPOINT_PATH.exists)
        periodic_checkpoint = torch.load(CHECKPOINT_PATH, weights_only=True)
        time.sleep(0.2)
        send_signal(process.pid, signal_number)
        output, _ = process.communicate(timeout=30)  # Also waits for rank 1 to close the pipe.
    assert process.returncode != 0
    assert f"Received {signal_number.name}" in output
    assert "ckpt_path=" in output
    checkpoint = torch.load(CHECKPOINT_PATH, weights_only=True)
    assert read_checkpoint_iterations(checkpoint) > read_checkpoint_iterations(periodic_checkpoint)
    status = checkpoint["optimizer_states"][0]["quasi_newton"]["run"]["status"]
    assert compute_objective(read_checkpoint_weights()) == pytest.approx(status["loss"], rel=1e-12)


def test_job_resumes_after_torchrun_restarts_killed_rank():
    expected, _ = run_training(*LONG_RUN, "trainer.devices=2", run_directory="uninterrupted")
    torchrun_options = [
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    job = [TRAIN_SCRIPT, SAVE_EVERY_ITERATION, *LONG_RUN]
    with start_session(*TORCHRUN, *torchrun_options, *job) as agent:
        wait_until(lambda: list(Path().glob("outputs/*/checkpoints/last.ckpt")))
        rank_pids = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(agent.pid)]).split()
        os.kill(int(rank_pids[-1]), signal.SIGKILL)
        output, _ = agent.communicate(timeout=150)
    assert agent.returncode == 0, output
    assert "Restored all states" in output
    (result_path,) = Path().glob("outputs/*/result.json")
    assert json.loads(result_path.read_text())["loss"] == expected["loss"]


def test_two_nodes_on_loopback_match_single_process():
    expected, _ = run_training("trainer.max_epochs=1", run_directory="single_process")
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        free_port = probe_socket.getsockname()[1]
    launcher = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port}"]
    job = [TRAIN_SCRIPT, "trainer=multi_node", "trainer.max_epochs=1"]
    with (
        start_session(*launcher, "--node-rank=0", *job) as first_node,
        start_session(*launcher, "--node-rank=1", *job) as second_node,
    ):
        for process in (first_node, second_node):
            output, _ = process.communicate(timeout=150)
            assert process.returncode == 0, output
    (result_path,) = Path().glob("outputs/*/result.json")
    result = json.loads(result_path.read_text())
    assert result["world_size"] == 2
    assert result["loss"] == pytest.approx(expected["loss"], rel=1e-9)


def test_invalid_checkpoint_gives_short_error_and_overwrites_nothing():
    run_training("trainer.max_epochs=1")
    checkpoint = torch.load(CHECKPOINT_PATH, weights_only=True)
    Path("cut.ckpt").write_bytes(CHECKPOINT_PATH.read_bytes()[:-1000])
    torch.save({**checkpoint, "lightning_qn": {"version": 2}}, "newer.ckpt")
    contents = {path: path.read_bytes() for path in (CHECKPOINT_PATH, Path("run/result.json"))}
    for overrides, message in [
        (["ckpt_path=cut.ckpt", "trainer.devices=2"], "truncated"),
        (["ckpt_path=newer.ckpt"], "format version 2"),
        ([f"ckpt_path={CHECKPOINT_PATH}", "task=burgers"], "from another model"),
    ]:
        completed = run_command(*overrides, "hydra.run.dir=run")
        assert completed.returncode == 1
        assert message in completed.stderr
        assert "Traceback" not in completed.stderr
    assert contents == {path: path.read_bytes() for path in contents}

    run_training("trainer.max_epochs=2")
    assert all(Path("run/earlier-1", path.name).read_bytes() == contents[path] for path in contents)
