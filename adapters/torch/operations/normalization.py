"""Batch norm and layer norm."""

from dropbench.network import Operation, Shape
from dropbench.network.operations import normalization
from dropbench.porting.portable import setting

from ...code import Code, Site, called, unless
from ...readers import require
from ..calls import Value
from ..met import Met
from .table import TABLE, reads


def _lacking(layer: normalization.Normalization) -> tuple[str, ...]:
    """PyTorch's layers have both a scale and a shift, or neither."""
    if layer.scale == layer.shift:
        return ()
    return ("bias",) if layer.scale else ("weight",)


@TABLE.writes(normalization.BatchNorm)
def _batch_norm(layer: normalization.BatchNorm, site: Site) -> Code:
    kind = "HeldBatchNorm" if layer.held else f"nn.BatchNorm{max(1, site.dimensions)}d"
    momentum = float(f"{1 - layer.momentum:.12g}")  # it weighs the new value
    affine = unless(True, layer.scale or layer.shift)
    return Code(called(kind, site.shape[0], eps=layer.epsilon, momentum=momentum, affine=affine), fixed=_lacking(layer))


@reads("batch_norm")
def _read_batch_norm(
    met: Met,
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operation:
    require(met.weight("mean", running_mean) and met.weight("variance", running_var), "without running statistics")
    require(len(met.shape) <= 3, "over three axes of space")
    met.acts = training
    if training and getattr(met.call.module, "momentum", momentum) is None:
        met.in_training.append("its running statistics are a cumulative average")
    scale, shift = met.weight("scale", weight), met.weight("shift", bias)
    return normalization.BatchNorm(epsilon=setting(eps), momentum=setting(1 - momentum), scale=scale, shift=shift)


@TABLE.writes(normalization.LayerNorm)
def _layer_norm(layer: normalization.LayerNorm, site: Site) -> Code:
    sizes, affine = site.shape[-layer.last_axes :], unless(True, layer.scale or layer.shift)
    made = called("nn.LayerNorm", sizes if sizes[1:] else sizes[0], eps=layer.epsilon, elementwise_affine=affine)
    return Code(made, fixed=_lacking(layer))


@reads("layer_norm")
def _read_layer_norm(
    met: Met,
    input: Value,
    normalized_shape: Shape,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Operation:
    scale, shift = met.weight("scale", weight), met.weight("shift", bias)
    return normalization.LayerNorm(epsilon=setting(eps), last_axes=len(normalized_shape), scale=scale, shift=shift)
