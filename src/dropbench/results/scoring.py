"""Scores from stored predictions."""

from collections import defaultdict
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd

from dropbench.network import Array
from dropbench.results.reading import KEYS, Key, Stored
from dropbench.study.data import Metric
from dropbench.study.experiment import Experiment
from dropbench.study.statistics import Scores

COLUMNS = [
    *KEYS,
    *("repeat", "fold", "train_accuracy", "test_accuracy", "train_loss", "test_loss", "test_balanced_accuracy"),
    *("test_kappa", "test_rmse", "metric", "test_score", "baseline_score", "train_seconds", "stack_size", "host"),
]
# Where models stop early, these are kept beside the metric: log-loss, both again after the last epoch, and a guess.
Aspect = Literal["metric", "log_loss", "unstopped", "unstopped_log_loss", "guess"]
OPTIONAL_COLUMNS = ("test_roc_auc", "best_epoch", "unstopped_score", "unstopped_loss")


class Scored(NamedTuple):
    models: pd.DataFrame
    aspects: dict[Aspect, dict[Key, Scores]]  # for each variant and framework whose models were all trained
    matrices: dict[Key, Array]

    @property
    def scores(self) -> dict[Key, Scores]:
        return self.aspects["metric"]


def confusion_matrix(y: Array, predicted: Array, classes: int) -> Array:
    """Rows are true classes, and columns predicted ones."""
    return np.bincount(y * classes + predicted, minlength=classes**2).reshape(classes, classes)


def kappa(confusion: Array) -> float:
    agreed = np.trace(confusion) / confusion.sum()
    by_chance = confusion.sum(0) @ confusion.sum(1) / confusion.sum() ** 2
    return float((agreed - by_chance) / (1 - by_chance)) if by_chance < 1 else np.nan


def row_scores(metric: Metric, y: Array, predicted: Array | float, variance: Array | float) -> Array:
    """A number for each row whose mean is the metric.

    R² is taken against the `variance` over all the data's rows. Of several targets, it is their mean.
    """
    if metric == "r2":
        return 1 - (np.square(predicted - y) / variance).reshape(len(y), -1).mean(1)
    if metric == "accuracy":
        return np.equal(predicted, y).astype(float)
    counts = np.bincount(y)
    return (predicted == y) * len(y) / (np.count_nonzero(counts) * counts[y])


class Table:
    """One variant's scores in one framework, filled in model by model."""

    def __init__(self, experiment: Experiment, rows: int) -> None:
        self.split, self.missing = experiment.split, experiment.repeats * (experiment.split.folds or 1)
        self.folds = np.full((experiment.repeats, rows), -1, np.int16)
        self.aspects: dict[Aspect, Array] = defaultdict(lambda: np.zeros(self.folds.shape, np.float32))
        self.unscored = np.zeros(self.folds.shape, bool)  # a fold of one class has no ROC AUC

    def add(self, member: dict[str, Any], tested: Array, aspects: dict[Aspect, Array]) -> None:
        place = member["repeat"], tested if self.split.folds else slice(None)
        self.missing -= 1
        self.folds[place], self.unscored[place] = member["fold"], np.isnan(aspects["metric"])
        for aspect, scores in aspects.items():
            self.aspects[aspect][place] = scores

    def scores(self) -> dict[Aspect, Scores]:
        if not self.split.folds:
            return {aspect: Scores(rows, None) for aspect, rows in self.aspects.items()}
        # A format 1 experiment has neither setting, and keeps the verdicts that it had.
        may_be_one = bool(self.split.validation) or self.split.by_time
        one_split = may_be_one and all(_alike(self.folds[0], folds) for folds in self.folds[1:])
        folds = np.where(self.unscored, -1, self.folds)
        return {aspect: Scores(rows, folds, one_split) for aspect, rows in self.aspects.items()}


def _alike(folds: Array, others: Array) -> bool:
    """Whether the same rows are together, whatever their folds' numbers."""
    return len(np.unique(folds + 1j * others)) == len(np.unique(folds))


def _aspects(
    metric: Metric, y: Array, variance: Array | float, trivial: Any, own: dict, last: dict
) -> dict[Aspect, Array]:
    """`own` and `last` are what one model gave for each row, at its best epoch and after its last."""

    def scored(found: dict[str, Array]) -> Array:
        return found[metric] if metric in found else row_scores(metric, y, found["predicted"], variance)

    guess = {"predicted": np.full(y.shape, trivial), "roc_auc": np.full(len(y), 0.5), "log_loss": own.get("guess", y)}
    aspects: dict[Aspect, Array] = {"metric": scored(own), "guess": scored(guess)}
    if last:
        aspects["unstopped"] = scored(last)
    if "log_loss" in last:
        aspects["log_loss"], aspects["unstopped_log_loss"] = own["log_loss"], last["log_loss"]
    return aspects


def _figures(y: Array, own: dict[str, Array], aspects: dict[Aspect, Array], matrix: Array | None) -> dict[str, float]:
    figures = {"test_score": aspects["metric"].mean(), "baseline_score": aspects["guess"].mean()}
    if matrix is None:
        figures["test_rmse"] = np.sqrt(np.square(own["predicted"] - y).mean())
    else:
        figures["test_kappa"] = kappa(matrix)
        figures["test_balanced_accuracy"] = row_scores("balanced_accuracy", y, own["predicted"], 0).mean()
    if "roc_auc" in own:
        figures["test_roc_auc"] = own["roc_auc"].mean()
    if "unstopped" in aspects:
        figures["unstopped_score"] = aspects["unstopped"].mean()
    if "unstopped_log_loss" in aspects:
        figures["unstopped_loss"] = -aspects["unstopped_log_loss"].mean()
    return figures


def score_models(stored: Stored) -> Scored:
    manifest, rows = stored.manifest, []
    targets = {name: stored.data(name)["y"] for name, _ in stored.networks}
    variances = {name: y.var(0, dtype=float) for name, y in targets.items()}
    tables: dict[Key, Table] = {}
    matrices: dict[Key, Any] = defaultdict(int)
    for key, stack, wanted in stored.stacks("tested", "predicted", "by_row", "unstopped", "seconds", "host"):
        data, experiment, size = manifest.data[key[0]], manifest.experiments[key[0]], len(stack["members"])
        if key not in tables:
            tables[key] = Table(experiment, data.rows if experiment.split.folds else stack["tested"].shape[1])
        shared: dict[str, Any] = dict(zip(KEYS, key, strict=True)) | {"metric": data.metric, "host": stack["host"]}
        shared |= {"train_seconds": stack["seconds"] / size, "stack_size": size}
        stages = stack.get("by_row", {}) | {"predicted": stack["predicted"]}, stack.get("unstopped", {})
        for index in wanted:
            member = stack["members"][index]
            place = index, slice(member["test_rows"])
            own, last = ({name: array[place] for name, array in stage.items()} for stage in stages)
            y, matrix = targets[key[0]][stack["tested"][place]], None
            aspects = _aspects(data.metric, y, variances[key[0]], member["trivial"], own, last)
            tables[key].add(member, stack["tested"][place], aspects if last else {"metric": aspects["metric"]})
            if data.classes:
                matrices[key] += (matrix := confusion_matrix(y, own["predicted"], len(data.classes)))
            row = shared | member | _figures(y, own, aspects, matrix)
            rows.append(((stored.order(key), member["repeat"], member["fold"]), row))
    keys = sorted(tables, key=stored.order)
    complete: dict[Aspect, dict[Key, Scores]] = {aspect: {} for aspect in get_args(Aspect)}
    for key in keys:
        for aspect, scores in () if tables[key].missing else tables[key].scores().items():
            complete[aspect][key] = scores
    optional = [name for name in OPTIONAL_COLUMNS if any(name in row for _, row in rows)]
    models = pd.DataFrame([row for _, row in sorted(rows, key=lambda pair: pair[0])], columns=[*COLUMNS, *optional])
    return Scored(models, complete, {key: matrices[key] for key in keys if key in matrices})
