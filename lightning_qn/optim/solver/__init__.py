"""The solver: run lifecycle, iterations, objective evaluation and convergence tests."""
