"""Which rows each model gets, and which models train together."""

import math
from collections import defaultdict
from functools import lru_cache
from itertools import chain, count, pairwise, product
from typing import NamedTuple

import numpy as np

from dropbench.errors import UsageError
from dropbench.network import Array
from dropbench.study import folds
from dropbench.study.data import Dataset
from dropbench.study.experiment import Recipe, Split
from dropbench.study.feed import Member, Stream, build_model, generator

Place = tuple[int, int]  # repeat, fold

MAX_STACK = 100
STACK_VALUES = 4_000_000  # weights, their states and one step's activations, over a whole stack
STACK_ROWS = 5_000_000  # row numbers over a whole stack
WORTH_STACKING = 2_000_000  # multiplications in a forward pass; past this, a stack gains nothing


class Rows(NamedTuple):
    train: Array
    validation: Array
    test: Array


class Splits:
    def __init__(self, split: Split, data: Dataset, seed: int) -> None:
        self.split, self.data, self.seed = split, data, seed
        self.folds = split.folds or 1
        self._assignment = lru_cache(maxsize=32)(self._assign)
        self._rows = lru_cache(maxsize=max(1, STACK_ROWS // len(data.y)))(self._find_rows)
        self._scaling = lru_cache(maxsize=1024)(lambda place: self._fit_scaling(self._rows(place).train))
        self._sizes: dict[Place, int] = {}
        self._validate()

    def member(self, place: Place) -> Member:
        train, _, test = self._rows(place)
        scaling = self._scaling(place) if self.data.standardize else {}
        return Member(repeat=place[0], fold=place[1], train=train, test=test, scaling=scaling)

    def member_of_all_rows(self) -> Member:
        """For the model that is kept. Its few test rows are training rows, and serve only the checks."""
        rows = np.arange(len(self.data.y))
        return Member(repeat=0, fold=self.folds, train=rows, test=rows[:256], scaling=self._fit_scaling(rows))

    def validation(self, place: Place) -> Array:
        return self._rows(place).validation

    def training_rows(self, place: Place) -> int:
        if place not in self._sizes:
            self._sizes[place] = len(self._rows(place).train)
        return self._sizes[place]

    def have_roc_auc(self) -> bool:
        """Whether enough of the first repeat's folds test more than one class."""
        mixed = [np.ptp(self.data.y[self._rows((0, fold)).test]) > 0 for fold in range(self.folds)]
        return sum(mixed) >= min(2, self.folds)

    def stacks(self, recipe: Recipe, repeats: int, size: int) -> list[list[Place]]:
        """The stacks, of at most `size` models, that cover the first `repeats`.

        A stack's masks depend on its members, so stacks are fixed by the spec: repeats 0, 1-4, 5-9, 10-19, 20-29 and
        so on, cut up where memory or unlike folds demand. The last may hold repeats that were not asked for.
        """
        batch_size, batch_norm = recipe.training.batch_size, recipe.network.has_batch_norm
        stacks: list[list[Place]] = []
        for first, end in pairwise(chain((0, 1, 5), count(10, 10))):
            if first >= repeats:
                break
            alike = defaultdict(list)
            for place in product(range(first, end), range(self.folds)):
                # Models can share a stack if they take as many steps. Batch norm would see filler rows.
                rows = self.training_rows(place)
                alike[rows if batch_norm else math.ceil(rows / batch_size)].append(place)
            for places in alike.values():
                stacks += [places[start : start + size] for start in range(0, len(places), size)]
        return [stack for stack in stacks if stack[0][0] < repeats]

    def stack_size(self, recipe: Recipe) -> int:
        model = build_model(recipe, self.data, self.training_rows((0, 0)))
        if not model.stacks or model.parameters * model.batch_size > WORTH_STACKING:
            return 1
        values = 4 * model.parameters + 2 * model.batch_size * sum(model.widths)
        return max(1, min(MAX_STACK, STACK_VALUES // values, STACK_ROWS // len(self.data.y)))

    def _find_rows(self, place: Place) -> Rows:
        data, split = self.data, self.split
        if split.folds:
            assignment, fold = self._assignment(place[0]), place[1]
            train = np.flatnonzero(assignment < fold if split.by_time else assignment != fold)
            test = np.flatnonzero(assignment == fold)
        else:
            end = split.train_rows or data.train_rows or 0
            first = end if split.test_rows else max(end, data.train_rows or 0)
            train, test = np.arange(end), np.arange(first, len(data.y))[: split.test_rows]
        if data.copies is not None:
            train = train[~np.isin(data.copies[train], data.copies[test])]
        if len(train) < (2 if split.validation else 1):
            raise UsageError("a fold is left with too few training rows, once copies of its test rows are taken out")
        if not split.validation:
            return Rows(train, train[:0], test)
        held = self._held_for_validation(train, place)
        return Rows(train[~held], train[held], test)

    def _held_for_validation(self, train: Array, place: Place) -> Array:
        """These rows stand to the others as the test rows do: later, in other groups, and no copies."""
        data, size = self.data, folds.validation_size(len(train), self.split.validation)
        if self.split.by_time and data.times is not None:
            return folds.latest(data.times[train], size)
        kinds = (ids[train] for ids in (data.groups, data.copies) if ids is not None)
        units = next((ids for ids in kinds if np.ptp(ids) > 0), train)
        return folds.some_units(
            units, data.y[train].reshape(len(train), -1)[:, 0], size, generator(self.seed, Stream.SPLIT, *place)
        )

    def _assign(self, repeat: int) -> Array:
        if self.split.by_time:
            return folds.by_time(self.data, self.folds)
        return folds.at_random(self.data, self.folds, generator(self.seed, Stream.SPLIT, repeat))

    def _fit_scaling(self, train: Array) -> dict[str, Array]:
        mean, deviation = _moments(self.data.x, train)
        if self.split.validation:  # other experiments keep the numbers that they had
            deviation = self._at_least_usual(mean, deviation)
        # A column that is constant in the training fold, such as a category not seen there, is switched off.
        scale = np.divide(1, deviation, out=np.zeros_like(mean), where=deviation > 1e-12 * np.abs(mean))
        scaling = {"x_shift": mean.astype(np.float32), "x_scale": scale.astype(np.float32)}
        if not self.data.classes:
            y = self.data.y[train].astype(float)
            scaling |= {"y_shift": np.array(y.mean(0)), "y_scale": np.array(1 / np.where(np.ptp(y, 0), y.std(0), 1))}
        return scaling

    def _at_least_usual(self, mean: Array, deviation: Array) -> Array:
        """Standardizing would blow up a rare category, or a backbone's feature that hardly stirs in these images."""
        if self.data.encoding and self.data.encoding.backbone:
            return np.maximum(deviation, deviation.mean())
        zeros_and_ones = np.isclose(np.square(deviation), mean * (1 - mean), atol=0) & (deviation > 0)
        return np.where(zeros_and_ones, 1, deviation)

    def _validate(self) -> None:
        data, split, rows = self.data, self.split, len(self.data.y)
        if not split.folds:
            end = split.train_rows or data.train_rows
            if end is None:
                raise UsageError("split: this data has no test part of its own; set split.folds or split.train_rows")
            if end > (available := data.train_rows or rows):
                raise UsageError(f"split.train_rows: the data has {available} rows to train on, not {end}")
            if end + (split.test_rows or 1) > rows:
                raise UsageError(f"split: the data's {rows} rows leave too few for the test after the first {end}")
            return
        units = rows if data.groups is None else len(np.unique(data.groups))
        if units < split.folds:
            raise UsageError(f"split.folds: {split.folds} folds need as many rows or groups, and there are {units}")


def _moments(x: Array, rows: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation, without its gaps. It goes by pieces, to need little memory."""
    pieces = np.array_split(rows, 1 + len(rows) * x.shape[1] // STACK_VALUES)
    counts = np.maximum(sum((~np.isnan(x[piece])).sum(0) for piece in pieces), 1)
    mean = sum(np.nansum(x[piece], 0, dtype=float) for piece in pieces) / counts
    return mean, np.sqrt(sum(np.nansum(np.square(x[piece] - mean), 0) for piece in pieces) / counts)
