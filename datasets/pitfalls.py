"""What in a table would flatter or wreck a score: copies of rows, a column that is the target, and wild cells."""

import numpy as np
import pandas as pd

from dropbench.network import Array

SAMPLE = 5000  # rows in which a leak is looked for
# A column that leaves less than this of the target's variety gives it away.
UNEXPLAINED_OF_CLASSES, UNEXPLAINED_OF_RANKS = 0.1, 0.01
MANY_VALUES = 20


def copies(x: Array, y: Array) -> Array | None:
    """A number for each row that its copies share. None without copies, or where a few cases recur by their nature."""
    ids, distinct = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(x), index=False))
    if len(distinct) == len(x):
        return None
    if len(distinct) >= len(x) / 2:
        return ids
    # Copies repeat the target too, and meet far more often than their columns' values would by chance.
    firsts = np.unique(ids, return_index=True)[1]
    same_target = np.mean(y == y[firsts][ids]) > 0.95
    by_chance = np.prod([_meeting_chance(pd.factorize(column, use_na_sentinel=False)[0]) for column in x[:SAMPLE].T])
    return ids if same_target and len(distinct) > MANY_VALUES and _meeting_chance(ids) > 10 * by_chance else None


def _meeting_chance(ids: Array) -> float:
    return float(np.square(np.bincount(ids) / len(ids)).sum())


def gives_away(column: Array, y: Array, has_classes: bool, rows: Array) -> bool:
    """Whether, among `rows` in the order of this column, neighbours nearly always have the same target."""
    rows = rows[np.argsort(column[rows], kind="stable")]
    ordered = y[rows]
    # Codes have no order, so among them only rows with the same code are neighbours.
    pairs = np.diff(column[rows]) == 0
    if pairs.mean() < 0.8:
        pairs[:] = True
    if has_classes:
        changes = np.count_nonzero(np.diff(ordered)[pairs]) - (len(np.unique(ordered)) - 1 if pairs.all() else 0)
        by_chance = pairs.sum() * (1 - _meeting_chance(ordered))
        return bool(by_chance >= 10 and changes < UNEXPLAINED_OF_CLASSES * by_chance)
    ranks = np.searchsorted(np.sort(ordered), ordered)
    return bool(np.square(np.diff(ranks)[pairs]).mean() < UNEXPLAINED_OF_RANKS * 2 * ranks.var())


def leak_sample(rows: int) -> Array:
    """In a random order, so that a table sorted by its target raises no alarm."""
    return np.random.default_rng(0).permutation(rows)[:SAMPLE]


def usual_range(values: Array, far: float) -> tuple[float, float, float]:
    """The least and the greatest value but for wild ones, and how far from these a value must lie to be wild.

    A wild value is parted from the rest by a gap of `far` times their range. A long tail has no such gap.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    suspects = max(1, len(distinct) // 20)
    if len(distinct) < MANY_VALUES:  # a few values say little of their range
        far *= 30
    low, high = -_edge(-distinct[::-1], suspects, far), _edge(distinct, suspects, far)
    beyond = counts[(distinct < low) | (distinct > high)].sum()
    if low >= high or (len(distinct) < MANY_VALUES and beyond > max(1, len(values) // 20)):
        low, high = distinct[0], distinct[-1]
    return float(low), float(high), float(far * (high - low))


def _edge(rising: Array, suspects: int, far: float) -> float:
    start = rising[suspects if len(rising) > 4 else 0]
    last = rising[-suspects - 1 :]
    gaps = (np.diff(last) > far * (last[:-1] - start)) & (last[:-1] > start)
    return last[gaps.argmax()] if gaps.any() else rising[-1]


def is_wild(values: Array, low: float, high: float, reach: float) -> Array:
    return (values < low - reach) | (values > high + reach)
