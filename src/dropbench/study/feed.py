"""First weights and batches, derived from the seed, the repeat and the fold: the same for every framework."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from dropbench.adapter import Adapter, Batch
from dropbench.errors import UsageError
from dropbench.frozen import Frozen
from dropbench.network import Array, Model, Shape, Weights, copied, named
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
    network, batch_size = recipe.network, recipe.training.batch_size
    full, rest = batch_plan(rows, batch_size, network.has_batch_norm)
    fields: dict[str, Any] = {
        "inputs": data.x.shape[1],
        "task": data.task,
        "optimizer": recipe.optimizer,
        "loss": recipe.loss,
    }
    fields |= {"layers": network.build(data.outputs), "parts": network.inputs, "outputs": network.outputs}
    fields |= {"batch_size": min(batch_size, rows), "steps_per_epoch": full + 1 if rest else full}
    model = Model.parse(fields, "network")
    used = {*model.heads, *(source for sources in model.sources for source in sources)}
    if unused := [index for index in range(len(model.layers)) if index not in used]:
        raise UsageError(f"network: nothing uses {model.describe(unused[0])}; name it under `inputs`, or remove it")
    if not model.trained or min(model.heads) < 0:
        raise UsageError("network: it has no weight to train; add a dense layer, or freeze less")
    return model


def check_codes(model: Model, data: Dataset) -> None:
    """The columns that an embedding reads must hold its codes."""
    try:
        limits = model.code_limits
    except ValueError as error:
        raise UsageError(f"network: {error}") from None
    for column in np.flatnonzero(limits):
        if not np.isin(data.x[:, column], np.arange(limits[column])).all():
            raise UsageError(
                f"network: an embedding reads feature {column + 1}, "
                f"which must be whole numbers from 0 to {limits[column] - 1}"
            )


class UniformStart(NamedTuple):
    """First weights as the experiment's `init` asks."""

    network: Network
    random: np.random.Generator

    def matrix(self, shape: Shape, fan_in: int, fan_out: int) -> Array:
        squared = {"glorot": 6 / (fan_in + fan_out), "he": 6 / fan_in, "fan_in": 1 / fan_in}
        bound = squared[self.network.init] ** 0.5 if self.network.init in squared else self.network.init_range
        return self.random.uniform(-bound, bound, shape)

    def bias(self, shape: Shape, fan_in: int) -> Array:
        return self.matrix(shape, fan_in, 0) if self.network.init == "fan_in" else np.zeros(shape)


def first_weights(model: Model, network: Network, seed: int, member: Member) -> Weights:
    weights: Weights = {}
    place = 0  # among the layers with random weights, so that adding dropout or batch norm changes none of them
    for index, layer in enumerate(model.layers):
        if not layer.shares and (roles := model.weight_shapes(index)):
            random = generator(seed, Stream.WEIGHTS, member.repeat, member.fold, place)
            weights |= named(index, layer.first_weights(model.input_shape(index), UniformStart(network, random)))
            if not roles.keys().isdisjoint(("weight", "kernel", "table")):
                place += 1
    return {name: array.astype(np.float32) for name, array in weights.items()}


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
        self.code_columns = np.flatnonzero(self.model.code_limits)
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
        codes = x[..., self.code_columns]
        if self.scaling:
            x -= self.scaling["x_shift"]
            x *= self.scaling["x_scale"]
            x[np.isnan(x)] = 0  # the training fold's mean
        if self.data.unit != 1:
            x = np.multiply(x, self.data.unit, dtype=np.float32)
        x = x.astype(np.float32, copy=False)
        x[..., self.code_columns] = codes  # an embedding takes them as they are
        return self._shaped(x, rows.ndim - 2)

    def targets(self, rows: Array) -> Array:
        y = self.data.y[rows]
        if "y_shift" in self.scaling:
            y = (y - self.scaling["y_shift"]) * self.scaling["y_scale"]
        y = y.astype(np.int64) if self.data.task == "multiclass" else y.astype(np.float32).reshape(*rows.shape, -1)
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
        for start, steps, length in [*spans, (full * size, 1, rest)] if rest else spans:
            span = slice(start, start + steps * length)
            by_step = [table[:, span].reshape(-1, steps, length).swapaxes(0, 1).copy() for table in (rows, real)]
            yield self.batch(*by_step)

    def _shaped(self, array: Array, axis: int = 0) -> Array:
        return array if len(self.members) > 1 else array.squeeze(axis)
