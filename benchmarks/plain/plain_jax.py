"""The experiments in JAX by hand: `vmap` over models, `scan` over steps, and all of the training in one program.

With --threads, the variants also train side by side, one program on each core.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

if "--threads" in sys.argv:
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import CASES, Setting, accuracy, splits

jax.config.update("jax_threefry_partitionable", False)  # draws masks a quarter faster on a CPU


def drawn(setting: Setting, models: int, rows: int) -> tuple:
    """First weights, each epoch's order and the masks' keys. NumPy draws them sooner than XLA would compile for it."""
    random = np.random.default_rng(0)
    weights = []
    for inputs, units in pairwise(setting.widths):
        shapes = (models, inputs, units), (models, units)
        weights.append([random.uniform(-1, 1, shape).astype(np.float32) / inputs**0.5 for shape in shapes])
    epochs, steps = (models, setting.epochs), -(-rows // setting.batch_size)
    orders = (
        random.permuted(np.tile(np.arange(rows, dtype=np.int32), (*epochs, 1)), axis=-1) if setting.shuffle else None
    )
    return weights, orders, random.integers(2**32, size=(*epochs, steps, len(setting.rates), 2), dtype=np.uint32)


def scores(setting: Setting, weights: list, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
    for place, ((matrix, bias), rate) in enumerate(zip(weights, setting.rates, strict=True)):
        x = jax.nn.relu(x) if place else x
        if rate and keys is not None:
            x = jnp.where(jax.random.bernoulli(keys[place], 1 - rate, x.shape), x / (1 - rate), 0)
        x = x @ matrix + bias
    return x


def trained_scores(setting: Setting, draws: tuple, x: jax.Array, y: jax.Array, x_test: jax.Array) -> jax.Array:
    weights, orders, keys = draws
    adam = setting.optimizer == "adam"
    optimizer = (
        optax.adam(setting.learning_rate, eps=1e-7) if adam else optax.sgd(setting.learning_rate, setting.momentum)
    )
    steps = -(-len(x) // setting.batch_size)
    # A short last batch is filled with rows that do not count, so that one program takes every step.
    places = np.arange(steps * setting.batch_size).reshape(steps, -1)
    shares = (places < len(x)) / (places < len(x)).sum(1, keepdims=True)
    in_order = places % len(x)

    def loss(weights: list, x: jax.Array, y: jax.Array, share: jax.Array, keys: jax.Array) -> jax.Array:
        own = scores(setting, weights, x, keys)
        if own.shape[-1] == 1:
            return optax.sigmoid_binary_cross_entropy(own, y)[:, 0] @ share
        return optax.softmax_cross_entropy(own, jax.nn.one_hot(y, own.shape[-1])) @ share

    def step(state: tuple, batch: tuple) -> tuple:
        if setting.shuffle:
            rows, *rest = batch
            batch = x[rows], y[rows], *rest
        changes, optimizer_state = optimizer.update(jax.grad(loss)(state[0], *batch), state[1])
        return (optax.apply_updates(state[0], changes), optimizer_state), None

    fixed = () if setting.shuffle else (x[in_order], y[in_order])

    def epoch(state: tuple, order_and_keys: tuple) -> tuple:
        order, keys = order_and_keys
        return jax.lax.scan(step, state, (*(fixed or [order[in_order]]), shares, keys))

    state, _ = jax.lax.scan(epoch, (weights, optimizer.init(weights)), (orders, keys))
    return scores(setting, state[0], x_test)


def train(case: str, repeats: int) -> float:
    setting, every = CASES[case], splits(case, repeats)
    if len(every) == 1:
        ((x, y, x_test, y_test),) = every
        draws, program = (
            jax.tree.map(lambda array: array[0], drawn(setting, 1, len(x))),
            partial(trained_scores, setting),
        )
    else:  # vmap needs one shape, so each fold is cut to the shortest
        parts = zip(*every, strict=True)
        x, y, x_test, y_test = (np.stack([each[: min(map(len, part))] for each in part]) for part in parts)
        draws, program = drawn(setting, *x.shape[:2]), jax.vmap(partial(trained_scores, setting))
    return accuracy(np.asarray(jax.jit(program)(draws, x, y, x_test)), y_test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--threads", action="store_true")
    options = parser.parse_args()
    with ThreadPoolExecutor(len(options.cases) if options.threads else 1) as threads:
        accuracies = dict(
            zip(options.cases, threads.map(lambda case: train(case, options.repeats), options.cases), strict=True)
        )
    print(json.dumps({"untimed_seconds": 0.0, "accuracy": accuracies, "version": jax.__version__}))
