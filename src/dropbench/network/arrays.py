"""Batches, and weights under their names '<layer index>.<role>'."""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray
Weights = dict[str, Array]
Shape = tuple[int, ...]  # of one row, unless it says otherwise


class Batch(NamedTuple):
    """The rows of one step. In a stack, each array has a leading axis of models."""

    x: Array  # (rows, inputs) float32
    y: Array  # (rows,) int64 class numbers for multiclass, else (rows, targets) float32
    share: Array  # (rows,) each row's share of its model's loss: 1 / rows, or 0 for a row that only fills out a stack


class Trace(NamedTuple):
    """What one training step computed, as NumPy arrays."""

    outputs: list[Any]  # of each layer, or None for one that its framework does not show
    loss: Any  # the mean over the batch, without any L2 penalty; one for each model of a stack
    gradients: Weights  # of that loss; under `output_of(place)`, also at any values that the framework shows


def spans(shapes: Iterable[Shape]) -> list[slice]:
    """Where arrays of these shapes lie, once they are flattened and put one after another."""
    return [slice(start, end) for start, end in pairwise([0, *accumulate(map(math.prod, shapes))])]


def index_and_role(name: str) -> tuple[int, str]:
    index, role = name.split(".")
    return int(index), role


def stack_of(weights: Weights) -> tuple[int, ...]:
    """The leading axis of a stack's arrays, or () for one model."""
    return next((array.shape[:-2] for name, array in weights.items() if is_matrix(name)), ())


def copied(weights: Weights) -> Weights:
    """Frameworks hand out views of memory that they go on to change."""
    return {name: np.array(array) for name, array in weights.items()}


def of_layer(weights: dict[str, Any], index: int) -> dict[str, Any]:
    """One layer's weights, by role."""
    return {index_and_role(name)[1]: array for name, array in weights.items() if name.startswith(f"{index}.")}


def named(index: int, roles: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `of_layer`."""
    return {f"{index}.{role}": array for role, array in roles.items()}


def renumbered(weights: Weights, places: Iterable[tuple[int, int]]) -> Weights:
    """`weights`, once each layer has moved from the first index of its pair to the second."""
    return {name: array for old, new in places for name, array in named(new, of_layer(weights, old)).items()}


def is_matrix(name: str) -> bool:
    return name.endswith(".weight")


def is_decayed(name: str) -> bool:
    """Dense matrices and convolution kernels, on which L2, weight decay and max-norm act."""
    return name.endswith((".weight", ".kernel", ".pointwise"))


def output_of(place: int) -> str:
    """The name under which the gradient of a layer's output, or of an input, stands beside the weights' gradients."""
    return f"{place}.output"


def is_trained(name: str) -> bool:
    """Whether it is not a running statistic. `Model.trained` also leaves out frozen weights."""
    return not name.endswith((".mean", ".variance"))
