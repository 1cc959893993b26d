"""How JAX computes each operation. Where it departs from the spec:

- Equinox's dropout has a NaN gradient at rate 1, and `jax.nn.gelu` is the approximate one unless told otherwise.
- `jax.nn.leaky_relu` takes the slope of its right side at zero.
- Equinox's batch norm corrects its running statistics for their start, so it is written out here.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from dropbench.network import Shape
from dropbench.network.operations import arithmetic, arrangement, convolution, noise, normalization, pooling
from dropbench.network.operations.activations import PReLU
from dropbench.network.operations.base import axis_of
from dropbench.network.operations.dense import Dense

Tensor = Any


class Call(NamedTuple):
    """What an operation needs besides its inputs."""

    shape: Shape  # of a row of its first input
    own: dict[str, Tensor]  # its weights by role. In training, it puts its new running statistics here.
    key: Tensor | None  # of its masks. There is none at inference.

    @property
    def training(self) -> bool:
        return self.key is not None


def dense(layer: Dense, call: Call, x: Tensor) -> Tensor:
    product = x @ call.own["weight"]
    return product + call.own["bias"] if layer.bias else product


def prelu(layer: PReLU, call: Call, x: Tensor) -> Tensor:
    return jnp.where(x > 0, x, call.own["slope"].reshape(layer.slope_shape(call.shape)) * x)


def dropout(layer: noise.Masking, call: Call, x: Tensor) -> Tensor:
    if call.training and layer.rate == 1:
        return jnp.zeros_like(x)
    module, shared = eqx.nn.Dropout(layer.rate, inference=not call.training), layer.shared_axes(call.shape)
    if not shared:
        return module(x, key=call.key)
    return x * module(jnp.ones([1 if axis in shared else size for axis, size in enumerate(x.shape)]), key=call.key)


def alpha_dropout(layer: noise.AlphaDropout, call: Call, x: Tensor) -> Tensor:
    if not call.training:
        return x
    factor, offset = map(float, layer.line(layer.rate))
    return factor * jnp.where(jax.random.bernoulli(call.key, 1 - layer.rate, x.shape), x, noise.SATURATION) + offset


def gaussian(layer: noise.Gaussian, call: Call, x: Tensor) -> Tensor:
    if not call.training:
        return x
    drawn = layer.spread * jax.random.normal(call.key, x.shape)
    return x + drawn if isinstance(layer, noise.GaussianNoise) else x * (1 + drawn)


def batch_norm(layer: normalization.BatchNorm, call: Call, x: Tensor) -> Tensor:
    own, x = call.own, layer.to_last(x)
    mean, variance = own["mean"], own["variance"]
    if layer.uses_batch(call.training):
        axes = tuple(range(x.ndim - 1))
        mean, variance = x.mean(axes), x.var(axes)
        for role, statistic in (("mean", mean), ("variance", variance)):
            own[role] = layer.momentum * own[role] + (1 - layer.momentum) * statistic
    return layer.from_last(_normalized(layer, own, x, mean, variance))


def layer_norm(layer: normalization.LayerNorm, call: Call, x: Tensor) -> Tensor:
    axes = tuple(range(-layer.last_axes, 0))
    return _normalized(layer, call.own, x, x.mean(axes, keepdims=True), x.var(axes, keepdims=True))


def _normalized(layer: normalization.Normalization, own: dict, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return (x - mean) * jax.lax.rsqrt(variance + layer.epsilon) * own.get("scale", 1) + own.get("shift", 0)


def affine(layer: arithmetic.Affine, call: Call, x: Tensor) -> Tensor:
    times, plus = layer.constants(call.shape)
    return x * times + plus


def split(layer: arrangement.Split, call: Call, x: Tensor) -> Tensor:
    return jnp.split(x, np.cumsum(layer.sizes)[:-1], axis_of(layer.axis, call.shape))[layer.part]


def pad(layer: arrangement.Pad, call: Call, x: Tensor) -> Tensor:
    return jnp.pad(x, layer.of_every_axis(call.shape))


def crop(layer: arrangement.Crop, call: Call, x: Tensor) -> Tensor:
    return jax.lax.pad(x, 0.0, [(-before, -after, 0) for before, after in layer.of_every_axis(call.shape)])


def upsample(layer: arrangement.Upsample, call: Call, x: Tensor) -> Tensor:
    for axis, factor in zip(layer.space_axes(call.shape), layer.factors(call.shape), strict=True):
        x = jnp.repeat(x, factor, axis)
    return x


def convolve(layer: convolution.Convolving, call: Call, x: Tensor) -> Tensor:
    windows, (_, groups) = layer.windows(call.shape), layer.filters_and_groups(call.shape)
    space = "HW"[: len(windows.kernel)]
    output = jax.lax.conv_general_dilated(
        layer.to_last(x),
        call.own["kernel"],
        windows.stride,
        windows.padding,
        rhs_dilation=windows.dilation,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=groups,
    )
    return layer.from_last(output + call.own["bias"] if layer.bias else output)


def separable(layer: convolution.SeparableConvolution, call: Call, x: Tensor) -> Tensor:
    depthwise, pointwise = layer.halves()
    later = call._replace(shape=depthwise.output_shape(call.shape), own=call.own | {"kernel": call.own["pointwise"]})
    return convolve(pointwise, later, convolve(depthwise, call, x))


def pool(layer: pooling.Pool, call: Call, x: Tensor) -> Tensor:
    windows = layer.windows(call.shape)
    placing = (1, *windows.kernel, 1), (1, *windows.stride, 1), ((0, 0), *windows.margins, (0, 0))
    if isinstance(layer, pooling.AveragePool):
        sums = jax.lax.reduce_window(layer.to_last(x), 0.0, jax.lax.add, *placing)
        return layer.from_last(sums / layer.counted(windows))
    return layer.from_last(jax.lax.reduce_window(layer.to_last(x), -math.inf, jax.lax.max, *placing))


def global_pool(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda layer, call, x: function(x, layer.space_axes(call.shape), keepdims=layer.keep_axes)


def of_values(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda layer, call, x: function(x)


def joining(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda layer, call, *x: reduce(function, x)


OPERATIONS: dict[str, Any] = {
    "dense": dense,
    "embedding": lambda layer, call, x: call.own["table"][x.astype(jnp.int32)],
    "relu": of_values(jax.nn.relu),
    "leaky_relu": lambda layer, call, x: jnp.where(x > 0, x, layer.slope * x),
    "tanh": of_values(jnp.tanh),
    "sigmoid": of_values(jax.nn.sigmoid),
    "gelu": lambda layer, call, x: jax.nn.gelu(x, approximate=False),
    "tanh_gelu": of_values(jax.nn.gelu),
    "elu": lambda layer, call, x: jax.nn.elu(x, layer.own_alpha),
    "selu": of_values(jax.nn.selu),
    "silu": of_values(jax.nn.silu),
    "softplus": of_values(jax.nn.softplus),
    "relu6": of_values(jax.nn.relu6),
    "hard_sigmoid": lambda layer, call, x: jax.nn.hard_sigmoid(6 * layer.own_alpha * x),
    "hard_swish": of_values(jax.nn.hard_swish),
    "prelu": prelu,
    "softmax": lambda layer, call, x: jax.nn.softmax(x, layer.axis),
    "log_softmax": lambda layer, call, x: jax.nn.log_softmax(x, layer.axis),
    "dropout": dropout,
    "spatial_dropout": dropout,
    "alpha_dropout": alpha_dropout,
    "gaussian_dropout": gaussian,
    "gaussian_noise": gaussian,
    "batch_norm": batch_norm,
    "layer_norm": layer_norm,
    "add": joining(jnp.add),
    "subtract": joining(jnp.subtract),
    "multiply": joining(jnp.multiply),
    "concatenate": lambda layer, call, *x: jnp.concatenate(x, layer.axis),
    "affine": affine,
    "flatten": of_values(lambda x: x.reshape(len(x), -1)),
    "reshape": lambda layer, call, x: x.reshape(len(x), *layer.shape),
    "transpose": lambda layer, call, x: x.transpose(0, *layer.order),
    "split": split,
    "pad": pad,
    "crop": crop,
    "upsample": upsample,
    "convolution": convolve,
    "depthwise_convolution": convolve,
    "separable_convolution": separable,
    "max_pool": pool,
    "average_pool": pool,
    "global_average_pool": global_pool(jnp.mean),
    "global_max_pool": global_pool(jnp.max),
}
