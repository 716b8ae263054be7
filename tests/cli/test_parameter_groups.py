"""Tests of the parameter groups that `optimizer=` takes from a user's `configure_optimizers`."""

import pytest
import torch
from lightning.pytorch import LightningModule

from lightning_qn.cli.parameter_groups import extract_parameter_groups
from lightning_qn.cli.user_module import add_mixins
from tests.helpers.modules import fit_model, make_digit_loader


class LinearProbe(LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(64, 8).double(), torch.nn.Linear(8, 10).double()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def configure_optimizers(self):
        bias_group = {"params": [self.head.bias], "weight_decay": 0, "lr": 0.5}
        optimizer = torch.optim.AdamW([{"params": [self.head.weight]}, bias_group])
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, self.trainer.max_epochs)]


@pytest.mark.parametrize(("name", "expected_lrs"), [("LBFGS", [1, 1]), ("Adam", [1, 0.5])])
def test_optimizer_trains_only_groups_of_module(name, expected_lrs):
    model = add_mixins(LinearProbe())
    model.optimizer_config = {"_target_": f"lightning_qn.{name}", "lr": 1, "weight_decay": 0.25}
    backbone_weight, head_weight = model.backbone.weight.clone(), model.head.weight.clone()
    groups = fit_model(model, make_digit_loader(40, 20), max_epochs=1).optimizers[0].param_groups
    assert torch.equal(model.backbone.weight, backbone_weight)
    assert not torch.equal(model.head.weight, head_weight)
    assert [group["weight_decay"] for group in groups] == [0.25, 0]
    assert [group["lr"] for group in groups] == expected_lrs


def test_options_of_whole_optimizer_are_omitted():
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, weight_decay=0.1)
    (group,) = extract_parameter_groups({"optimizer": optimizer}, keep_lr=True)
    assert list(group) == ["params"]
