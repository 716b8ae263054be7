"""Count solved problems and false convergence reports on badly scaled problems.

Run: python -m benchmarks.convergence
"""

import argparse
import warnings
from collections import Counter

import numpy as np
import torch
from scipy.optimize import minimize

from benchmarks import table
from tests.helpers.scaled_problems import (
    MAX_STEPS,
    ScaledProblem,
    make_scaled_problem,
    solve_scaled_problem,
)

SEEDS = {"tuning": range(400), "held-out": range(10_000, 10_400)}


def solve_with_lightning_qn(problem: ScaledProblem) -> tuple[torch.Tensor, bool]:
    weights, status = solve_scaled_problem(problem)
    return weights, status.converged


def solve_with_torch(problem: ScaledProblem) -> tuple[torch.Tensor, bool]:
    """Torch reports no status, so stopping before the iteration limit counts as convergence."""
    weights = problem.start.clone().requires_grad_()
    limit = 20 * MAX_STEPS
    optimizer = torch.optim.LBFGS([weights], max_iter=limit, line_search_fn="strong_wolfe")

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = problem.loss(weights)
        loss.backward()
        return loss

    try:
        optimizer.step(closure)
    except (RuntimeError, IndexError):  # Its line search overflows.
        return problem.start, False
    state = optimizer.state[weights]
    has_stopped = state["n_iter"] < limit and state["func_evals"] < optimizer.defaults["max_eval"]
    return weights, has_stopped and bool(weights.isfinite().all())


def solve_with_scipy(problem: ScaledProblem) -> tuple[torch.Tensor, bool]:
    """Run L-BFGS-B with its default tolerances, in float64 whatever the problem's dtype."""

    def evaluate(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(values, requires_grad=True)
        loss = problem.loss(weights)
        return loss.item(), torch.autograd.grad(loss, weights)[0].numpy()

    low = 0 if problem.variant == "bounds" else None
    bounds = [(low, None)] * (len(problem.start) - 1) + [(None, None)]
    result = minimize(evaluate, problem.start.double().numpy(), jac=True, bounds=bounds)
    return torch.tensor(result.x), result.success


SOLVERS = {
    "lightning_qn": (solve_with_lightning_qn, ("lbfgs", "ssbroyden", "l1", "bounds")),
    "torch.optim.LBFGS": (solve_with_torch, ("lbfgs", "ssbroyden")),
    "SciPy's L-BFGS-B": (solve_with_scipy, ("lbfgs", "ssbroyden", "bounds")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SEEDS, default=list(SEEDS))
    parser.add_argument("--no-peers", action="store_true", help="the peers take most of the time")
    options = parser.parse_args()
    solver_names = ["lightning_qn"] if options.no_peers else list(SOLVERS)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    table.print_header(
        "Badly scaled problems", ["Set", "Solver", "Problems", "Solved", "False convergence"]
    )
    for set_name in options.sets:
        problems = [make_scaled_problem(seed) for seed in SEEDS[set_name]]
        for name in solver_names:
            solve, variants = SOLVERS[name]
            counts: Counter[str] = Counter()
            for problem in (problem for problem in problems if problem.variant in variants):
                weights, is_converged = solve(problem)
                is_solved = problem.is_solved_by(weights)
                counts.update(
                    total=1, solved=int(is_solved), false=int(is_converged and not is_solved)
                )
            table.print_row(set_name, name, counts["total"], counts["solved"], counts["false"])


if __name__ == "__main__":
    main()
