"""The column to predict: classes or quantities."""

import json
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from dropbench.errors import UsageError
from dropbench.network import Array
from dropbench.study.data import MAX_CLASSES
from dropbench.study.encoding import Label

from . import columns

FEW_VALUES = 20  # whole numbers with no more distinct values are classes
FEW_ROWS = 5


class Target(NamedTuple):
    y: Array  # class numbers with -1 for a gap, or quantities with NaN
    classes: tuple[str, ...] = ()
    labels: tuple[Label, ...] = ()
    could_be_either: bool = False  # whole numbers, of which we had to guess the task

    @property
    def known(self) -> Array:
        return self.y >= 0 if self.classes else ~np.isnan(self.y)


def read_target(name: str, column: pd.Series, task: str | None, decimal: str | None, kept: bool, typed: bool) -> Target:
    """`typed` says that the file tells numbers from text. If the column is `kept`, 'NA' is a class."""
    values = None
    if not pd.api.types.is_bool_dtype(column.dtype):
        values = columns.numbers(name, column, decimal, columns.unit_of(column))
    guessed = False
    if values is None:
        if task == "regression":
            raise UsageError(f"the target {name!r} is not numeric, so it cannot be a regression; see --target")
        y = columns.categories(column, na_is_a_value=kept)[0]
    else:
        y, distinct = pd.factorize(values, sort=True)
        guessed = task is None and 2 < len(distinct) <= 100 and not (distinct % 1).any()
        if len(distinct) > 1 and (task == "regression" or (task is None and not _are_labels(values))):
            return Target(values.to_numpy(), could_be_either=guessed)
    if y.max() >= min(MAX_CLASSES, max(2, len(y) / 2)):
        raise UsageError(
            f"the target {name!r} has too many classes for its rows, or over {MAX_CLASSES}; see --target and --task"
        )
    numbers, firsts = np.unique(y, return_index=True)
    cells = column.iloc[firsts[numbers >= 0]]
    labels = _labels(cells, typed)
    classes = [f"{label:.12g}" if isinstance(label, float) else str(label) for label in labels]
    if len(classes) < 2:
        has = f"the one value {classes[0]!r}" if classes else "no values"
        raise UsageError(f"the target {name!r} has {has}, and needs at least two; see --target")
    return Target(y.astype(np.int64), tuple(classes), tuple(labels), guessed)


def _labels(cells: pd.Series, typed: bool) -> list[Label]:
    """Each class as the user has it. Text becomes a number or a truth value only if it is written back the same."""
    spellings = columns.as_text(cells).tolist()
    if typed:
        return cells.tolist() if all(isinstance(cell, Label) for cell in cells.tolist()) else spellings
    with suppress(ValueError):
        values = [json.loads(spelling.lower()) for spelling in spellings]
        if list(map(str, values)) == spellings and all(isinstance(value, int | float) for value in values):
            return values
    return spellings


def _are_labels(values: pd.Series) -> bool:
    sizes = values.value_counts().sort_index()
    if len(sizes) == 2 or (sizes.index % 1).any():
        return len(sizes) == 2
    if len(sizes) > 5 and min(sizes.iloc[0], sizes.iloc[-1]) < FEW_ROWS:  # a count thins out towards an end
        return False
    numbered = sizes.index[0] in (0, 1) and np.ptp(sizes.index) + 1 == len(sizes) <= 100 and sizes.min() >= FEW_ROWS
    return bool(len(sizes) <= FEW_VALUES or numbered)
