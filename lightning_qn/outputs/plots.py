"""The plots that a run or a sweep saves."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.colors import CenteredNorm, LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from lightning_qn.outputs.files import open_atomically

_MAX_LABELED_CURVES = 10  # The length of matplotlib's default color cycle.
_MARKER_ROW_LIMIT = 20  # A shorter curve has a marker at each point.
_LOG_SCALE_RATIO = 30  # An objective that decreases by a larger factor gets a log scale.
_CONVERGENCE_TITLES = ("Objective", "Objective minus its minimum", "Gradient (largest entry)")


def save_solution_plot(path: Path, x: Tensor, t: Tensor, predicted: Tensor, exact: Tensor) -> None:
    """Plot a solution u(x, t) above its absolute error. All four tensors have the grid's shape."""
    error = (predicted - exact).abs().nan_to_num(1.0).clamp_min(1e-16)
    relative_error = (predicted - exact).norm() / exact.norm()
    max_error = error.max().item()
    error_title = f"Absolute error (relative L2 {relative_error:.2e})"
    panels = [
        ("Solution u(x, t)", predicted, "RdBu_r", CenteredNorm()),
        (error_title, error, "magma", LogNorm(max_error / 1e4, max_error)),
    ]
    figure = Figure(figsize=(7, 5.5), layout="constrained")
    for axes, (title, values, colormap, norm) in zip(figure.subplots(2), panels, strict=True):
        mesh = axes.pcolormesh(t.numpy(), x.numpy(), values.numpy(), cmap=colormap, norm=norm)
        axes.set(title=title, xlabel="t", ylabel="x")
        figure.colorbar(mesh)
    with open_atomically(path) as file:
        figure.savefig(file, format="png", dpi=130)


def save_convergence_plot(path: Path, curves: Mapping[str, Sequence[Any]], x_field: str) -> None:
    """Plot the objective, its excess over the minimum of all curves, and the gradient norm.

    Args:
        path: The image file to write.
        curves: The `CurveRow` objects of each run by legend label, with the best run first.
        x_field: The field on the horizontal axis: "iteration" or "seconds".
    """
    losses = [row.loss for rows in curves.values() for row in rows if math.isfinite(row.loss)]
    min_loss = min(losses, default=0.0)
    height = 3.6 + 0.1 * min(len(curves), _MAX_LABELED_CURVES)
    figure = Figure(figsize=(11, height), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True)
    loss_axes, excess_axes, gradient_axes = panels
    for index, (label, rows) in enumerate(curves.items()):
        style = _get_line_style(index, label, len(rows))
        x_values = [getattr(row, x_field) for row in rows]
        loss_axes.plot(x_values, [row.loss for row in rows], **style)
        excess_axes.plot(x_values, [row.loss - min_loss for row in rows], **style)
        gradient_axes.plot(x_values, [row.grad_norm for row in rows], **style)

    has_wide_loss_range = min_loss > 0 and max(losses) > _LOG_SCALE_RATIO * min_loss
    for axes, title in zip(panels, _CONVERGENCE_TITLES, strict=True):
        has_positive_value = any(0 < y < math.inf for line in axes.lines for y in line.get_ydata())
        if has_positive_value and (axes is not loss_axes or has_wide_loss_range):
            axes.set_yscale("log", nonpositive="mask")
        axes.set(title=title, xlabel=x_field)
        axes.grid(alpha=0.3)
    if len(curves) > 1:
        labeled_lines = loss_axes.lines[:_MAX_LABELED_CURVES]
        figure.legend(handles=labeled_lines, loc="outside lower center", ncols=3, frameon=False)
    with open_atomically(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _get_line_style(index: int, label: str, row_count: int) -> dict[str, Any]:
    marker = "." if row_count < _MARKER_ROW_LIMIT else ""
    if index >= _MAX_LABELED_CURVES:
        return {"marker": marker, "color": "0.8", "zorder": 1}
    # An unescaped dollar sign would start mathtext.
    return {"marker": marker, "color": f"C{index}", "label": label.replace("$", r"\$")}
