"""The losses that scripts train on, with their gradients, and the scores of their outputs."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from dropbench.frozen import Frozen
from dropbench.network import Array
from dropbench.network.operations.activations import log_softmax, sigmoid

Goal = Literal["classes", "labels", "values"]  # one class for each row, several yes-or-no labels, or numbers
GOALS: dict[str, Goal] = {"multiclass": "classes", "binary": "labels", "regression": "values"}
EDGE = 1e-7  # where Keras clips probabilities
CLASSES = ("cross_entropy", "negative_score", "cross_entropy_of_probabilities", "cross_entropy_of_clipped")
BINARY = ("binary", "binary_of_probabilities")


def softmax(scores: Array) -> Array:
    return np.exp(log_softmax(scores))


SQUASHES: dict[str, Callable[[Array], Array]] = {"softmax": softmax, "sigmoid": sigmoid, "log_softmax": log_softmax}


def through(squash: str, output: Array, delta: Array) -> Array:
    """The gradient at a squash's input, from that at its output."""
    if squash == "softmax":
        return output * (delta - (delta * output).sum(-1, keepdims=True))
    if squash == "log_softmax":
        return delta - np.exp(output) * delta.sum(-1, keepdims=True)
    return delta * output * (1 - output) if squash else delta


class Loss(Frozen):
    """The loss of one row. Where the row has several targets, it is the mean over them."""

    kind: str
    squash: str = ""  # applied to the scores first, besides the one that the kind has in it
    broadcast: bool = False
    smoothing: float = 0.0
    knee: float = 1.0
    class_weights: dict[int, float] | None = None
    row_weights: bool = False

    @property
    def task(self) -> str:
        return "multiclass" if self.kind in CLASSES else "binary" if self.kind in BINARY else "regression"

    def gradients(self, scores: Array, targets: Array) -> Array:
        """Of each row's own loss, with no weights. `targets` has the shape of the scores, and is smoothed already."""
        values = SQUASHES[self.squash](scores) if self.squash else scores
        if self.broadcast:
            targets = targets.mean(-2, keepdims=True)
        gradients = self._formula(values, targets)
        return through(self.squash, values, gradients if self.kind in CLASSES else gradients / scores.shape[-1])

    def _formula(self, values: Array, targets: Array) -> Array:
        match self.kind:
            case "cross_entropy":
                return softmax(values) * targets.sum(-1, keepdims=True) - targets
            case "binary":
                return sigmoid(values) - targets
            case "squared":
                return 2 * (values - targets)
            case "absolute":
                return np.sign(values - targets)
            case "huber":
                return np.clip(values - targets, -self.knee, self.knee)
            case "negative_score":
                return np.zeros_like(values) - targets
            case "cross_entropy_of_probabilities":
                total = values.sum(-1, keepdims=True)
                kept, inside = _clipped(values / total)
                delta = np.where(inside, -targets / kept, 0)
                return (delta - (delta * values / total).sum(-1, keepdims=True)) / total
            case "cross_entropy_of_clipped":
                kept, inside = _clipped(values)
                return np.where(inside, 1 / kept.sum(-1, keepdims=True) - targets / kept, 0)
        kept, inside = _clipped(values)
        return np.where(inside, (kept - targets) / (kept * (1 - kept)), 0)


def _clipped(probabilities: Array) -> tuple[Array, Array]:
    kept = np.clip(probabilities, EDGE, 1 - EDGE)
    return kept, kept == probabilities


def smoothed(targets: Array, smoothing: float, task: str) -> Array:
    return targets * (1 - smoothing) + smoothing / (targets.shape[-1] if task == "multiclass" else 2)


def classes_of(targets: Array) -> Array:
    return targets.argmax(-1) if targets.shape[-1] > 1 else (targets[..., 0] > 0.5).astype(int)


def row_scores(goal: Goal, loss: Loss, scores: Array, y: Array) -> Array:
    """Their mean is the accuracy, or R² with nothing worse than -1."""
    values = SQUASHES[loss.squash](scores) if loss.squash and loss.task == "regression" else scores
    if goal == "values":
        errors = np.nan_to_num(np.square(values - y).mean(-1) / y.var(0, dtype=float).mean(), nan=1e30, posinf=1e30)
        return 1 - errors * np.minimum(1, 2 / np.maximum(errors.mean(-1, keepdims=True), 1e-30))
    if goal == "classes" and scores.shape[-1] > 1:
        return (values.argmax(-1) == y).astype(float)
    threshold = 0.0 if loss.kind == "binary" else 0.5
    return ((values > threshold) == (y.reshape(len(y), -1) > 0.5)).mean(-1)
