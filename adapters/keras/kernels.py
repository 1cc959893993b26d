"""A way around a kernel of TensorFlow that can crash the process."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops


def safe_gradients() -> AbstractContextManager[Any]:
    """For a strided 1x1 convolution of few channels, oneDNN writes out of bounds (uxlfoundation/oneDNN 6035).

    The kernel's gradient is the same without a stride on just those values that the stride picks.
    """
    real = gen_nn_ops.conv2d_backprop_filter

    def unstrided(x: Any, kernel_shape: Any, delta: Any, strides: list[int], **options: Any) -> Any:
        sizes = tf.get_static_value(kernel_shape)
        if sizes is not None and max(sizes[:2]) == 1 < max(strides) and not options["explicit_paddings"]:
            x, strides = x[tuple(slice(None, None, step) for step in strides)], [1] * len(strides)
        return real(x, kernel_shape, delta, strides=strides, **options)

    return patch.object(gen_nn_ops, "conv2d_backprop_filter", unstrided)
