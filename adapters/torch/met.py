"""A call as the table's readers meet it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dropbench.network import Array, Shape

from ..readers import require
from .calls import Call, Value


def row_shape(value: Value, rows: int) -> Shape | None:
    """None if its first axis is not the batch's. For a batch of one, `squeeze` may have taken that axis away."""
    shape = tuple((value.tensor if value.copy is None else value.copy).shape)
    if shape[:1] == (rows,):
        return shape[1:] or (1,)
    return (shape or (1,)) if rows == 1 else None


class Met:
    """A reader returns the call's layers, and leaves here what else it found."""

    def __init__(self, call: Call, result: Value, rows: int) -> None:
        self.call, self.result, self.rows = call, result, rows
        self.sources = [each for each in call.operands if each.inputs]
        self.weights: dict[str, tuple[Value, Callable[[Array], Array]]] = {}
        self.acts: bool | None = None  # of a layer that has two modes, whether it ran as in training
        self.in_training: list[str] = []  # what it does in training that the graph cannot hold

    @property
    def shape(self) -> Shape:
        """Of a row of the first source."""
        return self.shape_of(self.sources[0])

    def shape_of(self, value: Value) -> Shape:
        shape = row_shape(value, self.rows)
        assert shape is not None
        return shape

    def axis(self, dim: int) -> int:
        """As the graph counts axes."""
        tensor = self.sources[0].tensor
        require(isinstance(dim, int) and tensor.ndim, "along an axis that is not a number")
        axis = dim % tensor.ndim if tensor.shape[0] == self.rows else dim % tensor.ndim + 1
        require(axis, "across the rows of a batch")
        return axis

    def weight(self, role: str, value: Any, to_spec: Callable[[Array], Array] = np.asarray) -> bool:
        """Whether there is one."""
        if value is None:
            return False
        require(isinstance(value, Value) and not value.inputs, "with weights that are computed from the data")
        while call := value.made_by("t", "T", "mT", "transpose"):
            if value.tensor.ndim != 2:
                break
            value, to_spec = call.arguments[0], _transposing(to_spec)
        self.weights[role] = value, to_spec
        return True

    def sizes(self, given: int | Sequence[int]) -> tuple[int, ...]:
        """One for each axis of space."""
        require(len(self.shape) in (2, 3), f"on rows of shape {self.shape}")
        sizes = tuple(map(int, np.ravel(given)))
        return sizes * (len(self.shape) - 1) if len(sizes) == 1 else sizes


def _transposing(to_spec: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda array: to_spec(array.T)


def pairs_of(amounts: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """F.pad's amounts, which begin at the last axis, as pairs that begin at the first."""
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
