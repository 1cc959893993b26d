from collections.abc import Callable
from functools import cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from dropbench.network import Array


def dense(inputs: int, units: int) -> tuple[Array, Array]:
    layer = eqx.nn.Linear(inputs, units, key=jax.random.key(0))
    return np.asarray(layer.weight), np.asarray(layer.bias)


def dropout(x: Array, rate: float, force_training: bool) -> Array:
    layer = eqx.filter_jit(eqx.nn.Dropout(rate))
    return np.asarray(layer(x, key=jax.random.key(0), inference=False if force_training else None))


def optimizer(kind: str, start: float, **settings: float) -> Callable[[float, float], float]:
    first, update = _programs(kind, **settings)
    weight = np.float32(start)
    state = first(weight)

    def step(gradient: float, rate: float) -> float:
        nonlocal weight, state
        weight, state = update(weight, state, np.float32(gradient), rate)
        return weight.item()

    return step


@cache
def _programs(kind: str, **settings: float) -> tuple[Callable, Callable]:
    """Run eagerly, each of an optimizer's operations would be compiled by itself."""
    make = optax.adamw if "weight_decay" in settings else getattr(optax, kind)  # optax.adam takes no decay

    def update(weight: Any, state: Any, gradient: Any, rate: Any) -> tuple[Any, Any]:
        change, state = make(rate, **settings).update(gradient, state, weight)
        return optax.apply_updates(weight, change), state

    return jax.jit(make(1.0, **settings).init), jax.jit(update)


def first_rate(schedule: Callable[[int], float]) -> float:
    own, one = optax.sgd(schedule), jnp.float32(1)
    return -own.update(one, own.init(one))[0].item()


def loss(kind: str, scores: Array, y: Array) -> tuple[Array, Array]:
    function = {
        "squared": optax.squared_error,
        "binary": optax.sigmoid_binary_cross_entropy,
        "from_logits": optax.softmax_cross_entropy_with_integer_labels,
    }[kind]
    both = jax.jit(lambda given: (function(given, y), jax.grad(lambda each: function(each, y).sum())(given)))
    return jax.device_get(both(scores))


def batch_norm(x: Array) -> tuple[Array, Array, Array]:
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "rows", mode="batch")
    output, state = jax.jit(jax.vmap(lambda row: layer(row, state), out_axes=(0, None), axis_name="rows"))(x)
    return jax.device_get((output, *state.get(layer.batch_state_index)))


def leaky_relu(x: Array) -> dict[str, Array]:
    return {"function": np.asarray(jax.nn.leaky_relu(x))}
