"""Each operation in Keras's terms."""

import keras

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
from dropbench.network.operations.windows import Pairs, Windows, margins

from ..code import Code, Site, Table, called, composed_average, inline, short, sliced, unless
from . import layers

TABLE = Table(channels_last=True, transposed=lambda text, order: f"ops.transpose({text}, {order})")
NAMES = vars(layers) | {"keras": keras, "layers": keras.layers, "ops": keras.ops}
# Each holds the spec's values in the spec's order, so a reshape turns one into the other.
ATTRIBUTES = {
    "weight": "kernel",
    "kernel": "kernel",
    "bias": "bias",
    "table": "embeddings",
    "slope": "alpha",
    "scale": "gamma",
    "shift": "beta",
    "mean": "moving_mean",
    "variance": "moving_variance",
}
NAMED_ACTIVATIONS = {"hard_swish": "hard_silu"}  # the others have the spec's names


def padded(text: str, pairs: Pairs, value: str = "") -> str:
    if not any(map(any, pairs)):
        return text
    amounts = ((0, 0), *pairs, (0, 0))
    return f"ops.pad({text}, {amounts}, constant_values={value})" if value else f"ops.pad({text}, {amounts})"


def _is_same(windows: Windows) -> bool:
    """Whether padding="same" gives these windows."""
    return any(map(any, windows.margins)) and windows.margins == windows.same_padding()


@TABLE.writes(dense.Dense)
def _dense(layer: dense.Dense, site: Site) -> Code:
    return Code(called("layers.Dense", layer.units, use_bias=unless(True, layer.bias)))


@TABLE.writes(dense.Embedding)
def _embedding(layer: dense.Embedding, site: Site) -> Code:
    return Code(called("layers.Embedding", layer.entries, layer.units))


@TABLE.writes(activations.Activation)
def _activation(layer: activations.Activation, site: Site) -> Code:
    match layer.kind:
        case "leaky_relu":
            return Code(called("layers.LeakyReLU", negative_slope=layer.slope))
        case "elu":
            return Code(called("layers.ELU", alpha=unless(1, layer.own_alpha)))
        case "tanh_gelu":
            return inline("ops.gelu({0}, approximate=True)")
        case "hard_sigmoid" if layer.own_alpha != 1 / 6:
            return inline(f"ops.clip({{0}} * {layer.own_alpha} + 0.5, 0, 1)")
        case kind:
            return Code(called("layers.Activation", NAMED_ACTIVATIONS.get(kind, kind)))


@TABLE.writes(activations.PReLU)
def _prelu(layer: activations.PReLU, site: Site) -> Code:
    sizes = zip(layer.slope_shape(site.shape), site.shape, strict=True)
    shared = [axis for axis, (own, whole) in enumerate(sizes, start=1) if own != whole]
    return Code(called("layers.PReLU", shared_axes=shared or None))


@TABLE.writes(activations.Softmax)
def _softmax(layer: activations.Softmax, site: Site) -> Code:
    if layer.kind == "log_softmax":
        return inline(f"ops.log_softmax({{0}}, axis={layer.axis})")
    return Code(called("layers.Softmax", axis=unless(-1, layer.axis)))


@TABLE.writes(noise.Dropout)
def _dropout(layer: noise.Dropout, site: Site) -> Code:
    shared = layer.shared_axes(site.shape)
    shape = tuple(1 if axis in shared else None for axis in range(len(site.shape) + 1))
    return Code(called("layers.Dropout", layer.rate, noise_shape=shape if shared else None, seed=site.seed))


@TABLE.writes(noise.SpatialDropout)
def _spatial_dropout(layer: noise.SpatialDropout, site: Site) -> Code:
    return Code(called(f"layers.SpatialDropout{site.dimensions}D", layer.rate, seed=site.seed))


@TABLE.writes(noise.AlphaDropout)
def _alpha_dropout(layer: noise.AlphaDropout, site: Site) -> Code:
    return Code(called("layers.AlphaDropout", layer.rate, seed=site.seed))


@TABLE.writes(noise.GaussianDropout)
def _gaussian_dropout(layer: noise.GaussianDropout, site: Site) -> Code:
    return Code(called("layers.GaussianDropout", layer.rate, seed=site.seed))


@TABLE.writes(noise.GaussianNoise)
def _gaussian_noise(layer: noise.GaussianNoise, site: Site) -> Code:
    if layer.stddev > 1:  # which the layer refuses
        made = called("layers.GaussianNoise", 1.0, seed=site.seed)
        return Code(made, f"{{0}} + {layer.stddev} * {{layer}}(ops.zeros_like({{0}}))")
    return Code(called("layers.GaussianNoise", layer.stddev, seed=site.seed))


def _parts(layer: normalization.Normalization) -> dict:
    return {"epsilon": layer.epsilon, "center": unless(True, layer.shift), "scale": unless(True, layer.scale)}


@TABLE.writes(normalization.BatchNorm)
def _batch_norm(layer: normalization.BatchNorm, site: Site) -> Code:
    kind = "HeldBatchNormalization" if layer.held else "layers.BatchNormalization"
    return Code(called(kind, momentum=layer.momentum, **_parts(layer)))


@TABLE.writes(normalization.LayerNorm)
def _layer_norm(layer: normalization.LayerNorm, site: Site) -> Code:
    axes = unless([-1], list(range(-layer.last_axes, 0)))
    return Code(called("layers.LayerNormalization", axis=axes, **_parts(layer)))


@TABLE.writes(arithmetic.Combination)
def _combination(layer: arithmetic.Combination, site: Site) -> Code:
    return Code(f"layers.{layer.kind.title()}()", f"{{layer}}([{site.inputs}])")


@TABLE.writes(arithmetic.Concatenate)
def _concatenate(layer: arithmetic.Concatenate, site: Site) -> Code:
    return Code(called("layers.Concatenate", axis=unless(-1, layer.axis)), f"{{layer}}([{site.inputs}])")


@TABLE.writes(arithmetic.Affine)
def _affine(layer: arithmetic.Affine, site: Site) -> Code:
    times, plus = (constant.tolist() for constant in layer.constants(site.shape))
    return Code(called("layers.Rescaling", times, offset=unless(0, plus)))


@TABLE.writes(arrangement.Flatten)
def _flatten(layer: arrangement.Flatten, site: Site) -> Code:
    return Code("layers.Flatten()")


@TABLE.writes(arrangement.Reshape)
def _reshape(layer: arrangement.Reshape, site: Site) -> Code:
    return Code(called("layers.Reshape", layer.shape))


@TABLE.writes(arrangement.Transpose)
def _transpose(layer: arrangement.Transpose, site: Site) -> Code:
    return Code(called("layers.Permute", layer.order))


@TABLE.writes(arrangement.Split)
def _split(layer: arrangement.Split, site: Site) -> Code:
    return inline(sliced("{0}", {axis_of(layer.axis, site.shape): "{}:{}".format(*layer.span)}))


@TABLE.writes(arrangement.Pad, arrangement.Crop)
def _border(layer: arrangement.Border, site: Site) -> Code:
    pairs = margins(layer.amounts, site.dimensions)
    name = f"layers.{'ZeroPadding' if layer.kind == 'pad' else 'Cropping'}{site.dimensions}D"
    return Code(called(name, pairs if pairs[1:] else pairs[0]))


@TABLE.writes(arrangement.Upsample)
def _upsample(layer: arrangement.Upsample, site: Site) -> Code:
    return Code(called(f"layers.UpSampling{site.dimensions}D", short(layer.factors(site.shape))))


def _convolving(name: str, layer: convolution.Convolving, site: Site, *filters: int, **more: int | None) -> Code:
    windows = layer.windows(site.shape)
    # Keras has no stride beside a dilation, nor unequal strides for each channel alone. Such outputs are thinned out.
    by_channel = not isinstance(layer, convolution.Convolution)
    thinned = max(windows.stride) > 1 and (max(windows.dilation) > 1 or (by_channel and len(set(windows.stride)) > 1))
    same = _is_same(windows) and not thinned
    made = called(
        f"layers.{name}{site.dimensions}D",
        *(*filters, short(windows.kernel)),
        strides=None if thinned else unless(1, short(windows.stride)),
        padding="same" if same else None,
        dilation_rate=unless(1, short(windows.dilation)),
        **more,
        use_bias=unless(True, layer.bias),
    )
    call = "{layer}({0})" if same else f"{{layer}}({padded('{0}', windows.padding)})"
    if thinned:
        call = sliced(call, {axis: f"::{step}" for axis, step in enumerate(windows.stride, start=1)})
    return Code(made, call)


@TABLE.writes(convolution.Convolution)
def _convolution(layer: convolution.Convolution, site: Site) -> Code:
    return _convolving("Conv", layer, site, layer.filters, groups=unless(1, layer.groups))


@TABLE.writes(convolution.DepthwiseConvolution)
def _depthwise(layer: convolution.DepthwiseConvolution, site: Site) -> Code:
    return _convolving("DepthwiseConv", layer, site, depth_multiplier=unless(1, layer.multiplier))


@TABLE.writes(convolution.SeparableConvolution)
def _separable(layer: convolution.SeparableConvolution, site: Site) -> Code:
    code = _convolving("SeparableConv", layer, site, layer.filters, depth_multiplier=unless(1, layer.multiplier))
    return code._replace(attributes={"kernel": "depthwise_kernel", "pointwise": "pointwise_kernel"})


@TABLE.writes(pooling.MaxPool, pooling.AveragePool)
def _pool(layer: pooling.Pool, site: Site) -> Code:
    windows, averages = layer.windows(site.shape), isinstance(layer, pooling.AveragePool)
    same = _is_same(windows) and not (isinstance(layer, pooling.AveragePool) and layer.count_padding)
    made = called(
        f"layers.{'Average' if averages else 'Max'}Pooling{site.dimensions}D",
        short(windows.kernel),
        strides=short(windows.stride) if windows.stride != windows.kernel else None,
        padding="same" if same else None,
    )
    if same:
        return Code(made)
    if isinstance(layer, pooling.AveragePool):
        return Code(made, composed_average(layer, windows, padded, "ops.ones_like"))
    lowest = 'float("-inf")'
    return Code(made, f"{{layer}}({padded('{0}', windows.margins, lowest)})")


@TABLE.writes(pooling.GlobalPool)
def _global_pool(layer: pooling.GlobalPool, site: Site) -> Code:
    name = f"layers.Global{'Max' if layer.kind == 'global_max_pool' else 'Average'}Pooling{site.dimensions}D"
    return Code(called(name, keepdims=unless(False, layer.keep_axes)))
