"""Functions of each value alone, and softmax."""

from typing import Any

import numpy as np

from dropbench.network import Operation
from dropbench.network.operations import activations
from dropbench.porting.portable import setting

from ...code import Code, Site, called, inline, unless
from ...readers import require
from ..calls import Value
from ..met import Met
from .table import TABLE, reads

ACTIVATIONS = {
    "relu": "nn.ReLU()",
    "tanh": "nn.Tanh()",
    "sigmoid": "nn.Sigmoid()",
    "gelu": "nn.GELU()",
    "tanh_gelu": 'nn.GELU(approximate="tanh")',
    "selu": "nn.SELU()",
    "silu": "nn.SiLU()",
    "softplus": "nn.Softplus()",
    "relu6": "nn.ReLU6()",
    "hard_swish": "nn.Hardswish()",
}
SOFTPLUS_IS_LINEAR = 17  # from here on, within float32


@TABLE.writes(activations.Activation)
def _activation(layer: activations.Activation, site: Site) -> Code:
    match layer.kind:
        case "leaky_relu":
            return Code(called("nn.LeakyReLU", layer.slope))
        case "elu":
            return Code(called("nn.ELU", alpha=unless(1, layer.own_alpha)))
        case "hard_sigmoid" if layer.own_alpha == 1 / 6:
            return Code("nn.Hardsigmoid()")
        case "hard_sigmoid":
            return inline(f"({{0}} * {layer.own_alpha} + 0.5).clamp(0, 1)")
        case kind:
            return Code(ACTIVATIONS[kind])


def _of_kind(kind: str, **settings: float) -> Operation:
    return activations.Activation.parse({"kind": kind, **settings})


@reads("relu", "relu6", "tanh", "sigmoid", "selu", "silu", "hardswish")
def _read_activation(met: Met, input: Value, inplace: bool = False) -> Operation:
    return _of_kind(met.call.name.replace("hard", "hard_"))


@reads("leaky_relu")
def _read_leaky_relu(met: Met, input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Operation:
    return _of_kind("leaky_relu", slope=setting(negative_slope))


@reads("elu")
def _read_elu(met: Met, input: Value, alpha: float = 1.0, *factors: float, inplace: bool = False) -> Operation:
    require(all(isinstance(each, bool) or each == 1 for each in factors), "with a scale")
    return _of_kind("elu", alpha=setting(alpha))


@reads("gelu")
def _read_gelu(met: Met, input: Value, approximate: str = "none") -> Operation:
    return _of_kind("gelu" if approximate == "none" else "tanh_gelu")


@reads("softplus")
def _read_softplus(met: Met, input: Value, beta: float = 1, threshold: float = 20) -> Operation:
    require(beta == 1 and threshold >= SOFTPLUS_IS_LINEAR, f"with beta={beta} and threshold={threshold}")
    return _of_kind("softplus")


@reads("hardsigmoid")
def _read_hard_sigmoid(met: Met, input: Value, inplace: bool = False, *, slope: float | None = None) -> Operation:
    return _of_kind("hard_sigmoid") if slope is None else _of_kind("hard_sigmoid", alpha=slope)


@reads("hardtanh")
def _read_hardtanh(met: Met, input: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Operation:
    return _read_clamp(met, input, min_val, max_val)


@reads("clamp", "clip", "clamp_min")
def _read_clamp(met: Met, input: Value, min: Any = None, max: Any = None) -> Operation:
    require(min == 0 and max in (None, 6), "with limits other than those of ReLU and ReLU6")
    return _of_kind("relu" if max is None else "relu6")


@TABLE.writes(activations.PReLU)
def _prelu(layer: activations.PReLU, site: Site) -> Code:
    channels, *others = slopes = layer.slope_shape(site.shape)
    return Code(called("nn.PReLU", channels) if set(others) <= {1} else called("ShapedPReLU", slopes))


@reads("prelu")
def _read_prelu(met: Met, input: Value, weight: Value) -> Operation:
    met.weight("slope", weight, np.ravel)
    return activations.PReLU(axes=(1,) if weight.tensor.numel() == met.shape[0] else ())


@reads("shaped_prelu")
def _read_shaped_prelu(met: Met, input: Value, weight: Value) -> Operation:
    met.weight("slope", weight, np.ravel)
    sizes = (*[1] * input.tensor.ndim, *weight.tensor.shape)[-len(met.shape) :]
    return activations.PReLU(axes=tuple(axis for axis, size in enumerate(sizes, start=1) if size > 1))


@TABLE.writes(activations.Softmax)
def _softmax(layer: activations.Softmax, site: Site) -> Code:
    return Code(called("nn.Softmax" if layer.kind == "softmax" else "nn.LogSoftmax", dim=layer.axis))


@reads("softmax", "log_softmax")
def _read_softmax(met: Met, input: Value, dim: int | None = None, _stacklevel: Any = 3, dtype: Any = None) -> Operation:
    implicit = 0 if input.tensor.ndim in (1, 3) else 1
    return activations.Softmax.parse({"kind": met.call.name, "axis": met.axis(implicit if dim is None else dim)})
