"""Trains a recipe again on the recorded rows, in NumPy, several times over."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dropbench.network import Array, Model, Operation, Weights, optimizers
from dropbench.network.arrays import spans
from dropbench.network.losses import one_hot
from dropbench.network.reference import Reference
from dropbench.scripts.losses import Goal, Loss, classes_of, row_scores, smoothed
from dropbench.scripts.networks import switched_off
from dropbench.scripts.recipe import Recipe, WeightUse
from dropbench.scripts.updaters import Updater, clipped, clips_of, for_each_value, updaters_of

SCORED_AT_ONCE = 500


@dataclass(frozen=True)
class Setup:
    """A recipe with all that it takes to train it."""

    recipe: Recipe
    network: Model
    loss: Loss
    epochs: float
    rate: float
    first: list[Array]  # in the order of the network's weights
    goal: Goal
    x: Array
    y: Array
    test_x: Array
    test_y: Array
    is_whole: bool  # all training rows were recorded

    @property
    def per_epoch(self) -> int:
        rows, size = len(self.x), self.size
        return max(1, rows // size) if self.recipe.batches.last == "dropped" else -(-rows // size)

    @property
    def size(self) -> int:
        return len(self.x) if self.recipe.batches.per_epoch == 1 else min(len(self.x), self.recipe.batches.size)

    @property
    def updates(self) -> int:
        rows = len(self.x) if self.is_whole else self.recipe.batches.rows or len(self.x)
        return max(1, round(self.epochs * self.per_epoch * rows / len(self.x)))


def retrained(setup: Setup, repeats: int, updates: int) -> Array:
    """The test rows' scores, (repeats, rows). Repeat n has the same chances in every setup."""
    with np.errstate(all="ignore"):
        if setup.network.stacks:
            return Training(setup, list(range(repeats))).scores_after(updates)
        return np.concatenate([Training(setup, [repeat]).scores_after(updates) for repeat in range(repeats)])


class Training:
    """The trained weights of all repeats are views of one array, which the optimizer updates whole."""

    def __init__(self, setup: Setup, repeats: list[int]) -> None:
        self.setup, self.recipe, self.repeats = setup, setup.recipe, repeats
        self.is_stack = setup.network.stacks
        self.uses = dict(zip(setup.network.shapes, self.recipe.weights_in_order(), strict=True))
        firsts = [self._first(index) for index in range(len(setup.first))]
        self.weights = dict(zip(setup.network.shapes, firsts, strict=True))
        self.names = [name for name in setup.network.trained if (use := self.uses[name]) and use.trained]
        self.flat = self._joined(self.weights)
        for name, span in zip(self.names, spans(setup.network.shapes[name] for name in self.names), strict=True):
            self.weights[name] = self.flat[:, span].reshape(self.weights[name].shape)
        self.l1 = for_each_value(self._trained(), "l1")
        self.clips = clips_of(self._trained())
        self.random = np.random.default_rng([1, *repeats])

    def _first(self, index: int) -> Array:
        """The recorded values in another order, which keeps their distribution whatever that is."""
        first, use = self.setup.first[index], list(self.uses.values())[index]
        if use is None or use.loaded:
            drawn = [first for _ in self.repeats]
        else:
            values = np.sort(first, axis=None)
            randoms = (np.random.default_rng([2, index, repeat]) for repeat in self.repeats)
            drawn = [random.permutation(values).reshape(first.shape) for random in randoms]
        return np.array(drawn if self.is_stack else drawn[0], np.float32)

    def _joined(self, arrays: Weights) -> Array:
        return np.concatenate([arrays[name].reshape(len(self.repeats), -1) for name in self.names], 1, dtype=np.float32)

    def _trained(self) -> list[WeightUse]:
        return [use for name in self.names if (use := self.uses[name])]

    def _reference(self, dropouts: list[bool], norms: bool) -> Reference:
        network = self.setup.network
        others: dict[int, Operation] = {}
        for (index, layer), on in zip(network.noise.items(), dropouts, strict=False):
            if not on:
                others[index] = switched_off(layer)
        if not norms:
            others |= {i: each.replace(held=True) for i, each in enumerate(network.layers) if each.kind == "batch_norm"}
        return Reference(network.swapped(others))

    def _batches(self) -> Iterator[Array]:
        setup, batches = self.setup, self.recipe.batches
        orders, rows = [np.random.default_rng([3, repeat]) for repeat in self.repeats], len(setup.x)
        while True:
            is_in_order = batches.shuffled is False
            order = np.array([np.arange(rows) if is_in_order else random.permutation(rows) for random in orders])
            if batches.last == "padded":
                order = np.concatenate([order, order[:, : -rows % setup.size]], 1)
            for start in range(0, setup.per_epoch * setup.size, setup.size):
                chosen = order[:, start : start + setup.size]
                yield chosen if self.is_stack else chosen[0]

    def scores_after(self, updates: int) -> Array:
        setup, recipe = self.setup, self.recipe
        first = self._reference([each.in_training != "off" for each in recipe.dropouts], recipe.norms_in_training)
        later = self._reference([each.in_training == "on" for each in recipe.dropouts], recipe.norms_in_training)
        targets, held = self._targets(), np.zeros_like(self.flat)
        updaters = updaters_of(recipe, self._trained(), setup.rate, updates)
        for number, rows in zip(range(0 if recipe.gradients == "lost" else updates), self._batches(), strict=False):
            gradient = self._gradient(first if number < setup.per_epoch else later, setup.x[rows], targets[rows])
            if recipe.gradients == "never_cleared":
                held += gradient
                gradient = held.copy()
            self._update(gradient, updaters, number)
        return self._score()

    def _targets(self) -> Array:
        setup, width = self.setup, self.setup.network.widths[-1]
        table = one_hot(setup.y, width) if setup.goal == "classes" and width > 1 else setup.y.reshape(len(setup.y), -1)
        return smoothed(table.astype(np.float32), setup.loss.smoothing, setup.loss.task)

    def _gradient(self, reference: Reference, x: Array, targets: Array) -> Array:
        loss, recipe = self.setup.loss, self.recipe
        values, backwards = reference.run(x, self.weights, self.random)
        rows = self.setup.size if recipe.batches.last == "weighted_as_full" else x.shape[-2]
        delta = loss.gradients(reference.joined(values), targets) * ((recipe.scale or 1) / rows)
        if loss.class_weights:
            table = np.array([loss.class_weights.get(k, 1.0) for k in range(max(2, targets.shape[-1]))], np.float32)
            weights = table[classes_of(targets)][..., None]
            delta = delta * weights / weights.mean(-2, keepdims=True)
        gradients: dict = dict(reference.backward(backwards, reference.at_heads(delta.astype(np.float32))))
        if reference.model.has("batch_norm"):
            self.weights |= reference.statistics(values, self.weights)
        unreached = {name: np.zeros_like(self.weights[name]) for name in self.names if gradients.get(name) is None}
        gradient = self._joined(gradients | unreached)
        if np.any(self.l1):
            gradient += self.l1 * np.sign(self.flat)
        return gradient

    def _update(self, gradient: Array, updaters: list[tuple[slice, Updater]], number: int) -> None:
        for clip, together in self.clips:
            gradient[:, together] = clipped(gradient[:, together], clip)
        for columns, updater in updaters:
            self.flat[:, columns] -= updater.change(self.flat[:, columns], gradient[:, columns], number)
        for name in self.names:
            if (use := self.uses[name]) and use.max_norm:
                weight = self.weights[name]
                matrix = weight if self.is_stack else weight.reshape(-1, weight.shape[-1])
                matrix = matrix.swapaxes(-1, -2) if use.max_norm_reversed else matrix
                matrix[...] = optimizers.max_norm(matrix, use.max_norm)

    def _score(self) -> Array:
        setup, recipe, parts = self.setup, self.recipe, []
        dropouts = [each.at_inference for each in recipe.dropouts]
        reference = self._reference(dropouts, recipe.norms_at_inference)
        random = self.random if any(dropouts) or recipe.norms_at_inference else None
        for x in np.array_split(setup.test_x, -(-len(setup.test_x) // SCORED_AT_ONCE)):
            given = np.broadcast_to(x, (len(self.repeats), *x.shape)) if self.is_stack else x
            parts.append(reference.joined(reference.run(given, self.weights, random)[0]))
        scores = np.concatenate(parts, -2).reshape(len(self.repeats), len(setup.test_x), -1)
        return row_scores(setup.goal, setup.loss, scores, setup.test_y)
