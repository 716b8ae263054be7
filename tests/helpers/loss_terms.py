"""Loss terms as users write them, and a module that adds up any choice of them."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, StackDataset

from lightning_qn import LBFGS, QuasiNewtonMixin
from lightning_qn.distributed.dtensor import gather_full_tensor
from tests.helpers.modules import fit_model

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)


def make_rows(row_count=23, seed=0):
    """Return rows sorted by class, whose first third is masked and has only ignored targets."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (row_count,), generator=generator).sort().values
    mask = torch.rand(row_count, 3, generator=generator) < 0.6
    mask[: row_count // 3] = False
    return {
        "x": torch.randn(row_count, 4, generator=generator, dtype=torch.float64),
        "y": torch.randn(row_count, 3, generator=generator, dtype=torch.float64),
        "label": labels,
        "sparse_label": labels.masked_fill(~mask[:, 0], -100),
        "mask": mask,
        "weight": torch.rand(row_count, generator=generator, dtype=torch.float64),
    }


def compute_errors(output, batch):
    return (output - batch["y"]).square()


def sum_masked_errors(output, batch):
    return (compute_errors(output, batch) * batch["mask"]).sum()


def compute_conditional_mean(model, output, batch):
    if not batch["mask"].any():
        return 0.0
    return compute_errors(output, batch)[batch["mask"]].mean()


def compute_in_place_mean(model, output, batch):
    total = sum_masked_errors(output, batch)
    total += compute_errors(output, batch)[batch["mask"]].sqrt().sum()
    total.div_(batch["mask"].sum())
    return total


def compute_normalized_mask_mean(model, output, batch):
    mask = batch["mask"].double()
    return (compute_errors(output, batch) * (mask / mask.mean()).nan_to_num()).mean()


def compute_derivative_term(model, output, batch):
    inputs = batch["x"].clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model.net(inputs).sum(), inputs, create_graph=True)
    return (slopes - 1).square().sum()


TERMS = {
    "mean": lambda m, out, b: functional.mse_loss(out, b["y"]),
    "sum": lambda m, out, b: functional.mse_loss(out, b["y"], reduction="sum"),
    "class_weights": lambda m, out, b: functional.cross_entropy(out, b["label"], CLASS_WEIGHTS),
    "ignore_index": lambda m, out, b: nn.CrossEntropyLoss(label_smoothing=0.1)(
        out, b["sparse_label"]
    ),
    "masked_mean": lambda m, out, b: 10 * sum_masked_errors(out, b) / b["mask"].sum(),
    "clamped_count": lambda m, out, b: sum_masked_errors(out, b) / b["mask"].sum().clamp(min=1),
    "count_plus_eps": lambda m, out, b: (
        sum_masked_errors(out, b) / (b["mask"].sum().double() + 1e-6)
    ),
    "python_count": lambda m, out, b: sum_masked_errors(out, b) / max(b["mask"].sum().item(), 1),
    "boolean_index": lambda m, out, b: functional.mse_loss(out[b["mask"]], b["y"][b["mask"]]),
    "conditional": compute_conditional_mean,
    "in_place": compute_in_place_mean,
    "normalized_mask": compute_normalized_mask_mean,
    "row_weights": lambda m, out, b: (
        b["weight"] / b["weight"].sum() * compute_errors(out, b).sum(1)
    ).sum(),
    "sum_over_length": lambda m, out, b: compute_errors(out, b).sum() / (2 * len(out)),
    "reciprocal_length": lambda m, out, b: 0.5 / len(out) * compute_errors(out, b).sum(),
    "half_sum": lambda m, out, b: compute_errors(out, b).sum() / 2,
    "rows_first": lambda m, out, b: compute_errors(out, b).mean(0).sum(),
    "squared_norm": lambda m, out, b: (out - b["y"]).norm() ** 2,
    "learned_scale": lambda m, out, b: (
        torch.exp(-m.log_scale) * compute_errors(out, b).sum() + len(out) * m.log_scale
    ),
    "derivative": compute_derivative_term,
    "penalty": lambda m, out, b: sum(p.square().sum() for p in m.net.parameters()),
    "penalty_per_row": lambda m, out, b: m.net[0].weight.square().sum() / len(out),
}


class TermModule(QuasiNewtonMixin, LightningModule):
    """A small network whose loss is `compute_loss(module, batch)`."""

    def __init__(self, compute_loss, hidden_layer=nn.Tanh, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 3), hidden_layer(), nn.Linear(3, 3)).double()
        self.log_scale = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
        self.compute_loss = compute_loss
        self.options = options

    def training_step(self, batch, batch_idx):
        return self.compute_loss(self, batch)

    def configure_optimizers(self):
        return GradientRecorder(self.parameters(), **self.options)


class GradientRecorder(LBFGS):
    """An optimizer that keeps the gradient of the first evaluation of each step."""

    def step(self, closure, *, weight=1.0, **options):
        evaluations = []

        def record_evaluation():
            loss = closure()
            if not evaluations:
                params = self.param_groups[0]["params"]
                evaluations.append((float(loss), flatten_gradients(params), weight))
            return loss

        result = super().step(record_evaluation, weight=weight, **options)
        self.first_evaluation = evaluations[0]
        return result


def add_terms(names, coefficients=None):
    """Return a loss function that is a linear combination of the `TERMS` with `names`."""

    def compute_loss(module, batch):
        output = module.net(batch["x"])
        needs_rows = len(names) > 1 or names[0].startswith("penalty")
        loss = 0.1 * compute_errors(output, batch).mean() if needs_rows else 0
        for name, coefficient in zip(names, coefficients or [1] * len(names), strict=True):
            loss = loss + coefficient * TERMS[name](module, output, batch)
        return loss if torch.is_tensor(loss) else 0 * output.sum()

    return compute_loss


def make_loader(rows, batch_size, **options):
    return DataLoader(StackDataset(**rows), batch_size=batch_size, **options)


def flatten_gradients(params):
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
    return torch.cat([gather_full_tensor(gradient).flatten() for gradient in gradients])


def evaluate_one_batch(module, rows):
    """Return the loss and the gradient that plain torch gives for `rows` as one batch."""
    loss = module.compute_loss(module, rows)
    loss.backward()
    return loss.item(), flatten_gradients(module.parameters())


def evaluate_first_window(module, loaders, **options):
    """Return the loss and the gradient that the optimizer gets first, averaged over the ranks."""
    module.options = {"max_iter": 1, **module.options}
    trainer = fit_model(module, loaders, max_epochs=1, **options)
    by_rank = [trainer.optimizers[0].first_evaluation] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(by_rank, by_rank[0])
    total_weight = sum(weight for _, _, weight in by_rank)
    loss = sum(loss * weight for loss, _, weight in by_rank if weight) / total_weight
    return loss, sum(grad * weight for _, grad, weight in by_rank if weight) / total_weight


def assert_same_evaluation(actual, expected, label="", tolerance=1e-10):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{label}: {text}"
    )
