"""Losses and predictions from raw scores."""

import numpy as np

from dropbench.network.layers import sigmoid
from dropbench.network.model import Array, Batch, Model, Task
from dropbench.network.rounding import Values, value_of


def log_softmax(scores: Values) -> Values:
    shifted = scores - value_of(scores).max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def one_hot(labels: Array, classes: int) -> Array:
    return labels[..., None] == np.arange(classes)


def predictions(task: Task, scores: Array) -> Array:
    if task == "multiclass":
        return scores.argmax(-1)
    return scores[..., 0] > 0 if task == "binary" else scores[..., 0]


def row_losses(task: Task, scores: Values, y: Array) -> Values:
    """Binary or softmax cross-entropy, or the whole squared error (Gluon halves it)."""
    match task:
        case "binary":
            return (np.maximum(scores, 0) - scores * y + np.log(1 + np.exp(-np.abs(scores))))[..., 0]
        case "multiclass":
            return -(log_softmax(scores) * one_hot(y, scores.shape[-1])).sum(-1)
        case "regression":
            return np.square(scores - y)[..., 0]


def row_gradients(task: Task, scores: Values, y: Array) -> Values:
    match task:
        case "binary":
            return sigmoid(scores) - y
        case "multiclass":
            return np.exp(log_softmax(scores)) - one_hot(y, scores.shape[-1])
        case "regression":
            return 2 * (scores - y)


def loss(model: Model, scores: Values, batch: Batch) -> tuple[Values, Values]:
    """The mean loss over the batch's real rows, and its gradient."""
    return (
        (row_losses(model.task, scores, batch.y) * batch.share).sum(-1),
        row_gradients(model.task, scores, batch.y) * batch.share[..., None],
    )
