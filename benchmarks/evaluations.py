"""Count evaluations and solved problems on published test sets, against SciPy. Nothing is timed.

Run: python -m benchmarks.evaluations [--data ../shared/data]
"""

import argparse
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.table import print_header, print_row
from lightning_qn import LBFGS, SSBroyden
from tests.helpers.collection import (
    BenchmarkProblem,
    count_evaluations,
    make_bounded_problems,
    make_unconstrained_problems,
    run_lightning_qn,
    run_scipy,
)
from tests.helpers.nist import load_nist_problems

PROBLEM_SETS = {"Unconstrained": make_unconstrained_problems, "Bounded": make_bounded_problems}
SOLVERS = {
    "LBFGS": partial(run_lightning_qn, method=LBFGS),
    "SSBroyden": partial(run_lightning_qn, method=SSBroyden),
    "SciPy's L-BFGS-B": run_scipy,
}


def print_evaluation_ratios() -> None:
    print_header(
        "Evaluations of LBFGS divided by those of SciPy's L-BFGS-B",
        ["Problem set", "Problems", "Geometric mean of ratios", "Largest ratio"],
    )
    for name, make_problems in PROBLEM_SETS.items():
        counts = map(count_evaluations, make_problems().values())
        ratios = [lbfgs_count / scipy_count for lbfgs_count, scipy_count in counts]
        print_row(name, len(ratios), geometric_mean(ratios), max(ratios))


def print_nist_results(data_directory: Path) -> None:
    print_header("NIST StRD, solved to 4 digits", ["Optimizer", "Starting points solved, of 54"])
    for name, solve_problem in SOLVERS.items():
        solved_count = 0
        for _, compute_loss, start, certified in load_nist_problems(data_directory):
            solution, _ = solve_problem(BenchmarkProblem(compute_loss, start))
            if np.abs(solution / certified - 1).max() <= 1e-4:
                solved_count += 1
        print_row(name, solved_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    data_directory = parser.parse_args().data
    warnings.simplefilter("ignore")
    print_evaluation_ratios()
    print_nist_results(data_directory)


if __name__ == "__main__":
    main()
