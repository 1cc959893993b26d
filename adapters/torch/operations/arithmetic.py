"""Layers that join values, and arithmetic with constants."""

from typing import Any

import numpy as np

from dropbench.network import Array, Operation
from dropbench.network.operations import arithmetic

from ...code import Code, Site, inline
from ...readers import require
from ..calls import Value
from ..met import Met
from .table import TABLE, reads

KINDS = {"add": "add", "sub": "subtract", "mul": "multiply"}


@TABLE.writes(arithmetic.Combination)
def _combination(layer: arithmetic.Combination, site: Site) -> Code:
    sign = {"add": " + ", "subtract": " - ", "multiply": " * "}[layer.kind]
    return inline(site.inputs.replace(", ", sign))


@reads("add", "sub", "mul", "rsub", "div", "true_divide")
def _read_arithmetic(met: Met, input: Any, other: Any, *scripted: float, alpha: float = 1) -> Operation:
    require({alpha, *scripted} == {1}, "with alpha")
    name, is_first = met.call.name, input in met.sources
    if len(met.sources) == 2:
        require(name in KINDS, "of one computed value by another")
        require(input.tensor.ndim == other.tensor.ndim, "of values with other numbers of axes")
        return arithmetic.Combination.parse({"kind": KINDS[name]})
    constant, axis = _constant(met, other if is_first else input)
    if name in ("div", "true_divide"):
        require(is_first and np.all(constant), "by a computed value, or by zero")
        return _as_affine(1 / constant, 0.0, axis)
    if name == "mul":
        return _as_affine(constant, 0.0, axis)
    if name == "add":
        return _as_affine(1.0, constant, axis)
    return _as_affine(1.0, -constant, axis) if is_first == (name == "sub") else _as_affine(-1.0, constant, axis)


@reads("pow", "square")
def _read_square(met: Met, input: Value, exponent: Any = 2) -> Operation:
    require(exponent == 2, "with an exponent other than 2")
    met.sources *= 2
    return arithmetic.Combination(kind="multiply")


@TABLE.writes(arithmetic.Concatenate)
def _concatenate(layer: arithmetic.Concatenate, site: Site) -> Code:
    return inline(f"torch.cat([{site.inputs}], dim={layer.axis})")


@reads("cat", "concat", "concatenate")
def _read_concatenate(met: Met, tensors: list[Value], dim: int = 0, axis: int | None = None) -> list[Operation]:
    require(len(tensors) == len(met.sources), "with a constant")
    return [arithmetic.Concatenate(axis=met.axis(dim if axis is None else axis))] if len(tensors) > 1 else []


@reads("stack")
def _read_stack(met: Met, tensors: list[Value], dim: int = 0) -> list[Operation]:
    require(dim % met.result.tensor.ndim == 1 and len(tensors) == len(met.sources), "along an axis other than 1")
    return [arithmetic.Concatenate(axis=1)] if len(tensors) > 1 else []


@TABLE.writes(arithmetic.Affine)
def _affine(layer: arithmetic.Affine, site: Site) -> Code:
    def written(constant: Array) -> str:
        return f"{{0}}.new_tensor({constant.tolist()})" if constant.ndim else repr(constant.item())

    times, plus = layer.constants(site.shape)
    scaled = "{0}" if layer.times == 1 else f"{{0}} * {written(times)}"
    if not times.ndim and 0 < times < 1 and (1 / times).is_integer():
        scaled = f"{{0}} / {1 / times:.0f}"
    return inline(scaled if layer.plus == 0 else f"{scaled} + {written(plus)}")


@reads("neg")
def _read_negative(met: Met, input: Value) -> Operation:
    return arithmetic.Affine(times=-1.0)


def _constant(met: Met, given: Any) -> tuple[Array, int]:
    """One number, or one for each place along an axis; and that axis."""
    if not isinstance(given, Value):
        return np.array(given, float), 1
    require(not given.is_random, "with random numbers")
    require(not given.tensor.requires_grad, "with a trained parameter")
    array = np.asarray(given.array, float)
    if array.min() == array.max():
        return np.array(array.flat[0]), 1
    axes = [axis - array.ndim for axis, size in enumerate(array.shape) if size > 1]
    require(len(axes) == 1, "with constants that vary along several axes")
    return array.ravel(), met.axis(axes[0])


def _as_affine(times: Any, plus: Any, axis: int) -> Operation:
    return arithmetic.Affine(times=np.array(times).tolist(), plus=np.array(plus).tolist(), axis=axis)
