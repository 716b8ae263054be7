"""Data for the Burgers task: collocation points to train on, and the exact solution to validate."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import avg_pool2d
from torch.quasirandom import SobolEngine
from typing_extensions import override

from lightning_qn import validation
from lightning_qn.outputs.plots import save_solution_plot
from lightning_qn.tasks.base import TaskDataModule
from lightning_qn.tasks.cole_hopf import GRID_SHAPE, compute_reference_solution
from lightning_qn.tasks.loader import RowShard, ShardLoader, check_batch_size

_DENSITY_SHAPE = (32, 1024)  # cells in t and x on which the residual is evaluated
_DENSITY_BATCH_SIZE = 4096


class CollocationDataModule(TaskDataModule):
    """Collocation points that are resampled for each training loader, adaptively to the residual.

    The sampling density is |r| / mean |r| + `floor` (Wu et al. 2023, arXiv 2207.10289), where |r|
    is smoothed. The position of the shock depends on the unweighted mean of the residual, and is
    sensitive to noise and bias in its estimate. The points are therefore a Sobol sequence, and
    have importance weights that cancel the density.

    The points depend only on the seed, the epoch and the network, so all ranks sample the same
    points and a resumed run continues exactly.

    Args:
        points: Number of collocation points on all ranks together.
        batch_size: Points per batch on each rank, or None for a single batch.
        floor: Constant added to the density. Higher values make it more uniform.
    """

    exported_files = ("solution.png",)

    def __init__(self, points: int, batch_size: int | None = None, floor: float = 1.0) -> None:
        super().__init__()
        self.points = validation.check_positive_integer("points", points)
        self.floor = validation.check_non_negative("floor", floor)
        self.batch_size = check_batch_size(batch_size)
        self._seed = torch.initial_seed()
        self._reference_solution = compute_reference_solution()

    @override
    def train_dataloader(self) -> ShardLoader:
        assert self.trainer is not None
        tensors = self.sample_points(self.trainer.lightning_module, self.trainer.current_epoch)
        shard = RowShard(tensors, global_row_count=self.points)
        return ShardLoader(shard, self.trainer, batch_size=self.batch_size, shuffle=False)

    @override
    def val_dataloader(self) -> ShardLoader:
        assert self.trainer is not None
        dtype = self.trainer.lightning_module.dtype
        x, t, exact_u = (tensor.to(dtype) for tensor in self._reference_solution)
        # Declaring the grid to be one rank's shard gives every rank all of it.
        world_size = self.trainer.world_size
        shard = RowShard((x, t, exact_u), world_size * len(x), world_size)
        return ShardLoader(shard, self.trainer, batch_size=None, shuffle=False)

    @override
    def export(self, model: LightningModule, output_directory: Path) -> None:
        """Plot the model's solution and its error to solution.png."""
        x, t, exact_u = self._reference_solution
        parameter = next(model.parameters())
        with torch.no_grad():
            predicted_u = model(x.to(parameter), t.to(parameter)).cpu()
        grids = (tensor.reshape(GRID_SHAPE) for tensor in (x, t, predicted_u, exact_u))
        save_solution_plot(output_directory / "solution.png", *grids)

    def sample_points(self, model: Any, epoch: int) -> tuple[Tensor, Tensor, Tensor]:
        """Sample t from the marginal density, and then x from the conditional density.

        Args:
            model: A LightningModule with a method `residual(x, t)`.
            epoch: The epoch, which selects the scrambling of the Sobol sequence.

        Returns:
            x, t and the importance weights, each of shape (points,). A weighted mean over the
            points estimates the uniform mean over the domain.
        """
        density = self._compute_density(model)
        sobol = SobolEngine(2, scramble=True, seed=hash((self._seed, epoch)))
        t_probabilities, x_probabilities = sobol.draw(self.points, dtype=torch.float64).T
        t, t_cells = _invert_cdf(density.sum(1), t_probabilities)
        unit_x = torch.empty_like(t)  # in [0, 1]
        x_cells = torch.empty_like(t_cells)
        for t_cell, conditional_density in enumerate(density):
            mask = t_cells == t_cell
            unit_x[mask], x_cells[mask] = _invert_cdf(conditional_density, x_probabilities[mask])
        weights = density.mean() / density[t_cells, x_cells]
        x = 2 * unit_x - 1
        return x.to(model.dtype), t.to(model.dtype), weights.to(model.dtype)

    def _compute_density(self, model: Any) -> Tensor:
        """Return the unnormalized sampling density, of shape `_DENSITY_SHAPE`."""
        axes = [(torch.arange(size, dtype=torch.float64) + 0.5) / size for size in _DENSITY_SHAPE]
        cell_centers = torch.cartesian_prod(*axes).to(model.device, model.dtype)
        residuals = []
        for batch in cell_centers.split(_DENSITY_BATCH_SIZE):
            t, unit_x = batch.T
            residuals.append(model.residual(2 * unit_x - 1, t).detach())
        magnitudes = torch.cat(residuals).abs().to("cpu", torch.float64).view(1, *_DENSITY_SHAPE)
        smoothed = avg_pool2d(
            magnitudes, kernel_size=7, stride=1, padding=3, count_include_pad=False
        )[0]
        return (smoothed / smoothed.mean()).nan_to_num(1.0) + self.floor


def _invert_cdf(density: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Return the quantiles of a piecewise constant density on [0, 1], and their cell indices.

    Args:
        density: Unnormalized density on cells of equal width, of shape (cells,).
        probabilities: Values in [0, 1), of shape (points,).
    """
    cumulative_mass = density.cumsum(0)
    mass = probabilities * cumulative_mass[-1]
    cells = torch.searchsorted(cumulative_mass, mass)
    quantiles = (cells + 1 - (cumulative_mass[cells] - mass) / density[cells]) / len(density)
    return quantiles, cells
