"""Which loss a script trains on, told from the gradient that reaches the model's output."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dropbench.network import Array
from dropbench.network.losses import one_hot
from dropbench.scripts.events import Head, LossCall
from dropbench.scripts.losses import CLASSES, SQUASHES, Loss, classes_of, smoothed

TOLERANCE = 2e-4  # of the largest gradient
NOISE = 2e-6  # float32's error in a difference of two probabilities
SATURATED = 9  # past this score, a probability in float32 has lost too many digits


class Fit(NamedTuple):
    loss: Loss
    factor: float  # of each row's loss in the total: 1 / rows for a mean
    error: float  # over its limit
    targets: Array
    sure: bool = True  # no other loss fits as well


FORMS = [
    *(Loss(kind=kind) for kind in ("cross_entropy", "binary", "squared", "absolute")),
    *(
        Loss(kind=kind, squash=name)
        for kind in ("cross_entropy", "binary", "squared")
        for name in ("softmax", "sigmoid")
    ),
    Loss(kind="absolute", squash="sigmoid"),
    Loss(kind="huber"),
    *(Loss(kind=kind, broadcast=True) for kind in ("squared", "binary")),
    Loss(kind="squared", squash="sigmoid", broadcast=True),
    *(Loss(kind="negative_score", squash=name) for name in ("", "softmax")),
    *(Loss(kind=kind) for kind in (*CLASSES[2:], "binary_of_probabilities")),
    *(Loss(kind=kind, squash="sigmoid") for kind in CLASSES[2:]),
    Loss(kind="binary_of_probabilities", squash="softmax"),
]


def identify(head: Head, calls: list[LossCall], operands: Iterator[Array]) -> Fit | None:
    """The loss whose gradient this is. The targets are those of a call, or else one of the arrays that met it."""
    for call in calls:
        forms = FORMS
        if call.kind == "huber":
            forms = [Loss(kind="huber", knee=call.knee, squash=name) for name in ("", "sigmoid")]
        if call.wants == "values" and is_output(call.target, head):  # these losses do not mind the order
            call = call._replace(target=call.prediction)
        if fit := _best(head, forms, call.target, call):
            return fit
    return next(filter(None, (_best(head, FORMS, operand, None) for operand in operands)), None)


def _best(head: Head, forms: list[Loss], target: Array, call: LossCall | None) -> Fit | None:
    weighings = [_unweighted, _by_class]
    if call and call.row_weights is not None:
        weighings.append(lambda *_: call.row_weights)
    for weighing in weighings:
        fits = [fit for form in forms if (fit := _fit(head, form, target, call, weighing))]
        if fits:
            least = min(fit.error for fit in fits)
            close = [fit for fit in fits if fit.error <= 3 * least + 0.02]
            return close[0]._replace(sure=len(close) == 1)
    return None


def _arranged(head: Head, loss: Loss, target: Array) -> tuple[Array, Array, Array] | None:
    """Scores, gradients and targets as tables of one shape."""
    assert head.delta is not None
    by_class = head.scores.ndim > 1 and (loss.task == "multiclass" or loss.squash == "softmax")
    shape = (-1, head.scores.shape[-1]) if by_class else (len(head.scores), -1)
    scores, delta = head.scores.reshape(shape).astype(float), head.delta.reshape(shape).astype(float)
    if (scores.shape[1] == 1 and by_class) or (loss.broadcast and (scores.shape[1] > 1 or len(scores) == 1)):
        return None
    if target.size == scores.size:
        return scores, delta, target.reshape(scores.shape).astype(float)
    if target.size == len(scores) and loss.task == "multiclass":
        return scores, delta, one_hot(target.ravel(), scores.shape[1]).astype(float)
    return None


def _unweighted(targets: Array, expected: Array, delta: Array) -> Array:
    return np.ones(len(targets))


def _by_class(targets: Array, expected: Array, delta: Array) -> Array | None:
    classes = classes_of(targets)
    if expected.size < 2 * len(set(classes)) or targets.min() < 0 or targets.max() > 1:
        return None
    return (np.bincount(classes, (expected * delta).sum(1)) / np.bincount(classes, (expected**2).sum(1)))[classes]


def _fit(head: Head, loss: Loss, target: Array, call: LossCall | None, weighing: Callable) -> Fit | None:
    if weighing is not _unweighted and (loss.broadcast or (weighing is _by_class and loss.task == "regression")):
        return None
    if (arranged := _arranged(head, loss, target)) is None:
        return None
    scores, delta, targets = arranged
    if call and call.smoothing:
        targets = np.where(targets.any(-1, keepdims=True), smoothed(targets, call.smoothing, loss.task), 0)
    expected = loss.gradients(scores, targets)
    if call and call.class_weights is not None:
        expected = loss.gradients(scores, targets * call.class_weights / call.class_weights[classes_of(targets)].mean())
        loss = loss.replace(class_weights=dict(enumerate(call.class_weights.tolist())))
    weights = weighing(targets, expected, delta)
    if weights is None or np.size(weights) != len(scores):
        return None
    weights = np.nan_to_num(np.ravel(weights))
    if weights.min() < -TOLERANCE * weights.max():
        return None
    expected *= weights[:, None]
    usable = _is_unsaturated(scores)
    if usable.sum() < 2 or (loss.task == "regression" and not loss.squash):
        usable[:] = True
    factor = np.sum(expected[usable] * delta[usable]) / np.sum(expected[usable] ** 2)
    if not factor > 0:
        return None
    size = np.abs(scores).max() / scores.shape[1] if loss.task == "regression" else 1.0
    noise, largest = NOISE * factor * weights.max() * size, np.abs(delta[usable]).max()
    error = np.abs(delta - factor * expected)[usable].max() / (TOLERANCE * largest + noise)
    if not error <= 1 or largest < 20 * noise:
        return None
    has_row_weights = weighing not in (_unweighted, _by_class)
    loss = loss.replace(smoothing=_smoothing_in(targets, loss.task), row_weights=has_row_weights)
    if weighing is _by_class:
        by_class = zip(classes_of(targets).tolist(), (weights / weights.mean()).tolist(), strict=True)
        loss = loss.replace(class_weights=dict(by_class))
    rows_each = len(scores) / len(head.scores)  # a sequence has a loss at each of its steps
    return Fit(loss, float(factor * weights.mean() * rows_each), float(error), targets)


def _is_unsaturated(scores: Array) -> Array:
    return np.maximum(np.ptp(scores, axis=1), np.abs(scores).max(1)) < SATURATED


def is_readable(head: Head) -> bool:
    """Late in training, a gradient may be all rounding."""
    assert head.delta is not None
    rows = len(head.scores)
    delta = np.abs(head.delta).reshape(rows, -1)[_is_unsaturated(head.scores.reshape(rows, -1))]
    return len(delta) > 1 and bool(delta.max() * head.delta.size > 0.01)


def _smoothing_in(targets: Array, task: str) -> float:
    levels = np.unique(targets[targets.any(-1)].round(6))
    if task == "regression" or len(levels) != 2 or not 0 < levels[0] < 0.5:
        return 0.0
    return float(f"{levels[0] * (targets.shape[-1] if task == 'multiclass' else 2):.3g}")


def is_output(array: Array, head: Head) -> bool:
    """Whether an array is this output, as it is or squashed."""
    if array.size != head.output.size:
        return False
    forms = [head.output, *(squash(head.output) for squash in SQUASHES.values())]
    return any(np.allclose(array.ravel(), form.ravel(), 1e-5, 1e-6, equal_nan=True) for form in forms)
