"""Compare qn_compile with eager LBFGS and torch.optim.LBFGS on physics-informed networks.

Run: python -m benchmarks.compiling [--device cuda]
"""

import os
import tempfile
from functools import partial
from statistics import median

import torch
from lightning.pytorch import LightningModule

from benchmarks.arguments import make_device_parser, suppress_messages
from benchmarks.interleaving import Baseline, InterleavedTimer
from benchmarks.overhead import fit_model
from benchmarks.smooth_problems import ALL_PROBLEMS, SmoothProblem
from benchmarks.table import print_header, print_row
from lightning_qn import LBFGS, QuasiNewtonMixin

PROBLEMS = {name: problem for name, problem in ALL_PROBLEMS.items() if "regression" not in name}
WARM_UP_STEPS = 5  # of 20 iterations each, which fills the history
TIMED_STEPS = 15

make_torch_lbfgs = partial(
    torch.optim.LBFGS,
    line_search_fn="strong_wolfe",
    tolerance_grad=0,
    tolerance_change=0,
    max_eval=1000,
)


class CompiledModule(QuasiNewtonMixin, LightningModule):
    qn_compile = True

    def __init__(self, problem: SmoothProblem, device: str) -> None:
        super().__init__()
        self.network, self.compute_loss = problem.build_network_and_loss(seed=1, device=device)

    def training_step(self, batch):
        return self.compute_loss()

    def configure_optimizers(self):
        return LBFGS(self.parameters())


def make_eager_baseline(make_optimizer, problem: SmoothProblem, device: str) -> Baseline:
    network, compute_loss = problem.build_network_and_loss(seed=1, device=device)
    return Baseline(make_optimizer(network.parameters()), lambda: [compute_loss()])


def benchmark_problem(name: str, problem: SmoothProblem, device: str) -> None:
    model = CompiledModule(problem, device)
    timer = InterleavedTimer(
        device,
        make_eager_baseline(LBFGS, problem, device),
        make_eager_baseline(make_torch_lbfgs, problem, device),
    )
    fit_model(model, [torch.zeros(1, device=device)], device, WARM_UP_STEPS + TIMED_STEPS, timer)
    compiled_times, eager_times, torch_times = timer.compute_timings(WARM_UP_STEPS)
    compile_seconds = timer.fit_samples[0].seconds
    saved_milliseconds = median(eager_times.per_evaluation - compiled_times.per_evaluation)
    print_row(
        name,
        median(eager_times.per_evaluation),
        median(compiled_times.per_evaluation),
        f"{median(eager_times.per_evaluation / compiled_times.per_evaluation):.2f}x",
        compile_seconds,
        f"{1e3 * compile_seconds / saved_milliseconds:,.0f}",
        median(torch_times.per_iteration),
        median(compiled_times.per_iteration),
        f"{median(torch_times.per_iteration / compiled_times.per_iteration):.1f}x",
    )


def main() -> None:
    parser = make_device_parser(__doc__)
    parser.add_argument("--only", default="", help="run the problems whose name contains this")
    parser.add_argument("--warm", action="store_true", help="use the compiler's cache")
    options = parser.parse_args()
    suppress_messages()
    print_header(
        f"qn_compile through Trainer.fit on {options.device}",
        [
            "Problem",
            "Eager evaluation, ms",
            "Compiled evaluation, ms",
            "Evaluation speedup",
            "Compilation, s",
            "Break-even evaluations",
            "torch iteration, ms",
            "Compiled iteration, ms",
            "Iteration speedup",
        ],
    )
    with tempfile.TemporaryDirectory() as cache_directory:
        if not options.warm:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
        for name, problem in PROBLEMS.items():
            if options.only in name:
                benchmark_problem(name, problem, options.device)


if __name__ == "__main__":
    main()
