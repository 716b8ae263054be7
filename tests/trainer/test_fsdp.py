"""FSDP2: sharded weights and history give the iterates of a single process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

from lightning_qn import LBFGS, Adam, Phase, Phases, QuasiNewtonMixin, SSBroyden
from lightning_qn.distributed.dtensor import gather_full_tensor
from tests.helpers.modules import EveryHookCheckpoint, fit_model, make_digit_loader
from tests.helpers.problems import load_digit_rows, make_closure, max_abs_error
from tests.helpers.processes import run_on_ranks

pytestmark = [pytest.mark.fsdp, pytest.mark.slow]
ROW_COUNT = 23
METHODS = {
    "lbfgs": partial(
        LBFGS, max_iter=4, weight_decay=1e-3, stop={"grad_rms": 1e-12, "step_rms": 1e-12}
    ),
    "lbfgs_constrained": partial(LBFGS, max_iter=4, l1=1e-3, bounds=(-0.3, 0.4)),
    "ssbroyden_full": partial(SSBroyden, max_iter=4),
    "ssbroyden_limited": partial(SSBroyden, max_iter=4, history_size=3),
    "phases": partial(Phases, phases=[Phase(Adam, epochs=2), Phase(partial(LBFGS, max_iter=4))]),
}


class ShardedNetwork(QuasiNewtonMixin, LightningModule):
    """A network whose two hidden units leave one of three shards empty.

    The temperature is not sharded.
    """

    def __init__(self, method):
        super().__init__()
        torch.manual_seed(0)
        self.method = METHODS[method]
        self.net = nn.Sequential(nn.Linear(64, 2), nn.Tanh(), nn.Linear(2, 10)).double()
        # Frozen with phases: in an Adam phase, as in stock Lightning, its gradient is not reduced.
        is_trainable = method != "phases"
        self.temperature = nn.Parameter(torch.tensor(0.2).double(), requires_grad=is_trainable)

    def configure_model(self):
        if self.device_mesh:
            for submodule in (self.net[0], self.net):
                fully_shard(submodule, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.net(batch[0]) * self.temperature.exp(), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return self.method(self.parameters())


def fit_network(method, batch_size, distributed_checkpoint=False, **options):
    """Fit with FSDP2 if a process group exists, and return the full weights and the Trainer."""
    model = ShardedNetwork(method)
    if dist.is_initialized():
        world_size = dist.get_world_size()
        options["strategy"] = ModelParallelStrategy(
            world_size, 1, save_distributed_checkpoint=distributed_checkpoint
        )
    loaders = make_digit_loader(ROW_COUNT, batch_size), make_digit_loader(6, 6)
    trainer = fit_model(model, *loaders, **{"max_epochs": 3, "precision": "32-true", **options})
    weights = torch.cat(
        [gather_full_tensor(value).flatten().cpu() for value in model.state_dict().values()]
    )
    return weights, trainer


def fit_and_measure_vector_length(method, batch_size, **options):
    weights, trainer = fit_network(method, batch_size, **options)
    return weights, len(trainer.optimizers[0]._workspace.state.point.x)


@pytest.mark.parametrize(
    ("method", "world_size", "batch_size"),
    [
        ("lbfgs", 2, 1),
        ("lbfgs", 3, 5),
        ("lbfgs_constrained", 3, 5),
        ("ssbroyden_full", 2, 5),
        ("ssbroyden_limited", 3, 5),
    ],
)
def test_sharded_weights_match_single_process(method, world_size, batch_size):
    expected, _ = fit_network(method, ROW_COUNT)
    results = run_on_ranks(world_size, fit_and_measure_vector_length, method, batch_size)
    for weights, vector_length in results:
        assert max_abs_error(weights, expected) < 1e-9
        assert vector_length <= 96 < len(expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_sharded_weights_match_single_process_with_nccl():
    fit_on_gpu = partial(fit_and_measure_vector_length, "lbfgs", 5, accelerator="cuda")
    actual, _ = run_on_ranks(2, fit_on_gpu, backend="nccl")[0]
    expected, _ = fit_network("lbfgs", ROW_COUNT)
    assert max_abs_error(actual, expected) < 1e-9


def fit_and_save_in_every_hook(directory, method, distributed_checkpoint):
    checkpoint_callback = EveryHookCheckpoint(directory)
    weights, _ = fit_network(
        method, ROW_COUNT, distributed_checkpoint, callbacks=checkpoint_callback
    )
    return weights, checkpoint_callback.paths


def resume_from_each(method, paths):
    return [fit_network(method, ROW_COUNT, ckpt_path=path)[0] for path in paths]


@pytest.mark.parametrize(
    ("method", "distributed_checkpoint"),
    [("lbfgs", True), ("ssbroyden_full", False), ("phases", False)],
)
def test_checkpoints_resume_on_any_world_size_and_without_fsdp(
    tmp_path, method, distributed_checkpoint
):
    expected, paths = run_on_ranks(
        2, fit_and_save_in_every_hook, tmp_path, method, distributed_checkpoint
    )[0]
    resumed_weights = run_on_ranks(2, resume_from_each, method, paths[::3])[0]
    assert {max_abs_error(actual, expected) for actual in resumed_weights} == {0}
    # Use a checkpoint from the last step, because Adam's batches depend on the world size.
    last_step_paths = paths[-5:-4]
    (actual,) = run_on_ranks(3, resume_from_each, method, last_step_paths)[0]
    assert max_abs_error(actual, expected) < 1e-9
    if not distributed_checkpoint:
        assert max_abs_error(resume_from_each(method, last_step_paths)[0], expected) < 1e-9


class DoubleBackwardNetwork(ShardedNetwork):
    def training_step(self, batch, batch_idx):
        inputs = batch[0].requires_grad_()
        return torch.autograd.grad(self.net(inputs).sum(), inputs, create_graph=True)[0].norm()


def fit_unsupported_configurations():
    with pytest.raises(RuntimeError, match=r"derivatives of its own\. Use strategy='ddp'"):
        fit_model(
            DoubleBackwardNetwork("lbfgs"),
            make_digit_loader(8, 4),
            strategy=ModelParallelStrategy(2, 1),
            precision="32-true",
        )
    with pytest.raises(ValueError, match="data_parallel_size=2, tensor_parallel_size=1"):
        fit_model(
            ShardedNetwork("lbfgs"),
            make_digit_loader(8, 4),
            strategy=ModelParallelStrategy(),
            precision="32-true",
        )
    return "rejected"


def test_rejects_second_derivatives_and_tensor_parallelism():
    assert run_on_ranks(2, fit_unsupported_configurations, timeout=60) == ["rejected"] * 2


def fit_without_lightning():
    net, local_rows = ShardedNetwork("lbfgs").net, slice(None)
    if dist.is_initialized():
        fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
        local_rows = slice(dist.get_rank(), None, 2)
    (inputs, labels), optimizer = load_digit_rows(24), LBFGS(net.parameters(), max_iter=4)
    closure = make_closure(
        optimizer, lambda: cross_entropy(net(inputs[local_rows]), labels[local_rows])
    )
    for _ in range(2):
        optimizer.step(closure)
        with torch.no_grad():
            logits = net(inputs)  # a forward pass without backward leaves the weights unsharded
    if dist.is_initialized():
        with pytest.raises(ValueError, match="weights must be equal"):
            optimizer.step(closure, weight=1 + dist.get_rank())
    return logits


def test_fully_shard_without_lightning_matches_single_process():
    assert max_abs_error(run_on_ranks(2, fit_without_lightning)[0], fit_without_lightning()) < 1e-9
