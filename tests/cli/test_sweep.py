"""End-to-end tests of sweeps."""

import json
import signal
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.image import imread
from omegaconf import OmegaConf

from tests.helpers.commands import TRAIN, run_command, start_command, wait_until

pytestmark = pytest.mark.slow


def run_sweep(*arguments, expected_returncode=0, **options):
    """Return the sweep's directory, its summary.csv and its standard output."""
    completed = run_command(*arguments, **options)
    assert completed.returncode == expected_returncode, completed.stderr
    (sweep_directory,) = Path().glob("multirun/*/*")
    return sweep_directory, pd.read_csv(sweep_directory / "summary.csv"), completed.stdout


def test_each_job_runs_once_with_own_world_size():
    sweep_directory, summary, output = run_sweep(
        "optimizer=lbfgs,adamax", "trainer.devices=1,2,3", "-m", program=TRAIN
    )
    results = [json.loads(path.read_text()) for path in sorted(Path().glob("**/result.json"))]
    assert [result["world_size"] for result in results] == [1, 2, 3, 1, 2, 3]
    assert output.count("Stopped (") == 6
    assert not Path("outputs").exists()
    assert summary.optimizer.tolist() == ["lbfgs"] * 3 + ["adamax"] * 3
    expected_losses = [results[job_number]["loss"] for job_number in summary.job]
    assert summary.loss.tolist() == pytest.approx(expected_losses, rel=1e-14)
    assert summary.loss[:3].tolist() == pytest.approx([summary.loss[0]] * 3, rel=1e-12)
    assert summary.loss.is_monotonic_increasing
    assert "rank  job  optimizer  trainer.devices  loss" in output
    assert imread(sweep_directory / "curves.png").std() > 0.05


def test_failed_and_killed_jobs_do_not_affect_other_jobs():
    Path("crash.py").write_text("import os\ndef Data(**options):\n    os.kill(os.getpid(), 9)\n")
    _, summary, output = run_sweep(
        "data._target_=crash.Data,lightning_qn.tasks.digits.DigitsDataModule",
        "-m",
        "+trainer.benchmark=7,false",
        "trainer.max_epochs=1",
        "metric=val/accuracy",
        expected_returncode=1,
    )
    assert summary.job.tolist() == [3, 0, 1, 2]
    assert summary.reason.tolist() == ["max_epochs", "failed", "failed", "failed"]
    assert "'+trainer.benchmark" in summary  # Escaped, or a spreadsheet would read a formula.
    assert "Job 0 failed. trainer: benchmark must be true or false" in output
    assert "Job 1 failed. It was killed by SIGKILL." in output


def test_sigterm_saves_running_job_and_summarizes_finished_jobs():
    process = start_command(
        "--multirun",
        "trainer.max_epochs=1,100000,2",
        "optimizer.lr=1e-4",
        "optimizer.line_search_fn=backtracking",
        "hydra.sweep.dir=sweep",
    )
    wait_until(Path("sweep/1/csv/version_0").exists)
    wait_until(Path("sweep/1/curve.csv").exists)
    process.terminate()
    process.join(30)
    assert process.exitcode == 128 + signal.SIGTERM
    assert pd.read_csv("sweep/summary.csv").error.fillna("").tolist() == ["", "It was interrupted."]
    assert Path("sweep/1/checkpoints/last.ckpt").exists()


def test_optuna_maximizes_metric_despite_failed_trial():
    sweep_directory, summary, _ = run_sweep(
        "sweep=optuna",
        "metric=val/accuracy",
        "task.weight_decay=choice(-1,1e-3,1,10)",
        "hydra/sweeper/sampler=grid",
        "trainer.max_epochs=1",
        expected_returncode=1,
    )
    optuna_results = OmegaConf.load(sweep_directory / "optimization_results.yaml")
    assert optuna_results.best_params == {"task.weight_decay": 1e-3}
    assert optuna_results.best_value == pytest.approx(summary["val/accuracy"][0])
    assert summary["task.weight_decay"].tolist() == [1e-3, 1, 10, -1]


@pytest.mark.fsdp
def test_submitit_runs_jobs_with_several_ranks():
    _, summary, _ = run_sweep("launcher=local", "trainer=default,fsdp2", "trainer.max_epochs=1")
    assert summary.sort_values("job").world_size.tolist() == [1, 2]


def test_single_task_slurm_job_launches_own_ranks():
    environment = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "train", "SLURM_PROCID": "0"}
    _, summary, _ = run_sweep("-m", "trainer.devices=2", "trainer.max_epochs=1", **environment)
    assert summary.world_size.tolist() == [2]
