"""A resumed fit draws the same rows as an uninterrupted one, whatever owns the generator."""

from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import BatchSampler, RandomSampler, Sampler, WeightedRandomSampler

from lightning_qn import LBFGS, Adam, Phase, Phases
from tests.helpers.modules import fit_model
from tests.helpers.problems import flatten_weights
from tests.helpers.regression import Regression, make_hidden_layer_net, make_regression_loader


class NumpySampler(Sampler):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 40

    def __iter__(self):
        return iter(self.rng.integers(40, size=40).tolist())


def make_loader(kind):
    generator = torch.Generator().manual_seed(1)
    if kind == "batch sampler":
        sampler = RandomSampler(range(40), replacement=True, generator=generator)
        return make_regression_loader(1, batch_sampler=BatchSampler(sampler, 10, drop_last=False))
    if kind == "numpy":
        return make_regression_loader(sampler=NumpySampler())
    sampler = WeightedRandomSampler(torch.ones(40), 40, generator=generator)
    return make_regression_loader(sampler=sampler)


class PhasedRegression(Regression):
    def __init__(self):
        super().__init__(make_hidden_layer_net)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 16  # which sets up the loader early
        phases = [Phase(partial(Adam, lr=0.01), epochs=2), Phase(partial(LBFGS, max_iter=2))]
        return Phases(self.parameters(), phases)


@pytest.mark.parametrize("kind", ["weighted", "batch sampler", "numpy"])
def test_resume_restores_generator_of_sampler(kind, tmp_path):
    uninterrupted = PhasedRegression()
    checkpoints = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    options = {"callbacks": checkpoints, "enable_checkpointing": True}
    fit_model(uninterrupted, make_loader(kind), max_epochs=4, **options)
    for step in (3, 6, 9):
        resumed, path = PhasedRegression(), tmp_path / f"step={step}.ckpt"
        fit_model(resumed, make_loader(kind), max_epochs=4, ckpt_path=path)
        assert torch.equal(flatten_weights(resumed), flatten_weights(uninterrupted))
