"""Losses and predictions from raw scores."""

import numpy as np

from dropbench.network.arrays import Array, Batch
from dropbench.network.model import Model
from dropbench.network.operations.activations import at_kink, log_softmax, sigmoid
from dropbench.network.rounding import EPSILON, Values, doubted
from dropbench.network.training import Loss, Task

PLAIN = Loss()


def one_hot(labels: Array, classes: int) -> Array:
    return labels[..., None] == np.arange(classes)


def predictions(task: Task, scores: Array) -> Array:
    """A class or a value for each row; for several targets, one for each."""
    if task == "multiclass":
        return scores.argmax(-1)
    own = scores[..., 0] if scores.shape[-1] == 1 else scores
    return own > 0 if task == "binary" else own


def _targets(task: Task, scores: Values, y: Array, smoothing: float) -> Values:
    exact, classes = (one_hot(y, scores.shape[-1]), scores.shape[-1]) if task == "multiclass" else (y, 2)
    if not smoothing:
        return exact
    smooth = (1 - smoothing) * np.asarray(exact, float) + smoothing / classes
    return doubted(smooth, scores, lambda: 2 * EPSILON * smooth)


def _parts(task: Task, scores: Values, targets: Values, settings: Loss) -> Values:
    """Each score's part of its row's loss."""
    if task == "multiclass":
        return -log_softmax(scores) * targets
    if task == "binary":
        return np.maximum(scores, 0) - scores * targets + np.log(1 + np.exp(-np.abs(scores)))
    error = scores - targets
    match settings.kind:
        case "squared":  # Gluon halves it
            return np.square(error)
        case "absolute":
            return np.abs(error)
        case "huber":
            clipped = _slopes(task, scores, targets, settings)
            return clipped * (error - 0.5 * clipped)


def _slopes(task: Task, scores: Values, targets: Values, settings: Loss) -> Values:
    if task == "multiclass":
        return np.exp(log_softmax(scores)) - targets
    if task == "binary":
        return sigmoid(scores) - targets
    error = scores - targets
    match settings.kind:
        case "squared":
            return 2 * error
        case "absolute":
            return at_kink(error, 0, -1.0, 1.0)
        case "huber":
            clipped = np.minimum(np.maximum(error, -settings.delta), settings.delta)
            # As the sum of a quadratic and a linear part, as in optax, its slope has δ added and taken away again.
            return doubted(clipped, error, lambda: EPSILON * (4 * np.abs(clipped.value) + settings.delta))


def _per_row(task: Task, parts: Values) -> Values:
    """Several targets count as their mean."""
    if task == "multiclass":
        return parts.sum(-1)
    return parts[..., 0] if parts.shape[-1] == 1 else parts.mean(-1)


def row_losses(task: Task, scores: Values, y: Array) -> Values:
    """Binary or softmax cross-entropy, or the whole squared error: what networks are scored by."""
    return _per_row(task, _parts(task, scores, _targets(task, scores, y, 0), PLAIN))


def class_weights(model: Model, y: Array) -> Array:
    """Of each row, or of each of a row's binary targets."""
    weights = np.take(model.loss.class_weights or (), y.astype(np.int64))
    return weights[..., None] if model.task == "multiclass" else weights


def _weighted(model: Model, each: Values, y: Array) -> Values:
    if not model.loss.class_weights:
        return each
    return each * (class_weights(model, y) * doubted(1.0, each, lambda: EPSILON))


def score_gradients(model: Model, scores: Values, batch: Batch) -> Values:
    """The gradient of `loss`."""
    targets = _targets(model.task, scores, batch.y, model.loss.label_smoothing)
    gradients = _weighted(model, _slopes(model.task, scores, targets, model.loss), batch.y)
    if model.task != "multiclass" and scores.shape[-1] > 1:
        gradients = gradients / scores.shape[-1]
    return gradients * batch.share[..., None]


def loss(model: Model, scores: Values, batch: Batch) -> tuple[Values, Values]:
    """The mean loss over the batch's real rows, and its gradient."""
    targets = _targets(model.task, scores, batch.y, model.loss.label_smoothing)
    parts = _weighted(model, _parts(model.task, scores, targets, model.loss), batch.y)
    return (_per_row(model.task, parts) * batch.share).sum(-1), score_gradients(model, scores, batch)
