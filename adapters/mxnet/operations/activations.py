"""Functions of each value alone, and softmax."""

import math
from functools import partial
from typing import Any, Literal

import numpy as np

from dropbench.network import Array
from dropbench.network.operations.activations import (
    SELU_ALPHA,
    SELU_SCALE,
    Activation,
    PReLU,
    Softmax,
    sigmoid,
    softplus,
)
from dropbench.network.operations.arrangement import Flatten
from dropbench.porting.portable import setting

from ...code import Code, Site, called, inline, unless
from ...dataflow import curves, forms
from ...dataflow.program import Read, Value, matched, read
from ...readers import require
from .table import READERS, TABLE

WRITTEN = {
    "relu": Code('nn.Activation("relu")'),
    "tanh": Code('nn.Activation("tanh")'),
    "sigmoid": Code('nn.Activation("sigmoid")'),
    "softplus": Code('nn.Activation("softrelu")'),
    # nn.SELU's gradient is wrong.
    "selu": inline(f'{SELU_SCALE} * F.LeakyReLU({{0}}, act_type="elu", slope={SELU_ALPHA})'),
    "gelu": inline(f"{{0}} * (0.5 + 0.5 * F.erf({{0}} / {math.sqrt(2)}))"),  # nn.GELU's gradient is NaN at 0
    "tanh_gelu": inline(f"{{0}} * (0.5 + 0.5 * F.tanh({math.sqrt(2 / math.pi)} * ({{0}} + 0.044715 * {{0}} ** 3)))"),
    "silu": inline("{0} * F.sigmoid({0})"),
    "relu6": inline("F.clip({0}, 0, 6)"),
    "hard_swish": inline("{0} * F.hard_sigmoid({0}, alpha=1 / 6)"),
}
KINDS = {"softrelu": "softplus"} | {kind: kind for kind in ("relu", "tanh", "sigmoid", "selu", "gelu")}
FUNCTIONS: curves.Pointwise = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "softrelu": softplus,
}


def _with_scalar(function: Any, x: Array, scalar: float, is_int: bool = False) -> Array:
    return function(x, scalar)


def _elu(x: Array, act_type: str, slope: float) -> Array:
    return {"elu": np.where(x > 0, x, slope * np.expm1(x))}[act_type]


# What an activation may be spelled out in.
POINTWISE: curves.Pointwise = {
    **FUNCTIONS,
    "Activation": lambda x, act_type: FUNCTIONS[act_type](x),
    "LeakyReLU": _elu,
    "erf": np.vectorize(math.erf),
    "clip": lambda x, a_min, a_max: np.clip(x, a_min, a_max),
    "hard_sigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "broadcast_add": np.add,
    "broadcast_mul": np.multiply,
    "broadcast_maximum": np.maximum,
    "_plus_scalar": partial(_with_scalar, np.add),
    "_mul_scalar": partial(_with_scalar, np.multiply),
    "_div_scalar": partial(_with_scalar, np.divide),
    "_power_scalar": partial(_with_scalar, np.power),
    "_maximum_scalar": partial(_with_scalar, np.maximum),
    "_minimum_scalar": partial(_with_scalar, np.minimum),
}


@TABLE.writes(Activation)
def _activation(layer: Activation, site: Site) -> Code:
    match layer.kind:
        case "leaky_relu":
            return Code(called("nn.LeakyReLU", layer.slope))
        case "elu":
            return Code(called("nn.ELU", alpha=unless(1, layer.own_alpha)))
        case "hard_sigmoid":
            return inline(f"F.hard_sigmoid({{0}}, alpha={layer.own_alpha})")
        case kind:
            return WRITTEN[kind]


@READERS.reads("Activation", "relu", "tanh", "sigmoid")
def _read_activation(y: Value, x: Value, *, act_type: str = "") -> Read:
    require((kind := act_type or y.made_by.operator) in KINDS, f"with act_type={kind}")
    return read(x, Activation.parse({"kind": KINDS[kind]}))


@READERS.reads("LeakyReLU")
def _read_leaky(
    y: Value,
    x: Value,
    gamma: Value | None = None,
    *,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0,  # these two are for rrelu alone
    upper_bound: float = 0,
) -> Read:
    if gamma is not None:
        along_channels = gamma.array.reshape(-1, *[1] * (x.rank - 2))
        return forms.prelu(x, gamma, along_channels if gamma.rank == 1 else gamma.array)
    if act_type == "leaky":
        return read(x, Activation(kind="leaky_relu", slope=setting(slope)))
    if act_type == "elu":
        return read(x, Activation(kind="elu", alpha=unless(1, setting(slope))))
    return _read_activation(y, x, act_type=act_type)


@READERS.reads("clip")
def _read_clip(y: Value, x: Value, *, a_min: float, a_max: float) -> Read:
    return forms.clipped(x, a_min, a_max)


@READERS.composes("clip", "hard_sigmoid", "broadcast_mul", "broadcast_maximum")
@READERS.composes("_mul_scalar", "_div_scalar", "_maximum_scalar", "_minimum_scalar")
def _read_spelled_out(y: Value) -> Read | None:
    return curves.as_activation(y, POINTWISE)


@TABLE.writes(PReLU)
def _prelu(layer: PReLU, site: Site) -> Code:
    channels, *others = slopes = layer.slope_shape(site.shape)
    return Code(called("nn.PReLU", in_channels=channels) if set(others) <= {1} else called("ShapedPReLU", slopes))


@READERS.composes("where")
def _read_shaped_prelu(y: Value) -> Read | None:
    parts = matched(y, ("where", ("_greater_scalar=above", "x"), "x", ("broadcast_mul", "x", "slope")))
    if parts is None or parts["above"]["scalar"] != 0:
        return None
    return forms.prelu(parts["x"], parts["slope"], parts["slope"].array)


@TABLE.writes(Softmax)
def _softmax(layer: Softmax, site: Site) -> Code:
    return inline(f"F.{layer.kind}({{0}}, axis={layer.axis})")


@READERS.reads("softmax", "log_softmax")
def _read_softmax(
    y: Value,
    x: Value,
    *,
    axis: int | None = -1,
    temperature: float | None = None,
    use_length: bool = False,
    dtype: None = None,
) -> Read:
    kind: Literal["softmax", "log_softmax"] = "softmax" if y.made_by.operator == "softmax" else "log_softmax"
    if axis is None and x.rank > 2:  # an output layer's, over the whole row
        return read(x, Flatten(), Softmax(), forms.reshaping(y))
    found = forms.softmax(x, -1 if axis is None else axis, kind)
    if temperature in (None, 1):
        return found
    return read(x, *forms.with_constant("divide", x, np.array(temperature)).layers, *found.layers)
