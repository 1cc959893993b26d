"""Layers that Keras lacks. A port copies the source of those that it uses."""

from typing import Any

import keras


class HeldBatchNormalization(keras.layers.BatchNormalization):
    """Uses its running statistics in training too."""

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        return super().call(inputs, training=False, mask=mask)


class WideGaussianNoise(keras.layers.GaussianNoise):
    """Keras's own layer refuses a standard deviation above 1."""

    def __init__(self, stddev: float, **options: Any) -> None:
        super().__init__(1.0, **options)
        self.stddev = stddev
