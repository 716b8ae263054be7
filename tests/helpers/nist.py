"""The 27 nonlinear regressions of NIST's Statistical Reference Datasets.

As in NIST's formulas, `b` is the parameter vector and `x` the predictor.
"""

import re
from math import pi

import numpy as np
import torch
from torch import arctan, cos, exp, sin


def _saturating_exponential(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def _chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def _gauss(b, x):
    peaks = (b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + sum(peaks)


def _lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def _rational(b, x):
    degree = len(b) // 2
    powers = x[:, None] ** torch.arange(1, degree + 1)
    return (b[0] + powers @ b[1 : degree + 1]) / (1 + powers @ b[degree + 1 :])


def _enso(b, x):
    cycles = [(12, 1), (b[3], 4), (b[6], 7)]  # (period, index of the cosine's coefficient)
    return b[0] + sum(
        b[i] * cos(2 * pi * x / period) + b[i + 1] * sin(2 * pi * x / period)
        for period, i in cycles
    )


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturating_exponential,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    **{f"Gauss{i}": _gauss for i in (1, 2, 3)},
    "Hahn1": _rational,
    "Kirby2": _rational,
    **{f"Lanczos{i}": _lanczos for i in (1, 2, 3)},
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _saturating_exponential,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, z: b[0] - b[1] * x * exp(-b[2] * z),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}


def load_nist_problems(data_directory):
    """Yield (name, objective, initial point, certified parameters) for each model and start."""
    for name, model in MODELS.items():
        lines = (data_directory / "nist_strd" / f"{name}.dat").read_text().splitlines()
        table = np.loadtxt([line.split("=")[1] for line in lines if re.match(r"\s*b\d+ *=", line)])
        y, *inputs = torch.from_numpy(np.loadtxt(lines[60:])).T
        y = y.log() if name == "Nelson" else y

        def sum_squared_residuals(b, model=model, inputs=inputs, y=y):
            return (model(b, *inputs) - y).square().sum()

        for column in (0, 1):
            yield f"{name} {column + 1}", sum_squared_residuals, table[:, column], table[:, 2]
