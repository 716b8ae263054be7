"""`QuasiNewtonMixin` on different kinds of module, and `OptimizerConfigMixin`."""

from functools import partial

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import (
    EarlyStopping,
)
from lightning.pytorch.demos.boring_classes import BoringModel
from omegaconf import OmegaConf

from lightning_qn import (
    LBFGS,
    Adam,
    AdaMax,
    OptimizerConfigMixin,
    Phase,
    Phases,
    QuasiNewtonMixin,
    StrongWolfe,
)
from tests.helpers.modules import (
    Softmax,
    StockSoftmax,
    assert_fit_matches_plain_optimizer,
    fit_model,
    get_status,
    make_digit_loader,
    record_plain_optimizer_iterates,
)
from tests.helpers.problems import (
    flatten_weights,
    make_softmax_groups,
    make_softmax_layer,
    max_abs_error,
)


@pytest.mark.parametrize("method", [Adam, AdaMax, torch.optim.SGD])
def test_first_order_optimizers_match_stock_lightning(method):
    models = [model_class(method, lr=0.1) for model_class in (Softmax, StockSoftmax)]
    for model in models:
        options = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
        assert fit_model(model, make_digit_loader(40, 8), **options).global_step == 9
    assert torch.equal(*map(flatten_weights, models))


def test_subclass_may_override_configure_callbacks():
    class EarlyStoppingSoftmax(Softmax):
        def configure_callbacks(self):
            return EarlyStopping("qn/loss", min_delta=100, patience=1)

    model = EarlyStoppingSoftmax(max_iter=5)
    assert fit_model(model, make_digit_loader(40, 16)).current_epoch == 2
    expected = record_plain_optimizer_iterates(40, 2, max_iter=5)[-1]
    assert max_abs_error(flatten_weights(model), expected) < 1e-10


def test_supports_pytorch_lightning_package():
    class LegacyPackageSoftmax(QuasiNewtonMixin, pytorch_lightning.LightningModule):
        training_step = StockSoftmax.training_step

        def configure_optimizers(self):
            return LBFGS(make_softmax_groups(self.layer), max_iter=5)

    model = LegacyPackageSoftmax()
    model.layer = make_softmax_layer()
    assert_fit_matches_plain_optimizer(
        model, make_digit_loader(40, 16), trainer_class=pytorch_lightning.Trainer
    )


def test_supports_lightning_boring_model():
    class QuasiNewtonBoringModel(QuasiNewtonMixin, BoringModel):
        def configure_optimizers(self):
            return LBFGS(self.parameters())

    status = get_status(fit_model(QuasiNewtonBoringModel()))
    assert status.converged
    assert status.loss < 1e-20  # its targets are all 1


@pytest.mark.slow
def test_supports_torch_compiled_module():
    assert_fit_matches_plain_optimizer(
        torch.compile(Softmax(max_iter=5), backend="aot_eager"), make_digit_loader(40, 20)
    )


class ConfiguredSoftmax(QuasiNewtonMixin, OptimizerConfigMixin, LightningModule):
    training_step = StockSoftmax.training_step

    def __init__(self, optimizer=None):
        super().__init__()
        self.save_hyperparameters()
        self.layer = make_softmax_layer()

    def optimizer_parameters(self):
        return make_softmax_groups(self.layer)


HYDRA_NODE = {"_target_": "lightning_qn.LBFGS", "max_iter": 5}


@pytest.mark.parametrize(
    "config",
    [partial(LBFGS, max_iter=5), HYDRA_NODE, OmegaConf.create({**HYDRA_NODE, "_partial_": True})],
)
def test_builds_optimizer_from_partial_or_hydra_node(config):
    assert_fit_matches_plain_optimizer(ConfiguredSoftmax(config), make_digit_loader(40, 16))
    model = ConfiguredSoftmax()
    model.optimizer_config = config
    assert_fit_matches_plain_optimizer(model, make_digit_loader(40, 16))


@pytest.mark.parametrize(
    "config",
    [
        partial(LBFGS, max_iter=5, line_search_fn=StrongWolfe(c1=1e-4)),
        partial(Phases, phases=[Phase(Adam, epochs=0), Phase(partial(LBFGS, max_iter=5))]),
        OmegaConf.create(HYDRA_NODE),
    ],
)
def test_optimizer_config_in_hyperparameters_loads_with_weights_only(config):
    trainer = fit_model(ConfiguredSoftmax(config), make_digit_loader(40, 16), max_epochs=0)
    trainer.save_checkpoint("saved.ckpt")
    saved = torch.load("saved.ckpt", weights_only=True)
    assert_fit_matches_plain_optimizer(
        ConfiguredSoftmax(**saved["hyper_parameters"]), make_digit_loader(40, 16)
    )


def test_rejects_missing_optimizer_config():
    with pytest.raises(TypeError, match=r"ConfiguredSoftmax\.optimizer_config must be"):
        ConfiguredSoftmax().configure_optimizers()
