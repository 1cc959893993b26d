"""Intervals for differences between variants, frameworks and times. docs/statistics.md says what each one covers."""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, stdtrit

from dropbench.network import Array

ALPHA = 0.05
SELECTION_PARTS = 5


class Scores(NamedTuple):
    """A score for each tested row in each repeat. Their mean is the metric."""

    rows: Array  # (repeats, rows)
    folds: Array | None  # (repeats, rows): the fold that tested each row, or -1; None for a fixed split
    one_split: bool = False  # all repeats have the same folds

    def __sub__(self, other: "Scores") -> "Scores":
        return self._replace(rows=self.rows - other.rows)

    def first(self, repeats: int) -> "Scores":
        return self._replace(rows=self.rows[:repeats], folds=None if self.folds is None else self.folds[:repeats])

    def per_model(self) -> Array:
        if self.folds is None:
            return self.rows.mean(1, dtype=float)
        return np.concatenate([_means(folds, row) for folds, row in zip(self.folds, self.rows, strict=True)])


def _means(folds: Array, row: Array) -> Array:
    sums, counts = (np.bincount(folds[folds >= 0], weights) for weights in (row[folds >= 0], None))
    return sums[counts > 0] / counts[counts > 0]


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float
    covers: str = ""


def _t_interval(estimate: float, variance: float, freedom: float, alpha: float, covers: str) -> Interval:
    half = float(stdtrit(freedom, 1 - alpha / 2) * np.sqrt(variance)) if freedom >= 1 else np.inf
    return Interval(float(estimate), float(estimate - half), float(estimate + half), covers)


def _variance_of_mean(values: Array) -> float:
    return float(values.var(ddof=1, dtype=float) / len(values)) if len(values) > 1 else 0.0


def effect(difference: Scores, comparisons: int = 1) -> Interval:
    """What a change does on new data. The intervals of all `comparisons` hold together with 95% confidence."""
    models, (repeats, rows) = difference.per_model(), difference.rows.shape
    floor = rows**-2.0  # identical scores still leave one row's worth of doubt
    if difference.folds is not None:
        covers = "the sample of rows, the splits and the seeds" if repeats > 1 else "the folds of one split"
        if difference.one_split and repeats > 1:
            models = _means(difference.folds[0], difference.rows.mean(0))
            covers = "the folds of one split, and the seeds"
        # Nadeau and Bengio (2003): folds share training data, so more repeats cannot shrink the interval to nothing.
        folds = max(2, int(difference.folds.max()) + 1)
        variance = _variance_of_mean(models) * (1 + len(models) / (folds - 1))
        return _t_interval(models.mean(), max(variance, floor), len(models) - 1, ALPHA / comparisons, covers)
    of_rows, of_seeds = max(_variance_of_mean(difference.rows.mean(0)), floor), _variance_of_mean(models)
    freedom = (of_rows + of_seeds) ** 2 / (of_rows**2 / max(1, rows - 1) + of_seeds**2 / max(1, repeats - 1))
    covers = "the test rows and the seeds" if repeats > 1 else "the test rows only, not other seeds"
    return _t_interval(models.mean(), of_rows + of_seeds, freedom, ALPHA / comparisons, covers)


def equivalence(difference: Scores, margin: float, comparisons: int = 1) -> tuple[str, Interval]:
    """Two one-sided paired t tests at 5%, with their 90% interval.

    Frameworks share the data, the splits and the first weights, so their pairs differ by the masks and are independent.
    """
    models = difference.per_model()
    if len(models) == 1:
        return "inconclusive", effect(difference)
    variance = max(_variance_of_mean(models), difference.rows.size**-2.0)
    spread = models.mean(), variance, len(models) - 1
    interval = _t_interval(*spread, 2 * ALPHA, "the seeds, on these rows")
    if -margin < interval.low and interval.high < margin:
        return "equivalent", interval
    strict = _t_interval(*spread, ALPHA / comparisons, "")
    return "different" if strict.low > margin or strict.high < -margin else "inconclusive", interval


def score_after_choosing(variants: list[Scores]) -> float:
    """The score of picking the best variant, with each part of the rows scored by the pick made on the others."""
    rows = np.stack([scores.rows for scores in variants], axis=1)  # repeats, variants, rows
    folds, held_out = variants[0].folds, []
    for repeat, table in enumerate(rows):
        parts = np.arange(table.shape[1]) % SELECTION_PARTS if folds is None else folds[repeat]
        parts, table = np.unique(parts[parts >= 0], return_inverse=True)[1], table[:, parts >= 0]
        sums = np.stack([np.bincount(parts, row) for row in table])
        chosen = (sums.sum(1, keepdims=True) - sums).argmax(0)
        held_out.append(np.mean(sums[chosen, np.arange(sums.shape[1])] / np.bincount(parts)))
    return float(np.mean(held_out))


def median(samples: Array | list[float]) -> Interval:
    """The median and its distribution-free 95% interval. Under six samples give NaN."""
    ordered = np.sort(samples)
    # The interval leaves out as many at each end as chance allows. scipy.stats has this, and takes long to import.
    places = np.flatnonzero(bdtr(np.arange(len(ordered)), len(ordered), 0.5) <= ALPHA / 2)
    low, high = (ordered[places[-1]], ordered[-1 - places[-1]]) if len(places) else (np.nan, np.nan)
    return Interval(float(np.median(ordered)), float(low), float(high))
