"""Scores from stored predictions."""

import numpy as np

from dropbench.dataset import Metric
from dropbench.spec import Array


def confusion_matrix(y: Array, predicted: Array, classes: int) -> Array:
    """Rows are true classes, and columns predicted ones."""
    return np.bincount(y * classes + predicted, minlength=classes**2).reshape(classes, classes)


def kappa(confusion: Array) -> float:
    agreed = np.trace(confusion) / confusion.sum()
    by_chance = confusion.sum(0) @ confusion.sum(1) / confusion.sum() ** 2
    return float((agreed - by_chance) / (1 - by_chance)) if by_chance < 1 else np.nan


def row_scores(metric: Metric, y: Array, predicted: Array | float, variance: float) -> Array:
    """A number for each row whose mean is the metric. R² is taken against the `variance` of all the data's targets."""
    if metric == "r2":
        return 1 - np.square(predicted - y) / variance
    if metric == "accuracy":
        return 1.0 * (predicted == y)
    counts = np.bincount(y)
    return (predicted == y) * len(y) / (np.count_nonzero(counts) * counts[y])
