"""What needs a network's raw scores: probabilities, ROC AUC row by row, and a threshold."""

import numpy as np

from dropbench.network import Array, Task
from dropbench.network.losses import log_softmax


def log_probabilities(task: Task, scores: Array) -> Array:
    """With a column for each class, of two classes too."""
    scores = scores.astype(float)
    return log_softmax(np.concatenate([np.zeros_like(scores), scores], -1) if task == "binary" else scores)


def auc_rows(task: Task, y: Array, scores: Array) -> Array:
    """A number for each row whose mean is the ROC AUC: of several classes, the mean of each against the rest.

    The variance of that mean is DeLong's. Rows of one class alone have no AUC, and give NaN.
    """
    if len(present := np.unique(y)) < 2:
        return np.full(len(y), np.nan)
    if task == "binary":
        return _against_the_rest(y == 1, scores[:, 0])
    by_class = log_probabilities(task, scores)
    total = np.zeros(len(y))
    for each in present:
        total += _against_the_rest(y == each, by_class[:, each])
    return total / len(present)


def _against_the_rest(own: Array, scores: Array) -> Array:
    rows = np.empty(len(own))
    for side, signed in ((own, scores), (~own, -scores)):
        rivals = np.sort(signed[~side])
        beaten = sum(np.searchsorted(rivals, signed[side], edge) for edge in ("left", "right")) / (2 * len(rivals))
        rows[side] = np.mean(beaten) + (beaten - np.mean(beaten)) / side.mean()
    return rows


def best_threshold(y: Array, scores: Array) -> float:
    """The score above which predicting class 1 gives these rows their best balanced accuracy."""
    distinct, places = np.unique(scores, return_inverse=True)
    if len(distinct) < 2 or y.min() == y.max():
        return 0.0
    negatives, positives = (np.bincount(places[y == each], minlength=len(distinct)) for each in (0, 1))
    lead = np.cumsum(negatives / negatives.sum() - positives / positives.sum())[:-1]
    return float(distinct[lead.argmax() : lead.argmax() + 2].mean(dtype=float))
