"""Functions of each value alone, and softmax."""

from typing import Any

import numpy as np
from keras import layers

from dropbench.network.operations.activations import Activation, PReLU, Softmax

from ...code import Code, Site, called, inline, unless
from ...readers import Unsupported, require, shortest
from .table import TABLE, Read, Seen, reads

KERAS_NAMES = {"hard_swish": "hard_silu"}  # the others have the spec's names
WITHOUT_SETTINGS: dict[str, Any] = {
    **{"Relu": "relu", "Relu6": "relu6", "Tanh": "tanh", "Sigmoid": "sigmoid", "Softplus": "softplus"},
    **{"Elu": "elu", "Selu": "selu", "silu": "silu", "hard_sigmoid": "hard_sigmoid", "hard_silu": "hard_swish"},
}


@TABLE.writes(Activation)
def _activation(layer: Activation, site: Site) -> Code:
    match layer.kind:
        case "relu":
            return Code("layers.ReLU()")
        case "leaky_relu":
            return Code(called("layers.LeakyReLU", negative_slope=layer.slope))
        case "elu":
            return Code(called("layers.ELU", alpha=unless(1, layer.own_alpha)))
        case "tanh_gelu":
            return inline("ops.gelu({0}, approximate=True)")
        case "hard_sigmoid" if layer.own_alpha != 1 / 6:
            return inline(f"ops.clip({{0}} * {layer.own_alpha} + 0.5, 0, 1)")
        case kind:
            return Code(called("layers.Activation", KERAS_NAMES.get(kind, kind)))


@reads(*WITHOUT_SETTINGS)
def _read_activation(seen: Seen) -> Activation:
    return Activation(kind=WITHOUT_SETTINGS[str(seen.call.kind)])


@reads("gelu")
def _read_gelu(seen: Seen) -> Activation:
    return Activation(kind="tanh_gelu" if seen.call.options["approximate"] else "gelu")


@reads("elu")
def _read_elu(seen: Seen) -> Activation:
    return Activation(kind="elu", alpha=unless(1, shortest(seen.call.options["alpha"])))


def _leaky(slope: float) -> Activation:
    return Activation(kind="leaky_relu", slope=shortest(slope)) if slope else Activation(kind="relu")


@reads("LeakyRelu")
def _read_leaky_relu(seen: Seen) -> Activation:
    return _leaky(seen.call.options["alpha"])


@reads(layers.ReLU, settings="negative_slope max_value")
def _read_relu(seen: Seen) -> Activation:
    slope, top = seen.layer.negative_slope, seen.layer.max_value
    if top is None:
        return _leaky(slope)
    require(top == 6 and not slope, f"with max_value={top} and negative_slope={slope}")
    return Activation(kind="relu6")


@reads("Maximum")
def _read_clip(seen: Seen) -> Read:
    """A clip is a minimum and then a maximum."""

    def operands(tensor: Any, *kinds: str) -> tuple[Any, float]:
        call = seen.values.maker(tensor, *kinds)
        if call is None or (constant := seen.values.constant(call.arguments[1])).size != 1:
            raise Unsupported
        return call.arguments[0], shortest(constant.item())

    x, lowest = operands(seen.call.outputs[0], "Maximum")
    require(lowest == 0, f"with {lowest}")
    if not seen.values.maker(x, "Minimum"):
        return Read([Activation(kind="relu")])
    x, highest = operands(x, "Minimum")
    if highest == 6:
        return Read([Activation(kind="relu6")], [x])
    x, plus = operands(x, "AddV2", "add")
    x, times = operands(x, "Mul")
    require((highest, plus) == (1, 0.5))
    return Read([Activation(kind="hard_sigmoid", alpha=times)], [x])


@TABLE.writes(PReLU)
def _prelu(layer: PReLU, site: Site) -> Code:
    sizes = zip(layer.slope_shape(site.shape), site.shape, strict=True)
    shared = [axis for axis, (own, whole) in enumerate(sizes, start=1) if own != whole]
    return Code(called("layers.PReLU", shared_axes=shared or None))


@reads(layers.PReLU, settings="shared_axes")
def _read_prelu(seen: Seen) -> PReLU:
    return PReLU(axes=tuple(axis for axis, size in enumerate(seen.layer.alpha.shape, start=1) if size > 1))


@TABLE.writes(Softmax)
def _softmax(layer: Softmax, site: Site) -> Code:
    if layer.kind == "log_softmax":
        return inline(f"ops.log_softmax({{0}}, axis={layer.axis})")
    return Code(called("layers.Softmax", axis=unless(-1, layer.axis)))


@reads(layers.Softmax, "Softmax", "LogSoftmax", "softmax", "log_softmax", settings="axis")
def _read_softmax(seen: Seen) -> Softmax:
    given = seen.layer.axis if seen.layer else seen.call.options.get("axis")
    axis = seen.axis(-1 if given is None else np.asarray(given))
    logarithm = seen.call.kind in ("LogSoftmax", "log_softmax")
    return Softmax(kind="log_softmax" if logarithm else "softmax", axis=-1 if axis == len(seen.shape) else axis)
