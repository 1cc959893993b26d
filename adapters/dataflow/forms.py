"""Readings that do not depend on how a framework names its operators. `y` is the value to explain."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from dropbench.network import Array, Dense, Operation
from dropbench.network.operations.activations import PReLU, Softmax
from dropbench.network.operations.arithmetic import Affine, Combination, Concatenate
from dropbench.network.operations.arrangement import Crop, Flatten, Pad, Reshape, Split, Transpose
from dropbench.network.operations.convolution import Convolution
from dropbench.network.operations.pooling import GlobalPool
from dropbench.network.operations.windows import Pairs

from ..code import units_last
from .program import Read, Value, Weight, read, require

Arithmetic = Literal["add", "subtract", "multiply", "divide"]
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
        sizes = tuple(size for size in (before, shape[axis], after) if size)
        layers.append(Split(sizes=sizes, part=1 if before else 0, axis=axis))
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


def reduced(y: Value, x: Value, kind: Literal["mean", "max", "sum"], axes: Sequence[int]) -> Read:
    own = sorted(row_axis(x, axis) for axis in axes or range(x.rank))
    last = own == list(range(1, x.rank - 1))
    require(last or own == list(range(2, x.rank)), "over other axes than all those of space")
    pooling: Literal["global_max_pool", "global_average_pool"] = (
        "global_max_pool" if kind == "max" else "global_average_pool"
    )
    layer = GlobalPool(kind=pooling, channels_last=last, keep_axes=y.rank == x.rank)
    return read(x, layer, Affine(times=float(x.array.size // y.array.size))) if kind == "sum" else read(x, layer)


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


def _plain(number: float) -> float:
    """The shortest decimal that float32 reads as the same number."""
    return float(str(np.float32(number)))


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
    numbers = tuple(map(_plain, constant.ravel())) if axes else _plain(constant.item())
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
