"""Rows to run a model on, of the kinds and the sizes that it can take."""

import numpy as np

from dropbench.network import Array, Model
from dropbench.network.operations.arithmetic import Affine
from dropbench.porting.pairing import input_views
from dropbench.porting.portable import Portable

KINDS = 4


def code_limits(network: Portable) -> Array:
    try:
        return network.model.code_limits
    except ValueError:  # its codes are computed, which is an obstacle
        return np.zeros(network.model.inputs, np.int64)


def fitted_to(network: Portable, x: Array, random: np.random.Generator) -> Array:
    """`x` with whole numbers in the inputs that take them, and with codes where an embedding reads."""
    x = x.copy()
    for view, slot in zip(input_views(network), network.inputs, strict=True):
        if np.dtype(slot.dtype).kind in "iub":
            has_unknown = network.model.has("unknown")  # which may well read them as codes
            most = 2 if has_unknown or slot.dtype == "bool" else 256 if slot.dtype == "uint8" else 10
            x[:, view.ravel()] = random.integers(most, size=(len(x), view.size))
    limits = code_limits(network)
    x[:, limits > 0] = random.integers(limits[limits > 0], size=(len(x), np.count_nonzero(limits)))
    return x


def generated(network: Portable, rows: int, random: np.random.Generator, first_kind: int = 0) -> Array:
    """Rows of four kinds in turn: normal, pixel-like, sparse and large."""
    x = random.standard_normal((rows, network.model.inputs), np.float32)
    pixels, sparse, large = (x[(kind - first_kind) % KINDS :: KINDS] for kind in range(1, KINDS))
    pixels[:] = random.random(pixels.shape)
    sparse[random.random(sparse.shape) > 0.3] = 0
    large *= 10
    return fitted_to(network, _before_scaling(network.model, x), random)


def _before_scaling(model: Model, x: Array) -> Array:
    """The rows that become `x` in a model that begins by scaling its input, as from pixels of 0 to 255."""
    scalings = []
    for index, layer in enumerate(model.layers if len(model.named_inputs) == 1 else ()):
        if not isinstance(layer, Affine) or model.sources[index] != (index - 1,):
            break
        scalings.append(layer.constants(model.input_shape(index)))
    for times, plus in reversed(scalings):
        x = ((model.split(x)[-1] - plus) / np.where(times, times, 1)).reshape(x.shape).astype(np.float32)
    return x


def rows_within(values: float, network: Portable, fewest: int, most: int) -> int:
    """How many rows make about so many values in all the layers."""
    return int(np.clip(values // sum(network.model.widths), fewest, most))
