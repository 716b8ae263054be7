"""Settings and fixtures that all tests share."""

import logging
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:  # Busy-waiting threads would starve the other workers.
    os.environ["OMP_WAIT_POLICY"] = "passive"
    torch.set_num_threads(1)
    threadpool_limits(1)
# A background job ignores SIGINT, and the subprocesses that the tests signal would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _isolate_test(request, tmp_path, monkeypatch):
    """Skip a test that the platform cannot run. Seed any other, and run it in its own directory."""
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires CUDA")
    if request.node.get_closest_marker("fsdp") and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch version does not support FSDP2 on the CPU")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def outside_data():
    """The directory of published test data, which is outside the repository."""
    data_directory = Path(__file__).parents[2] / "shared" / "data"
    if not data_directory.is_dir():
        pytest.skip("requires ../shared/data")
    return data_directory


@pytest.fixture
def messages(caplog):
    """`caplog`, attached to Lightning's logger, which does not propagate to the root logger."""
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
