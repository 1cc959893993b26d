"""Operators that join values, and arithmetic with constants."""

import numpy as np

from dropbench.network.operations.arithmetic import Affine, Combination

from ...dataflow import forms
from ...dataflow.program import Read, Value, read
from ...readers import require
from .table import READERS, constant

OF_TWO: dict[str, forms.Arithmetic] = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
REDUCTIONS: dict[str, forms.Reduction] = {"ReduceMean": "mean", "ReduceMax": "max", "ReduceSum": "sum"}


@READERS.reads(*OF_TWO)
def _arithmetic(y: Value, first: Value, second: Value) -> Read:
    return forms.arithmetic(OF_TWO[y.made_by.operator], first, second)


@READERS.composes("Add")
def _bias(y: Value) -> Read | None:
    x, bias = sorted(y.made_by.given, key=lambda value: not value.varies)
    return forms.with_bias(READERS.of_call(x), x, bias) if x.call else None


@READERS.reads("Sum")
def _sum(y: Value, *parts: Value) -> Read:
    if len(parts) == 2:
        return forms.arithmetic("add", *parts)
    return read(parts, Combination(kind="add")) if len(parts) > 1 else read(parts)


@READERS.reads("Neg")
def _negative(y: Value, x: Value) -> Read:
    return read(x, Affine(times=-1.0))


@READERS.reads("Pow")
def _square(y: Value, x: Value, exponent: Value) -> Read:
    require(constant(exponent, None) in (2, [2]), "with another exponent than 2")
    return forms.arithmetic("multiply", x, x)


@READERS.reads("ImageScaler")
def _image_scaler(y: Value, x: Value, *, scale: float = 1.0, bias: tuple[float, ...] = (0.0,)) -> Read:
    shifted = forms.with_constant("add", x, np.reshape(bias, (-1, 1, 1)))
    return read(x, *forms.with_constant("multiply", x, np.array(scale)).layers, *shifted.layers)


@READERS.reads("ai.onnx.ml.Scaler")
def _scaler(y: Value, x: Value, *, offset: tuple[float, ...], scale: tuple[float, ...]) -> Read:
    scaled = forms.with_constant("multiply", x, np.array(scale))
    return read(x, *forms.with_constant("subtract", x, np.array(offset)).layers, *scaled.layers)


@READERS.reads("Concat")
def _concatenate(y: Value, *parts: Value, axis: int = 1) -> Read:
    return forms.concatenated(parts, axis)


@READERS.reads(*REDUCTIONS)
def _reduction(
    y: Value,
    x: Value,
    given: Value | None = None,
    *,
    axes: tuple = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Read:
    return forms.reduced(y, x, REDUCTIONS[y.made_by.operator], constant(given, axes))
