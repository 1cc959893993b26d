"""Each operation in PyTorch's terms."""

import torch
import torch.nn.functional as F
from torch import nn

from dropbench.network import Array, Shape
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

from ..code import Code, Site, Table, called, composed_average, inline, short, sliced, unless
from . import layers

TABLE = Table(channels_last=False, transposed=lambda text, order: f"{text}.permute{order}")
NAMES = vars(layers) | {"torch": torch, "nn": nn, "F": F}
ATTRIBUTES = {
    **dict.fromkeys(("weight", "kernel", "table", "slope", "scale"), "weight"),
    **dict.fromkeys(("bias", "shift"), "bias"),
    "mean": "running_mean",
    "variance": "running_var",
}
ACTIVATIONS = {
    "relu": "nn.ReLU()",
    "tanh": "nn.Tanh()",
    "sigmoid": "nn.Sigmoid()",
    "gelu": "nn.GELU()",
    "tanh_gelu": 'nn.GELU(approximate="tanh")',
    "selu": "nn.SELU()",
    "silu": "nn.SiLU()",
    "softplus": "nn.Softplus()",
    "relu6": "nn.ReLU6()",
    "hard_swish": "nn.Hardswish()",
}


def padded(text: str, pairs: Pairs, value: str = "") -> str:
    if not any(map(any, pairs)):
        return text
    amounts = tuple(amount for pair in reversed(pairs) for amount in pair)
    return f"F.pad({text}, {amounts}, value={value})" if value else f"F.pad({text}, {amounts})"


def _before(pairs: Pairs) -> int | Shape | None:
    return unless(0, short(tuple(before for before, _ in pairs)))


@TABLE.writes(dense.Dense)
def _dense(layer: dense.Dense, site: Site) -> Code:
    return Code(called("nn.Linear", site.shape[-1], layer.units, bias=unless(True, layer.bias)))


@TABLE.writes(dense.Embedding)
def _embedding(layer: dense.Embedding, site: Site) -> Code:
    return Code(called("nn.Embedding", layer.entries, layer.units), "{layer}({0}.long())")


@TABLE.writes(activations.Activation)
def _activation(layer: activations.Activation, site: Site) -> Code:
    match layer.kind:
        case "leaky_relu":
            return Code(called("nn.LeakyReLU", layer.slope))
        case "elu":
            return Code(called("nn.ELU", alpha=unless(1, layer.own_alpha)))
        case "hard_sigmoid" if layer.own_alpha == 1 / 6:
            return Code("nn.Hardsigmoid()")
        case "hard_sigmoid":
            return inline(f"({{0}} * {layer.own_alpha} + 0.5).clamp(0, 1)")
        case kind:
            return Code(ACTIVATIONS[kind])


@TABLE.writes(activations.PReLU)
def _prelu(layer: activations.PReLU, site: Site) -> Code:
    channels, *others = slopes = layer.slope_shape(site.shape)
    return Code(called("nn.PReLU", channels) if set(others) <= {1} else called("ShapedPReLU", slopes))


@TABLE.writes(activations.Softmax)
def _softmax(layer: activations.Softmax, site: Site) -> Code:
    return Code(called("nn.Softmax" if layer.kind == "softmax" else "nn.LogSoftmax", dim=layer.axis))


@TABLE.writes(noise.Dropout)
def _dropout(layer: noise.Dropout, site: Site) -> Code:
    shared = layer.shared_axes(site.shape)
    if not shared:
        return Code(called("nn.Dropout", layer.rate))
    if not site.dimensions:  # Dropout1d drops whole rows
        return Code(called("nn.Dropout1d", layer.rate), "{layer}({0}.mT).mT" if shared == (0,) else "{layer}({0})")
    sizes = ["1" if axis in shared else str(size) for axis, size in enumerate(("len({0})", *site.shape))]
    return Code(called("nn.Dropout", layer.rate), f"{{0}} * {{layer}}({{0}}.new_ones({', '.join(sizes)}))")


@TABLE.writes(noise.SpatialDropout)
def _spatial_dropout(layer: noise.SpatialDropout, site: Site) -> Code:
    return Code(called(f"nn.Dropout{site.dimensions}d", layer.rate))


@TABLE.writes(noise.AlphaDropout)
def _alpha_dropout(layer: noise.AlphaDropout, site: Site) -> Code:
    return Code(called("nn.AlphaDropout", layer.rate))


@TABLE.writes(noise.GaussianDropout)
def _gaussian_dropout(layer: noise.GaussianDropout, site: Site) -> Code:
    return Code(called("GaussianDropout", layer.rate))


@TABLE.writes(noise.GaussianNoise)
def _gaussian_noise(layer: noise.GaussianNoise, site: Site) -> Code:
    return Code(called("GaussianNoise", layer.stddev))


def _lacking(layer: normalization.Normalization) -> tuple[str, ...]:
    """PyTorch's layers have both a scale and a shift, or neither."""
    if layer.scale == layer.shift:
        return ()
    return ("bias",) if layer.scale else ("weight",)


@TABLE.writes(normalization.BatchNorm)
def _batch_norm(layer: normalization.BatchNorm, site: Site) -> Code:
    kind = "HeldBatchNorm" if layer.held else f"nn.BatchNorm{max(1, site.dimensions)}d"
    momentum = float(f"{1 - layer.momentum:.12g}")  # it weighs the new value
    affine = unless(True, layer.scale or layer.shift)
    return Code(called(kind, site.shape[0], eps=layer.epsilon, momentum=momentum, affine=affine), fixed=_lacking(layer))


@TABLE.writes(normalization.LayerNorm)
def _layer_norm(layer: normalization.LayerNorm, site: Site) -> Code:
    sizes, affine = site.shape[-layer.last_axes :], unless(True, layer.scale or layer.shift)
    made = called("nn.LayerNorm", sizes if sizes[1:] else sizes[0], eps=layer.epsilon, elementwise_affine=affine)
    return Code(made, fixed=_lacking(layer))


@TABLE.writes(arithmetic.Combination)
def _combination(layer: arithmetic.Combination, site: Site) -> Code:
    sign = {"add": " + ", "subtract": " - ", "multiply": " * "}[layer.kind]
    return inline(site.inputs.replace(", ", sign))


@TABLE.writes(arithmetic.Concatenate)
def _concatenate(layer: arithmetic.Concatenate, site: Site) -> Code:
    return inline(f"torch.cat([{site.inputs}], dim={layer.axis})")


@TABLE.writes(arithmetic.Affine)
def _affine(layer: arithmetic.Affine, site: Site) -> Code:
    def written(constant: Array) -> str:
        return f"{{0}}.new_tensor({constant.tolist()})" if constant.ndim else repr(constant.item())

    times, plus = layer.constants(site.shape)
    scaled = "{0}" if layer.times == 1 else f"{{0}} * {written(times)}"
    return inline(scaled if layer.plus == 0 else f"{scaled} + {written(plus)}")


@TABLE.writes(arrangement.Flatten)
def _flatten(layer: arrangement.Flatten, site: Site) -> Code:
    return Code("nn.Flatten()")


@TABLE.writes(arrangement.Reshape)
def _reshape(layer: arrangement.Reshape, site: Site) -> Code:
    return inline(called("{0}.reshape", -1, *layer.shape))


@TABLE.writes(arrangement.Transpose)
def _transpose(layer: arrangement.Transpose, site: Site) -> Code:
    return inline(TABLE.transposed("{0}", (0, *layer.order)))


@TABLE.writes(arrangement.Split)
def _split(layer: arrangement.Split, site: Site) -> Code:
    return inline(sliced("{0}", {axis_of(layer.axis, site.shape): "{}:{}".format(*layer.span)}))


@TABLE.writes(arrangement.Pad)
def _pad(layer: arrangement.Pad, site: Site) -> Code:
    return inline(padded("{0}", margins(layer.amounts, site.dimensions)))


@TABLE.writes(arrangement.Crop)
def _crop(layer: arrangement.Crop, site: Site) -> Code:
    pairs = enumerate(margins(layer.amounts, site.dimensions), start=2)
    return inline(sliced("{0}", {axis: f"{before}:{-after or ''}" for axis, (before, after) in pairs}))


@TABLE.writes(arrangement.Upsample)
def _upsample(layer: arrangement.Upsample, site: Site) -> Code:
    return Code(called("nn.Upsample", scale_factor=short(layer.factors(site.shape))))


@TABLE.writes(convolution.Convolution, convolution.DepthwiseConvolution)
def _convolution(layer: convolution.Convolving, site: Site) -> Code:
    windows, (filters, groups) = layer.windows(site.shape), layer.filters_and_groups(site.shape)
    made = called(
        f"nn.Conv{site.dimensions}d",
        *(site.shape[0], filters, short(windows.kernel)),
        stride=unless(1, short(windows.stride)),
        padding=_before(windows.padding) if windows.is_even else None,
        dilation=unless(1, short(windows.dilation)),
        groups=unless(1, groups),
        bias=unless(True, layer.bias),
    )
    return Code(made) if windows.is_even else Code(made, f"{{layer}}({padded('{0}', windows.padding)})")


@TABLE.writes(convolution.SeparableConvolution)
def _separable(layer: convolution.SeparableConvolution, site: Site) -> Code:
    depthwise, pointwise = layer.halves()
    first, second = _convolution(depthwise, site), _convolution(pointwise, Site((depthwise.output_shape(site.shape),)))
    attributes = {"kernel": "0.weight", "pointwise": "1.weight", "bias": "1.bias"}
    return Code(f"nn.Sequential({first.make}, {second.make})", first.call, attributes)


@TABLE.writes(pooling.MaxPool, pooling.AveragePool)
def _pool(layer: pooling.Pool, site: Site) -> Code:
    windows, averages = layer.windows(site.shape), isinstance(layer, pooling.AveragePool)
    name = f"nn.{'Avg' if averages else 'Max'}Pool{site.dimensions}d"
    sizes = {"stride": short(windows.stride) if windows.stride != windows.kernel else None}
    within_half = all(2 * before <= size for (before, _), size in zip(windows.padding, windows.kernel, strict=True))
    if windows.is_even and within_half:
        own = {"padding": _before(windows.padding), "ceil_mode": unless(False, windows.rounds_up)}
        if isinstance(layer, pooling.AveragePool) and own["padding"]:
            own["count_include_pad"] = layer.count_padding
        return Code(called(name, short(windows.kernel), **sizes, **own))
    made = called(name, short(windows.kernel), **sizes)
    if isinstance(layer, pooling.AveragePool):
        return Code(made, composed_average(layer, windows, padded, "torch.ones_like"))
    return Code(made, f"{{layer}}({padded('{0}', windows.margins, '-torch.inf')})")


@TABLE.writes(pooling.GlobalPool)
def _global_pool(layer: pooling.GlobalPool, site: Site) -> Code:
    made = f"nn.Adaptive{'Max' if layer.kind == 'global_max_pool' else 'Avg'}Pool{site.dimensions}d(1)"
    return Code(made) if layer.keep_axes else Code(made, "{layer}({0}).flatten(1)")
