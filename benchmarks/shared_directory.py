"""Start pairs of runs together into one directory, and check that no result is lost.

Run: python -m benchmarks.shared_directory [--pairs 20]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from omegaconf import OmegaConf

from benchmarks.command import TRAIN_SCRIPT
from benchmarks.table import print_header, print_row


def run_pair(run_directory: Path, seeds: tuple[int, int]) -> dict[int, str]:
    """Return the outcome of each seed's run: "finished", "refused" or "crashed"."""
    command = [sys.executable, TRAIN_SCRIPT, f"hydra.run.dir={run_directory}"]
    processes = {
        seed: subprocess.Popen(
            [*command, f"seed={seed}"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        for seed in seeds
    }
    outcomes = {}
    for seed, process in processes.items():
        _, stderr = process.communicate()
        if process.returncode == 0:
            outcomes[seed] = "finished"
        else:
            outcomes[seed] = "refused" if "in use by another run" in stderr else "crashed"
    return outcomes


def find_saved_seeds(run_directory: Path) -> set[int]:
    """Return the seeds of the runs that have a result, a config and a checkpoint."""
    return {
        OmegaConf.load(path.parent / ".hydra" / "config.yaml").seed
        for path in run_directory.rglob("result.json")
        if (path.parent / "last.ckpt").exists() or (path.parent / "checkpoints/last.ckpt").exists()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20)
    pair_count = parser.parse_args().pairs
    outcomes = {}
    with tempfile.TemporaryDirectory() as directory:
        for index in range(pair_count):
            outcomes.update(run_pair(Path(directory), (2 * index, 2 * index + 1)))
        saved_seeds = find_saved_seeds(Path(directory))
    lost_count = sum(outcomes[seed] == "finished" for seed in outcomes.keys() - saved_seeds)
    counts = [list(outcomes.values()).count(name) for name in ("finished", "refused", "crashed")]
    print_header(f"{pair_count} pairs of runs", ["Finished", "Refused", "Crashed", "Lost"])
    print_row(*counts, lost_count)
    sys.exit(1 if lost_count or "crashed" in outcomes.values() else 0)


if __name__ == "__main__":
    main()
