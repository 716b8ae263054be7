"""Measure time per iteration and memory per rank, with a replicated and a sharded history.

Run: python -m benchmarks.sharding [--ranks 2]
"""

import argparse
import resource
from functools import partial

import torch

from benchmarks.iteration import measure_optimizers
from benchmarks.table import print_header, print_row
from lightning_qn import LBFGS
from tests.helpers.processes import run_on_ranks

# Parameter count and history size.
CASES = [(1e4, 100), (3e4, 100), (1e5, 30), (1e5, 100), (3e5, 100), (1e6, 10), (1e6, 100)]


def measure_iteration_seconds(size: int, history_size: int) -> list[float]:
    """Return the seconds per iteration with a replicated history, and with a sharded one."""
    torch.manual_seed(0)
    factories = [partial(LBFGS, shard_history=False), partial(LBFGS, shard_history=True)]
    return measure_optimizers(factories, size, history_size, torch.float32, "cpu")


def measure_peak_memory(size: int, history_size: int) -> float:
    """Return the peak resident memory that one step adds, in parameter vectors."""
    x = torch.ones(size, requires_grad=True)
    hessian_diagonal, x.grad = torch.logspace(-6, 0, size), torch.zeros(size)

    def closure() -> torch.Tensor:
        return torch.mul(hessian_diagonal, x.detach(), out=x.grad).dot(x.detach()) / 2

    optimizer = LBFGS([x], history_size=history_size, max_iter=history_size + 5)
    initial_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    optimizer.step(closure)
    return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kib) / x.nbytes


def print_iteration_times(world_size: int) -> None:
    print_header(
        f"Time per iteration on {world_size} ranks with one thread each, float32",
        ["Parameters", "History size", "History, MiB", "Replicated, ms", "Sharded, ms"],
    )
    for size, history_size in CASES:
        results = run_on_ranks(world_size, measure_iteration_seconds, int(size), history_size)
        replicated_seconds, sharded_seconds = results[0]
        history_mib = 8 * size * history_size / 2**20
        print_row(
            f"{size:,.0f}",
            history_size,
            history_mib,
            1e3 * replicated_seconds,
            1e3 * sharded_seconds,
        )


def print_peak_memory() -> None:
    print_header(
        "Peak memory per rank with 1e7 parameters",
        ["Ranks", "History size", "Peak memory, parameter vectors"],
    )
    history_size = 12
    for world_size in (1, 2, 3):
        vector_counts = run_on_ranks(world_size, measure_peak_memory, 10**7, history_size)
        print_row(world_size, history_size, max(vector_counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    print_iteration_times(parser.parse_args().ranks)
    print_peak_memory()


if __name__ == "__main__":
    main()
