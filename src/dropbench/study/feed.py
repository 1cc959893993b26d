"""First weights and batches, derived from the seed, the repeat and the fold: the same for every framework."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from dropbench.adapter import Adapter, Batch
from dropbench.frozen import Frozen
from dropbench.network import Array, Dense, Model, Weights, copied
from dropbench.study.data import Dataset
from dropbench.study.experiment import Network, Recipe

CHUNK_VALUES = 1_000_000  # inputs gathered at a time; enough to hide the cost of a call, and they stay in the cache


class Stream(IntEnum):
    SPLIT, WEIGHTS, ORDER, MASKS, CHECKS = range(5)


def generator(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *place)))


class Member(Frozen):
    """One model's part of the data."""

    repeat: int
    fold: int
    train: Array  # row numbers
    test: Array
    scaling: dict[str, Array] = Field(default_factory=dict)  # x_shift, x_scale, y_shift, y_scale


def batch_plan(rows: int, batch_size: int, batch_norm: bool) -> tuple[int, int]:
    """An epoch's full batches, and the rows of its last, odd one. Batch norm cannot take one row, so that joins in."""
    full, rest = divmod(rows, batch_size)
    return (full - 1, batch_size + 1) if batch_norm and rest == 1 and full else (full, rest)


def build_model(recipe: Recipe, data: Dataset, rows: int) -> Model:
    """The model that a recipe gives on this data, with `rows` training rows."""
    batch_size = recipe.training.batch_size
    full, rest = batch_plan(rows, batch_size, recipe.network.has_batch_norm)
    return Model(
        inputs=data.x.shape[1],
        layers=recipe.network.build(data.outputs),
        task=data.task,
        optimizer=recipe.optimizer,
        batch_size=min(batch_size, rows),
        steps_per_epoch=full + bool(rest),
    )


def first_weights(model: Model, network: Network, seed: int, member: Member) -> Weights:
    ones = (".scale", ".variance")
    weights = {name: np.full(shape, name.endswith(ones), np.float32) for name, shape in model.shapes.items()}
    dense = [index for index, layer in enumerate(model.layers) if isinstance(layer, Dense)]
    # A layer's stream depends on its place among the dense layers, so that adding dropout changes no weight.
    for place, index in enumerate(dense):
        random = generator(seed, Stream.WEIGHTS, member.repeat, member.fold, place)
        inputs, units = model.shapes[f"{index}.weight"]
        squared = {"glorot": 6 / (inputs + units), "he": 6 / inputs, "fan_in": 1 / inputs}
        bound = squared[network.init] ** 0.5 if network.init in squared else network.init_range
        weights[f"{index}.weight"][:] = random.uniform(-bound, bound, (inputs, units))
        if network.init == "fan_in" and f"{index}.bias" in weights:
            weights[f"{index}.bias"][:] = random.uniform(-bound, bound, units)
    return weights


def padded(rows: list[Array]) -> tuple[Array, Array]:
    """Row numbers of unequal lengths as one array, and which of them are real. The last row fills each gap."""
    lengths = np.array([len(own) for own in rows])
    table = np.empty((len(rows), lengths.max()), np.int64)
    for line, own in zip(table, rows, strict=True):
        line[: len(own)], line[len(own) :] = own, own[-1]
    return table, np.arange(lengths.max()) < lengths[:, None]


class Feed:
    """What one model, or one stack, is given. Only a stack's arrays have an axis of models."""

    def __init__(self, recipe: Recipe, data: Dataset, members: list[Member], seed: int) -> None:
        self.recipe, self.data, self.members, self.seed = recipe, data, members, seed
        self.model = build_model(recipe, data, max(len(member.train) for member in members))
        self.steps = recipe.training.epochs * self.model.steps_per_epoch
        self.mask_seed = int(generator(seed, Stream.MASKS, members[0].repeat, members[0].fold).integers(2**31))
        self.scaling = {
            name: np.stack([each.scaling[name] for each in members])[:, None] for name in members[0].scaling
        }

    @cached_property
    def first_weights(self) -> Weights:
        each = [first_weights(self.model, self.recipe.network, self.seed, member) for member in self.members]
        return {name: self._shaped(np.stack([weights[name] for weights in each])) for name in each[0]}

    def network(self, adapter: type[Adapter]) -> Adapter:
        """A new network on the first weights."""
        return adapter(self.model, copied(self.first_weights), self.mask_seed)

    def epochs(self) -> Iterator[Iterable[Batch]]:
        """Each epoch, as a few `Batch`es with a leading axis of steps."""
        training, in_order = self.recipe.training, [member.train for member in self.members]
        orders = [generator(self.seed, Stream.ORDER, member.repeat, member.fold) for member in self.members]
        small = len(in_order) * len(in_order[0]) * self.model.inputs <= 4 * CHUNK_VALUES
        kept = list(self._chunks(in_order)) if small and not training.shuffle else None
        for _ in range(training.epochs):
            shuffled = map(np.random.Generator.permutation, orders, in_order)
            yield kept or self._chunks(list(shuffled) if training.shuffle else in_order)

    def inputs(self, rows: Array) -> Array:
        """The prepared features of `rows`, whose shape is (..., models, rows)."""
        x = self.data.x.take(rows, axis=0)
        if self.scaling:
            x -= self.scaling["x_shift"]
            x *= self.scaling["x_scale"]
            x[np.isnan(x)] = 0  # the training fold's mean
        if self.data.unit != 1:
            x = np.multiply(x, self.data.unit, dtype=np.float32)
        return self._shaped(x.astype(np.float32, copy=False), rows.ndim - 2)

    def targets(self, rows: Array) -> Array:
        y = self.data.y[rows]
        if "y_shift" in self.scaling:
            y = (y - self.scaling["y_shift"]) * self.scaling["y_scale"]
        y = y.astype(np.int64) if self.data.task == "multiclass" else y.astype(np.float32)[..., None]
        return self._shaped(y, rows.ndim - 2)

    def batch(self, rows: Array, real: Any = True) -> Batch:
        real = np.broadcast_to(real, rows.shape)
        share = (real / real.sum(-1, keepdims=True)).astype(np.float32, order="C")
        return Batch(self.inputs(rows), self.targets(rows), self._shaped(share, rows.ndim - 2))

    def _chunks(self, orders: list[Array]) -> Iterator[Batch]:
        rows, real = padded(orders)
        size = self.recipe.training.batch_size
        full, rest = batch_plan(rows.shape[1], size, self.model.has("batch_norm"))
        at_once = max(1, CHUNK_VALUES // (len(rows) * size * self.model.inputs))
        spans = [(first * size, min(at_once, full - first), size) for first in range(0, full, at_once)]
        for start, steps, length in spans + [(full * size, 1, rest)] * bool(rest):
            span = slice(start, start + steps * length)
            by_step = [table[:, span].reshape(-1, steps, length).swapaxes(0, 1).copy() for table in (rows, real)]
            yield self.batch(*by_step)

    def _shaped(self, array: Array, axis: int = 0) -> Array:
        return array if len(self.members) > 1 else array.squeeze(axis)
