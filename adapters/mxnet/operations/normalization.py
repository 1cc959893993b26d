"""Batch norm and layer norm."""

import math

from dropbench.network import Model
from dropbench.network.operations.normalization import BatchNorm, LayerNorm, Normalization
from dropbench.porting.portable import setting

from ...code import Code, Site, called, unless
from ...dataflow import forms
from ...dataflow.program import Read, Value, Weight, matched, read
from ...readers import require
from .table import READERS, TABLE

FLAT_AS_IMAGES = "F.flatten({layer}(F.reshape({0}, (0, 0, 1, 1))))"
LINES_AS_IMAGES = "F.reshape({layer}(F.reshape({0}, (0, 0, 1, -1))), (0, 0, -1))"


def codes_of(model: Model) -> list[Code]:
    """After a batch norm of 1x1 images, oneDNN's cache crashes on one of as many flat values, so that gets images."""
    codes = TABLE.codes(model)
    shapes = {index: model.row_shapes[index] for index, layer in enumerate(model.layers) if layer.kind == "batch_norm"}
    for index, shape in shapes.items():
        if len(shape) == 1 and {(*shape, 1), (*shape, 1, 1)} & set(shapes.values()):
            codes[index] = codes[index]._replace(call=FLAT_AS_IMAGES)
    return codes


def _parts(layer: Normalization) -> dict:
    return {"epsilon": layer.epsilon, "center": unless(True, layer.shift), "scale": unless(True, layer.scale)}


@TABLE.writes(BatchNorm)
def _batch_norm(layer: BatchNorm, site: Site) -> Code:
    """Over one axis of space, MXNet's backward pass crashes on any array that oneDNN holds in a layout of its own."""
    own = {"momentum": layer.momentum, "use_global_stats": unless(False, layer.held)}
    made = called("nn.BatchNorm", in_channels=site.shape[0], **own, **_parts(layer))
    return Code(made, LINES_AS_IMAGES) if site.dimensions == 1 else Code(made)


@READERS.reads("BatchNorm")
def _read_batch_norm(
    y: Value,
    x: Value,
    gamma: Value,
    beta: Value,
    mean: Value,
    variance: Value,
    *,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
) -> Read:
    require(not output_mean_var, "with output_mean_var")
    require((own := forms.row_axis(x, axis)) in (1, x.rank - 1), f"along axis {axis}")
    layer = BatchNorm(
        epsilon=setting(eps),
        momentum=setting(momentum),
        scale=not fix_gamma,
        held=bool(use_global_stats) or y.made_by.held,
        channels_last=own > 1,
    )
    return read(x, layer, scale=None if fix_gamma else gamma, shift=beta, mean=mean, variance=variance)


@READERS.composes("Reshape")
def _read_batch_norm_of_lines(y: Value) -> Read | None:
    parts = matched(y, ("Reshape", ("BatchNorm=norm", ("Reshape", "x"), "scale", "shift", "mean", "variance")))
    images = y.made_by.given[0]
    if not parts or parts["norm"].get("axis", 1) != 1 or parts["x"].shape != y.shape or images.shape[0] != y.shape[0]:
        return None
    return READERS.of_call(images)._replace(sources=(parts["x"],), name=images.made_by.name)


@TABLE.writes(LayerNorm)
def _layer_norm(layer: LayerNorm, site: Site) -> Code:
    size = math.prod(site.shape[-layer.last_axes :])
    made = called("nn.LayerNorm", in_channels=size, **_parts(layer))
    if layer.last_axes == 1:
        return Code(made)
    merged = (0, *site.shape[: -layer.last_axes], size)
    return Code(made, f"F.reshape({{layer}}(F.reshape({{0}}, {merged})), {(0, *site.shape)})")


@READERS.reads("LayerNorm")
def _read_layer_norm(
    y: Value, x: Value, gamma: Value, beta: Value, *, axis: int = -1, eps: float = 1e-5, output_mean_var: bool = False
) -> Read:
    require(not output_mean_var, "with output_mean_var")
    order = list(range(x.rank))
    order[forms.row_axis(x, axis)], order[-1] = order[-1], order[axis]
    swap = forms.transposed(x, order).layers
    return read(x, *swap, LayerNorm(epsilon=setting(eps)), *swap, scale=gamma, shift=beta)


@READERS.composes("Reshape")
def _read_layer_norm_of_several_axes(y: Value) -> Read | None:
    if not matched(y, ("Reshape", ("LayerNorm", ("Reshape", "x"), "scale", "shift"))):
        return None
    inner = READERS.of_call(y.made_by.given[0])
    merged = inner.sources[0]
    x, kept = merged.made_by.given[0], len(merged.shape) - 1
    if len(inner.layers) > 1 or x.shape != y.shape or x.shape[:kept] != merged.shape[:kept] or x.rank <= merged.rank:
        return None
    sizes = x.shape[kept:]
    weights = {role: Weight(own.value, lambda flat: flat.reshape(sizes)) for role, own in inner.weights.items()}
    return read(x, inner.layers[0].replace(last_axes=len(sizes)), **weights)
