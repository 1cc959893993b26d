"""Batch norm and layer norm."""

from typing import Any

import numpy as np
from keras import layers

from dropbench.network.operations.normalization import BatchNorm, LayerNorm, Normalization
from dropbench.porting.portable import setting

from ...code import Code, Site, called, unless
from ...readers import Unsupported, require
from .table import TABLE, Seen, reads


def _parts(layer: Normalization) -> dict[str, Any]:
    return {"epsilon": layer.epsilon, "center": unless(True, layer.shift), "scale": unless(True, layer.scale)}


def _read_parts(layer: Any) -> dict[str, Any]:
    return {"epsilon": setting(layer.epsilon), "shift": layer.center, "scale": layer.scale}


@TABLE.writes(BatchNorm)
def _batch_norm(layer: BatchNorm, site: Site) -> Code:
    """In Keras, to freeze a batch norm is also to hold it."""
    frozen = layer.held and all(map(layer.is_frozen, layer.trained_roles))
    kind = "HeldBatchNormalization" if layer.held and not frozen else "layers.BatchNormalization"
    return Code(called(kind, momentum=layer.momentum, **_parts(layer), trainable=False if frozen else None))


@reads(
    layers.BatchNormalization,
    settings="axis momentum epsilon center scale synchronized renorm_momentum renorm_clipping",
)
def _read_batch_norm(seen: Seen) -> BatchNorm:
    layer = seen.layer
    if (axis := seen.axis(layer.axis)) not in (1, len(seen.shape)):
        raise Unsupported(f"along axis {axis}, which is neither the first nor the last")
    last, momentum = axis == len(seen.shape), setting(layer.momentum)
    return BatchNorm(momentum=momentum, channels_last=last, held=not layer.trainable, **_read_parts(layer))


@TABLE.writes(LayerNorm)
def _layer_norm(layer: LayerNorm, site: Site) -> Code:
    axes = unless([-1], list(range(-layer.last_axes, 0)))
    return Code(called("layers.LayerNormalization", axis=axes, **_parts(layer)))


@reads(layers.LayerNormalization, settings="axis epsilon center scale")
def _read_layer_norm(seen: Seen) -> LayerNorm:
    axes = [seen.axis(axis) for axis in np.ravel(seen.layer.axis)]
    require(not getattr(seen.layer, "rms_scaling", False), "with rms_scaling")
    if axes != list(range(1, len(seen.shape) + 1))[-len(axes) :]:
        raise Unsupported(f"along the axes {axes}, which are not the last ones")
    return LayerNorm(last_axes=len(axes), **_read_parts(seen.layer))
