"""Operators that only pick, copy and arrange values."""

from typing import Any

import numpy as np

from dropbench.network.operations.arrangement import Flatten
from dropbench.network.operations.dense import Embedding

from ...dataflow import forms
from ...dataflow.program import Read, Value, read
from ...readers import require
from .table import READERS, constant

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# The ways to place and round a coordinate that repeat each value, at any whole factor.
REPEATING = {
    "asymmetric": ("floor",),
    "tf_half_pixel_for_nn": ("floor",),
    "half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
    "pytorch_half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
}


@READERS.reads("Identity", "Expand")
def _identity(y: Value, x: Value, shape: Value | None = None) -> Read:
    return forms.broadcast(y, x)


@READERS.reads("Cast", "CastLike")
def _cast(y: Value, x: Value, like: Value | None = None, *, to: int = 0, saturate: int = 1) -> Read:
    both_whole = x.array.dtype.kind in "iu" and y.array.dtype.name in ("int32", "int64")
    require(y.array.dtype == np.float32 or both_whole, f"to {y.array.dtype}")
    return read(x)


@READERS.reads(*RESHAPES)
def _reshape(
    y: Value, x: Value, shape: Value | None = None, *, axis: int = 1, axes: Any = (), allowzero: int = 0
) -> Read:
    return forms.reshaped(y, x)


@READERS.composes(*RESHAPES)
def _reshape_through_other_rows(y: Value) -> Read | None:
    """A file for one row at a time may drop the batch's axis, and bring it back."""
    x = y.made_by.given[0]
    while x.call and x.call.operator in RESHAPES and x.array.shape[:1] != y.array.shape[:1]:
        x = x.call.given[0]
    return None if x is y.made_by.given[0] else forms.reshaped(y, x)


@READERS.reads("Transpose")
def _transpose(y: Value, x: Value, *, perm: tuple[int, ...] = ()) -> Read:
    return forms.transposed(x, perm)


@READERS.reads("Split")
def _split(
    y: Value, x: Value, sizes: Value | None = None, *, axis: int = 0, split: Any = (), num_outputs: int = 0
) -> Read:
    return forms.split(y, x, axis)


@READERS.reads("Slice")
def _slice(y: Value, x: Value, *given: Value | None, starts: Any = (), ends: Any = (), axes: Any = None) -> Read:
    starts, ends, axes, steps = map(constant, (*given, *[None] * 4), (starts, ends, axes, None))
    spans = map(slice, starts, ends, steps or [1] * len(starts))
    return forms.sliced(y, x, dict(zip(axes or range(len(starts)), spans, strict=True)))


@READERS.reads("Gather")
def _gather(y: Value, x: Value, places: Value, *, axis: int = 0) -> Read:
    if not x.varies:
        require(x.rank == 2 and axis == 0, "from something other than a table")
        after = [Flatten()] if places.rank == 1 else []
        return read(places, Embedding(entries=len(x.array), units=x.shape[0]), *after, table=x)
    chosen = np.ravel(constant(places, None)) % x.array.shape[axis]
    require(chosen.size and (np.diff(chosen) == 1).all(), "of places that do not follow one another")
    return forms.sliced(y, x, {axis: slice(int(chosen[0]), int(chosen[-1]) + 1)})


@READERS.composes("Gather")
def _embedding_of_floats(y: Value) -> Read | None:
    """Keras gives an embedding its codes as floats."""
    found, codes = READERS.of_call(y), y.made_by.given[1]
    if found.weights and codes.call and codes.call.operator == "Cast":
        return found._replace(sources=(codes.call.given[0],))
    return None


@READERS.reads("Pad")
def _pad(y: Value, x: Value, *given: Value | None, pads: Any = (), value: float = 0, mode: str = "constant") -> Read:
    pads, value, axes = map(constant, (*given, *[None] * 3), (pads, value, range(x.rank)))
    require(mode == "constant" or not any(pads), f"with mode={mode}")
    require(not np.any(value), f"with the value {value}")
    pairs = {axis % x.rank: (pads[number], pads[len(axes) + number]) for number, axis in enumerate(axes)}
    return forms.padded(x, tuple(pairs.get(axis, (0, 0)) for axis in range(x.rank)))


@READERS.reads("Upsample", "Resize")
def _upsample(
    y: Value,
    x: Value,
    *given: Value | None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    scales: Any = (),
    axes: Any = (),
    keep_aspect_ratio_policy: str = "",
    antialias: int = 0,  # this and the rest do nothing to the nearest value
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Read:
    require(mode == "nearest", f"with mode={mode}")
    repeats = nearest_mode in REPEATING.get(coordinate_transformation_mode, ())
    require(repeats, f"with {coordinate_transformation_mode} coordinates and nearest_mode={nearest_mode}")
    return forms.upsampled(y, x)
