"""Layers that join values, and arithmetic with constants."""

from collections.abc import Iterator
from functools import reduce
from operator import add, mul
from typing import ClassVar, Literal

import numpy as np

from dropbench.network.arrays import Array, Shape
from dropbench.network.operations.base import Backward, Context, Gradients, Mistake, Operation, axis_of, elementwise
from dropbench.network.rounding import EPSILON, Values, doubted, moved, summing, value_of


def _summed_to(delta: Values, x: Values) -> Values:
    """A gradient, for an input that was broadcast."""
    axes = tuple(axis for axis, size in enumerate(x.shape) if size != delta.shape[axis])
    return delta.sum(axes, keepdims=True) if axes else delta


class Combination(Operation):
    """Value by value. An axis of size 1 is broadcast."""

    joins: ClassVar[bool] = True
    kind: Literal["add", "subtract", "multiply"]

    def output_shape(self, *shapes: Shape) -> Shape:
        if self.kind == "subtract" and len(shapes) != 2:
            raise ValueError("it takes two inputs")
        same_rank = len(set(map(len, shapes))) == 1
        if not same_rank or any(len(set(sizes) - {1}) > 1 for sizes in zip(*shapes, strict=True)):
            raise ValueError(f"its inputs have the shapes {', '.join(map(str, shapes))}, which do not match")
        return np.broadcast_shapes(*shapes)

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        if self.kind == "multiply":
            output = reduce(mul, x)
            slopes = [reduce(mul, x[:place] + x[place + 1 :]) for place in range(len(x))]
        else:
            slopes = [1.0, -1.0] if self.kind == "subtract" else [1.0] * len(x)
            output = x[0] - x[1] if self.kind == "subtract" else reduce(add, x)
            if len(x) > 2:  # in any order
                output = doubted(output, output, lambda: summing(len(x)) * sum(np.abs(value_of(each)) for each in x))

        def of_inputs(delta: Values) -> list[Values]:
            return [_summed_to(delta * slope, each) for slope, each in zip(slopes, x, strict=True)]

        return output, lambda delta: Gradients(lambda: of_inputs(delta), {})

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        for kind in {"add", "subtract", "multiply"} - {self.kind}:
            does = f"uses {kind} where the spec has {self.kind}"
            yield Mistake(f"{kind}_for_{self.kind}", does, f"use {self.kind}", self.replace(kind=kind))
        if self.kind == "subtract":
            yield swapped_inputs(self)


class Concatenate(Operation):
    joins: ClassVar[bool] = True
    kind: Literal["concatenate"] = "concatenate"
    axis: int = 1

    def output_shape(self, *shapes: Shape) -> Shape:
        place = axis_of(self.axis, shapes[0]) - 1
        if len({(len(shape), shape[:place], shape[place + 1 :]) for shape in shapes}) > 1:
            raise ValueError(f"its inputs have the shapes {', '.join(map(str, shapes))}; only one axis may differ")
        return (*shapes[0][:place], sum(shape[place] for shape in shapes), *shapes[0][place + 1 :])

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        ends, before = np.cumsum([each.shape[self.axis] for each in x]), (slice(None),) * axis_of(self.axis, at.shape)

        def of_inputs(delta: Values) -> list[Values]:
            return [delta[(*before, slice(start, end))] for start, end in zip([0, *ends], ends, strict=False)]

        output = moved(lambda *parts: np.concatenate(parts, self.axis), *x)
        return output, lambda delta: Gradients(lambda: of_inputs(delta), {})

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        yield swapped_inputs(self)


def swapped_inputs(layer: Operation) -> Mistake:
    does = f"gives {layer.kind} its inputs in the other order"
    return Mistake("inputs_swapped", does, "follow the spec's order", layer.replace(inputs=layer.inputs[::-1]))


class Affine(Operation):
    """x * times + plus. Each constant is one number, or one for each place along `axis`."""

    kind: Literal["affine"] = "affine"
    times: float | tuple[float, ...] = 1.0
    plus: float | tuple[float, ...] = 0.0
    axis: int = 1

    def constants(self, shape: Shape) -> tuple[Array, Array]:
        """`times` and `plus`, as they are broadcast against a row."""
        axis, found = axis_of(self.axis, shape), []
        for constant in (self.times, self.plus):
            if isinstance(constant, tuple) and len(constant) != shape[axis - 1]:
                raise ValueError(f"it has {len(constant)} constants for the {shape[axis - 1]} places along axis {axis}")
            found.append(np.reshape(constant, (-1, *[1] * (len(shape) - axis)) if isinstance(constant, tuple) else ()))
        return found[0], found[1]

    def output_shape(self, *shapes: Shape) -> Shape:
        self.constants(shapes[0])
        return shapes[0]

    def numbers(self) -> dict[str, float]:
        constants = {"times": self.times, "plus": self.plus}
        return {name: value for name, value in constants.items() if isinstance(value, float) and value >= 0}

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        def stored(constant: Array) -> Values:
            return doubted(constant, x[0], lambda: EPSILON * np.abs(constant))

        times, plus = map(stored, self.constants(at.shape))
        return elementwise(x[0] * times + plus, lambda: times)
