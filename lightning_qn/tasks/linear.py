"""Logistic, softmax and least-squares regression."""

from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torchmetrics import MeanSquaredError
from torchmetrics.classification import MulticlassAccuracy
from typing_extensions import override

from lightning_qn import validation
from lightning_qn.distributed.dtensor import is_sharded
from lightning_qn.replay.sparse import SparseRows
from lightning_qn.tasks.prediction import predict_targets
from lightning_qn.tasks.targets import MODEL_KINDS
from lightning_qn.trainer.mixins import OptimizerConfigMixin, QuasiNewtonMixin

Batch = tuple[Tensor | SparseRows, Tensor]


class LinearModel(QuasiNewtonMixin, OptimizerConfigMixin, LightningModule):
    """A linear model whose intercept is exempt from penalties and bounds.

    Args:
        kind: "logistic", "softmax" or "least_squares".
        features: Number of inputs.
        outputs: Number of classes for "softmax", and 1 otherwise.
    """

    def __init__(self, kind: str, features: int, outputs: int) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.kind = validation.check_choice("kind", kind, MODEL_KINDS)
        self.linear = nn.Linear(features, outputs)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self.metric = (
            MeanSquaredError(squared=False)
            if kind == "least_squares"
            else MulticlassAccuracy(max(outputs, 2), average="micro", validate_args=False)
        )

    @override
    def configure_model(self) -> None:
        """Shard the model under `trainer=fsdp2`, the only strategy that sets `device_mesh`."""
        if self.device_mesh is not None and not is_sharded(self.linear.bias):
            from torch.distributed.fsdp import fully_shard

            fully_shard(self, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    @override
    def forward(self, inputs: Tensor | SparseRows) -> Tensor:
        """Map `inputs` of shape (rows, features) to scores of shape (rows, outputs)."""
        scores: Tensor = self.linear(inputs)
        return scores

    @override
    def optimizer_parameters(self) -> list[dict[str, Any]]:
        return [
            {"params": [self.linear.weight]},
            {"params": [self.linear.bias], "weight_decay": 0, "l1": 0, "bounds": None},
        ]

    @override
    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs, labels = batch
        loss = self._compute_loss(self(inputs), labels)
        self._log_loss("train/loss", loss, row_count=len(labels))
        return loss

    @override
    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        inputs, labels = batch
        scores = self(inputs)
        self._log_loss("val/loss", self._compute_loss(scores, labels), row_count=len(labels))
        if len(labels):
            self.metric.update(predict_targets(self.kind, scores), labels)
        metric_name = "val/rmse" if self.kind == "least_squares" else "val/accuracy"
        self.log(metric_name, self.metric, prog_bar=True, batch_size=len(labels))

    def _compute_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss per row, or 0 for the empty batch of a rank without rows."""
        if self.kind == "softmax":
            loss_sum = cross_entropy(scores, labels, reduction="sum")
        elif self.kind == "logistic":
            loss_sum = binary_cross_entropy_with_logits(
                scores[:, 0], labels.to(scores), reduction="sum"
            )
        else:
            loss_sum = mse_loss(scores[:, 0], labels.to(scores), reduction="sum") / 2
        return loss_sum / max(len(labels), 1)

    def _log_loss(self, name: str, loss: Tensor, row_count: int) -> None:
        # Lightning averages batch_size across ranks, and would truncate the mean of integers.
        batch_size: Any = float(row_count)
        self.log(
            name,
            loss,
            prog_bar=self.training,
            on_step=False,
            on_epoch=True,
            sync_dist=True,
            batch_size=batch_size,
        )
