"""Layers that join values, and arithmetic with constants."""

from typing import Any

import keras
import numpy as np
from keras import layers

from dropbench.network import Array, Shape
from dropbench.network.operations.arithmetic import Affine, Combination, Concatenate

from ...code import Code, Site, called, unless
from ...readers import Unsupported, require, shortest
from .pooling import read_composed_average
from .table import TABLE, Read, Seen, reads

KINDS: dict[type | str, Any] = {
    **dict.fromkeys((layers.Add, layers.Average, "add", "AddV2", "Add", "AddN", "BiasAdd"), "add"),
    **dict.fromkeys((layers.Subtract, "Sub"), "subtract"),
    **dict.fromkeys((layers.Multiply, "Mul"), "multiply"),
}


@TABLE.writes(Combination)
def _combination(layer: Combination, site: Site) -> Code:
    return Code(f"layers.{layer.kind.title()}()", f"{{layer}}([{site.inputs}])")


@reads(*KINDS)
def _read_combination(seen: Seen) -> Read:
    kind, arguments = KINDS[seen.call.kind], seen.call.arguments
    if len(seen.inputs) < len(arguments):
        return Read([_with_constant(seen, kind)])
    require(seen.layer or len({len(each.shape) for each in arguments}) == 1, "of values with different numbers of axes")
    operations: list = [Combination(kind=kind)] if arguments[1:] else []
    if seen.call.kind is layers.Average:
        operations.append(Affine(times=1 / len(arguments)))
    return Read(operations)


def _with_constant(seen: Seen, kind: str) -> Affine:
    arguments = seen.call.arguments
    if len(arguments) != 2 or seen.call.kind is layers.Average or seen.call.options.get("data_format") == "NCHW":
        raise Unsupported("with constants")
    comes_first = arguments[0] is seen.inputs[0]
    constant = _decimals(seen.constant(1 if comes_first else 0))
    if kind == "subtract":
        return _affine_of(seen.shape, plus=-constant) if comes_first else _affine_of(seen.shape, -1.0, constant)
    return _affine_of(seen.shape, plus=constant) if kind == "add" else _affine_of(seen.shape, constant)


@reads("RealDiv")
def _read_division(seen: Seen) -> Affine | Read:
    if seen.call.arguments[0] is not seen.inputs[0] or not (divisor := _decimals(seen.constant(1))).all():
        raise Unsupported("of a constant, or by zero")
    return read_composed_average(seen) or _affine_of(seen.shape, 1 / divisor)


@reads("Neg")
def _read_negative(seen: Seen) -> Affine:
    return Affine(times=-1.0)


@TABLE.writes(Concatenate)
def _concatenate(layer: Concatenate, site: Site) -> Code:
    last = layer.axis in (-1, len(site.shape))
    return Code(called("layers.Concatenate", axis=None if last else layer.axis), f"{{layer}}([{site.inputs}])")


@reads(layers.Concatenate, "ConcatV2", settings="axis")
def _read_concatenate(seen: Seen) -> Read:
    joined = seen.call.arguments if seen.layer else seen.call.arguments[:-1]
    require(len(seen.inputs) >= len(joined), "with constants or weights")
    axis = seen.axis(seen.layer.axis if seen.layer else seen.constant(-1))
    return Read([Concatenate(axis=axis)] if joined[1:] else [])


@TABLE.writes(Affine)
def _affine(layer: Affine, site: Site) -> Code:
    times, plus = (constant.tolist() for constant in layer.constants(site.shape))
    return Code(called("layers.Rescaling", times, offset=unless(0, plus)))


@reads(layers.Rescaling, settings="scale offset")
def _read_rescaling(seen: Seen) -> Affine:
    return _affine_of(seen.shape, seen.layer.scale, seen.layer.offset)


@reads(layers.Normalization, settings="axis mean variance invert")
def _read_normalization(seen: Seen) -> Read:
    """Its statistics are set once and for all, so they are constants."""
    mean = _decimals(np.asarray(seen.layer.mean))
    spread = np.maximum(np.sqrt(np.asarray(seen.layer.variance, float)), keras.config.epsilon())
    if seen.layer.invert:
        return Read([_affine_of(seen.shape, spread, mean)])
    return Read([_affine_of(seen.shape, plus=-mean), _affine_of(seen.shape, 1 / spread)])


def _decimals(constant: Array) -> Array:
    return np.vectorize(shortest, otypes=[float])(constant)


def _affine_of(shape: Shape, times: Any = 1.0, plus: Any = 0.0) -> Affine:
    """From constants that are broadcast against a batch."""
    constants = {"times": np.asarray(times, float), "plus": np.asarray(plus, float)}
    varied = np.broadcast_shapes((1,) * (len(shape) + 1), *(each.shape for each in constants.values()))
    axes = [axis for axis, size in enumerate(varied) if size > 1]
    require(len(axes) <= 1 and 0 not in axes, "with constants that vary along several axes")
    fields: dict = {
        key: tuple(each.ravel().tolist()) if each.size > 1 else each.item() for key, each in constants.items()
    }
    return Affine(**fields, axis=axes[0] if axes else 1)
