"""The tuned layers: a stack of dense networks as one."""

from typing import Any

import keras
import tensorflow as tf

from dropbench.network import BatchNorm, Dense, Dropout, Operation


class StackedDense(keras.layers.Layer):
    def __init__(self, units: int, use_bias: bool) -> None:
        super().__init__()
        self.units, self.use_bias = units, use_bias

    def build(self, shape: tuple[int, ...]) -> None:
        self.kernel = self.add_weight((shape[0], shape[-1], self.units), "zeros")
        self.bias = self.add_weight((shape[0], 1, self.units), "zeros") if self.use_bias else None

    def call(self, x: Any) -> Any:
        product = tf.matmul(x, self.kernel)
        return product + self.bias if self.use_bias else product


class StackedBatchNorm(keras.layers.BatchNormalization):
    """Each unit of each model is a channel of its own."""

    def build(self, shape: tuple[int, ...]) -> None:
        super().build((None, shape[0] * shape[-1]))
        self.input_spec = None

    def call(self, x: Any, training: bool | None = None) -> Any:
        models, _, units = x.shape
        channels = tf.reshape(tf.transpose(x, (1, 0, 2)), (-1, models * units))
        return tf.transpose(tf.reshape(super().call(channels, training), (-1, models, units)), (1, 0, 2))


def stacked_layer(layer: Operation, shape: tuple[int, ...], models: int, seed: int) -> keras.Layer | None:
    """None where the ordinary layer serves."""
    if isinstance(layer, Dense):
        return StackedDense(layer.units, layer.bias)
    if isinstance(layer, BatchNorm):
        return StackedBatchNorm(momentum=layer.momentum, epsilon=layer.epsilon, center=layer.shift, scale=layer.scale)
    if isinstance(layer, Dropout) and (shared := layer.shared_axes(shape)):
        return keras.layers.Dropout(layer.rate, (models, 1, None) if shared == (0,) else (models, None, 1), seed=seed)
    return None
