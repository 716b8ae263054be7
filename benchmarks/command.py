"""Time train.py on its default task, from process start to exit.

Run: python -m benchmarks.command [--device cuda]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.arguments import make_device_parser
from benchmarks.table import print_header, print_row

TRAIN_SCRIPT = Path(__file__).parents[1] / "train.py"


def run_train_script(run_directory: Path, *overrides: str) -> tuple[dict, float]:
    """Run train.py, and return the contents of result.json and the process's wall time."""
    command = [sys.executable, TRAIN_SCRIPT, *overrides, f"hydra.run.dir={run_directory}"]
    start_time = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    command_seconds = time.perf_counter() - start_time
    return json.loads((run_directory / "result.json").read_text()), command_seconds


def main() -> None:
    device = make_device_parser(__doc__).parse_args().device
    print_header("train.py on digits", ["Overrides", "Final objective", "Fit, s", "Command, s"])
    two_rank_cases = ["optimizer=lbfgs trainer.devices=2"] if device == "cpu" else []
    for overrides in ["optimizer=lbfgs", *two_rank_cases, "optimizer=ssbroyden", "optimizer=adam"]:
        with tempfile.TemporaryDirectory() as directory:
            result, command_seconds = run_train_script(
                Path(directory), *overrides.split(), f"trainer.accelerator={device}"
            )
        print_row(f"`{overrides}`", f"{result['loss']:.9f}", result["seconds"], command_seconds)


if __name__ == "__main__":
    main()
