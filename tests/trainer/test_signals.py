"""An exception or signal on one rank ends the line search on all ranks, at accepted weights."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from tests.helpers.modules import (
    Softmax,
    fit_model,
    make_digit_loader,
    record_plain_optimizer_iterates,
)
from tests.helpers.problems import flatten_weights, max_abs_error
from tests.helpers.processes import run_on_ranks
from tests.helpers.serialization import read_checkpoint_iterations

pytestmark = pytest.mark.slow
OPTIONS = {"max_iter": 10, "shard_history": True}


class FailingSoftmax(Softmax):
    """A module that fails on `failing_rank` during the eighth replay of the first batch.

    `failure` is "raise" for an exception, or the signal that the process sends to itself.
    """

    def __init__(self, failure, failing_rank):
        super().__init__(**OPTIONS)
        self.failure, self.failing_rank = failure, failing_rank
        self.replay_count = 0

    def training_step(self, batch, batch_idx):
        if self.is_replaying and batch_idx == 0:
            self.replay_count += 1
        if self.replay_count == 8 and batch_idx == 0 and self.global_rank == self.failing_rank:
            if self.failure == "raise":
                raise KeyError("the real cause")
            os.kill(os.getpid(), self.failure)
        return super().training_step(batch, batch_idx)


def fail_and_resume(directory, failure, failing_rank):
    """Return the exception's repr and the weights of the failed, resumed and uninterrupted fits."""
    model, loader = FailingSoftmax(failure, failing_rank), make_digit_loader(40, 8)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    checkpoint_callback = OnExceptionCheckpoint(directory)
    with pytest.raises((KeyError, RuntimeError, SystemExit)) as caught:
        fit_model(model, loader, callbacks=checkpoint_callback, enable_checkpointing=True)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    resumed = Softmax(seed=1, **OPTIONS)
    fit_model(resumed, loader, max_epochs=2, ckpt_path=directory / "on_exception.ckpt")
    uninterrupted = Softmax(**OPTIONS)
    fit_model(uninterrupted, loader, max_epochs=2)
    return (
        repr(caught.value),
        flatten_weights(model),
        flatten_weights(resumed),
        flatten_weights(uninterrupted),
    )


@pytest.mark.parametrize(
    ("world_size", "failing_rank", "failure", "expected_error"),
    [
        (2, 1, "raise", "the real cause"),
        (2, 1, signal.SIGTERM, "SIGTERMException(143)"),
        (2, 0, signal.SIGINT, "SystemExit(1)"),
        (1, 0, signal.SIGTERM, "SIGTERMException(143)"),
    ],
)
def test_all_ranks_stop_at_accepted_weights_and_resume_exactly(
    tmp_path, world_size, failing_rank, failure, expected_error
):
    results = run_on_ranks(world_size, fail_and_resume, tmp_path, failure, failing_rank, timeout=60)
    checkpoint = torch.load(tmp_path / "on_exception.ckpt", weights_only=True)
    iteration_count = read_checkpoint_iterations(checkpoint)
    assert 0 < iteration_count < 10
    accepted_weights = record_plain_optimizer_iterates(40, iteration_count, max_iter=1)[-1]
    saved_weights = torch.cat([value.flatten() for value in checkpoint["state_dict"].values()])
    assert max_abs_error(saved_weights, accepted_weights) < 1e-10
    for error_repr, failed_weights, resumed_weights, uninterrupted_weights in results:
        assert expected_error in error_repr
        assert max_abs_error(failed_weights, accepted_weights) < 1e-10
        assert torch.equal(resumed_weights, uninterrupted_weights)


def requeue_and_resume(directory):
    """Simulate a SLURM requeue, with a stub `scontrol` that records its arguments."""
    rank, scontrol = str(dist.get_rank()), Path("scontrol").absolute()
    if rank == "0":
        scontrol.write_text(f"#!/bin/sh\necho $@ > {directory}/scontrol_arguments\n")
        scontrol.chmod(0o755)
    slurm = {"JOB_ID": "7", "NTASKS": "2", "NTASKS_PER_NODE": "2", "PROCID": rank, "LOCALID": rank}
    os.environ.update({f"SLURM_{name}": value for name, value in slurm.items()}, SLURM_NODEID="0")
    os.environ["PATH"] = f"{scontrol.parent}:{os.environ['PATH']}"
    options = {"max_epochs": 2, "default_root_dir": directory, "plugins": SLURMEnvironment()}
    with pytest.raises(SystemExit):
        fit_model(FailingSoftmax(signal.SIGUSR1, 1), make_digit_loader(40, 8), **options)
    model = Softmax(seed=1, **OPTIONS)
    trainer = fit_model(model, make_digit_loader(40, 8), **options)
    return flatten_weights(model), Path(trainer.ckpt_path).name


def test_slurm_requeue_signal_saves_accepted_weights(tmp_path):
    weights, checkpoint_name = run_on_ranks(2, requeue_and_resume, tmp_path, timeout=60)[0]
    assert (tmp_path / "scontrol_arguments").read_text() == "requeue 7\n"
    assert checkpoint_name == "hpc_ckpt_1.ckpt"
    assert max_abs_error(weights, record_plain_optimizer_iterates(40, 2, max_iter=10)[-1]) < 1e-9


BLOCKED_PEER_SCRIPT = """
import torch

from lightning_qn.trainer import signals
from tests.helpers.modules import fit_model, make_digit_loader
from tests.trainer.test_signals import FailingSoftmax


class GatheringSoftmax(FailingSoftmax):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.all_gather(torch.ones(1))
        return loss


signals.PEER_TIMEOUT_SECONDS = 1
fit_model(GatheringSoftmax("raise", 1), make_digit_loader(40, 8), devices=2)
"""


def test_failing_rank_times_out_when_peer_is_blocked_in_user_collective():
    Path("blocked_peer.py").write_text(BLOCKED_PEER_SCRIPT)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "blocked_peer.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environment)
    assert result.returncode != 0
    assert "KeyError: 'the real cause'" in result.stderr
