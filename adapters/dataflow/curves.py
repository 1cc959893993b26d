"""Knows an activation by its values, however it was spelled out in simpler operators."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from dropbench.network import Activation, Array
from dropbench.network.operations.activations import CURVES
from dropbench.porting.portable import setting

from .program import Read, Value, read

Pointwise = Mapping[str, Callable[..., Array]]  # operators as NumPy functions of their inputs and settings

FAR = np.geomspace(1e-3, 1e6, 40)
POINTS = np.concatenate([[-1.0, 0.25], np.arange(-8, 8, 0.125), FAR, -FAR])
TOLERANCE = 2e-7  # for constants that were stored in float32
MOST_OPERATORS = 12


def as_activation(value: Value, pointwise: Pointwise) -> Read | None:
    """The activation that gives `value`, from the nearest value before it for which there is one."""
    for source in _before(value, pointwise):
        with np.errstate(all="ignore"):
            curve = _evaluated(value, pointwise, {source: POINTS})
        if curve is None or not np.isfinite(curve).all() or source.array.shape != value.array.shape:
            continue
        for layer in _candidates(curve):
            if (np.abs(CURVES[layer.kind](layer, POINTS)[0] - curve) <= TOLERANCE * np.maximum(np.abs(curve), 1)).all():
                return read(source, layer)
    return None


def _before(value: Value, pointwise: Pointwise) -> list[Value]:
    found = [value]
    for each in found:
        is_inside = each is value or not each.ends_layer
        if is_inside and each.call and each.call.operator in pointwise and len(found) <= MOST_OPERATORS:
            found += [one for one in dict.fromkeys(each.call.given) if one.varies and one not in found]
    return found[1:]


def _evaluated(value: Value, pointwise: Pointwise, known: dict[Value, Array], depth: int = 0) -> Array | None:
    if value in known:
        return known[value]
    if not value.varies:
        return value.array.astype(float).reshape(()) if value.array.size == 1 and not value.trained else None
    call = value.call
    if call is None or call.operator not in pointwise or depth > MOST_OPERATORS or (depth and value.ends_layer):
        return None
    inputs = []
    for given in call.inputs:
        inputs.append(given and _evaluated(given, pointwise, known, depth + 1))
        if given and inputs[-1] is None:
            return None
    try:
        known[value] = pointwise[call.operator](*inputs, **call.settings)
    except (KeyError, TypeError):  # a setting that the formula does not know
        return None
    return known[value]


def _candidates(curve: Array) -> Iterator[Activation]:
    for kind in ("relu", "relu6", "selu", "silu", "gelu", "tanh_gelu", "hard_swish", "hard_sigmoid"):
        yield Activation(kind=kind)
    if 0 < (slope := -curve[0]) < 1:
        yield Activation(kind="leaky_relu", slope=setting(slope))
    if (alpha := 4 * (curve[1] - 0.5)) > 0:
        yield Activation(kind="hard_sigmoid", alpha=setting(alpha))
