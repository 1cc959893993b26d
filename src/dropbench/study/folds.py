"""Which fold tests each row, and which training rows say when to stop."""

import numpy as np

from dropbench.errors import UsageError
from dropbench.network import Array
from dropbench.study.data import Dataset

UNTESTED = -1
FEW_GROUPS = 200  # these are balanced one by one; more are dealt out like rows
MOST_VALIDATION_ROWS = 5000
TRIES = 10


def at_random(data: Dataset, folds: int, random: np.random.Generator) -> Array:
    """Each fold gets its share of each class, and a group stays together."""
    labels = data.y if data.classes else np.zeros(len(data.y), int)
    if data.groups is None:
        return _dealt(labels, folds, random)
    _, firsts, groups = np.unique(data.groups, return_index=True, return_inverse=True)
    if len(firsts) > FEW_GROUPS:
        return _dealt(labels[firsts], folds, random)[groups]
    counts = np.zeros((len(firsts), labels.max() + 1))
    np.add.at(counts, (groups, labels), 1)
    return _balanced(counts, folds, random)[groups]


def _dealt(labels: Array, folds: int, random: np.random.Generator) -> Array:
    """The folds of scikit-learn's shuffled KFold and StratifiedKFold, whose import would take a tenth of a sweep."""
    shuffler, assignment = np.random.RandomState(random.integers(2**31)), np.empty(len(labels), np.int16)
    seats = np.arange(len(labels)) % folds
    if not labels.any():
        assignment[shuffler.permutation(len(labels))] = np.sort(seats)
        return assignment
    for first in np.sort(np.unique(labels, return_index=True)[1]):
        rows = np.flatnonzero(labels == labels[first])
        own, seats = np.split(seats, [len(rows)])
        assignment[rows] = shuffler.permutation(np.sort(own))
    return assignment


def _balanced(counts: Array, folds: int, random: np.random.Generator) -> Array:
    """Each group goes to the fold that has the least of its classes.

    The order is random. scikit-learn takes the groups by size, which gives uneven ones the same folds every time.
    """
    shares = counts / np.maximum(counts.sum(0), 1)
    held, assignment = np.zeros((folds, counts.shape[1])), np.empty(len(counts), np.int16)
    for group in random.permutation(len(counts)):
        assignment[group] = np.lexsort((held.sum(1), held @ shares[group]))[0]
        held[assignment[group]] += shares[group]
    return assignment


def by_time(data: Dataset, folds: int) -> Array:
    """One period more than there are folds, as the first is only trained on. Rows of one time stay together."""
    if data.times is None:
        raise UsageError("split.by_time: the data has no dates; name a column with data.time")
    _, places, counts = np.unique(data.times, return_inverse=True, return_counts=True)
    if len(counts) <= folds:
        raise UsageError(f"{folds} folds need {folds + 1} different times, and there are {len(counts)}; see --folds")
    periods = (np.cumsum(counts) - counts) * (folds + 1) // len(places)
    if len(np.unique(periods)) <= folds:  # one time has most of the rows
        periods = np.arange(len(counts)) * (folds + 1) // len(counts)
    return (periods[places] + UNTESTED).astype(np.int16)


def validation_size(rows: int, share: float) -> int:
    return int(np.clip(round(rows * share), 1, MOST_VALIDATION_ROWS))


def latest(times: Array, size: int) -> Array:
    """Which of these rows are the last `size`, with all that share their time, unless those are too many."""
    chosen = times >= np.sort(times)[-size]
    if chosen.mean() > 0.5:
        chosen = np.argsort(np.argsort(times, kind="stable")) >= len(times) - size
    return chosen


def some_units(units: Array, y: Array, size: int, random: np.random.Generator) -> Array:
    """Which of these rows are in a choice of whole units that has about `size` rows, and is spread over the targets."""
    _, firsts, places, sizes = np.unique(units, return_index=True, return_inverse=True, return_counts=True)
    count = int(np.clip(round(size * len(sizes) / len(units)), 1, len(sizes) - 1))
    choices = []
    for _ in range(1 if len(sizes) == len(units) else TRIES):
        in_order = np.lexsort((random.random(len(sizes)), y[firsts]))
        choices.append(in_order[((np.arange(count) + random.random()) * len(sizes) / count).astype(int)])
    return np.isin(places, min(choices, key=lambda chosen: abs(np.log(sizes[chosen].sum() / size))))
