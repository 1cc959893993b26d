"""Each operation in MXNet's terms: how it is written, as inside `hybrid_forward`, and how its operators are read."""

from . import activations, arithmetic, arrangement, convolution, dense, noise, normalization, pooling
from .table import ATTRIBUTES, NAMES, READERS, TABLE

__all__ = [
    "ATTRIBUTES",
    "NAMES",
    "READERS",
    "TABLE",
    "activations",
    "arithmetic",
    "arrangement",
    "convolution",
    "dense",
    "noise",
    "normalization",
    "pooling",
]
