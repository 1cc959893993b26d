from collections.abc import Callable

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
    return np.asarray(eqx.nn.Dropout(rate)(x, key=jax.random.key(0), inference=False if force_training else None))


def optimizer(kind: str, start: float, **settings: float) -> Callable[[float, float], float]:
    # optax.adam takes no weight decay.
    make = optax.adamw if "weight_decay" in settings else getattr(optax, kind)
    weight = jnp.float32(start)
    state = make(1.0, **settings).init(weight)

    def step(gradient: float, rate: float) -> float:
        nonlocal weight, state
        change, state = make(rate, **settings).update(jnp.float32(gradient), state, weight)
        weight = optax.apply_updates(weight, change)
        return weight.item()

    return step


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
    output, state = jax.vmap(layer, in_axes=(0, None), out_axes=(0, None), axis_name="rows")(x, state)
    return jax.device_get((output, *state.get(layer.batch_state_index)))


def leaky_relu(x: Array) -> dict[str, Array]:
    return {"function": np.asarray(jax.nn.leaky_relu(x))}
