"""Every operation, by family. Declaring a class with a `kind` in one of these files is all that registers it."""

from dropbench.network.operations import (
    activations,
    arithmetic,
    arrangement,
    convolution,
    dense,
    noise,
    normalization,
    pooling,
    unknown,
)

__all__ = [
    "activations",
    "arithmetic",
    "arrangement",
    "convolution",
    "dense",
    "noise",
    "normalization",
    "pooling",
    "unknown",
]
