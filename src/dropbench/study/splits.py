"""Which rows each model gets, and which models train together."""

import math
import warnings
from collections import defaultdict
from functools import lru_cache
from itertools import chain, count, pairwise, product

import numpy as np

from dropbench.errors import UsageError
from dropbench.network import Array
from dropbench.study.data import Dataset
from dropbench.study.experiment import Recipe, Split
from dropbench.study.feed import Member, Stream, build_model, generator

Place = tuple[int, int]  # repeat, fold

FEW_GROUPS = 200  # these are balanced one by one, which is slow; more are dealt out like rows
MAX_STACK = 100
STACK_VALUES = 4_000_000  # weights, their states and one step's activations, over a whole stack
STACK_ROWS = 5_000_000  # row numbers over a whole stack
WORTH_STACKING = 2_000_000  # multiplications in a forward pass; past this, a stack gains nothing


class Splits:
    def __init__(self, split: Split, data: Dataset, seed: int) -> None:
        self.split, self.data, self.seed = split, data, seed
        self.folds = split.folds or 1
        self._assignment = lru_cache(maxsize=32)(self._assign)
        self._scaling = lru_cache(maxsize=1024)(self._fit_scaling)
        self._sizes: dict[int, Array] = {}
        self._validate()

    def member(self, place: Place) -> Member:
        train, test = self._rows(place)
        scaling = self._scaling(place) if self.data.standardize else {}
        return Member(repeat=place[0], fold=place[1], train=train, test=test, scaling=scaling)

    def training_rows(self, place: Place) -> int:
        repeat, fold = place
        if not self.split.folds:
            return len(self._rows(place)[0])
        if repeat not in self._sizes:
            self._sizes[repeat] = len(self.data.y) - np.bincount(self._assignment(repeat), minlength=self.folds)
        return int(self._sizes[repeat][fold])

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
        if model.parameters * model.batch_size > WORTH_STACKING:
            return 1
        values = 4 * model.parameters + 2 * model.batch_size * sum(model.widths)
        return max(1, min(MAX_STACK, STACK_VALUES // values, STACK_ROWS // len(self.data.y)))

    def _rows(self, place: Place) -> tuple[Array, Array]:
        if self.split.folds:
            tested = self._assignment(place[0]) == place[1]
            return np.flatnonzero(~tested), np.flatnonzero(tested)
        end = self.split.train_rows or self.data.train_rows or 0
        first = end if self.split.test_rows else max(end, self.data.train_rows or 0)
        return np.arange(end), np.arange(first, len(self.data.y))[: self.split.test_rows]

    def _assign(self, repeat: int) -> Array:
        from sklearn import model_selection

        y, groups, places = self.data.y, self.data.groups, np.arange(len(self.data.y))
        if groups is not None and len(firsts := np.unique(groups, return_index=True)[1]) > FEW_GROUPS:
            places = np.unique(groups, return_inverse=True)[1]
            y, groups = y[firsts], None
        name = "Stratified" * bool(self.data.classes) + "Group" * (groups is not None) + "KFold"
        state = int(generator(self.seed, Stream.SPLIT, repeat).integers(2**31))
        splitter = getattr(model_selection, name)(self.folds, shuffle=True, random_state=state)
        assignment = np.empty(len(y), np.int16)
        with warnings.catch_warnings(action="ignore"):  # that a rare class has fewer groups than there are folds
            for fold, (_, tested) in enumerate(splitter.split(y, y, groups)):
                assignment[tested] = fold
        assignment = assignment[places]
        if len(np.unique(assignment)) < self.folds:
            raise UsageError(f"split.folds: the groups are too uneven to fill {self.folds} folds; use fewer folds")
        return assignment

    def _fit_scaling(self, place: Place) -> dict[str, Array]:
        from sklearn.preprocessing import StandardScaler

        train = self._rows(place)[0]
        scaler = StandardScaler()
        with np.errstate(invalid="ignore", divide="ignore"):
            for rows in np.array_split(train, 1 + len(train) * self.data.x.shape[1] // STACK_VALUES):
                scaler.partial_fit(self.data.x[rows])
        # A column that is constant in the training fold, such as a category not seen there, is switched off.
        varies = (scaler.var_ > 0) & np.isclose(scaler.scale_**2, scaler.var_, atol=0)
        scaling = {
            "x_shift": np.nan_to_num(scaler.mean_).astype(np.float32),
            "x_scale": np.where(varies, 1 / scaler.scale_, 0).astype(np.float32),
        }
        if not self.data.classes:
            scaler = StandardScaler().fit(self.data.y[train, None])
            scaling |= {"y_shift": scaler.mean_.reshape(()), "y_scale": (1 / scaler.scale_).reshape(())}
        return scaling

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
        for name, size in zip(data.classes, np.bincount(data.y) if data.classes else (), strict=True):
            if size < split.folds:
                raise UsageError(
                    f"class {name!r} has {size} rows, too few for {split.folds} folds; "
                    "merge or remove the class, or use fewer folds"
                )
