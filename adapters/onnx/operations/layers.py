"""Dense layers, convolution, pooling, normalization and dropout."""

from typing import Any

import numpy as np

from dropbench.network import BatchNorm, Dense, Dropout, Shape
from dropbench.network.operations.convolution import Convolution
from dropbench.network.operations.normalization import LayerNorm
from dropbench.network.operations.pooling import AveragePool, MaxPool
from dropbench.network.operations.windows import Margins, Windows
from dropbench.porting.portable import setting

from ...code import short
from ...dataflow import forms
from ...dataflow.program import Read, Value, Weight, matched, read
from ...readers import require
from .table import READERS, constant

# Layer norm as PyTorch exports it before set 17.
CENTRED = ("Sub", "x", ("ReduceMean=mean", "x"))
NORMAL = ("Div", CENTRED, ("Sqrt", ("Add", ("ReduceMean=variance", ("Pow", CENTRED, "exponent")), "epsilon")))


@READERS.reads("Gemm", "MatMul")
def _dense(
    y: Value,
    x: Value,
    matrix: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Read:
    require(not transA and x.rank > 1, forms.ACROSS_ROWS)
    require(not matrix.varies, "of two computed values")
    require(matrix.rank == 2, "with something other than a matrix")
    require(bias is None or bias.array.shape[:-1] in ((), (1,)), "with another bias for each row")
    units = y.shape[-1]
    weight = Weight(matrix, lambda array: (array.T if transB else array) * alpha)
    added = bias and Weight(bias, lambda array: np.broadcast_to(array.ravel() * beta, units))
    return read(x, Dense(units=units, bias=bias is not None), weight=weight, bias=added)


def _padding(x: Value, kernel: Shape, strides: Shape, dilations: Shape, pads: Shape, auto_pad: str) -> Margins:
    axes = len(kernel)
    require(axes < 3, "over three axes of space")
    pairs = tuple(zip(pads[:axes], pads[axes:], strict=True)) if pads and auto_pad != "VALID" else ((0, 0),) * axes
    if auto_pad.startswith("SAME"):
        pairs = Windows(x.shape[1:], kernel, strides or (1,) * axes, dilations or (1,) * axes, ()).same_padding()
        pairs = pairs if auto_pad == "SAME_UPPER" else tuple((after, before) for before, after in pairs)
    return short(tuple(before for before, _ in pairs)) if all(before == after for before, after in pairs) else pairs


@READERS.reads("Conv")
def _convolution(
    y: Value,
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    *,
    kernel_shape: Shape = (),
    strides: Shape = (),
    dilations: Shape = (),
    pads: Shape = (),
    auto_pad: str = "",
    group: int = 1,
) -> Read:
    filters, _, *window = kernel.array.shape
    layer = Convolution(
        filters=filters,
        kernel=short(tuple(window)),
        stride=short(strides or (1,)),
        dilation=short(dilations or (1,)),
        padding=_padding(x, tuple(window), strides, dilations, pads, auto_pad),
        groups=group,
        bias=bias is not None,
    )
    return read(x, layer, kernel=forms.units_first("kernel", kernel), bias=bias)


@READERS.reads("MaxPool", "AveragePool")
def _pool(
    y: Value,
    x: Value,
    *,
    kernel_shape: Shape,
    strides: Shape = (),
    dilations: Shape = (),
    pads: Shape = (),
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
) -> Read:
    require(set(dilations) <= {1}, f"with dilations={dilations}")
    padding = _padding(x, kernel_shape, strides, (), pads, auto_pad)
    own: dict[str, Any] = {"kernel": short(kernel_shape), "stride": short(strides or (1,)), "padding": padding}
    own["rounding"] = "up" if ceil_mode else "down"
    if y.made_by.operator == "MaxPool":
        return read(x, MaxPool(**own))
    return read(x, AveragePool(count_padding=bool(count_include_pad) and padding != 0, **own))


@READERS.reads("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(y: Value, x: Value) -> Read:
    return forms.reduced(y, x, "max" if y.made_by.operator == "GlobalMaxPool" else "mean", range(2, x.rank))


@READERS.reads("BatchNormalization")
def _batch_norm(
    y: Value,
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Read:
    require(not training_mode and len(y.made_by.outputs) == 1, "that was exported in training mode")
    require(scale.rank == 1, "with statistics for each place")
    layer = BatchNorm(epsilon=setting(epsilon), momentum=setting(momentum))
    return read(x, layer, scale=scale, shift=shift, mean=mean, variance=variance)


def _normalized(x: Value, first_axis: int, epsilon: float, scale: Value | None, shift: Value | None) -> Read:
    shape = x.array.shape[forms.row_axis(x, first_axis) :]
    require(all(each.array.shape == shape for each in (scale, shift) if each), "with weights that are broadcast")
    layer = LayerNorm(epsilon=setting(epsilon), last_axes=len(shape), scale=scale is not None, shift=shift is not None)
    return read(x, layer, scale=scale, shift=shift)


@READERS.reads("LayerNormalization")
def _layer_norm(
    y: Value,
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Read:
    require(y is y.made_by.outputs[0], "whose statistics are used")
    return _normalized(x, axis, epsilon, scale, shift)


@READERS.composes("Add", "Mul", "Div")
def _layer_norm_spelled_out(y: Value) -> Read | None:
    scaled = ("Mul", NORMAL, "scale")
    parts = matched(y, ("Add", scaled, "shift")) or matched(y, scaled) or matched(y, NORMAL)
    if parts is None or constant(parts["exponent"], None) != 2 or parts["epsilon"].array.size > 1:
        return None
    x, means = parts["x"], [parts["mean"], parts["variance"]]
    axes = sorted(axis % x.rank for axis in means[0].get("axes", (0,)))
    if means[0] != means[1] or not means[0].get("keepdims", 1) or axes != list(range(axes[0], x.rank)):
        return None
    epsilon = np.ravel(constant(parts["epsilon"], None))[0]
    return _normalized(x, axes[0], epsilon, parts.get("scale"), parts.get("shift"))


@READERS.reads("Dropout")
def _dropout(
    y: Value, x: Value, rate: Value | None = None, training: Value | None = None, *, ratio: float = 0.5, seed: int = 0
) -> Read:
    require(y is y.made_by.outputs[0], "whose mask is used")
    return read(x, Dropout(rate=setting(np.ravel(constant(rate, ratio))[0])))
