"""The memory that is still available to this process, on the host or on a device."""

import math
import platform
import zlib
from pathlib import Path

import torch

from lightning_qn.distributed.communicator import Communicator

_PROC_DIRECTORY = Path("/proc")
_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def get_available_bytes_per_rank(device: torch.device, communicator: Communicator) -> float:
    """Return the bytes that every rank can allocate, or infinity if unknown. This is a collective.

    Ranks that use the same memory get equal parts of it.
    """
    is_host = device.type == "cpu"
    shared_bytes = _get_host_bytes() if is_host else _get_device_bytes(device)
    private_bytes = _get_address_space_bytes() if is_host else math.inf
    if communicator.world_size == 1:
        return max(0.0, min(shared_bytes, private_bytes))
    identifier = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else device
    memory_id = zlib.crc32(f"{platform.node()} {identifier}".encode())
    rank_count = communicator.all_gather_scalar(memory_id).count(memory_id)
    local_bytes = min(shared_bytes / rank_count, private_bytes)
    return max(0.0, min(communicator.all_gather_scalar(local_bytes)))


def _get_device_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return math.inf


def _get_host_bytes() -> float:
    """Return the least of the free memory and the room below every cgroup limit (v1 or v2)."""
    fields = _read_fields(_PROC_DIRECTORY / "meminfo")
    candidates = [1024 * (fields.get("MemAvailable", math.inf) + fields.get("SwapFree", 0))]
    for line in _read_text(_PROC_DIRECTORY / "self" / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, names = _CGROUP_DIRECTORY, ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            root = _CGROUP_DIRECTORY / "memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        else:
            continue
        group = Path(path.lstrip("/"))
        candidates += [_get_cgroup_bytes(root / part, *names) for part in (group, *group.parents)]
    return min(candidates)


def _get_cgroup_bytes(directory: Path, limit_name: str, usage_name: str, prefix: str) -> float:
    limit = _read_text(directory / limit_name).strip()
    if not limit.isdigit():
        return math.inf
    usage = int(_read_text(directory / usage_name) or 0)
    fields = _read_fields(directory / "memory.stat")
    # The usage includes the page cache, which the kernel reclaims on demand.
    cache = fields.get(f"{prefix}active_file", 0) + fields.get(f"{prefix}inactive_file", 0)
    return int(limit) - usage + cache


def _get_address_space_bytes() -> float:
    """Return the room below the limits of `ulimit -v` and `ulimit -d`."""
    usage = _read_fields(_PROC_DIRECTORY / "self" / "status")
    candidates = [math.inf]
    for line in _read_text(_PROC_DIRECTORY / "self" / "limits").splitlines():
        for name, field in (("Max address space", "VmSize"), ("Max data size", "VmData")):
            if line.startswith(name) and (limit := line.removeprefix(name).split()[0]).isdigit():
                candidates.append(int(limit) - 1024 * usage.get(field, 0))
    return min(candidates)


def _read_fields(path: Path) -> dict[str, float]:
    """Return the entries of a file whose lines each start with a name and an integer."""
    rows = [line.split() for line in _read_text(path).splitlines()]
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read_text(path: Path) -> str:
    """Return the contents of `path`, or "" on a system that lacks it."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
