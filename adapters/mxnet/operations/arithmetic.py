"""Layers that join values, and arithmetic with constants."""

import numpy as np

from dropbench.network.operations.arithmetic import Affine, Combination, Concatenate
from dropbench.network.operations.base import axis_of

from ...code import Code, Site, called, inline
from ...dataflow import forms
from ...dataflow.program import Read, Value, read
from ...readers import require
from .table import READERS, TABLE

OF_TWO: dict[str, forms.Arithmetic] = {
    "broadcast_add": "add",
    "broadcast_sub": "subtract",
    "broadcast_mul": "multiply",
    "broadcast_div": "divide",
}
WITH_SCALAR: dict[str, forms.Arithmetic] = {
    "_plus_scalar": "add",
    "_minus_scalar": "subtract",
    "_rminus_scalar": "subtract",
    "_mul_scalar": "multiply",
    "_div_scalar": "divide",
}


@TABLE.writes(Combination)
def _combination(layer: Combination, site: Site) -> Code:
    sign, name = {"add": ("+", "add"), "subtract": ("-", "sub"), "multiply": ("*", "mul")}[layer.kind]
    call, *others = site.inputs.split(", ")
    for other in others:
        call = f"{call} {sign} {other}" if len(set(site.shapes)) == 1 else f"F.broadcast_{name}({call}, {other})"
    return inline(call)


@READERS.reads(*OF_TWO)
def _read_arithmetic(y: Value, first: Value, second: Value) -> Read:
    return forms.arithmetic(OF_TWO[y.made_by.operator], first, second)


@READERS.composes("broadcast_add")
def _read_bias(y: Value) -> Read | None:
    x, bias = sorted(y.made_by.given, key=lambda value: not value.varies)
    return forms.with_bias(READERS.of_call(x), x, bias) if x.call and bias.trained else None


@READERS.reads("add_n")
def _read_sum(y: Value, *parts: Value) -> Read:
    return read(parts, Combination(kind="add")) if len(parts) > 1 else read(parts)


@READERS.reads("square", "_power_scalar")
def _read_square(y: Value, x: Value, *, scalar: float = 2) -> Read:
    require(scalar == 2, f"with the exponent {scalar}")
    return forms.arithmetic("multiply", x, x)


@TABLE.writes(Concatenate)
def _concatenate(layer: Concatenate, site: Site) -> Code:
    return inline(f"F.concat({site.inputs}, dim={axis_of(layer.axis, site.shape)})")


@READERS.reads("Concat")
def _read_concatenate(y: Value, *parts: Value, dim: int = 1, axis: int | None = None) -> Read:
    return forms.concatenated(parts, dim if axis is None else axis)


@TABLE.writes(Affine)
def _affine(layer: Affine, site: Site) -> Code:
    times, plus = layer.constants(site.shape)
    if times.ndim or plus.ndim:
        constants = (np.array(each, ndmin=len(site.shape) + 1).tolist() for each in (times, plus))
        return Code(called("Rescaling", *constants))
    if not layer.plus:
        return inline(f"{{0}} * {layer.times}")
    return inline(f"{{0}} + {layer.plus}" if layer.times == 1 else f"{{0}} * {layer.times} + {layer.plus}")


@READERS.reads(*WITH_SCALAR)
def _read_with_scalar(y: Value, x: Value, *, scalar: float) -> Read:
    operator = y.made_by.operator
    return forms.with_constant(WITH_SCALAR[operator], x, np.array(scalar), operator == "_rminus_scalar")


@READERS.reads("negative")
def _read_negative(y: Value, x: Value) -> Read:
    return read(x, Affine(times=-1.0))
