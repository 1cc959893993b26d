"""Readings that do not depend on how a framework names its operators. `y` is the value to explain."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from dropbench.network import Array, Dense, Operation
from dropbench.network.operations.activations import Activation, PReLU, Softmax
from dropbench.network.operations.arithmetic import Affine, Combination, Concatenate
from dropbench.network.operations.arrangement import Crop, Flatten, Pad, Reshape, Split, Transpose, Upsample
from dropbench.network.operations.convolution import Convolution
from dropbench.network.operations.pooling import AveragePool, GlobalPool, MaxPool
from dropbench.network.operations.windows import Pairs

from ..code import short, units_last
from ..readers import cut, require, shortest
from .program import Read, Value, Weight, read

Arithmetic = Literal["add", "subtract", "multiply", "divide"]
Reduction = Literal["mean", "max", "sum"]
FARTHEST_BOUND = 16  # beyond it, stretching would cost small values their last digits
MOST_CONSTANTS = 10_000  # they are written out in model.py
ACROSS_ROWS = "that works across the rows of a batch"


def row_axis(x: Value, axis: int) -> int:
    require(axis % x.rank, ACROSS_ROWS)
    return axis % x.rank


def units_first(role: str, value: Value) -> Weight:
    """A matrix or a kernel that is stored with its units first."""
    return Weight(value, lambda array: units_last(role, array))


def flat(value: Value | None) -> Weight | None:
    return Weight(value, np.ravel) if value else None


def reshaping(y: Value) -> Operation:
    return Flatten() if len(y.shape) == 1 else Reshape(shape=y.shape)


def reshaped(y: Value, x: Value) -> Read:
    return read(x) if y.shape == x.shape else read(x, reshaping(y))


def transposed(x: Value, order: Sequence[int]) -> Read:
    order = [axis % x.rank for axis in order] or list(range(x.rank))[::-1]
    require(order[0] == 0, ACROSS_ROWS)
    return read(x) if order == sorted(order) else read(x, Transpose(order=tuple(order[1:])))


def sliced(y: Value, x: Value, spans: dict[int, slice]) -> Read:
    """Axes that are left with one place may be gone from `y`."""
    cuts, shape = {}, list(x.array.shape)
    for axis, span in spans.items():
        start, end, step = span.indices(size := shape[axis])
        require(step == 1, "with a step")
        if end - start < size:
            cuts[row_axis(x, axis)], shape[axis] = (start, size - end), end - start
    layers: list[Operation] = []
    if x.rank == 4 and cuts.keys() == {2, 3}:
        layers.append(Crop(amounts=(cuts.pop(2), cuts.pop(3))))
    for axis, (before, after) in cuts.items():
        layers += cut(axis, before + shape[axis] + after, before, before + shape[axis])
    return read(x, *layers) if tuple(shape[1:]) == y.shape else read(x, *layers, reshaping(y))


def split(y: Value, x: Value, axis: int) -> Read:
    """`y` is one of the parts that its call gives."""
    parts = y.made_by.outputs
    sizes = tuple(part.array.shape[axis] if part.rank == x.rank else 1 for part in parts)
    layer = Split(sizes=sizes, part=parts.index(y), axis=row_axis(x, axis))
    return read(x, layer) if y.rank == x.rank else read(x, layer, reshaping(y))


def padded(x: Value, pairs: Pairs) -> Read:
    """With zeros. There is a pair for each axis, the batch's too."""
    require(not any(pairs[0]), ACROSS_ROWS)
    if not any(map(any, pairs)):
        return read(x)
    if not any(pairs[1]):
        return read(x, Pad(amounts=pairs[2:]))
    require(not any(pairs[-1]), "of both channels and space")
    return read(x, Pad(amounts=pairs[1:-1], channels_last=True))


def concatenated(parts: Sequence[Value], axis: int) -> Read:
    return read(parts, Concatenate(axis=row_axis(parts[0], axis))) if len(parts) > 1 else read(parts)


def broadcast(y: Value, x: Value) -> Read:
    if x.shape == y.shape:
        return read(x)
    require(x.rank == y.rank, "that adds axes")
    return upsampled(y, x)


def upsampled(y: Value, x: Value) -> Read:
    require(all(new % old == 0 for old, new in zip(x.shape, y.shape, strict=True)), "by a factor that is not whole")
    factors = tuple(new // old for old, new in zip(x.shape, y.shape, strict=True))
    last = factors[0] > 1
    return read(x, Upsample(factor=short(factors[:-1] if last else factors[1:]), channels_last=last))


def reduced(y: Value, x: Value, kind: Reduction, axes: Sequence[int]) -> Read:
    """As pooling, between reshapes unless the axes are just those of space."""
    own, sizes = sorted(row_axis(x, axis) for axis in axes or range(x.rank)), x.array.shape
    first, end = own[0], own[-1] + 1
    require(own == list(range(first, end)), "over axes that are not neighbours")
    before, count, after = math.prod(sizes[1:first]), math.prod(sizes[first:end]), math.prod(sizes[end:])
    pooling = GlobalPool(kind="global_max_pool" if kind == "max" else "global_average_pool")
    layers: list[Operation]
    if x.rank in (3, 4) and (first, end) in ((2, x.rank), (1, x.rank - 1)):
        layers = [pooling.replace(channels_last=first == 1, keep_axes=y.rank == x.rank)]
    elif after == 1:
        layers = [Reshape(shape=(before, count)), pooling, reshaping(y)]
    else:
        window = MaxPool(kernel=(count, 1)) if kind == "max" else AveragePool(kernel=(count, 1))
        layers = [Reshape(shape=(before, count, after)), window, reshaping(y)]
    return read(x, *layers, Affine(times=float(count))) if kind == "sum" else read(x, *layers)


def clipped(x: Value, low: float, high: float) -> Read:
    """Between any two bounds, as a stretched ReLU6."""
    require(-FARTHEST_BOUND < low < high < FARTHEST_BOUND, f"between {low:g} and {high:g}")
    step = (high - low) / 6
    stretched = Affine(times=shortest(1 / step), plus=shortest(-low / step))
    return read(x, stretched, Activation(kind="relu6"), Affine(times=shortest(step), plus=shortest(low)))


def softmax(x: Value, axis: int, kind: Literal["softmax", "log_softmax"] = "softmax") -> Read:
    own = row_axis(x, axis)
    return read(x, Softmax(kind=kind, axis=-1 if own == x.rank - 1 else own))


def lined_up(constant: Array, x: Value) -> Array:
    """A constant as it is broadcast against a batch."""
    require(constant.ndim <= x.rank, "with a constant that adds axes")
    return constant.reshape((1,) * (x.rank - constant.ndim) + constant.shape)


def prelu(x: Value, slope: Value, spread: Array) -> Read:
    """`spread` has the slopes as they are broadcast."""
    sizes = lined_up(spread, x).shape
    require(sizes[0] == 1, ACROSS_ROWS)
    return read(x, PReLU(axes=tuple(axis for axis, size in enumerate(sizes) if size > 1)), slope=flat(slope))


def with_constant(kind: Arithmetic, x: Value, constant: Array, constant_first: bool = False) -> Read:
    require(not (kind == "divide" and constant_first), "that divides by a computed value")
    constant = lined_up(np.asarray(constant, float), x)
    for axis in range(constant.ndim):
        if (constant == (first := constant.take([0], axis))).all():
            constant = first
    require(len(constant) == 1, "with other constants for each row")
    require(constant.size <= MOST_CONSTANTS, f"with more than {MOST_CONSTANTS:,} constants")
    require(np.isfinite(constant).all() and (kind != "divide" or constant.all()), "that gives infinite values")
    axes = [axis for axis, size in enumerate(constant.shape) if size > 1]
    if len(axes) > 1:
        constant = np.broadcast_to(constant, (1, *x.shape))
    if kind == "divide":
        constant = 1 / constant
    elif kind == "subtract" and not constant_first:
        constant = -constant
    numbers = tuple(map(shortest, constant.ravel())) if axes else shortest(constant.item())
    axis = axes[0] if len(axes) == 1 else 1
    if kind in ("multiply", "divide"):
        layer = Affine(times=numbers, axis=axis)
    else:
        layer = Affine(times=-1.0 if kind == "subtract" and constant_first else 1.0, plus=numbers, axis=axis)
    return read(x, layer) if len(axes) <= 1 else read(x, Flatten(), layer, Reshape(shape=x.shape))


def arithmetic(kind: Arithmetic, first: Value, second: Value) -> Read:
    if first.varies and second.varies:
        require(kind != "divide", "that divides by a computed value")
        require(first.rank == second.rank, ACROSS_ROWS)
        return read((first, second), Combination.parse({"kind": kind}))
    x, constant = (first, second) if first.varies else (second, first)
    require(not constant.trained, "with a trained weight that belongs to no layer")
    return with_constant(kind, x, constant.array, constant is first)


def with_bias(before: Read, x: Value, bias: Value) -> Read | None:
    """`before` gives `x`. If it is a layer without a bias, the same with the one that is then added to it."""
    match before.layers:
        case (Dense(bias=False) as layer,):
            shape = (*[1] * (x.rank - 1), x.shape[-1])
        case (Convolution(bias=False) as layer,):
            shape = (1, x.shape[0], *[1] * (x.rank - 2))
        case _:
            return None
    if bias.varies or bias.rank > x.rank or lined_up(bias.array, x).shape != shape:
        return None
    weights = before.weights | {"bias": Weight(bias, np.ravel)}
    return Read(before.sources, (layer.replace(bias=True),), weights, x.made_by.name)
