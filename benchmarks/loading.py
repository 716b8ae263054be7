"""Compare the time and memory to load a CSV file with those of pandas.read_csv.

The numeric table has 20 features and a text label. The mixed table has 6 numeric features with
missing cells, 3 categories, a boolean, a date, a timestamp, a row number and a text label. Our time
includes the encoding, of which pandas does none.

Run: python -m benchmarks.loading      (Linux only: it reads /proc)
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.arguments import suppress_messages
from benchmarks.table import print_header, print_row
from lightning_qn.tasks.file_data import FileDataModule
from tests.helpers.processes import run_on_ranks

READERS = {"lightning-qn": lambda path: FileDataModule(path).load(0, 1), "pandas": pd.read_csv}


def read_peak_resident_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def measure_reader(reader_name: str, path: str) -> tuple[float, float]:
    """Return the seconds to read `path`, and the increase in peak memory in megabytes."""
    suppress_messages()
    # The default for a user. This process has OMP_NUM_THREADS=1, which pandas does not obey.
    pa.set_cpu_count(len(os.sched_getaffinity(0)))
    initial_bytes, start_time = read_peak_resident_bytes(), time.perf_counter()
    READERS[reader_name](path)
    return time.perf_counter() - start_time, (read_peak_resident_bytes() - initial_bytes) / 1e6


def measure_median_run(reader_name: str, path: str) -> tuple[float, float]:
    """Run `measure_reader` in three new processes, and return the run with the median time."""
    runs = [run_on_ranks(1, measure_reader, reader_name, path)[0] for _ in range(3)]
    return sorted(runs)[1]


def make_numeric_table(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(row_count, 20)).round(6)).add_prefix("x")


def make_mixed_table(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    frame = pd.DataFrame(rng.lognormal(4, size=(row_count, 6)).round(2)).add_prefix("amount")
    frame = frame.mask(rng.random(frame.shape) < 0.05)
    for name, count in {"channel": 3, "region": 20, "product": 1000}.items():
        frame[name] = rng.choice([f"{name} {index}" for index in range(count)], row_count)
    start = pd.Timestamp("2022-01-01")
    return frame.assign(
        member=rng.random(row_count) < 0.5,
        joined=start + pd.to_timedelta(rng.integers(1000, size=row_count), "D"),
        ordered=start + pd.to_timedelta(rng.integers(10**8, size=row_count), "s"),
        customer=np.arange(row_count),
    )


TABLES = {"numeric": make_numeric_table, "mixed": make_mixed_table}


def main() -> None:
    print_header(
        "Loading a CSV file",
        ["Table", "Rows", "lightning-qn, s", "lightning-qn, MB", "pandas, s", "pandas, MB"],
    )
    rng = np.random.default_rng(0)
    for table_name, make_table in TABLES.items():
        for row_count in (100_000, 1_000_000):
            frame = make_table(rng, row_count).assign(label=rng.choice(["cat", "dog"], row_count))
            cells = []
            with tempfile.NamedTemporaryFile(suffix=".csv") as file:
                frame.to_csv(file.name, index=False)
                for reader_name in READERS:
                    cells.extend(measure_median_run(reader_name, file.name))
            print_row(table_name, f"{row_count:,}", *cells)


if __name__ == "__main__":
    main()
