"""Keras on TensorFlow. Jobs reach these modules as attributes of `host.framework`."""

from ..compatibility import prepare_keras

prepare_keras()

from . import defaults, loops, reader, writer  # noqa: E402
from .adapter import KerasAdapter  # noqa: E402

__all__ = ["KerasAdapter", "defaults", "loops", "reader", "writer"]
