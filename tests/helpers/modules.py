"""LightningModules, callbacks and data loaders for tests, and a Trainer that prints nothing."""

import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

from lightning_qn import LBFGS, QuasiNewtonMixin
from tests.helpers.problems import (
    compute_input_moments,
    flatten_weights,
    load_digit_rows,
    make_closure,
    make_softmax_groups,
    make_softmax_layer,
    max_abs_error,
)


class StockSoftmax(LightningModule):
    """Softmax regression on the digits, without the mixin. `options` go to the optimizer."""

    def __init__(self, method=LBFGS, seed=0, **options):
        super().__init__()
        self.layer = make_softmax_layer(seed)
        self.method = partial(method, **options)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.method(make_softmax_groups(self.layer))


class Softmax(QuasiNewtonMixin, StockSoftmax):
    """Softmax regression on the digits, with the mixin."""


class ValidatedSoftmax(Softmax):
    """`Softmax` with a validation step that logs its loss as "val"."""

    def validation_step(self, batch, batch_idx):
        self.log("val", cross_entropy(self.layer(batch[0]), batch[1]))


class SupervisedModule(QuasiNewtonMixin, LightningModule):
    """A module that minimizes `loss_fn(net(inputs), targets)` with LBFGS.

    Set `param_groups` to optimize explicit groups instead of all parameters.
    """

    param_groups = None

    def __init__(self, net, loss_fn=mse_loss, precondition=True, **options):
        super().__init__()
        self.net = net.double()
        self.loss_fn = loss_fn
        self.qn_precondition = precondition
        self.options = options

    def training_step(self, batch):
        return self.loss_fn(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return LBFGS(self.param_groups or self.parameters(), **self.options)


class StochasticNetwork(QuasiNewtonMixin, LightningModule):
    """A network whose fit depends on the row order, on all global RNGs and on buffers."""

    def __init__(self, method=LBFGS, window="epoch", seed=0):
        super().__init__()
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(seed)
        self.method, self.qn_window = method, window
        self.net = nn.Sequential(
            nn.Linear(64, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.1), nn.Linear(6, 10)
        )

    def training_step(self, batch, batch_idx):
        scale = 1 + 0.01 * (random.random() + np.random.rand())
        return cross_entropy(self.net(scale * batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val", cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return self.method(self.parameters())


class WeightRecorder(Callback):
    """A callback that records the flattened weights after each epoch."""

    def __init__(self):
        self.weights = []

    def on_train_epoch_end(self, trainer, module):
        self.weights.append(flatten_weights(module))


class EveryHookCheckpoint(Callback):
    """A callback that saves a checkpoint in each iteration, batch, epoch and validation hook."""

    def __init__(self, directory):
        self.directory, self.paths = directory, []

    def save_checkpoint(self, trainer, *_):
        self.paths.append(self.directory / f"{len(self.paths)}.ckpt")
        trainer.save_checkpoint(self.paths[-1], weights_only=False)

    on_qn_iteration = on_train_batch_start = on_train_batch_end = save_checkpoint
    on_train_epoch_start = on_validation_end = on_train_epoch_end = save_checkpoint


@dataclass
class DataclassBatch:
    inputs: torch.Tensor
    labels: torch.Tensor


def make_digit_loader(rows, batch_size, **options):
    return DataLoader(TensorDataset(*load_digit_rows(rows)), batch_size, **options)


def make_trainer(trainer_class=Trainer, **options):
    """Return a float64 CPU Trainer. Inside `run_on_ranks` it uses the existing process group."""
    defaults = {
        "accelerator": "cpu",
        "devices": dist.get_world_size() if dist.is_initialized() else 1,
        "precision": "64-true",
        "max_epochs": 100,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return trainer_class(**{**defaults, **options})


def fit_model(model, *loaders, ckpt_path=None, **options):
    """Fit `model` with `make_trainer(**options)`, and return the Trainer."""
    trainer = make_trainer(**options)
    trainer.fit(model, *loaders, ckpt_path=ckpt_path)
    return trainer


def get_status(trainer):
    return trainer.optimizers[0].status


def record_plain_optimizer_iterates(rows, steps, preconditioned=True, **options):
    """Return the weights after each full-batch LBFGS step on `rows` digits, without Lightning.

    The result has shape (steps, 650).
    """
    (inputs, labels), layer = load_digit_rows(rows), make_softmax_layer()
    optimizer = LBFGS(make_softmax_groups(layer), distributed=False, **options)
    if preconditioned:
        optimizer.prepare()
        optimizer.precondition([compute_input_moments(inputs, layer)])
    closure = make_closure(optimizer, lambda: cross_entropy(layer(inputs), labels))
    iterates = []
    for _ in range(steps):
        optimizer.step(closure)
        iterates.append(flatten_weights(layer))
    return torch.stack(iterates)


def assert_fit_matches_plain_optimizer(model, loader, rows=40, **options):
    """Fit `model` for two epochs, and compare it with two full-batch steps on `rows` digits.

    The model's optimizer must have max_iter=5. `options` go to the Trainer.
    """
    fit_model(model, loader, max_epochs=2, **options)
    preconditioned = getattr(model, "qn_precondition", True)
    expected = record_plain_optimizer_iterates(rows, 2, preconditioned, max_iter=5)[-1]
    error = max_abs_error(flatten_weights(model), expected)
    assert error < 1e-10, f"The weights differ from the plain optimizer's by {error}."
