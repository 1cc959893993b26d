"""The user's own rows, and the shapes that the user gives."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dropbench.datasets.tables import read_inputs
from dropbench.errors import UsageError, brief
from dropbench.network import Array, Shape
from dropbench.paths import no_file
from dropbench.porting.generating import code_limits
from dropbench.porting.pairing import input_views
from dropbench.porting.portable import Portable, check_size


def parse_shapes(given: Any) -> list[Shape] | None:
    """One shape or a list with one for each input. Each is a number, a tuple, or text such as '3,224,224'."""
    if given is None:
        return None
    is_one = not isinstance(given, list | tuple) or all(isinstance(size, int | np.integer) for size in given)
    shapes = []
    for each in [given] if is_one else given:
        sizes = [size for size in re.split(r"[\s,x×]+", str(each).strip("()[] ")) if size]
        if not all(re.fullmatch(r"[1-9][0-9]{0,9}", size) for size in sizes):
            raise UsageError(
                f"--input-shape: give the sizes of one row, without the batch, as in 3,224,224; not {each}"
            )
        shapes.append(tuple(map(int, sizes)))
        check_size(inputs=math.prod(shapes[-1]))
    return shapes


def own_arrays(data: Any) -> dict[str, Array] | None:
    """The arrays that `data` holds, by name. A table has none, as it can only be read once the width is known."""
    if data is None or (isinstance(data, str | Path) and Path(data).suffix.lower() not in (".npy", ".npz")):
        return None
    if isinstance(data, str | Path) and not Path(data).is_file():
        raise UsageError(f"--data: {no_file(Path(data))}")
    try:
        if isinstance(data, str | Path):
            data = np.load(data, allow_pickle=False)
        if isinstance(data, tuple) or (isinstance(data, list) and len({np.shape(each) for each in data}) > 1):
            data = {str(number): each for number, each in enumerate(data)}
        return {name: np.asarray(each) for name, each in (data if isinstance(data, Mapping) else {"": data}).items()}
    except Exception as error:
        raise UsageError(f"--data cannot be read as arrays: {brief(error)}") from None


def shapes_of(arrays: dict[str, Array] | None) -> list[list[Shape]]:
    """What the arrays suggest for a model's inputs: all of them in order, or one of them, the widest first."""
    shapes = [array.shape[1:] for array in (arrays or {}).values() if array.ndim and array.size]
    alone = [[shape] for shape in sorted(set(shapes), key=math.prod, reverse=True) if shape]
    return [*alone, shapes] if len(shapes) > 1 else alone


def own_rows(data: Any, arrays: dict[str, Array] | None, network: Portable, other: Portable) -> Array:
    """The user's rows, flat, for `network`. Images may also come in the layout that `other` takes."""
    width = network.model.inputs
    if data is None:
        return np.empty((0, width), np.float32)
    parts = _chosen(arrays, network) if arrays else [read_inputs(Path(data), width)]
    if len(parts) == len(network.inputs) == len(other.inputs):
        parts = [_in_layout(*each) for each in zip(parts, input_views(network), input_views(other), strict=True)]
    try:
        with np.errstate(over="ignore"):
            rows = np.concatenate([np.asarray(part, np.float32).reshape(len(part), -1) for part in parts], 1)
    except (TypeError, ValueError):
        raise UsageError(f"--data needs {width} numbers in each row, which the model takes") from None
    if not (finite := np.isfinite(rows).all(1)).all():
        row = finite.argmin() + 1
        raise UsageError(f"--data: row {row} has a missing or infinite value; give the inputs as the model gets them")
    limits = code_limits(network)
    codes, limits = rows[:, limits > 0], limits[limits > 0]
    if (wrong := ((codes < 0) | (codes >= limits) | (codes % 1 != 0)).any(1)).any():
        raise UsageError(f"--data: row {wrong.argmax() + 1} has a code that the model's embedding has no entry for")
    return rows


def _chosen(arrays: dict[str, Array], network: Portable) -> list[Array]:
    slots, width = network.inputs, network.model.inputs
    usable = {name: array for name, array in arrays.items() if array.ndim and len(array)}
    if all(slot.name in usable for slot in slots):
        usable = {slot.name: usable[slot.name] for slot in slots}
    if [array[0].size for array in usable.values()] == [math.prod(slot.shape) for slot in slots]:
        return list(usable.values())
    if fitting := [usable[name] for name in sorted(usable) if usable[name].ndim > 1 and usable[name][0].size == width]:
        return [min(fitting, key=len)]  # of a training and a test part, the test part
    shapes = " and ".join(str(slot.shape) for slot in slots)
    raise UsageError(f"--data has no array with {width} values in each row; the model takes rows of shape {shapes}")


def _in_layout(rows: Array, ours: Array, theirs: Array) -> Array:
    """Reshaping an image into another layout would scramble it."""
    shape = rows.shape[1:]
    if min(len(shape), ours.ndim) < 2 or [n for n in shape if n > 1] == [n for n in ours.shape if n > 1]:
        return rows
    for moved in (np.moveaxis(rows, 1, -1), np.moveaxis(rows, -1, 1)) if shape == theirs.shape else ():
        if moved.shape[1:] == ours.shape:
            return moved
    raise UsageError(f"--data has rows of shape {shape}, and the model takes {ours.shape}; move the axes")
