"""Each operation in Gluon's terms, as inside `hybrid_forward`."""

import math

import numpy as np
from mxnet import sym
from mxnet.gluon import nn

from dropbench.network import Shape
from dropbench.network.operations import (
    activations,
    arithmetic,
    arrangement,
    convolution,
    dense,
    noise,
    normalization,
    pooling,
)
from dropbench.network.operations.base import axis_of
from dropbench.network.operations.windows import Pairs, margins

from ..code import Code, Site, Table, called, composed_average, inline, short, unless
from . import layers

TABLE = Table(channels_last=False, transposed=lambda text, order: f"F.transpose({text}, {order})")
NAMES = vars(layers) | {"nn": nn, "F": sym}
ATTRIBUTES = {
    **dict.fromkeys(("weight", "kernel", "table"), "weight"),
    "bias": "bias",
    "slope": "alpha",
    "scale": "gamma",
    "shift": "beta",
    "mean": "running_mean",
    "variance": "running_var",
}
ACTIVATIONS = {
    "relu": Code('nn.Activation("relu")'),
    "tanh": Code('nn.Activation("tanh")'),
    "sigmoid": Code('nn.Activation("sigmoid")'),
    "softplus": Code('nn.Activation("softrelu")'),
    "selu": Code("nn.SELU()"),
    "gelu": inline(f"{{0}} * (0.5 + 0.5 * F.erf({{0}} / {math.sqrt(2)}))"),  # nn.GELU's gradient is NaN at 0
    "tanh_gelu": inline(f"{{0}} * (0.5 + 0.5 * F.tanh({math.sqrt(2 / math.pi)} * ({{0}} + 0.044715 * {{0}} ** 3)))"),
    "silu": inline("{0} * F.sigmoid({0})"),
    "relu6": inline("F.clip({0}, 0, 6)"),
    "hard_swish": inline("{0} * F.hard_sigmoid({0}, alpha=1 / 6)"),
}
LOWEST = "-3.4e38"  # the operators take no infinite setting


def padded(text: str, pairs: Pairs, value: str = "") -> str:
    if not any(map(any, pairs)):
        return text
    if len(pairs) == 1:  # the operator needs two axes of space
        return f"F.squeeze({padded(f'F.expand_dims({text}, 2)', ((0, 0), *pairs), value)}, 2)"
    amounts = (0, 0, 0, 0, *(amount for pair in pairs for amount in pair))
    return f'F.pad({text}, "constant", {amounts}, {value})' if value else f'F.pad({text}, "constant", {amounts})'


def _before(pairs: Pairs) -> int | Shape | None:
    return unless(0, short(tuple(before for before, _ in pairs)))


@TABLE.writes(dense.Dense)
def _dense(layer: dense.Dense, site: Site) -> Code:
    own = {"use_bias": unless(True, layer.bias), "flatten": False if site.dimensions else None}
    return Code(called("nn.Dense", layer.units, in_units=site.shape[-1], **own))


@TABLE.writes(dense.Embedding)
def _embedding(layer: dense.Embedding, site: Site) -> Code:
    return Code(called("nn.Embedding", layer.entries, layer.units))


@TABLE.writes(activations.Activation)
def _activation(layer: activations.Activation, site: Site) -> Code:
    match layer.kind:
        case "leaky_relu":
            return Code(called("nn.LeakyReLU", layer.slope))
        case "elu":
            return Code(called("nn.ELU", alpha=unless(1, layer.own_alpha)))
        case "hard_sigmoid":
            return inline(f"F.hard_sigmoid({{0}}, alpha={layer.own_alpha})")
        case kind:
            return ACTIVATIONS[kind]


@TABLE.writes(activations.PReLU)
def _prelu(layer: activations.PReLU, site: Site) -> Code:
    channels, *others = slopes = layer.slope_shape(site.shape)
    return Code(called("nn.PReLU", in_channels=channels) if set(others) <= {1} else called("ShapedPReLU", slopes))


@TABLE.writes(activations.Softmax)
def _softmax(layer: activations.Softmax, site: Site) -> Code:
    return inline(f"F.{layer.kind}({{0}}, axis={layer.axis})")


@TABLE.writes(noise.Dropout, noise.SpatialDropout)
def _dropout(layer: noise.Masking, site: Site) -> Code:
    if layer.rate == 1:
        return Code("DropAll()")
    return Code(called("nn.Dropout", layer.rate, axes=layer.shared_axes(site.shape) or None))


@TABLE.writes(noise.AlphaDropout)
def _alpha_dropout(layer: noise.AlphaDropout, site: Site) -> Code:
    return Code(called("AlphaDropout", layer.rate))


@TABLE.writes(noise.GaussianDropout)
def _gaussian_dropout(layer: noise.GaussianDropout, site: Site) -> Code:
    return Code(called("GaussianDropout", layer.rate))


@TABLE.writes(noise.GaussianNoise)
def _gaussian_noise(layer: noise.GaussianNoise, site: Site) -> Code:
    return Code(called("GaussianNoise", layer.stddev))


def _parts(layer: normalization.Normalization) -> dict:
    return {"epsilon": layer.epsilon, "center": unless(True, layer.shift), "scale": unless(True, layer.scale)}


@TABLE.writes(normalization.BatchNorm)
def _batch_norm(layer: normalization.BatchNorm, site: Site) -> Code:
    own = {"momentum": layer.momentum, "use_global_stats": unless(False, layer.held)}
    return Code(called("nn.BatchNorm", in_channels=site.shape[0], **own, **_parts(layer)))


@TABLE.writes(normalization.LayerNorm)
def _layer_norm(layer: normalization.LayerNorm, site: Site) -> Code:
    size = math.prod(site.shape[-layer.last_axes :])
    made = called("nn.LayerNorm", in_channels=size, **_parts(layer))
    if layer.last_axes == 1:
        return Code(made)
    merged = (0, *site.shape[: -layer.last_axes], size)
    return Code(made, f"F.reshape({{layer}}(F.reshape({{0}}, {merged})), {(0, *site.shape)})")


@TABLE.writes(arithmetic.Combination)
def _combination(layer: arithmetic.Combination, site: Site) -> Code:
    sign, name = {"add": ("+", "add"), "subtract": ("-", "sub"), "multiply": ("*", "mul")}[layer.kind]
    call, *others = site.inputs.split(", ")
    for other in others:
        call = f"{call} {sign} {other}" if len(set(site.shapes)) == 1 else f"F.broadcast_{name}({call}, {other})"
    return inline(call)


@TABLE.writes(arithmetic.Concatenate)
def _concatenate(layer: arithmetic.Concatenate, site: Site) -> Code:
    return inline(f"F.concat({site.inputs}, dim={axis_of(layer.axis, site.shape)})")


@TABLE.writes(arithmetic.Affine)
def _affine(layer: arithmetic.Affine, site: Site) -> Code:
    times, plus = layer.constants(site.shape)
    if times.ndim or plus.ndim:
        return Code(
            called("Rescaling", *(np.array(each, ndmin=len(site.shape) + 1).tolist() for each in (times, plus)))
        )
    return inline(f"{{0}} * {layer.times} + {layer.plus}" if layer.plus else f"{{0}} * {layer.times}")


@TABLE.writes(arrangement.Flatten)
def _flatten(layer: arrangement.Flatten, site: Site) -> Code:
    return Code("nn.Flatten()")


@TABLE.writes(arrangement.Reshape)
def _reshape(layer: arrangement.Reshape, site: Site) -> Code:
    return inline(f"F.reshape({{0}}, {(0, *layer.shape)})")


@TABLE.writes(arrangement.Transpose)
def _transpose(layer: arrangement.Transpose, site: Site) -> Code:
    return inline(TABLE.transposed("{0}", (0, *layer.order)))


@TABLE.writes(arrangement.Split)
def _split(layer: arrangement.Split, site: Site) -> Code:
    start, end = layer.span
    return inline(f"F.slice_axis({{0}}, axis={axis_of(layer.axis, site.shape)}, begin={start}, end={end})")


@TABLE.writes(arrangement.Pad)
def _pad(layer: arrangement.Pad, site: Site) -> Code:
    return inline(padded("{0}", margins(layer.amounts, site.dimensions)))


@TABLE.writes(arrangement.Crop)
def _crop(layer: arrangement.Crop, site: Site) -> Code:
    pairs = margins(layer.amounts, site.dimensions)
    ends = (size - after for size, (_, after) in zip(site.shape[1:], pairs, strict=True))
    return inline(f"F.slice({{0}}, begin={(None, None, *(before for before, _ in pairs))}, end={(None, None, *ends)})")


@TABLE.writes(arrangement.Upsample)
def _upsample(layer: arrangement.Upsample, site: Site) -> Code:
    call = "{0}"
    for axis, factor in enumerate(layer.factors(site.shape), start=2):
        call = f"F.repeat({call}, {factor}, axis={axis})"
    return inline(call)


@TABLE.writes(convolution.Convolution, convolution.DepthwiseConvolution)
def _convolution(layer: convolution.Convolving, site: Site) -> Code:
    windows, (filters, groups) = layer.windows(site.shape), layer.filters_and_groups(site.shape)
    made = called(
        f"nn.Conv{site.dimensions}D",
        *(filters, short(windows.kernel)),
        strides=unless(1, short(windows.stride)),
        padding=_before(windows.padding) if windows.is_even else None,
        dilation=unless(1, short(windows.dilation)),
        groups=unless(1, groups),
        use_bias=unless(True, layer.bias),
        in_channels=site.shape[0],
    )
    return Code(made) if windows.is_even else Code(made, f"{{layer}}({padded('{0}', windows.padding)})")


@TABLE.writes(convolution.SeparableConvolution)
def _separable(layer: convolution.SeparableConvolution, site: Site) -> Code:
    depthwise, pointwise = layer.halves()
    first, second = _convolution(depthwise, site), _convolution(pointwise, Site((depthwise.output_shape(site.shape),)))
    attributes = {"kernel": "depthwise.weight", "pointwise": "pointwise.weight", "bias": "pointwise.bias"}
    return Code(f"SeparableConv({first.make}, {second.make})", first.call, attributes)


@TABLE.writes(pooling.MaxPool, pooling.AveragePool)
def _pool(layer: pooling.Pool, site: Site) -> Code:
    windows, averages = layer.windows(site.shape), isinstance(layer, pooling.AveragePool)
    name = f"nn.{'Avg' if averages else 'Max'}Pool{site.dimensions}D"
    sizes = {"strides": short(windows.stride) if windows.stride != windows.kernel else None}
    # MXNet's ceil_mode keeps a last window that lies wholly in the padding, so rounding up is done by padding.
    if windows.is_even and windows.margins == windows.padding:
        own = {"padding": _before(windows.padding)}
        if isinstance(layer, pooling.AveragePool) and own["padding"]:
            own["count_include_pad"] = layer.count_padding
        return Code(called(name, short(windows.kernel), **sizes, **own))
    made = called(name, short(windows.kernel), **sizes)
    if isinstance(layer, pooling.AveragePool):
        return Code(made, composed_average(layer, windows, padded, "F.ones_like"))
    return Code(made, f"{{layer}}({padded('{0}', windows.margins, LOWEST)})")


@TABLE.writes(pooling.GlobalPool)
def _global_pool(layer: pooling.GlobalPool, site: Site) -> Code:
    made = f"nn.Global{'Max' if layer.kind == 'global_max_pool' else 'Avg'}Pool{site.dimensions}D()"
    return Code(made) if layer.keep_axes else Code(made, "F.flatten({layer}({0}))")
