"""scikit-learn's multi-layer perceptrons, as a source for `port` and `compare`."""

from . import reader

__all__ = ["reader"]
