"""The runs that write the fixtures and continue from them.

This module also runs under the release that wrote the fixtures, so it uses only the public API.
Changing a model, its data or an option invalidates the fixtures. Add a scenario instead.

Random numbers come from `torch.rand` and `torch.randperm`, whose output is the same on every CPU.
"""

import csv
import inspect
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from lightning_qn import (
    LBFGS,
    Adam,
    AdaMax,
    Backtracking,
    CacheBudget,
    OptimizerConfigMixin,
    Phase,
    Phases,
    QuasiNewtonMixin,
    SSBroyden,
    StopRules,
    StrongWolfe,
)

WRITE_SEED = 0
RESUME_SEED = 1  # differs from WRITE_SEED, so that weights and RNG states must come from the file
CACHE_BUDGET_ARGUMENTS = {"device": 0, "host": 2**20, "disk": 2**24, "folder": "."}


def make_dataset():
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(24, 4, generator=generator, dtype=torch.float64)
    inputs = (2 * values[:, :3] - 0.5) * torch.tensor([1.0, 2.0, 0.5])
    targets = inputs[:, :1].sin() + inputs[:, 1:2] * inputs[:, 2:] + values[:, 3:]
    return TensorDataset(inputs, targets)


def make_linear_network():
    return nn.Linear(3, 1).double()


def make_tanh_network():
    return nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1)).double()


class PortableDropout(nn.Module):
    """Dropout with masks from `torch.rand`. Those of `nn.Dropout` depend on the BLAS library."""

    def forward(self, inputs):
        return inputs * (torch.rand_like(inputs) > 0.2) / 0.8


def make_stochastic_network():
    layers = [nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2), nn.Tanh(), PortableDropout()]
    return nn.Sequential(*layers, nn.Linear(2, 1)).double()


class Regression(QuasiNewtonMixin, pl.LightningModule):
    def __init__(self, network, make_optimizer=None, window="epoch"):
        super().__init__()
        self.network = network
        self.make_optimizer = make_optimizer
        self.qn_window = window

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        return mse_loss(self.network(inputs), targets)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class ConfiguredRegression(OptimizerConfigMixin, Regression):
    def __init__(self, optimizer):
        super().__init__(make_tanh_network())
        self.save_hyperparameters()


class BudgetedRegression(Regression):
    def __init__(self, cache_budget):
        super().__init__(make_tanh_network(), partial(LBFGS, max_iter=2, history_size=2))
        self.save_hyperparameters()
        self.qn_cache = cache_budget


def get_load_options(*, weights_only):
    """Return the keyword arguments of `fit`, whose `weights_only` is new in Lightning 2.6."""
    if "weights_only" in inspect.signature(pl.Trainer.fit).parameters:
        return {"weights_only": weights_only}
    return {}


def fit_model(model, epoch_count, *, shuffle=False, callbacks=(), **fit_options):
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=1,
        precision="64-true",
        max_epochs=epoch_count,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(make_dataset(), batch_size=8, shuffle=shuffle), **fit_options)
    return trainer


def flatten_weights(state_dict):
    return [value for tensor in state_dict.values() for value in tensor.flatten().tolist()]


def summarize_run(module, optimizer):
    """Return the weights, buffers and status as JSON values.

    BatchNorm's running statistics are None, since those of the release lag behind the weights.
    """
    status = optimizer.status
    weights = [
        None if "running_" in name else value
        for name, tensor in module.state_dict().items()
        for value in flatten_weights({name: tensor})
    ]
    return {
        "weights": weights,
        "reason": status.reason.name,
        "loss": status.loss,
        "grad_norm": status.grad_norm,
        "step_length": status.step_length,
        "iterations": status.iterations,
        "evaluations": status.evaluations,
    }


@dataclass(frozen=True)
class OptimizerScenario:
    """A file with a network's weights and an optimizer's `state_dict()`.

    Attributes:
        make_optimizer: Builds the optimizer from the parameters.
        make_network: Builds the network.
        steps_before: Steps before saving, or epochs if `window` is set.
        steps_after: Steps after loading, or epochs if `window` is set.
        window: The mixin's `qn_window`. None runs plain PyTorch.
    """

    make_optimizer: Callable
    make_network: Callable = make_tanh_network
    steps_before: int = 1
    steps_after: int = 1
    window: str | int | None = None

    def write_file(self, path):
        torch.manual_seed(WRITE_SEED)
        network = self.make_network()
        optimizer = self.make_optimizer(network.parameters())
        self._take_steps(network, optimizer, self.steps_before)
        torch.save({"network": network.state_dict(), "optimizer": optimizer.state_dict()}, path)

    def load_file(self, path):
        torch.manual_seed(RESUME_SEED)
        saved = torch.load(path, weights_only=True)
        network = self.make_network()
        network.load_state_dict(saved["network"])
        optimizer = self.make_optimizer(network.parameters())
        optimizer.load_state_dict(saved["optimizer"])
        return network, optimizer

    def resume_run(self, path):
        network, optimizer = self.load_file(path)
        self._take_steps(network, optimizer, self.steps_after)
        return summarize_run(network, optimizer)

    def _take_steps(self, network, optimizer, step_count):
        if self.window is not None:
            fit_model(Regression(network, lambda _: optimizer, self.window), step_count)
            return
        inputs, targets = make_dataset().tensors

        def compute_loss():
            optimizer.zero_grad()
            loss = mse_loss(network(inputs), targets)
            loss.backward()
            return loss

        for _ in range(step_count):
            optimizer.step(compute_loss)


def make_constrained_lbfgs(parameters):
    parameters = list(parameters)
    groups = [
        {"params": parameters[0::2], "l1": 0.02, "weight_decay": 1e-3},
        {"params": parameters[1::2], "bounds": (-0.1, 0.6)},
    ]
    rules = StopRules(
        grad_rms=1e-9,
        step_max=1e-10,
        step_rms=1e-11,
        loss_change=1e-12,
        relative_decrease=1e-13,
        min_iterations=2,
        max_iterations=9,  # ends the continuation
    )
    line_search = StrongWolfe(c1=1e-3, c2=0.5)
    return LBFGS(groups, max_iter=5, history_size=3, line_search_fn=line_search, stop=rules)


def make_phases(parameters):
    # No epoch lowers the loss by min_delta, so `patience` ends the first phase before `epochs`.
    warm_up = Phase(
        partial(Adam, lr=0.02),
        epochs=20,
        patience=4,
        min_delta=0.9,
        scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8),
    )
    quasi_newton = Phase(partial(LBFGS, max_iter=3, history_size=2), steps=3)
    return Phases(parameters, [warm_up, quasi_newton], weight_decay=1e-3)


OPTIMIZER_SCENARIOS = {
    "lbfgs_preconditioner.pt": OptimizerScenario(
        partial(LBFGS, max_iter=1, weight_decay=0.3),
        make_network=make_linear_network,
        steps_before=2,
        window="epoch",
    ),
    "lbfgs_constrained.pt": OptimizerScenario(make_constrained_lbfgs),
    "lbfgs_fixed_steps.pt": OptimizerScenario(
        partial(LBFGS, lr=0.5, max_iter=3, line_search_fn=None)
    ),
    "lbfgs_damped.pt": OptimizerScenario(partial(LBFGS, history_size=3), window=1),
    "ssbroyden_subspace.pt": OptimizerScenario(partial(SSBroyden, max_iter=7, history_size=3)),
    "ssbroyden_dense.pt": OptimizerScenario(
        partial(SSBroyden, max_iter=4, line_search_fn=Backtracking(factor=0.4))
    ),
    "phases_adam.pt": OptimizerScenario(make_phases, steps_before=3, steps_after=3),
    "phases_quasi_newton.pt": OptimizerScenario(make_phases, steps_before=6, steps_after=2),
}


class SaveAtIteration(pl.Callback):
    """Saves between two iterations of a step."""

    def __init__(self, path, iteration):
        self.path = path
        self.iteration = iteration

    def on_qn_iteration(self, trainer, pl_module):
        if trainer.optimizers[0].status.iterations == self.iteration:
            trainer.save_checkpoint(self.path, weights_only=False)


class SaveAtBatch(pl.Callback):
    """Saves at the end of a batch."""

    def __init__(self, path, epoch, batch_index):
        self.path = path
        self.position = (epoch, batch_index)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == self.position:
            trainer.save_checkpoint(self.path, weights_only=False)


@dataclass(frozen=True)
class CheckpointScenario:
    """A Trainer checkpoint of a fit on shuffled data.

    Attributes:
        make_model: Builds the LightningModule.
        make_saver: Builds the callback that saves the checkpoint, from its path.
        epoch_count: `max_epochs` of both the original and the resumed fit.
        weights_only: Whether the checkpoint loads with `weights_only=True`.
    """

    make_model: Callable
    make_saver: Callable
    epoch_count: int = 3
    weights_only: bool = True

    def write_file(self, path):
        torch.manual_seed(WRITE_SEED)
        callbacks = [self.make_saver(path)]
        fit_model(self.make_model(), self.epoch_count, shuffle=True, callbacks=callbacks)

    def resume_run(self, path, callbacks=()):
        torch.manual_seed(RESUME_SEED)
        model = self.make_model()
        trainer = fit_model(
            model,
            self.epoch_count,
            shuffle=True,
            callbacks=callbacks,
            ckpt_path=path,
            **get_load_options(weights_only=self.weights_only),
        )
        return {**summarize_run(model, trainer.optimizers[0]), "global_step": trainer.global_step}


def make_stochastic_model(window):
    optimizer = partial(LBFGS, max_iter=3, history_size=2)
    return Regression(make_stochastic_network(), optimizer, window)


def make_configured_model():
    """Return a module whose hyperparameters name every optimizer and option class."""
    lbfgs = partial(
        LBFGS, max_iter=2, line_search_fn=StrongWolfe(c2=0.5), stop=StopRules(grad_rms=1e-9)
    )
    ssbroyden = partial(SSBroyden, max_iter=2, line_search_fn=Backtracking(factor=0.4))
    phases = [
        Phase(partial(Adam, lr=0.02), epochs=1),
        Phase(AdaMax, epochs=1),
        Phase(lbfgs, epochs=1),
        Phase(ssbroyden),
    ]
    return ConfiguredRegression(partial(Phases, phases=phases))


CHECKPOINT_SCENARIOS = {
    "mid_step.ckpt": CheckpointScenario(
        partial(make_stochastic_model, "epoch"), partial(SaveAtIteration, iteration=5)
    ),
    "mid_epoch.ckpt": CheckpointScenario(
        partial(make_stochastic_model, 1),
        partial(SaveAtBatch, epoch=1, batch_index=0),
        epoch_count=2,
    ),
    "optimizer_hparam.ckpt": CheckpointScenario(
        make_configured_model, partial(SaveAtBatch, epoch=2, batch_index=2), epoch_count=4
    ),
    "cache_budget_hparam.ckpt": CheckpointScenario(
        lambda: BudgetedRegression(CacheBudget(**CACHE_BUDGET_ARGUMENTS)),
        partial(SaveAtBatch, epoch=0, batch_index=2),
        weights_only=False,
    ),
}
FILE_SCENARIOS = OPTIMIZER_SCENARIOS | CHECKPOINT_SCENARIOS

KILLED_EXIT_CODE = 137


class ExitAtIteration(pl.Callback):
    """Ends train.py without cleanup, as SIGKILL does."""

    def __init__(self, iteration):
        self.iteration = iteration

    def on_qn_iteration(self, trainer, pl_module):
        if trainer.optimizers[0].status.iterations >= self.iteration:
            os._exit(KILLED_EXIT_CODE)


@dataclass(frozen=True)
class CommandScenario:
    """The run directory of a train.py command that was killed.

    Attributes:
        overrides: The command's arguments, except for `hydra.run.dir`.
        exit_iteration: The iteration at which the command is killed, before it saves again.
    """

    overrides: list[str]
    exit_iteration: int = 3

    def get_interrupted_overrides(self):
        """Return the arguments of the killed command. A restart may change the added ones."""
        callback = f"{{_target_:{__name__}.ExitAtIteration,iteration:{self.exit_iteration}}}"
        return [*self.overrides, "checkpoint_seconds=0", f"+trainer.callbacks=[{callback}]"]


TABLE_FILE = "table.csv"
LINEAR_OVERRIDES = [
    "task=linear",
    f"data.path={TABLE_FILE}",
    "data.target=species",
    "data.standardize=true",
    "task.weight_decay=0.1",
]
COMMAND_SCENARIOS = {
    "unfinished_digits": CommandScenario(
        [
            "task=digits",
            "qn_precondition=false",
            "optimizer.history_size=1",
            "task.max_iter=2",
            "trainer.max_epochs=3",
        ]
    ),
    "unfinished_linear": CommandScenario(
        [*LINEAR_OVERRIDES, "task.max_iter=3", "trainer.max_epochs=2"]
    ),
    "unfinished_burgers": CommandScenario(
        [
            "task=burgers",
            "optimizer=adam_ssbroyden",
            "model.width=2",
            "model.depth=1",
            "data.points=20",
            "task.warm_up.epochs=1",
            "task.max_iter=4",
            "trainer.max_epochs=3",
        ],
        exit_iteration=4,
    ),
}
RUN_FILES = ("unfinished.json", "checkpoints/last.ckpt", "curve.csv")


def summarize_command(run_directory):
    """Return the values of a finished run's result.json and curve.csv, except times and text."""
    result = json.loads((run_directory / "result.json").read_text())
    with (run_directory / "curve.csv").open() as file:
        rows = list(csv.DictReader(file))
    keys = ("loss", "reason", "converged", "iterations", "evaluations", "world_size", "metrics")
    return {
        **{key: result[key] for key in keys},
        "curve_iterations": [int(row["iteration"]) for row in rows],
        "curve_losses": [float(row["loss"]) for row in rows],
    }
