"""Tests that a resume, a shared directory, a requeue or a full disk loses no result."""

import json
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from omegaconf import OmegaConf

from tests.cli.digits import CHECKPOINT_PATH
from tests.helpers.commands import run_command, run_training, start_command

pytestmark = pytest.mark.slow

ONE_EPOCH = "trainer.max_epochs=1"
LINEAR_TASK = ["task=linear", "data.path=table.csv"]


def write_table(slope):
    rows = [f"{index},{slope * index + index % 3 / 7}" for index in range(30)]
    Path("table.csv").write_text("\n".join(["x,target", *rows]))


def read_files(directory):
    paths = [path for path in Path(directory).rglob("*") if path.suffix != ".lock"]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def read_saved_config(directory):
    return OmegaConf.load(Path(directory, ".hydra", "config.yaml"))


def test_resume_minimizes_objective_of_current_overrides():
    run_training(ONE_EPOCH, run_directory="first")
    result, _ = run_training(
        "ckpt_path=first/checkpoints/last.ckpt", "optimizer=owlqn", "optimizer.l1=0.1"
    )
    expected, _ = run_training("optimizer=owlqn", "optimizer.l1=0.1", run_directory="expected")
    assert result["loss"] == pytest.approx(expected["loss"], rel=1e-8)


def test_resume_on_changed_data_reports_convergence_only_at_optimum():
    write_table(slope=1)
    first, _ = run_training(*LINEAR_TASK, ONE_EPOCH, run_directory="first")
    assert first["converged"]
    write_table(slope=-2)
    arguments = [*LINEAR_TASK, "ckpt_path=first/checkpoints/last.ckpt"]
    assert "max_epochs must be at least 1" in run_command(*arguments, "trainer.max_epochs=0").stderr
    stopped, _ = run_training(*arguments, ONE_EPOCH)
    assert (stopped["converged"], stopped["reason"]) == (False, "max_epochs")
    resumed, _ = run_training(*arguments)
    expected, _ = run_training(*LINEAR_TASK)
    assert resumed["converged"]
    assert resumed["loss"] == pytest.approx(expected["loss"], rel=1e-8)


def test_slurm_job_ignores_hpc_checkpoint():
    expected, _ = run_training(ONE_EPOCH, "task.weight_decay=1", run_directory="expected")
    run_training(ONE_EPOCH)
    shutil.copy(CHECKPOINT_PATH, "run/hpc_ckpt_1.ckpt")
    environment = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "train", "SLURM_JOB_ID": "5"}
    actual, _ = run_training(ONE_EPOCH, "task.weight_decay=1", **environment)
    assert (actual["loss"], actual["metrics"]) == (expected["loss"], expected["metrics"])


def test_submitit_timeout_saves_checkpoint_before_requeue():
    Path("timeout.py").write_text(
        "import os, signal, time\n"
        "from lightning.pytorch import Callback\n"
        "class Timeout(Callback):\n"
        "    def on_train_epoch_start(self, trainer, module):\n"
        "        if trainer.current_epoch == 1 and trainer.ckpt_path is None:\n"
        "            os.kill(os.getppid(), signal.SIGUSR2)\n"
        "            time.sleep(1)\n"
    )
    completed = run_command(
        "launcher=local",
        "hydra.sweep.dir=sweep",
        "trainer.max_epochs=3",
        "optimizer.lr=1e-4",
        "optimizer.line_search_fn=backtracking",
        "+trainer.callbacks=[{_target_:timeout.Timeout}]",
    )
    assert completed.returncode == 0, completed.stderr
    log = "".join(path.read_text() for path in Path("sweep/.submitit").rglob("*_log.*"))
    assert "Restored all states" in log
    assert json.loads(Path("sweep/0/result.json").read_text())["iterations"] == 60


def test_simultaneous_runs_lose_no_result():
    Path("output.txt").touch()
    arguments = [ONE_EPOCH, "hydra.run.dir=run"]
    processes = [
        start_command(*arguments, f"seed={seed}", output_paths=["output.txt"] * 2)
        for seed in range(2)
    ]
    for process in processes:
        process.join(100)
    finished_seeds = [seed for seed, process in enumerate(processes) if process.exitcode == 0]
    directories = [path.parent for path in Path("run").rglob("result.json")]
    assert finished_seeds
    assert sorted(read_saved_config(path).seed for path in directories) == finished_seeds
    output = Path("output.txt").read_bytes().decode()
    assert "\r" not in output  # The progress bar prints complete lines to a file.
    assert output.count("in use by another run") == 2 - len(finished_seeds)
    assert "Traceback" not in output


def test_reused_directory_keeps_each_result_with_its_config():
    Path("run").mkdir()
    Path("run/model.pt").write_text("the user's file")
    first, _ = run_training(ONE_EPOCH, "seed=1")
    files = read_files("run")
    write_table(slope=1)
    assert "would overwrite model.pt" in run_command(*LINEAR_TASK, "hydra.run.dir=run").stderr
    assert "lr must be" in run_command("optimizer.lr=-1", "hydra.run.dir=run").stderr
    with FileLock("run/.lightning_qn.lock"):
        assert "in use by another run" in run_command("hydra.run.dir=run").stderr
    assert read_files("run") == files

    _, output = run_training("trainer.max_epochs=2", "seed=2", f"ckpt_path={CHECKPOINT_PATH}")
    assert "Moved the previous run's" in output
    assert json.loads(Path("run/earlier-1/result.json").read_text()) == first
    assert (read_saved_config("run/earlier-1").seed, read_saved_config("run").seed) == (1, 2)
    assert Path("run/model.pt").read_text() == "the user's file"


def test_failed_final_checkpoint_keeps_result_and_previous_checkpoint():
    run_training(ONE_EPOCH)
    previous_checkpoint = CHECKPOINT_PATH.read_bytes()
    Path("quota.py").write_text(
        "import resource\n"
        "from lightning.pytorch import Callback\n"
        "class Quota(Callback):\n"
        "    def on_train_start(self, trainer, module):\n"
        "        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))\n"
    )
    completed = run_command(
        "hydra.run.dir=run",
        f"ckpt_path={CHECKPOINT_PATH}",
        "+trainer.callbacks=[{_target_:quota.Quota}]",
    )
    assert completed.returncode == 1
    assert f"Could not write {CHECKPOINT_PATH.resolve()}: File too large." in completed.stderr
    assert "Traceback" not in completed.stderr
    assert json.loads(Path("run/result.json").read_text())["converged"]
    assert CHECKPOINT_PATH.read_bytes() == previous_checkpoint
    assert not list(Path("run").rglob("*.partial"))
