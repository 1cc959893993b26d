"""A trained network with its scaling and threshold, run in NumPy. Monte Carlo dropout is here too."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from dropbench.frozen import Frozen
from dropbench.network import Array, Model, Weights
from dropbench.network.losses import predictions
from dropbench.network.reference import Reference
from dropbench.study.metrics import log_probabilities

VALUES_AT_ONCE = 500_000
GROUPS = 5


class Fitted(Frozen):
    model: Model
    weights: Weights
    scaling: dict[str, Array]  # x_shift, x_scale, and for a regression y_shift and y_scale
    threshold: float = 0.0  # of two classes: the raw score above which the second is predicted

    @classmethod
    def of_stack(cls, trained: dict[str, Any], place: int) -> Self:
        """One of the models that a job trained."""
        return cls(
            model=trained["model"],
            weights={name: array[place] for name, array in trained["weights"].items()},
            scaling={name: array[place] for name, array in trained["scaling"].items()},
            threshold=trained["members"][place]["threshold"],
        )

    def inputs(self, x: Array) -> Array:
        """Features as the network takes them. An embedding takes its codes unscaled."""
        scaled = np.nan_to_num((x - self.scaling["x_shift"]) * self.scaling["x_scale"], copy=False)
        return np.where(self.model.code_limits, x, scaled)

    def scores(self, x: Array, random: np.random.Generator | None = None) -> Array:
        """Raw scores, with dropout on if there is a `random` to draw its masks from.

        All rows share those masks, so that a row's result does not depend on the others.
        """
        reference, masks = Reference(self.model), {}
        for index, layer in self.model.noise.items():
            if random:
                shape = self.model.row_shapes[index]
                masks[index] = layer.draw(shape, np.empty((1, *shape)), random)
        pieces = []
        for piece in np.array_split(x, 1 + len(x) * max(self.model.widths) // VALUES_AT_ONCE):
            values = self.model.split(self.inputs(piece).astype(float))
            for index in range(len(self.model.layers)):
                values[index] = reference.layer(index, values, self.weights, index in masks, masks.get(index))[0]
            pieces.append(reference.joined(values))
        return np.concatenate(pieces)

    def predicted(self, scores: Array) -> Array:
        """Class numbers, or quantities in the target's units."""
        if self.model.task == "regression":
            return predictions("regression", scores) / self.scaling["y_scale"] + self.scaling["y_shift"]
        return predictions(self.model.task, scores - self.threshold).astype(int)

    def probabilities(self, scores: Array) -> Array:
        return np.exp(log_probabilities(self.model.task, scores))


class Doubt(NamedTuple):
    uncertainty: Array  # the chance that a predicted class is wrong, or the standard deviation of a quantity's error
    spread: Array  # the standard deviation between samples, of that class's probability or of the quantity


class Residual(Frozen):
    """Of a regression: what brings the spread between samples to the size of the errors."""

    noise: float = 0.0  # the error that no sample shows
    shrink: float = 1.0  # below 1 where the samples spread more widely than the errors do

    @classmethod
    def fitted(cls, spread: Array, errors: Array) -> Self:
        shown, seen = _root_mean_square(spread), _root_mean_square(errors)
        return cls(shrink=seen / shown) if shown > seen else cls(noise=(seen**2 - shown**2) ** 0.5)


def doubt(sampler: Fitted, x: Array, predicted: Array, samples: int, residual: Residual) -> Doubt:
    """How sure `sampler`, with its dropout on, is of these predictions."""
    total, squares = np.zeros(len(x)), np.zeros(len(x))
    for values in _sampled(sampler, x, predicted, samples):
        total += values
        squares += np.square(values)
    mean = total / samples
    spread = np.sqrt(np.maximum(squares / samples - np.square(mean), 0) * samples / (samples - 1))
    if sampler.model.task == "regression":
        return Doubt(np.hypot(residual.shrink * spread, residual.noise), spread)
    return Doubt(1 - mean, spread)


def _sampled(sampler: Fitted, x: Array, predicted: Array, samples: int) -> Iterator[Array]:
    random = np.random.default_rng(0)
    for _ in range(samples):
        scores = sampler.scores(x, random)
        if sampler.model.task == "regression":
            yield sampler.predicted(scores) - predicted
        else:
            yield sampler.probabilities(scores)[np.arange(len(x)), predicted]


class Calibration(Frozen):
    """What `doubt` stated for held-out rows, against what happened, in groups from the surest to the least sure."""

    rows: int
    stated: list[float]  # the share of wrong classes, or the root mean squared error
    observed: list[float]
    residual: Residual
    covered: float | None = None  # of a regression: the share of rows within two uncertainties

    @classmethod
    def of(cls, uncertainty: Array, errors: Array, residual: Residual) -> Self:
        """`errors` are true for a wrong class, or the differences from the true quantities."""
        groups = np.array_split(np.argsort(uncertainty), min(GROUPS, len(errors)))
        average: Any = np.mean if errors.dtype == bool else _root_mean_square
        return cls(
            rows=len(errors),
            stated=[average(uncertainty[rows]) for rows in groups],
            observed=[average(errors[rows]) for rows in groups],
            residual=residual,
            covered=None if errors.dtype == bool else np.mean(np.abs(errors) <= 2 * uncertainty),
        )


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.square(values).mean()))
