"""Measure the time and memory of train.py on a generated LIBSVM file with 20 entries per row.

Run: python -m benchmarks.large_file [--sizes 1e5 1e6]      (Linux only: it reads /proc)
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.command import TRAIN_SCRIPT
from benchmarks.table import print_header, print_row

ENTRIES_PER_ROW = 20
CHUNK_ROWS = 10_000
PAGE_BYTES = 4096


def write_libsvm_file(path: Path, size: int) -> None:
    """Write `size` rows and `size` columns, labeled by a sparse linear model plus noise."""
    rng = np.random.default_rng(0)
    true_weights = rng.normal(size=size) * (rng.random(size) < 0.1)
    line_format = "%d" + " %d:%.3f" * ENTRIES_PER_ROW
    # Each entry of a row is drawn from its own range of columns, so the indices increase.
    range_width = size // ENTRIES_PER_ROW
    range_starts = range_width * np.arange(ENTRIES_PER_ROW)
    with path.open("w") as file:
        for _ in range(size // CHUNK_ROWS):
            columns = rng.integers(range_width, size=(CHUNK_ROWS, ENTRIES_PER_ROW)) + range_starts
            values = rng.random(columns.shape)
            labels = (true_weights[columns] * values).sum(1) > 0.3 * rng.normal(size=CHUNK_ROWS)
            entries = np.stack([columns + 1, values], axis=2).reshape(CHUNK_ROWS, -1)
            np.savetxt(file, np.column_stack([labels, entries]), line_format)


def read_resident_bytes(pid: int) -> int:
    """Sum the resident memory of a process tree. Shared pages count once per process."""
    try:
        page_count = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        child_pids = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # the process has exited
        return 0
    return page_count * PAGE_BYTES + sum(read_resident_bytes(int(child)) for child in child_pids)


def benchmark_case(data_path: Path, size: int, world_size: int, *overrides: str) -> None:
    run_directory = data_path.with_name("run")
    command = [
        sys.executable,
        TRAIN_SCRIPT,
        "task=linear",
        *overrides,
        f"data.path={data_path}",
        f"trainer.devices={world_size}",
        f"hydra.run.dir={run_directory}",
        "optimizer.history_size=10",
    ]
    start_time, peak_bytes = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, read_resident_bytes(process.pid))
            time.sleep(0.01)
    command_seconds = time.perf_counter() - start_time
    assert process.returncode == 0
    result = json.loads((run_directory / "result.json").read_text())
    print_row(
        f"{size:,}",
        f"`{' '.join(overrides)}`",
        world_size,
        result["reason"],
        result["evaluations"],
        result["seconds"],
        command_seconds,
        peak_bytes / 1e9,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=float, default=[1e5, 1e6])
    sizes = map(int, parser.parse_args().sizes)
    print_header(
        "Logistic regression with history_size=10",
        [
            "Rows and columns",
            "Overrides",
            "Ranks",
            "Stop reason",
            "Evaluations",
            "Fit, s",
            "Command, s",
            "Peak memory, GB",
        ],
    )
    for size in sizes:
        with tempfile.TemporaryDirectory() as directory:
            data_path = Path(directory, "generated.svm")
            write_libsvm_file(data_path, size)
            for world_size in (1, 2):
                benchmark_case(data_path, size, world_size, f"optimizer.weight_decay={1 / size:g}")
            benchmark_case(data_path, size, 2, "optimizer=owlqn", f"optimizer.l1={1 / size:g}")


if __name__ == "__main__":
    main()
