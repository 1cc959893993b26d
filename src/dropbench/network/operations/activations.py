"""Functions of each value alone, and softmax."""

from collections.abc import Callable, Iterator
from typing import ClassVar, Literal, get_args

import numpy as np
from pydantic import Field, PositiveFloat

from dropbench.network.arrays import Array, Shape
from dropbench.network.operations.base import (
    Backward,
    Context,
    Gradients,
    Initializer,
    Mistake,
    Operation,
    axis_of,
    elementwise,
)
from dropbench.network.rounding import LIBRARY_FUNCTION, Rounded, Values, doubted, in_full, value_of, where

ActivationKind = Literal[
    "relu",
    "leaky_relu",
    "tanh",
    "sigmoid",
    "gelu",
    "tanh_gelu",
    "elu",
    "selu",
    "silu",
    "softplus",
    "relu6",
    "hard_sigmoid",
    "hard_swish",
]
Curve = tuple[Values, Callable[[], Values]]  # the output, and its slope on demand

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
USUAL_ALPHA = {"elu": 1.0, "hard_sigmoid": 1 / 6}
PRELU_START = 0.25


def sigmoid(x: Values) -> Values:
    return 0.5 + 0.5 * np.tanh(0.5 * x)  # never overflows


def softplus(x: Values) -> Values:
    return np.maximum(x, 0) + np.log(1 + np.exp(-np.abs(x)))


def log_softmax(x: Values, axis: int = -1) -> Values:
    shifted = x - value_of(x).max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def at_kink(x: Values, point: float, left: Values, right: Values) -> Values:
    """A slope that jumps at `point`. Within rounding of it, a framework may take either side, or zero."""

    def jump() -> Array:
        near = np.abs(x.value - point) <= x.error + LIBRARY_FUNCTION * abs(point)
        return np.where(near, in_full(np.abs(value_of(left)) + np.abs(value_of(right)), x.shape), 0.0)

    return doubted(where(x > point, right, left), x, jump)


def _leaky(x: Values, slope: float) -> Curve:
    """At exactly zero the slope is that of the left side, in every framework."""
    slopes = np.where(x > 0, 1.0, slope)
    output = x * slopes if slope else np.maximum(x, 0.0)
    if not isinstance(x, Rounded) or np.ndim(x.error) == 0:
        return output, lambda: slopes
    unsure = np.abs(x.value) < x.error
    return doubted(output, x, lambda: unsure * x.error), lambda: Rounded(slopes, unsure * abs(1 - slope))


def _tanh(x: Values) -> Curve:
    output = np.tanh(x)
    return output, lambda: 1 - output * output


def _sigmoid(x: Values) -> Curve:
    output = sigmoid(x)
    return output, lambda: output * (1 - output)


def _gelu(x: Values) -> Curve:
    from scipy.special import erf

    below = 0.5 + 0.5 * erf(x / np.sqrt(2))
    return x * below, lambda: below + x * np.exp(-0.5 * x * x) / np.sqrt(2 * np.pi)


def _tanh_gelu(x: Values) -> Curve:
    root, cubic = np.sqrt(2 / np.pi), 0.044715
    curve = np.tanh(root * (x + cubic * x * x * x))
    half = 0.5 + 0.5 * curve
    return x * half, lambda: half + 0.5 * x * (1 - curve * curve) * root * (1 + 3 * cubic * x * x)


def _elu(x: Values, alpha: float, scale: float = 1.0) -> Curve:
    below = alpha * (np.exp(np.minimum(x, 0.0)) - 1)
    return scale * where(x > 0, x, below), lambda: scale * at_kink(x, 0, below + alpha, 1.0)


def _silu(x: Values) -> Curve:
    gate = sigmoid(x)
    return x * gate, lambda: gate * (1 + x * (1 - gate))


def _relu6(x: Values) -> Curve:
    return np.minimum(np.maximum(x, 0.0), 6.0), lambda: at_kink(x, 6, at_kink(x, 0, 0.0, 1.0), 0.0)


def _hard_sigmoid(x: Values, alpha: float) -> Curve:
    output, end = np.minimum(np.maximum(alpha * x + 0.5, 0.0), 1.0), 0.5 / alpha
    return output, lambda: alpha * at_kink(x, end, at_kink(x, -end, 0.0, 1.0), 0.0)


def _hard_swish(x: Values) -> Curve:
    gate, slope = _hard_sigmoid(x, 1 / 6)
    return x * gate, lambda: gate + x * slope()


CURVES: dict[str, Callable[["Activation", Values], Curve]] = {
    "relu": lambda _, x: _leaky(x, 0.0),
    "leaky_relu": lambda layer, x: _leaky(x, layer.slope),
    "tanh": lambda _, x: _tanh(x),
    "sigmoid": lambda _, x: _sigmoid(x),
    "gelu": lambda _, x: _gelu(x),
    "tanh_gelu": lambda _, x: _tanh_gelu(x),
    "elu": lambda layer, x: _elu(x, layer.own_alpha),
    "selu": lambda _, x: _elu(x, SELU_ALPHA, SELU_SCALE),
    "silu": lambda _, x: _silu(x),
    "softplus": lambda _, x: (softplus(x), lambda: sigmoid(x)),
    "relu6": lambda _, x: _relu6(x),
    "hard_sigmoid": lambda layer, x: _hard_sigmoid(x, layer.own_alpha),
    "hard_swish": lambda _, x: _hard_swish(x),
}


class Activation(Operation):
    stacks: ClassVar[bool] = True
    kind: ActivationKind
    slope: float = Field(default=0.01, ge=0)  # of leaky_relu, below zero
    alpha: PositiveFloat | None = None  # how far elu falls, or how steeply hard_sigmoid rises

    @property
    def own_alpha(self) -> float:
        return self.alpha or USUAL_ALPHA[self.kind]

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        return elementwise(*CURVES[self.kind](self, x[0]))

    def numbers(self) -> dict[str, float]:
        if self.kind in USUAL_ALPHA:
            return {"alpha": self.own_alpha}
        return {"slope": self.slope} if self.kind == "leaky_relu" else {}

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        for kind in get_args(ActivationKind):
            other = self.replace(kind=kind, alpha=None)
            if (self.kind, kind) == ("gelu", "tanh_gelu"):
                yield Mistake("tanh_gelu", "approximates GELU with tanh", "use the exact form", other)
            elif kind != self.kind:
                does = f"uses {kind} where the spec has {self.kind}"
                yield Mistake(f"{kind}_for_{self.kind}", does, f"use {self.kind}", other)


class PReLU(Operation):
    """A leaky ReLU whose slopes are trained: one for each place along `axes`, or without any, one for all."""

    kind: Literal["prelu"] = "prelu"
    axes: tuple[int, ...] = (1,)

    def slope_shape(self, shape: Shape) -> Shape:
        """As the slopes are broadcast against a row."""
        axes = [axis_of(axis, shape) for axis in self.axes]
        return tuple(size if axis in axes else 1 for axis, size in enumerate(shape, start=1))

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"slope": (int(np.prod(self.slope_shape(shape))),)}

    def first_weights(self, shape: Shape, initializer: Initializer) -> dict[str, Array]:
        return {"slope": np.full(self.weight_shapes(shape)["slope"], PRELU_START)}

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        (given,), spread = x, self.slope_shape(at.shape)
        slope, below = at.own["slope"].reshape(spread), np.minimum(given, 0.0)
        shared = (0, *(axis for axis, size in enumerate(spread, start=1) if size == 1))

        def backward(delta: Values) -> Gradients:
            own = {"slope": (delta * below).sum(shared).reshape((-1,))}
            return Gradients(lambda: [delta * at_kink(given, 0, slope, 1.0)], own)

        return np.maximum(given, 0.0) + below * slope, backward

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        does = "keeps PReLU's slopes at their start"
        yield Mistake("prelu_slopes_ignored", does, "use the stored slopes", self.as_a(FixedPReLU))


class FixedPReLU(PReLU):
    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        return super().forward(at._replace(own={"slope": np.full(at.own["slope"].shape, PRELU_START)}), *x)


class Softmax(Operation):
    kind: Literal["softmax", "log_softmax"] = "softmax"
    axis: int = -1

    def output_shape(self, *shapes: Shape) -> Shape:
        axis_of(self.axis, shapes[0])
        return shapes[0]

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        logarithms = log_softmax(x[0], self.axis)
        shares = np.exp(logarithms)

        def of_input(delta: Values) -> list[Values]:
            if self.kind == "softmax":
                delta = delta * shares
            return [delta - shares * delta.sum(self.axis, keepdims=True)]

        return shares if self.kind == "softmax" else logarithms, lambda delta: Gradients(lambda: of_input(delta), {})

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        for axis in set(range(1, len(shape) + 1)) - {axis_of(self.axis, shape)}:
            does = f"takes softmax along axis {axis} where the spec has {self.axis}"
            yield Mistake(f"softmax_along_{axis}", does, f"use axis {self.axis}", self.replace(axis=axis))
