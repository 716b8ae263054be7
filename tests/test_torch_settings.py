"""Importing the package and running fits leave torch's process-wide settings unchanged."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch._dynamo.eval_frame

from lightning_qn import LBFGS
from tests.helpers.modules import Softmax, fit_model, make_digit_loader
from tests.helpers.problems import make_problem, rosenbrock

TIMEOUT_SECONDS = 60
IMPORT_SCRIPT = """
import importlib
import pkgutil

import torch
import torch._dynamo.eval_frame


def read_settings():
    return {
        "anomaly_detection": torch.is_anomaly_enabled(),
        "compiler_stance": torch._dynamo.eval_frame._stance.stance,
        "cuda_tf32": torch.backends.cuda.matmul.allow_tf32,
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "cudnn_tf32": torch.backends.cudnn.allow_tf32,
        "default_device": torch.get_default_device(),
        "default_dtype": torch.get_default_dtype(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "grad_enabled": torch.is_grad_enabled(),
        "matmul_precision": torch.get_float32_matmul_precision(),
        "onednn_enabled": torch.backends.mkldnn.enabled,
        "seed": torch.initial_seed(),
        "thread_count": torch.get_num_threads(),
    }


expected = read_settings()
package = importlib.import_module("lightning_qn")
for module in pkgutil.walk_packages(package.__path__, "lightning_qn."):
    importlib.import_module(module.name)
actual = read_settings()
assert actual == expected, f"expected {expected}, got {actual}"
"""


def get_compiler_stance():
    return torch._dynamo.eval_frame._stance.stance


@pytest.fixture(params=["highest", "medium"])
def matmul_precision(request):
    """The user's float32 matmul precision. Afterward, all settings under test are restored."""
    precision = torch.get_float32_matmul_precision()
    onednn_enabled, stance = torch.backends.mkldnn.enabled, get_compiler_stance()
    torch.set_float32_matmul_precision(request.param)
    yield request.param
    torch.set_float32_matmul_precision(precision)
    torch.backends.mkldnn.enabled = onednn_enabled
    torch.compiler.set_stance(stance)


class PausePoint:
    """A point at which a worker thread blocks until the main thread sets `resumed`."""

    def __init__(self):
        self.reached, self.resumed = threading.Event(), threading.Event()

    def wait_until_resumed(self):
        self.reached.set()
        assert self.resumed.wait(TIMEOUT_SECONDS)


def make_model_pausing_in_optimizer(pause_point):
    """Return a model that pauses while LBFGS computes a direction, outside the closure."""

    class PausingLBFGS(LBFGS):
        def _curvature(self, *args, **kwargs):
            curvature = super()._curvature(*args, **kwargs)
            compute_direction = curvature.direction

            def pause_and_compute_direction(point, out):
                pause_point.wait_until_resumed()
                return compute_direction(point, out)

            curvature.direction = pause_and_compute_direction
            return curvature

    return Softmax(PausingLBFGS, max_iter=2)


def make_model_pausing_in_replay(pause_point):
    """Return a model that pauses in its first replay, which runs with compilation disabled."""

    class PausingSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            if self.is_replaying:
                pause_point.wait_until_resumed()
            return super().training_step(batch, batch_idx)

    return PausingSoftmax(max_iter=2)


def run_interleaved_fits(make_model):
    """Run fits A and B in threads, in the order: A pauses, B pauses, A finishes, B finishes.

    If each thread saved and restored a setting by itself, B would restore A's override last.
    Return the oneDNN flag and the compiler stance from the time when both fits were paused.
    """
    pause_points, futures = [PausePoint(), PausePoint()], []
    # Lightning's "64-true" itself changes the process-wide default dtype during each step.
    options = {"max_epochs": 1, "precision": "32-true"}
    with ThreadPoolExecutor(max_workers=2) as executor:
        for pause_point in pause_points:
            model, loader = make_model(pause_point), make_digit_loader(20, 20)
            futures.append(executor.submit(fit_model, model, loader, **options))
            assert pause_point.reached.wait(TIMEOUT_SECONDS)
        paused_settings = torch.backends.mkldnn.enabled, get_compiler_stance()
        for pause_point, future in zip(pause_points, futures, strict=True):
            pause_point.resumed.set()
            future.result(TIMEOUT_SECONDS)
    return paused_settings


@pytest.mark.slow
def test_importing_every_module_changes_no_setting():
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", IMPORT_SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)
    assert result.returncode == 0, result.stderr


def test_fits_interleaved_in_optimizer_restore_settings(matmul_precision):
    paused_onednn_enabled, _ = run_interleaved_fits(make_model_pausing_in_optimizer)
    assert torch.backends.mkldnn.enabled
    assert get_compiler_stance() == "default"
    assert torch.get_float32_matmul_precision() == matmul_precision
    assert paused_onednn_enabled == (matmul_precision == "highest")


def test_fits_interleaved_in_replay_restore_settings(matmul_precision):
    _, paused_stance = run_interleaved_fits(make_model_pausing_in_replay)
    assert torch.backends.mkldnn.enabled
    assert get_compiler_stance() == "default"
    assert torch.get_float32_matmul_precision() == matmul_precision
    assert paused_stance == "force_eager"


def test_closure_and_callback_run_with_user_precision(matmul_precision):
    observed = set()

    def record_settings(caller):
        observed.add((caller, torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled))

    def compute_loss(x):
        record_settings("closure")
        return rosenbrock(x)

    _, optimizer, closure = make_problem(
        compute_loss, [-1.2, 1.0], torch.float32, callback=lambda _: record_settings("callback")
    )
    optimizer.step(closure)
    assert observed == {("closure", matmul_precision, True), ("callback", matmul_precision, True)}
