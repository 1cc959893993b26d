"""Functions of each value alone, and softmax."""

import math
from typing import Literal

import numpy as np

from dropbench.network import Array
from dropbench.network.operations.activations import SELU_ALPHA, SELU_SCALE, Activation, Softmax, sigmoid
from dropbench.network.operations.arrangement import Reshape
from dropbench.porting.portable import setting

from ...code import unless
from ...dataflow import curves, forms
from ...dataflow.program import Read, Value, read
from ...readers import require
from .table import READERS, constant

KINDS = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid", "Softplus": "softplus", "HardSwish": "hard_swish"}


def _clip(x: Array, low: Array | None = None, high: Array | None = None, **own: float) -> Array:
    return np.clip(x, own.get("min", -np.inf) if low is None else low, own.get("max", np.inf) if high is None else high)


# What an activation may be spelled out in.
POINTWISE: curves.Pointwise = {
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "Erf": np.vectorize(math.erf),
    "Clip": _clip,
    "Neg": np.negative,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Max": lambda first, second: np.maximum(first, second),
    "Min": lambda first, second: np.minimum(first, second),
}


@READERS.reads(*KINDS)
def _plain(y: Value, x: Value) -> Read:
    return read(x, Activation.parse({"kind": KINDS[y.made_by.operator]}))


@READERS.reads("LeakyRelu")
def _leaky(y: Value, x: Value, *, alpha: float = 0.01) -> Read:
    return read(x, Activation(kind="leaky_relu", slope=setting(alpha)))


@READERS.reads("Elu")
def _elu(y: Value, x: Value, *, alpha: float = 1.0) -> Read:
    return read(x, Activation(kind="elu", alpha=unless(1, setting(alpha))))


@READERS.reads("Selu")
def _selu(y: Value, x: Value, *, alpha: float = SELU_ALPHA, gamma: float = SELU_SCALE) -> Read:
    require(np.allclose((alpha, gamma), (SELU_ALPHA, SELU_SCALE), 2e-7, 0), f"with alpha={alpha} and gamma={gamma}")
    return read(x, Activation(kind="selu"))


@READERS.reads("Gelu")
def _gelu(y: Value, x: Value, *, approximate: str = "none") -> Read:
    return read(x, Activation(kind="tanh_gelu" if approximate == "tanh" else "gelu"))


@READERS.reads("Swish")
def _swish(y: Value, x: Value, *, alpha: float = 1.0) -> Read:
    require(alpha == 1, f"with alpha={alpha}")
    return read(x, Activation(kind="silu"))


@READERS.reads("PRelu")
def _prelu(y: Value, x: Value, slope: Value) -> Read:
    return forms.prelu(x, slope, slope.array)


@READERS.reads("Clip")
def _clipped(
    y: Value,
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float = -np.inf,
    max: float = np.inf,
) -> Read:
    return forms.clipped(x, *(np.ravel(each)[0] for each in (constant(low, min), constant(high, max))))


@READERS.composes("Clip", "HardSigmoid", "Mul", "Div", "Max", "Min")
def _spelled_out(y: Value) -> Read | None:
    return curves.as_activation(y, POINTWISE)


@READERS.reads("Softmax", "LogSoftmax")
def _softmax(y: Value, x: Value, *, axis: int = -1, first_axis: int | None = None) -> Read:
    """Before set 13, it takes all axes from `first_axis` on together."""
    kind: Literal["softmax", "log_softmax"] = "softmax" if y.made_by.operator == "Softmax" else "log_softmax"
    if first_axis is None:
        return forms.softmax(x, axis, kind)
    sizes, first = x.array.shape, forms.row_axis(x, first_axis)
    if math.prod(sizes[first:]) == sizes[first]:
        return forms.softmax(x, first, kind)
    return read(x, Reshape(shape=(*sizes[1:first], math.prod(sizes[first:]))), Softmax(kind=kind), forms.reshaping(y))
