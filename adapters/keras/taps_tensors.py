"""TensorFlow's tensors and variables, as the watcher reads them."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dropbench.network import Array
from dropbench.scripts.events import Framework


def array(tensor: Any) -> Array:
    if isinstance(tensor, tf.IndexedSlices):
        dense = np.zeros(tensor.dense_shape.numpy(), tensor.dtype.as_numpy_dtype)
        np.add.at(dense, tensor.indices.numpy(), tensor.values.numpy())
        return dense
    found = np.array(tensor)
    return found.astype(np.float16) if found.dtype.name == "bfloat16" else found


KERAS = Framework("keras", array)


def tensors_in(value: Any) -> list:
    return [each for each in tf.nest.flatten(value) if isinstance(each, tf.Tensor | np.ndarray)]


def stored(variable: Any) -> Any:
    """TensorFlow's own variable, which scripts may pass in place of Keras'."""
    return variable._value if isinstance(variable, keras.Variable) else variable
