"""Data in memory."""

import hashlib
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import Field

from dropbench.frozen import Frozen
from dropbench.network import Array, Task
from dropbench.study.encoding import Encoding

Metric = Literal["accuracy", "balanced_accuracy", "roc_auc", "log_loss", "r2"]
UNEVEN = 1.5  # classes are uneven when the largest has more than this many times the rows of the smallest
MAX_ROWS, MAX_VALUES, MAX_CLASSES = 10_000_000, 500_000_000, 1000


class Dataset(Frozen):
    x: Array  # (rows, features); NaN marks a missing value, and needs `standardize`
    y: Array  # class numbers, or the values to predict; of several targets, (rows, targets)
    classes: tuple[str, ...] = ()  # none for regression
    unit: float = 1.0  # x is multiplied by this as it is batched, so that pixels can stay bytes
    standardize: bool = False  # centre and scale features, and a regression target, on each training fold
    train_rows: int | None = None  # where the data's own test part begins
    groups: Array | None = None  # rows with the same number stay in one fold
    copies: Array | None = None  # no row is trained on while one with the same number is tested
    times: Array | None = None  # each row's place among the distinct times
    time_column: str | None = None
    chosen_metric: Metric | None = None
    image_shape: tuple[int, int] | None = None
    # The rest is for a user's data.
    encoding: Encoding | None = None
    columns: dict[str, str] = Field(default_factory=dict)  # how each was read
    notes: tuple[str, ...] = ()  # what else was understood
    warnings: tuple[str, ...] = ()  # what may make the answer misleading

    @property
    def task(self) -> Task:
        return "regression" if not self.classes else "binary" if len(self.classes) == 2 else "multiclass"

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.task == "multiclass" else self.y[0].size

    @property
    def uneven(self) -> bool:
        return bool(self.classes) and bool((counts := np.bincount(self.y)).max() > UNEVEN * counts.min())

    @property
    def metric(self) -> Metric:
        """The score that variants are compared on."""
        if self.chosen_metric:
            return self.chosen_metric
        if not self.classes:
            return "r2"
        return "balanced_accuracy" if self.uneven else "accuracy"

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.x.shape, self.classes, self.unit, self.standardize)).encode())
        for array in (self.x, self.y, self.groups, self.copies, self.times):
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        return digest.hexdigest()[:20]
