from collections.abc import Callable
from functools import cache, partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

from dropbench.network import Array

from .programs import FOR_FEW_CALLS

# Run eagerly, each operation would be compiled by itself.
_compiled = partial(jax.jit, compiler_options=FOR_FEW_CALLS)


def dense(inputs: int, units: int) -> tuple[Array, Array]:
    layer = _compiled(lambda: eqx.nn.Linear(inputs, units, key=jax.random.key(0)))()
    return np.asarray(layer.weight), np.asarray(layer.bias)


def dropout(x: Array, rate: float, force_training: bool) -> Array:
    layer, inference = eqx.nn.Dropout(rate), False if force_training else None
    return np.asarray(_compiled(lambda x: layer(x, key=jax.random.key(0), inference=inference))(x))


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
    make = optax.adamw if "weight_decay" in settings else getattr(optax, kind)  # optax.adam takes no decay

    def update(weight: Any, state: Any, gradient: Any, rate: Any) -> tuple[Any, Any]:
        change, state = make(rate, **settings).update(gradient, state, weight)
        return optax.apply_updates(weight, change), state

    return _compiled(make(1.0, **settings).init), _compiled(update)


def first_rate(schedule: Callable[[int], float]) -> float:
    own = optax.sgd(schedule)
    return -_compiled(lambda one: own.update(one, own.init(one))[0])(1.0).item()


def loss(kind: str, scores: Array, y: Array) -> tuple[Array, Array]:
    function = {
        "squared": optax.squared_error,
        "binary": optax.sigmoid_binary_cross_entropy,
        "from_logits": optax.softmax_cross_entropy_with_integer_labels,
    }[kind]
    both = _compiled(lambda given: (function(given, y), jax.grad(lambda each: function(each, y).sum())(given)))
    return jax.device_get(both(scores))


def batch_norm(x: Array) -> tuple[Array, Array, Array]:
    def first_call(x: Array) -> tuple[Array, Array, Array]:
        layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "rows", mode="batch")
        output, after = jax.vmap(lambda row: layer(row, state), out_axes=(0, None), axis_name="rows")(x)
        return output, *after.get(layer.batch_state_index)

    return jax.device_get(_compiled(first_call)(x))


def leaky_relu(x: Array) -> dict[str, Array]:
    return {"function": np.asarray(_compiled(jax.nn.leaky_relu)(x))}
