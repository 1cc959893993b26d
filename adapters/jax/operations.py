"""How JAX computes each operation. Where it departs from the spec:

- Equinox's dropout has a NaN gradient at rate 1, and `jax.nn.gelu` is the approximate one unless told otherwise.
- `jax.nn.leaky_relu` takes the slope of its right side at zero.
- Equinox's batch norm corrects its running statistics for their start, so it is written out here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from dropbench.network import BatchNorm, Dense, Dropout

Tensor = Any


class Call(NamedTuple):
    """What an operation needs besides its inputs."""

    own: dict[str, Tensor]  # its weights by role. In training, it puts its new running statistics here.
    key: Tensor | None  # of its masks. There is none at inference.

    @property
    def training(self) -> bool:
        return self.key is not None


def dense(layer: Dense, call: Call, x: Tensor) -> Tensor:
    product = x @ call.own["weight"]
    return product + call.own["bias"] if layer.bias else product


def dropout(layer: Dropout, call: Call, x: Tensor) -> Tensor:
    if call.training and layer.rate == 1:
        return jnp.zeros_like(x)
    module = eqx.nn.Dropout(layer.rate, inference=not call.training)
    if layer.shared_along is None:
        return module(x, key=call.key)
    shared = layer.shared_axes(x.shape[1:])
    return x * module(jnp.ones([1 if axis in shared else size for axis, size in enumerate(x.shape)]), key=call.key)


def batch_norm(layer: BatchNorm, call: Call, x: Tensor) -> Tensor:
    own = call.own
    mean, variance = (x.mean(0), x.var(0)) if call.training else (own["mean"], own["variance"])
    if call.training:
        for role, statistic in (("mean", mean), ("variance", variance)):
            own[role] = layer.momentum * own[role] + (1 - layer.momentum) * statistic
    return (x - mean) * jax.lax.rsqrt(variance + layer.epsilon) * own.get("scale", 1) + own.get("shift", 0)


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "dense": dense,
    "dropout": dropout,
    "batch_norm": batch_norm,
    "relu": lambda layer, call, x: jax.nn.relu(x),
    "leaky_relu": lambda layer, call, x: jnp.where(x > 0, x, layer.slope * x),
    "tanh": lambda layer, call, x: jnp.tanh(x),
    "sigmoid": lambda layer, call, x: jax.nn.sigmoid(x),
    "gelu": lambda layer, call, x: jax.nn.gelu(x, approximate=False),
}
