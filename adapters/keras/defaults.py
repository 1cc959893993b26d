from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from dropbench.network import Array


def dense(inputs: int, units: int) -> tuple[Array, Array]:
    layer = keras.layers.Dense(units)
    layer.build((None, inputs))
    return layer.kernel.numpy(), layer.bias.numpy()


def dropout(x: Array, rate: float, force_training: bool) -> Array:
    layer = keras.layers.Dropout(rate)
    return (layer(x, training=True) if force_training else layer(x)).numpy()


def optimizer(kind: str, start: float, **settings: float) -> Callable[[float, float], float]:
    weight = keras.Variable([start])
    own = {"sgd": keras.optimizers.SGD, "adam": keras.optimizers.Adam, "rmsprop": keras.optimizers.RMSprop}[kind](
        **settings
    )

    def step(gradient: float, rate: float) -> float:
        own.learning_rate = rate
        own.apply([tf.constant([gradient])], [weight])
        return weight.numpy().item()

    return step


def first_rate(schedule: Callable[[int], float]) -> float:
    class Schedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step: Any) -> float:
            return schedule(int(step.numpy()))

    weight = keras.Variable([0.0])
    keras.optimizers.SGD(Schedule()).apply([tf.constant([-1.0])], [weight])
    return weight.numpy().item()


def loss(kind: str, scores: Array, y: Array) -> tuple[Array, Array]:
    own = {
        "squared": keras.losses.MeanSquaredError(),
        "binary": keras.losses.BinaryCrossentropy(from_logits=True),
        "from_logits": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    }[kind]
    given = tf.Variable(scores)
    with tf.GradientTape() as tape:
        value = own(y, tf.identity(given))
    return value.numpy(), tape.gradient(value, given).numpy()


def batch_norm(x: Array) -> tuple[Array, Array, Array]:
    layer = keras.layers.BatchNormalization()
    return layer(x, training=True).numpy(), layer.moving_mean.numpy(), layer.moving_variance.numpy()


def leaky_relu(x: Array) -> dict[str, Array]:
    return {"layer": keras.layers.LeakyReLU()(x).numpy(), "function": keras.activations.leaky_relu(x).numpy()}


def batches(x: Array, size: int) -> list[Array]:
    seen = []

    class Recorder(keras.Model):
        def call(self, batch: Any) -> Any:
            return batch

        def train_step(self, batch: Any) -> dict:
            seen.append(batch.numpy())
            return {"loss": 0.0}

    model = Recorder()
    model.compile(run_eagerly=True)
    model.fit(x, batch_size=size, verbose=0)
    return seen


def max_norm(weight: Array, limit: float) -> Array:
    return keras.constraints.MaxNorm(limit)(weight).numpy()
