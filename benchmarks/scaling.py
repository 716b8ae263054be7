"""Measure scaling with ranks, rows and parameters, count collectives, and model many GPUs.

Run: python -m benchmarks.scaling      (Linux only: it reads /proc)
"""

import math
from collections import Counter
from functools import partial
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader

from benchmarks.arguments import suppress_messages
from benchmarks.interleaving import InterleavedTimer
from benchmarks.loading import read_peak_resident_bytes
from benchmarks.overhead import MixinModule, generate_batches
from benchmarks.table import print_header, print_row
from lightning_qn import LBFGS, SSBroyden
from tests.helpers.processes import run_on_ranks

# Assumed, not measured: an H100's memory, and a tree or ring over 400 Gb/s links.
HOP_LATENCY_SECONDS = 5e-6
LINK_BYTES_PER_SECOND = 50e9
MEMORY_BYTES_PER_SECOND = 2.5e12

STEP_COUNT = 5


class Communication(NamedTuple):
    """Mean counts per iteration."""

    evaluations: float
    all_reduces: float
    all_gathers: float
    result_bytes: float


def fit_network(
    row_count: int, layer_sizes: list[int], make_optimizer, world_size: int, *callbacks
) -> None:
    suppress_messages()
    torch.manual_seed(0)
    batch_count = row_count // 2_000 or 2
    batches = generate_batches(row_count, layer_sizes[0], batch_count, "cpu")
    options = {"accelerator": "cpu", "devices": world_size, "max_epochs": STEP_COUNT}
    trainer = Trainer(barebones=True, callbacks=list(callbacks), **options)
    trainer.fit(MixinModule(layer_sizes, make_optimizer), DataLoader(batches, batch_size=None))


def measure_time_and_memory(
    row_count: int, layer_sizes: list[int], world_size: int = 1
) -> tuple[float, float]:
    """Return the milliseconds per iteration, and the megabytes that the data and the fit add."""
    initial_bytes = read_peak_resident_bytes()
    timer = InterleavedTimer("cpu")
    fit_network(row_count, layer_sizes, partial(LBFGS, history_size=20), world_size, timer)
    (timings,) = timer.compute_timings()
    return median(timings.per_iteration), (read_peak_resident_bytes() - initial_bytes) / 1e6


def measure_communication(make_optimizer) -> Communication:
    """Count the collectives of a fit on two ranks, from the end of its first epoch."""
    counts, snapshots = Counter(), []

    def call_and_count(name, collective, output, *args, **kwargs):
        tensors = output if name == "all_gather" else [output]
        counts[name] += 1
        counts["bytes"] += sum(tensor.nbytes for tensor in tensors)
        return collective(output, *args, **kwargs)

    class SnapshotCallback(Callback):
        def on_train_epoch_end(self, trainer, pl_module) -> None:
            status = trainer.optimizers[0].status
            snapshots.append(
                Counter(counts, evaluations=status.evaluations, iterations=status.iterations)
            )

    wrappers = {
        name: partial(call_and_count, name, getattr(dist, name))
        for name in ("all_reduce", "all_gather")
    }
    with patch.multiple(dist, **wrappers):
        fit_network(400, [99, 1_000, 1], make_optimizer, 2, SnapshotCallback())
    totals = snapshots[-1] - snapshots[0]
    return Communication(
        evaluations=totals["evaluations"] / totals["iterations"],
        all_reduces=totals["all_reduce"] / totals["iterations"],
        all_gathers=totals["all_gather"] / totals["iterations"],
        result_bytes=totals["bytes"] / totals["iterations"],
    )


def estimate_iteration_milliseconds(
    parameter_count: float, gpu_count: int, communication: Communication
) -> float:
    """Estimate the time outside evaluations for a sharded history of 100 float32 pairs."""
    vector_bytes = 4 * parameter_count
    collective_count = communication.all_reduces + communication.all_gathers
    latency_seconds = collective_count * 2 * math.log2(gpu_count) * HOP_LATENCY_SECONDS
    link_bytes = (2 * communication.evaluations + 1) * vector_bytes * (gpu_count - 1) / gpu_count
    memory_bytes = (400 / gpu_count + 30) * vector_bytes
    return 1e3 * (
        latency_seconds
        + link_bytes / LINK_BYTES_PER_SECOND
        + memory_bytes / MEMORY_BYTES_PER_SECOND
    )


def measure_slowest_process(process_count: int, row_count: int, world_size: int) -> float:
    """Return the largest milliseconds per iteration among `process_count` concurrent fits."""
    layer_sizes = [64, 256, 256, 1]
    results = run_on_ranks(
        process_count, measure_time_and_memory, row_count, layer_sizes, world_size
    )
    return max(milliseconds for milliseconds, _ in results)


def print_rank_scaling() -> None:
    print_header(
        "Time per iteration with one thread per process. "
        "Independent processes each fit half of the rows without communication",
        [
            "1 rank, ms",
            "2 ranks, ms",
            "2 independent processes, ms",
            "Speedup of 2 ranks",
            "Speedup of independent processes",
        ],
    )
    rounds = [
        [
            measure_slowest_process(process_count=1, row_count=24_000, world_size=1),
            measure_slowest_process(process_count=2, row_count=24_000, world_size=2),
            measure_slowest_process(process_count=2, row_count=12_000, world_size=1),
        ]
        for _ in range(3)
    ]
    one_rank, two_ranks, independent = np.array(rounds).T
    print_row(
        median(one_rank),
        median(two_ranks),
        median(independent),
        f"{median(one_rank / two_ranks):.2f}x",
        f"{median(one_rank / independent):.2f}x",
    )


def print_size_scaling() -> None:
    print_header(
        "Time per iteration and peak memory when the problem grows tenfold",
        [
            "Small to large",
            "Small, ms",
            "Large, ms",
            "Time ratio",
            "Small, MB",
            "Large, MB",
            "Memory ratio",
        ],
    )
    cases = {
        "Rows, 2e4 to 2e5": [(row_count, [500, 16, 1]) for row_count in (20_000, 200_000)],
        "Parameters, 1e6 to 1e7": [(128, [8, width, width, 1]) for width in (1_000, 3_180)],
    }
    for name, (small_case, large_case) in cases.items():
        (small_results,) = run_on_ranks(1, measure_time_and_memory, *small_case)
        (large_results,) = run_on_ranks(1, measure_time_and_memory, *large_case)
        cells = []
        for small, large in zip(small_results, large_results, strict=True):
            cells += [small, large, f"{large / small:.1f}x"]
        print_row(name, *cells)


def print_communication() -> Communication:
    """Print the collectives of each optimizer, and return those of sharded `LBFGS`."""
    print_header(
        "Counts per iteration on 2 ranks, with 101,001 float32 parameters (404,004 bytes)",
        ["Optimizer and history", "Evaluations", "All-reduces", "All-gathers", "Result bytes"],
    )
    results = {}
    for optimizer_class in (LBFGS, SSBroyden):
        for layout in ("replicated", "sharded"):
            make_optimizer = partial(optimizer_class, shard_history=layout == "sharded")
            communication, _ = run_on_ranks(2, measure_communication, make_optimizer)
            results[optimizer_class, layout] = communication
            print_row(f"`{optimizer_class.__name__}`, {layout}", *communication)
    return results[LBFGS, "sharded"]


def print_gpu_estimates(communication: Communication) -> None:
    gpu_counts = (8, 64, 512)
    print_header(
        "Estimated time per iteration: a cost model, not a measurement",
        ["Parameters", *(f"{gpu_count} GPUs, ms" for gpu_count in gpu_counts)],
    )
    for parameter_count in (1e4, 1e6, 1e8):
        estimates = [
            estimate_iteration_milliseconds(parameter_count, gpu_count, communication)
            for gpu_count in gpu_counts
        ]
        print_row(f"{parameter_count:,.0f}", *estimates)


def main() -> None:
    print_rank_scaling()
    print_size_scaling()
    print_gpu_estimates(print_communication())


if __name__ == "__main__":
    main()
