"""The memory that the history takes: its default size, and saving it without a copy."""

import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_qn import LBFGS, SSBroyden
from lightning_qn.distributed import fingerprint
from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.vectors import memory
from lightning_qn.optim.vectors.storage import export_history_views
from tests.helpers.problems import make_problem, rosenbrock
from tests.helpers.processes import run_on_ranks

# Room for the solver's 20 vectors and for twice 7 pairs, each of 1024 float32 values: 192 KiB.
ROOM = (20 + 2 * 2 * 7) * 4096
SYSTEM_FILES = {
    "host": {"proc/meminfo": "MemTotal: 9999999 kB\nMemAvailable: 190 kB\nSwapFree: 2 kB\n"},
    "parent cgroup v2": {
        "proc/self/cgroup": "0::/job/step\n",
        "cgroup/job/step/memory.max": "max\n",
        "cgroup/job/memory.max": f"{ROOM + 50_000}\n",
        "cgroup/job/memory.current": "80000\n",
        "cgroup/job/memory.stat": "anon 50000\nactive_file 10000\ninactive_file 20000\n",
    },
    "cgroup v1": {
        "proc/self/cgroup": "3:cpu:/other\n2:memory:/docker/a\n",
        "cgroup/memory/memory.limit_in_bytes": f"{ROOM + 50_000}\n",
        "cgroup/memory/memory.usage_in_bytes": "50000\n",
    },
    "address space": {
        "proc/self/limits": f"Max address space  {ROOM + 102_400}  unlimited  bytes\n",
        "proc/self/status": "Name:\tpython\nVmSize:\t 100 kB\n",
    },
}


def make_optimizer(method=LBFGS, **options):
    return make_problem(rosenbrock, [0.0] * 1024, torch.float32, method=method, **options)


def limit_host_memory(byte_count):
    return mock.patch.object(memory, "_get_host_bytes", return_value=byte_count)


@pytest.mark.parametrize("method", [LBFGS, SSBroyden])
@pytest.mark.parametrize("limit", SYSTEM_FILES)
def test_default_history_size_respects_limit(method, limit, tmp_path, monkeypatch):
    for name, text in SYSTEM_FILES[limit].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC_DIRECTORY", tmp_path / "proc")
    monkeypatch.setattr(memory, "_CGROUP_DIRECTORY", tmp_path / "cgroup")
    assert make_optimizer(method)[1].prepare().history_size == 7
    with pytest.raises(ValueError, match="history_size=100 needs 819,200 bytes"):
        make_optimizer(method, history_size=100)[1].prepare()


def test_resumed_run_keeps_saved_history_size(method):
    x, optimizer, closure = make_optimizer(method)
    with limit_host_memory(ROOM):
        optimizer.step(closure)
    y, resumed, resumed_closure = make_problem(rosenbrock, x.tolist(), x.dtype, method=method)
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.step(closure)
    resumed.step(resumed_closure)
    assert resumed.prepare().history_size == 7
    assert torch.equal(x, y)


def plan_on_unlike_ranks():
    with limit_host_memory(2 * ROOM if dist.get_rank() else math.inf):
        assert make_optimizer()[1].prepare().history_size == 7
        with pytest.raises(ValueError, match="needs 819,200 bytes"):
            make_optimizer(history_size=100)[1].prepare()
    assert Communicator(torch.device("cpu")).is_homogeneous

    # Rank 1 has the same names and versions, but its kernel sums in another order.
    fingerprint.compute_arithmetic_checksum.cache_clear()
    dot = torch.Tensor.dot if dist.get_rank() == 0 else lambda a, b: (a * b).flip(0).cumsum(0)[-1]
    with mock.patch.object(torch.Tensor, "dot", dot):
        communicator = Communicator(torch.device("cpu"))
    vector = torch.tensor([float(dist.get_rank())])
    communicator.sync_vector(vector)
    return communicator.is_homogeneous, vector.item()


@pytest.mark.slow
def test_ranks_agree_on_history_size_and_detect_different_rounding():
    assert run_on_ranks(2, plan_on_unlike_ranks, timeout=60) == [(False, 0)] * 2


def test_history_views_share_memory_and_save_only_rows_in_use():
    x, optimizer, closure = make_problem(rosenbrock, [0.0] * 10_001, max_iter=5)
    optimizer.step(closure)
    with export_history_views():
        views = [optimizer.state_dict() for _ in range(2)]
    copies = [optimizer.state_dict() for _ in range(2)]
    addresses = [
        state["quasi_newton"]["run"]["solver"]["curvature"]["rows"].data_ptr()
        for state in views + copies
    ]
    assert addresses[0] == addresses[1]
    assert len(set(addresses)) == 3

    view_file, copy_file = io.BytesIO(), io.BytesIO()
    torch.save(views[0], view_file)
    torch.save(copies[0], copy_file)
    assert view_file.tell() < 1.01 * copy_file.tell()
    y, resumed, resumed_closure = make_problem(rosenbrock, x.tolist())
    resumed.load_state_dict(torch.load(io.BytesIO(view_file.getvalue()), weights_only=True))
    optimizer.step(closure)
    resumed.step(resumed_closure)
    assert torch.equal(x, y)
