"""Time linear probes and sparse logistic regression to within 1e-6 of the optimum.

Run: python -m benchmarks.linear [--device cuda] [--only a9a] [--quick]
"""

import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch

from benchmarks import peers
from benchmarks.arguments import make_device_parser, suppress_messages
from benchmarks.interfaces import (
    compute_optimal_loss,
    measure_train_script,
    run_mixin,
    run_optimizer,
)
from benchmarks.linear_problems import (
    A9A_PATH,
    LinearProblem,
    generate_dense_problem,
    generate_zipf_problem,
    load_a9a_problem,
    load_digits_problem,
    load_embedding_problem,
)
from benchmarks.table import print_header, print_row, print_speedup_summary
from benchmarks.time_to_target import Runner, measure_time_to_target

ProblemFactories = dict[str, Callable[[], LinearProblem]]

# A name gives rows x features x classes. A trailing * marks a problem that was used for tuning.
EMBEDDING_PROBLEMS: ProblemFactories = {
    "MiniLM, 20,000 x 384 x 40*": partial(load_embedding_problem, "MiniLM", 20_000, 40, 1 / 20_000),
    "ResNet-50, 5,000 x 2,048 x 10*": partial(load_embedding_problem, "ResNet-50", 5_000, 10, 1e-2),
    "E5, 10,000 x 384 x 100": partial(load_embedding_problem, "E5", 10_000, 100, 1e-3),
    "DistilBERT, 6,000 x 768 x 20": partial(load_embedding_problem, "DistilBERT", 6_000, 20, 1e-3),
}
GENERATED_PROBLEMS: ProblemFactories = {
    "Generated, 5,000 x 300 x 10": partial(generate_dense_problem, 5_000, 300, 10),
    "Generated, 50,000 x 300 x 10": partial(generate_dense_problem, 50_000, 300, 10),
    "Generated, 10,000 x 2,000 x 50": partial(generate_dense_problem, 10_000, 2_000, 50),
    "Generated, 20,000 x 1,000 x 10": partial(generate_dense_problem, 20_000, 1_000, 10),
}
SMALL_OR_EASY_PROBLEMS: ProblemFactories = {
    "Uncorrelated, 10,000 x 1,000 x 10": partial(
        generate_dense_problem, 10_000, 1_000, 10, spectral_decay=0.0
    ),
    "Raw digits, 1,797 x 64 x 10*": load_digits_problem,
    "Generated, 300 x 20 x 3": partial(generate_dense_problem, 300, 20, 3),
}


def select_probe_problems() -> ProblemFactories:
    if find_spec("transformers") and not torch.cuda.is_available():
        return {**EMBEDDING_PROBLEMS, **GENERATED_PROBLEMS}
    return GENERATED_PROBLEMS


def select_sparse_problems(penalty_name: str) -> ProblemFactories:
    problems: ProblemFactories = {}
    if A9A_PATH.exists():
        problems["a9a, 32,560 x 122*"] = partial(load_a9a_problem, penalty_name)
    problems["Zipf, 500,000 x 200,000"] = partial(generate_zipf_problem, penalty_name)
    return problems


def benchmark_problem(
    name: str,
    problem: LinearProblem,
    baseline_runners: list[Runner],
    other_peers: list[list[Runner]],
    *,
    quick: bool,
) -> float:
    """Print one table row, and return the mixin's speedup over the baseline."""
    optimal_loss = compute_optimal_loss(problem)
    mixin = measure_time_to_target([run_mixin], problem, optimal_loss)
    baseline = measure_time_to_target(baseline_runners, problem, optimal_loss)
    speedup = baseline.seconds_to_target / mixin.seconds_to_target
    cells = [
        f"{speedup:.1f}x",
        mixin.evaluation_count,
        baseline.evaluation_count,
        mixin.seconds_to_target,
        baseline.seconds_to_target,
    ]
    if not quick:
        cells.append(measure_train_script(problem, mixin.target_loss, 2 * mixin.evaluation_count))
        for runners in ([run_optimizer], *other_peers):
            seconds = measure_time_to_target(
                runners, problem, optimal_loss, timeout=baseline.seconds_to_target
            ).seconds_to_target
            cells.append(seconds if seconds < math.inf else "timeout")
    print_row(name, *cells)
    return speedup


def print_comparison(
    title: str,
    problems: ProblemFactories,
    runners_by_peer: dict[str, list[Runner]],
    options: Namespace,
) -> None:
    """Print one table. The first installed peer is the baseline, and sets the others' timeout."""
    problem_names = [name for name in problems if options.only in name + title]
    installed_peers = [name for name, runners in runners_by_peer.items() if runners]
    if not (problem_names and installed_peers):
        return
    baseline_name, *other_names = installed_peers
    timed_solvers = ["Mixin", baseline_name]
    if not options.quick:
        timed_solvers += ["train.py", "Optimizer", *other_names]
    print_header(
        title,
        [
            "Problem",
            "Speedup",
            "Mixin evaluations",
            f"{baseline_name} evaluations",
            *(f"{name}, s" for name in timed_solvers),
        ],
    )
    speedups = [
        benchmark_problem(
            name,
            problems[name]()._replace(device=options.device),
            baseline_runners=runners_by_peer[baseline_name],
            other_peers=[runners_by_peer[peer_name] for peer_name in other_names],
            quick=options.quick,
        )
        for name in problem_names
    ]
    print_speedup_summary(speedups)


def main() -> None:
    parser = make_device_parser(__doc__)
    parser.add_argument(
        "--only", default="", help="run the problems whose name or table title contains this"
    )
    parser.add_argument("--quick", action="store_true", help="run only the mixin and the baseline")
    options = parser.parse_args()
    suppress_messages()
    dense_peers = {"torch": peers.TORCH, "optax": peers.OPTAX}
    l1_peers = {"PyLBFGS": peers.PYLBFGS, "liblinear": peers.LIBLINEAR}
    l2_peers = {"torch": peers.TORCH}
    if options.device == "cpu":
        cpu_peers = {
            "scikit-learn": peers.SKLEARN_LBFGS,
            "newton-cg": peers.SKLEARN_NEWTON_CG,
            "SciPy": peers.SCIPY,
        }
        dense_peers = {**cpu_peers, **dense_peers}
        l2_peers = {**cpu_peers, **l2_peers, **l1_peers}
    print_comparison("Probes", select_probe_problems(), dense_peers, options)
    print_comparison("Small or easy", SMALL_OR_EASY_PROBLEMS, dense_peers, options)
    print_comparison("Sparse, L2", select_sparse_problems("weight_decay"), l2_peers, options)
    print_comparison("Sparse, L1", select_sparse_problems("l1"), l1_peers, options)


if __name__ == "__main__":
    main()
