"""`qn_compile` gives the eager iterates, or warns and falls back to eager execution."""

import pytest
import torch
import torch._inductor
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_qn import LBFGS, QuasiNewtonMixin
from tests.helpers.modules import fit_model
from tests.helpers.problems import flatten_weights, max_abs_error
from tests.helpers.processes import run_on_ranks

pytestmark = pytest.mark.filterwarnings("error:qn_compile")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CALL_COUNTS = {}  # by qn_compile; replays would rewind a counter on the module


@pytest.fixture
def traced_graphs(monkeypatch):
    """The graphs passed to Inductor. They run uncompiled, because Inductor takes many seconds."""
    recorded_graphs = []

    def record_graph(graph, *_):
        recorded_graphs.append(graph)
        return graph

    monkeypatch.setattr(torch._inductor, "compile", record_graph)
    return recorded_graphs


class Pinn(QuasiNewtonMixin, LightningModule):
    """A PINN for u' = cos x + shift, where the shift changes in each epoch.

    `transform_loss(module, loss, batch_idx)` optionally replaces the loss.
    """

    def __init__(self, compiled, transform_loss=None, *extra_layers):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), *extra_layers, nn.Linear(6, 1))
        self.qn_compile, self.transform_loss = compiled, transform_loss
        CALL_COUNTS[compiled] = 0
        self.mean, self.shift = MeanMetric(), torch.zeros(())

    def on_train_epoch_start(self):
        self.shift = torch.full((), 0.1 * self.current_epoch, device=self.device)

    def training_step(self, batch, batch_idx):
        CALL_COUNTS[self.qn_compile] += 1
        x = batch["x"].requires_grad_()
        (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        loss = (slope - x.cos() - self.shift).square().mean()
        self.log("mean", self.mean(loss.detach()), batch_size=1)
        return self.transform_loss(self, loss, batch_idx) if self.transform_loss else loss

    def configure_optimizers(self):
        return LBFGS(self.parameters(), max_iter=4)


def fit_eager_and_compiled(
    transform_loss=None, make_extra_layers=lambda: (), batch_sizes=(8, 8, 5), epochs=3, **options
):
    """Fit a PINN without and with `qn_compile`, and return both models in that order."""
    points = torch.linspace(-2, 2, sum(batch_sizes))[:, None].split(batch_sizes)
    models = [Pinn(compiled, transform_loss, *make_extra_layers()) for compiled in (False, True)]
    for model in models:
        torch.manual_seed(1)
        loader = DataLoader([{"x": x.clone()} for x in points], None)
        fit_model(model, loader, max_epochs=epochs, **options)
    return models


def make_stateful_layers():
    return nn.BatchNorm1d(6), nn.Dropout(0.2)


def measure_weight_error(models):
    return max_abs_error(*map(flatten_weights, models))


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", DEVICES)
def test_compiled_double_backward_matches_eager(accelerator):
    eager, compiled = models = fit_eager_and_compiled(
        batch_sizes=(8, 8), epochs=4, accelerator=accelerator
    )
    assert measure_weight_error(models) < 1e-9
    assert CALL_COUNTS[True] < CALL_COUNTS[False] / 3
    assert compiled.mean.weight == eager.mean.weight


@pytest.mark.slow
@pytest.mark.gpu
def test_gpu_replays_cuda_graph(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    models = fit_eager_and_compiled(make_extra_layers=make_stateful_layers, accelerator="cuda")
    assert measure_weight_error(models) < 1e-7
    assert len(replays) > 30


def test_traces_each_shape_once_when_tensor_attributes_change(traced_graphs):
    assert measure_weight_error(fit_eager_and_compiled()) < 1e-10
    assert len(traced_graphs) == 2


def test_dropout_and_batch_norm_match_eager_replays(traced_graphs):
    eager, compiled = models = fit_eager_and_compiled(make_extra_layers=make_stateful_layers)
    assert measure_weight_error(models) < 1e-9
    assert max_abs_error(eager.net[2].running_var, compiled.net[2].running_var) < 1e-9


def test_retraces_when_python_value_changes_slightly(traced_graphs):
    models = fit_eager_and_compiled(
        lambda module, loss, _: loss + 1e-9 * module.current_epoch * module.net[0].bias.sum(),
        batch_sizes=[9],
    )
    assert measure_weight_error(models) < 1e-12
    assert len(traced_graphs) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"transform_loss": lambda module, loss, _: loss if loss > 0.1 else 2 * loss},
            "in Python, by bool",
        ),
        (
            {"transform_loss": lambda module, loss, _: loss / loss.new_ones(1).numpy()[0]},
            "by numpy",
        ),
        ({"transform_loss": lambda module, loss, batch_idx: loss * (1 + batch_idx)}, "batch_idx"),
        (
            {
                "transform_loss": lambda module, loss, _: loss * (1 + module.current_epoch),
                "epochs": 5,
            },
            "more than 6",
        ),
        ({"batch_sizes": [*range(1, 9)]}, "more than 6"),
    ],
)
def test_untraceable_step_warns_with_cause_and_runs_eagerly(traced_graphs, options, cause):
    with pytest.warns(UserWarning, match=f"runs eagerly, since .*{cause}") as caught:
        assert measure_weight_error(fit_eager_and_compiled(**options)) < 1e-9
    assert sum("qn_compile" in str(warning.message) for warning in caught) == 1


def test_missing_compiler_warns_and_runs_eagerly(monkeypatch):
    def raise_compiler_error(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch._inductor, "compile", raise_compiler_error)
    with pytest.warns(UserWarning, match="No working C"):
        assert measure_weight_error(fit_eager_and_compiled()) == 0


def scale_by_all_reduce(module, loss, batch_idx):
    world_size = torch.ones(())
    dist.all_reduce(world_size)
    return loss * world_size


def fit_with_and_without_collective():
    torch._inductor.compile = lambda graph, *_: graph
    models = fit_eager_and_compiled(batch_sizes=[8] * 4)
    call_ratio = CALL_COUNTS[True] / CALL_COUNTS[False]
    with pytest.warns(UserWarning, match="communicates between ranks"):
        collective_error = measure_weight_error(fit_eager_and_compiled(scale_by_all_reduce))
    return measure_weight_error(models), call_ratio, collective_error


@pytest.mark.slow
def test_distributed_step_compiles_unless_it_calls_collectives():
    for error, call_ratio, collective_error in run_on_ranks(2, fit_with_and_without_collective):
        assert max(error, collective_error) < 1e-9
        assert call_ratio < 0.5
