"""Logistic and softmax regression problems, with a NumPy reference objective."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.special import expit, log_softmax
from sklearn.datasets import load_digits, load_svmlight_file

from benchmarks.embeddings import load_embeddings

A9A_PATH = Path("../shared/data/libsvm/a9a")


class LinearProblem(NamedTuple):
    """Logistic or softmax regression in float64, with an unpenalized intercept.

    A parameter vector `x` holds the weights as a flattened (features, outputs) matrix, and then
    the biases.
    """

    inputs: Any  # a NumPy array or a SciPy CSR array, of shape (rows, features)
    labels: np.ndarray
    weight_decay: float = 0.0
    l1: float = 0.0
    device: str = "cpu"

    @property
    def output_count(self) -> int:
        class_count = int(self.labels.max()) + 1
        return 1 if class_count == 2 else class_count

    def make_smooth_objective(self) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """Return a function of `x` that computes the loss plus weight decay, and its gradient."""
        inputs, labels = self.inputs, self.labels
        output_count, row_count = self.output_count, len(labels)
        transposed = inputs.T if isinstance(inputs, np.ndarray) else inputs.T.tocsr()
        signs = 1.0 - 2 * labels
        label_indices = (np.arange(row_count), labels)

        def evaluate_objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            weights = x[:-output_count]
            if output_count == 1:
                error_probabilities = expit(signs * (inputs @ weights + x[-1]))
                loss = -np.log1p(-error_probabilities).mean()
                logit_grads = signs * error_probabilities
            else:
                logits = inputs @ weights.reshape(-1, output_count) + x[-output_count:]
                log_probabilities = log_softmax(logits, axis=1)
                loss = -log_probabilities[label_indices].mean()
                logit_grads = np.exp(log_probabilities)
                logit_grads[label_indices] -= 1
            grad = np.append(transposed @ logit_grads, logit_grads.sum(0)) / row_count
            grad[:-output_count] += self.weight_decay * weights
            return loss + self.weight_decay / 2 * np.square(weights).sum(), grad

        return evaluate_objective

    def compute_objective(self, x: np.ndarray) -> float:
        smooth_loss, _ = self.make_smooth_objective()(x)
        return smooth_loss + self.l1 * np.abs(x[: -self.output_count]).sum()

    def make_initial_point(self) -> np.ndarray:
        return np.zeros((self.inputs.shape[1] + 1) * self.output_count)


def generate_dense_problem(
    row_count: int, feature_count: int, class_count: int, spectral_decay: float = 1.0
) -> LinearProblem:
    """Generate features whose covariance has a k-th eigenvalue of about k^-spectral_decay.

    The features have a nonzero mean unless `spectral_decay` is 0.
    """
    torch.manual_seed(row_count + feature_count + class_count)
    scales = torch.arange(1, feature_count + 1) ** (-spectral_decay / 2)
    mixing_matrix = torch.randn(feature_count, feature_count) * scales[:, None] / scales.norm()
    inputs = torch.randn(row_count, feature_count) @ mixing_matrix
    logits = inputs @ torch.randn(feature_count, class_count) / feature_count**0.5
    noisy_logits = 2 * logits + torch.randn(row_count, class_count)
    _, labels = noisy_logits.argmax(1).unique(return_inverse=True)
    if spectral_decay:
        inputs = inputs + 0.5 * torch.randn(feature_count)
    return LinearProblem(inputs.double().numpy(), labels.numpy(), weight_decay=1e-3)


def load_embedding_problem(
    model_name: str, row_count: int, class_count: int, weight_decay: float
) -> LinearProblem:
    inputs, labels = load_embeddings(model_name, row_count, class_count)
    return LinearProblem(inputs.double().numpy(), labels.numpy(), weight_decay=weight_decay)


def load_digits_problem() -> LinearProblem:
    return LinearProblem(*load_digits(return_X_y=True), weight_decay=1e-2)


def load_a9a_problem(penalty_name: str) -> LinearProblem:
    """Load a9a, with the penalty `penalty_name` ("weight_decay" or "l1") set to 1 / rows."""
    inputs, labels = load_svmlight_file(A9A_PATH)
    inputs = csr_array(inputs)
    inputs.indices, inputs.indptr = inputs.indices.astype("int32"), inputs.indptr.astype("int32")
    return LinearProblem(inputs, (labels > 0).astype(int), **{penalty_name: 1 / len(labels)})


def generate_zipf_problem(
    penalty_name: str,
    row_count: int = 500_000,
    column_count: int = 200_000,
    entries_per_row: int = 30,
) -> LinearProblem:
    """Generate sparse columns with Zipf frequencies. The penalty is as in `load_a9a_problem`."""
    rng = np.random.default_rng(1)
    indices = (column_count ** rng.random(row_count * entries_per_row)).astype("int32") - 1
    row_offsets = np.arange(0, len(indices) + 1, entries_per_row, dtype="int32")
    values = rng.random(len(indices)).round(3)
    inputs = csr_array((values, indices, row_offsets), shape=(row_count, column_count))
    inputs.sum_duplicates()
    true_weights = 2 * rng.normal(size=column_count) * (rng.random(column_count) < 0.2)
    logits = inputs @ true_weights
    labels = logits - np.median(logits) > rng.logistic(size=row_count)
    return LinearProblem(inputs, labels.astype(int), **{penalty_name: 1 / row_count})
