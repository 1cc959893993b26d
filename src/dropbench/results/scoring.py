"""Scores from stored predictions."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dropbench.network import Array
from dropbench.results.reading import KEYS, Key, Stored
from dropbench.study.data import Metric
from dropbench.study.statistics import Scores

COLUMNS = [
    *KEYS,
    *("repeat", "fold", "train_accuracy", "test_accuracy", "train_loss", "test_loss", "test_balanced_accuracy"),
    *("test_kappa", "test_rmse", "metric", "test_score", "baseline_score", "train_seconds", "stack_size", "host"),
]


class Scored(NamedTuple):
    models: pd.DataFrame
    scores: dict[Key, Scores]  # for each variant and framework whose models were all trained
    matrices: dict[Key, Array]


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
        return np.equal(predicted, y).astype(float)
    counts = np.bincount(y)
    return (predicted == y) * len(y) / (np.count_nonzero(counts) * counts[y])


def score_models(stored: Stored) -> Scored:
    manifest, rows = stored.manifest, []
    targets = {name: stored.data(name)["y"] for name, _ in stored.networks}
    variances = {name: float(y.var(dtype=float)) for name, y in targets.items()}
    tables: dict[Key, tuple[Array, Array]] = {}
    matrices: dict[Key, Any] = defaultdict(int)
    for key, stack, wanted in stored.stacks("tested", "predicted", "seconds", "host"):
        data, experiment, variance = manifest.data[key[0]], manifest.experiments[key[0]], variances[key[0]]
        if key not in tables:
            shape = experiment.repeats, data.rows if experiment.split.folds else stack["tested"].shape[1]
            tables[key] = np.zeros(shape, np.float32), np.full(shape, -1, np.int16)
        size = len(stack["members"])
        shared: dict[str, Any] = dict(zip(KEYS, key, strict=True))
        shared |= {
            "metric": data.metric,
            "train_seconds": stack["seconds"] / size,
            "stack_size": size,
            "host": stack["host"],
        }
        for index in wanted:
            member = stack["members"][index]
            tested, predicted = (stack[part][index, : member["test_rows"]] for part in ("tested", "predicted"))
            y = targets[key[0]][tested]
            scores, trivial = (row_scores(data.metric, y, each, variance) for each in (predicted, member["trivial"]))
            place = member["repeat"], tested if experiment.split.folds else slice(None)
            tables[key][0][place], tables[key][1][place] = scores, member["fold"]
            row = shared | member | {"test_score": scores.mean(), "baseline_score": trivial.mean()}
            if data.classes:
                matrices[key] += (matrix := confusion_matrix(y, predicted, len(data.classes)))
                row["test_kappa"] = kappa(matrix)
                row["test_balanced_accuracy"] = row_scores("balanced_accuracy", y, predicted, variance).mean()
            else:
                row["test_rmse"] = np.sqrt(np.square(predicted - y).mean())
            rows.append(((stored.order(key), member["repeat"], member["fold"]), row))
    keys = sorted(tables, key=stored.order)
    complete = {
        key: Scores(tables[key][0], tables[key][1] if manifest.experiments[key[0]].split.folds else None)
        for key in keys
        if tables[key][1].min() >= 0
    }
    models = pd.DataFrame([row for _, row in sorted(rows, key=lambda pair: pair[0])], columns=COLUMNS)
    return Scored(models, complete, {key: matrices[key] for key in keys if key in matrices})
