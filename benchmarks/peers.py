"""Runners for the peer solvers. Each peer is a list of configurations, and its fastest counts."""

import os
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import scipy.optimize
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model._linear_loss import LinearModelLoss
from threadpoolctl import threadpool_limits

from benchmarks.interfaces import LinearProbe, make_full_batch
from benchmarks.linear_problems import LinearProblem
from benchmarks.time_to_target import Runner, StopRun, TargetTimer, select_fastest_runner

MAX_ITERATIONS = 10**6  # never reached: the timer stops each run
# The BLAS and OpenMP thread pools contend for cores, so limiting either can be faster.
THREAD_LIMITS = [None, 1, {"openmp": 1}]
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def _tune_thread_limits(run_peer) -> Runner:
    """Return a runner that calls `run_peer` with its fastest thread limits for each input shape."""
    runners_by_shape = {}

    def run_fastest_configuration(problem: LinearProblem, timer: TargetTimer) -> None:
        shape = problem.inputs.shape
        if shape not in runners_by_shape:
            candidates = [partial(run_peer, limits) for limits in THREAD_LIMITS]
            runners_by_shape[shape] = select_fastest_runner(candidates, problem)
        runners_by_shape[shape](problem, timer)

    return run_fastest_configuration


def _run_scikit_learn(
    solver: str, thread_limits, problem: LinearProblem, timer: TargetTimer
) -> None:
    def wrap_method(method):
        def call_and_record_loss(*args, **kwargs):
            result = method(*args, **kwargs)
            timer.record_loss(result[0] if isinstance(result, tuple) else result)
            return result

        return call_and_record_loss

    inverse_penalty = 1 / problem.weight_decay / len(problem.labels)
    model = LogisticRegression(C=inverse_penalty, solver=solver, tol=0, max_iter=MAX_ITERATIONS)
    wrappers = {
        name: wrap_method(getattr(LinearModelLoss, name)) for name in ("loss", "loss_gradient")
    }
    with threadpool_limits(thread_limits), patch.multiple(LinearModelLoss, **wrappers):
        timer.start()
        model.fit(problem.inputs, problem.labels)


def _run_torch(problem: LinearProblem, timer: TargetTimer) -> None:
    batch = make_full_batch(problem)
    timer.start()
    model = LinearProbe(problem).to(problem.device)
    optimizer = torch.optim.LBFGS(
        model.parameters(),
        lr=1,
        max_iter=MAX_ITERATIONS,
        line_search_fn="strong_wolfe",
        tolerance_grad=0,
        tolerance_change=0,
    )

    def closure():
        optimizer.zero_grad()
        loss = model.training_step(batch)
        loss = loss + problem.weight_decay / 2 * model.layer.weight.square().sum()
        timer.record_loss(loss)
        loss.backward()
        return loss

    optimizer.step(closure)


def _run_scipy(
    history_size: int, thread_limits, problem: LinearProblem, timer: TargetTimer
) -> None:
    def evaluate_and_record_loss(x):
        loss, grad = evaluate_objective(x)
        timer.record_loss(loss)
        return loss, grad

    options = {
        "maxcor": history_size,
        "maxiter": MAX_ITERATIONS,
        "maxfun": MAX_ITERATIONS,
        "ftol": 0,
        "gtol": 0,
    }
    with threadpool_limits(thread_limits):
        timer.start()
        evaluate_objective = problem.make_smooth_objective()
        scipy.optimize.minimize(
            evaluate_and_record_loss,
            problem.make_initial_point(),
            method="L-BFGS-B",
            jac=True,
            options=options,
        )


def _run_pylbfgs(
    history_size: int, line_search: str, problem: LinearProblem, timer: TargetTimer
) -> None:
    import lbfgs

    def evaluate_in_place(x, grad_out):
        loss, grad_out[:] = evaluate_objective(x)
        return loss

    def record_iteration(x, grad, loss, x_norm, grad_norm, step, iteration, evaluations) -> int:
        """Return 1 to stop the solver, whose C code does not propagate exceptions."""
        timer.evaluation_count += evaluations - 1  # record_loss adds one
        try:
            timer.record_loss(loss)
        except StopRun:
            return 1
        return 0

    initial_point = problem.make_initial_point()
    options = {"m": history_size, "epsilon": 0, "line_search": line_search}
    if problem.l1:
        weight_count = len(initial_point) - problem.output_count
        options.update(orthantwise_c=problem.l1, orthantwise_end=weight_count)
    timer.start()
    evaluate_objective = problem.make_smooth_objective()
    with suppress(lbfgs.LBFGSError):
        lbfgs.fmin_lbfgs(evaluate_in_place, initial_point, record_iteration, **options)


def _run_liblinear(problem: LinearProblem, timer: TargetTimer) -> None:
    """Halve the tolerance until a run reaches the target, since liblinear reports no losses."""
    from liblinear import liblinearutil
    from scipy.sparse import csr_matrix

    data = liblinearutil.problem(problem.labels, csr_matrix(problem.inputs))
    solver_type = 6 if problem.l1 else 0  # logistic regression with an L1 or L2 penalty
    cost = 1 / (problem.l1 or problem.weight_decay) / len(problem.labels)
    for tolerance in 0.01 * 0.5 ** np.arange(20):
        options = liblinearutil.parameter(f"-s {solver_type} -c {cost} -B 1 -R -e {tolerance} -q")
        data.set_bias(1)
        timer.start()
        model = liblinearutil.train(data, options)
        seconds = timer.read_elapsed_seconds()
        weights, bias = model.get_decfun(model.get_labels().index(1))
        if problem.compute_objective(np.append(weights, bias)) <= timer.target_loss:
            timer.seconds_to_target = seconds
            return
        if seconds > timer.timeout:
            return


def _run_optax(history_size: int, problem: LinearProblem, timer: TargetTimer) -> None:
    """Run `optax.lbfgs`. JIT compilation happens before the timer starts."""
    import jax
    import optax

    jax.config.update("jax_enable_x64", True)
    solver = optax.lbfgs(memory_size=history_size)

    @jax.jit
    def take_step(params, state, inputs, labels):
        def compute_objective(params):
            weights, biases = params
            logits = inputs @ weights + biases
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return losses.mean() + problem.weight_decay / 2 * (weights**2).sum()

        value, grad = optax.value_and_grad_from_state(compute_objective)(params, state=state)
        updates, state = solver.update(
            grad, state, params, value=value, grad=grad, value_fn=compute_objective
        )
        return optax.apply_updates(params, updates), state, optax.tree.get(state, "value")

    with jax.default_device(jax.devices(problem.device)[0]):
        data = jax.numpy.array(problem.inputs), jax.numpy.array(problem.labels)
        weights = jax.numpy.zeros((problem.inputs.shape[1], problem.output_count))
        params = weights, jax.numpy.zeros(problem.output_count)
        state = solver.init(params)
        # Two warm-up steps compile for both the initial state and an updated one.
        warm_up_params, warm_up_state, _ = take_step(params, state, *data)
        jax.block_until_ready(take_step(warm_up_params, warm_up_state, *data))
        timer.start()
        while True:
            params, state, loss = take_step(params, state, *data)
            timer.record_loss(loss)


def _keep_if_installed(package: str, runners: list[Runner]) -> list[Runner]:
    return runners if find_spec(package) else []


SKLEARN_LBFGS = [_tune_thread_limits(partial(_run_scikit_learn, "lbfgs"))]
SKLEARN_NEWTON_CG = [_tune_thread_limits(partial(_run_scikit_learn, "newton-cg"))]
TORCH = [_run_torch]
SCIPY = [_tune_thread_limits(partial(_run_scipy, history_size)) for history_size in (30, 100)]
OPTAX = _keep_if_installed(
    "optax", [partial(_run_optax, history_size) for history_size in (30, 100)]
)
LIBLINEAR = _keep_if_installed("liblinear", [_run_liblinear])
PYLBFGS = _keep_if_installed(
    "lbfgs",
    [
        partial(_run_pylbfgs, history_size, line_search)
        for history_size in (6, 30, 100)
        for line_search in ("wolfe", "armijo")
    ],
)
