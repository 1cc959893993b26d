"""Layers that only pick, copy and arrange values."""

from typing import Any

import numpy as np
from keras import layers

from dropbench.network import Operation
from dropbench.network.operations.arrangement import Border, Crop, Flatten, Pad, Reshape, Split, Transpose, Upsample
from dropbench.network.operations.base import axis_of
from dropbench.network.operations.windows import margins

from ...code import Code, Site, called, inline, short, sliced
from ...readers import Unsupported, cut, for_each_axis, require
from .convolution import read_thinned
from .table import TABLE, Read, Seen, in_each_rank, is_last, reads
from .windows import PADS, amounts, as_pairs, padding_of


@reads("Identity", "EnsureShape")
def _read_identity(seen: Seen) -> Read:
    return Read([])


@reads(layers.Resizing, settings="height width data_format interpolation")
def _read_resizing(seen: Seen) -> Read:
    if seen.output_shape != seen.shape or seen.layer.interpolation not in ("bilinear", "nearest"):
        raise Unsupported(f"of images of shape {seen.shape}; give them in the size that it makes")
    return Read([])


@reads("Cast")
def _read_cast(seen: Seen) -> Read:
    given, made = seen.inputs[0].dtype, seen.call.outputs[0].dtype
    require(made.name == "float32" or (given.is_integer and made.name in ("int32", "int64")), f"to {made.name}")
    return Read([])


@TABLE.writes(Flatten)
def _flatten(layer: Flatten, site: Site) -> Code:
    return Code("layers.Flatten()")


@reads(layers.Flatten, settings="data_format")
def _read_flatten(seen: Seen) -> Read:
    if is_last(seen.layer) or len(seen.shape) == 1:
        return Read([Flatten()])
    return Read([Transpose(order=(*range(2, len(seen.shape) + 1), 1)), Flatten()])


@TABLE.writes(Reshape)
def _reshape(layer: Reshape, site: Site) -> Code:
    return Code(called("layers.Reshape", layer.shape))


@reads(layers.Reshape, "Reshape", "Squeeze", "ExpandDims", settings="target_shape")
def _read_reshape(seen: Seen) -> Read:
    if seen.output_shape == seen.shape and not seen.layer:
        return Read([])
    return Read([Reshape(shape=seen.output_shape) if seen.layer or seen.output_shape[1:] else Flatten()])


@TABLE.writes(Transpose)
def _transpose(layer: Transpose, site: Site) -> Code:
    return Code(called("layers.Permute", layer.order))


@reads(layers.Permute, "Transpose", settings="dims")
def _read_transpose(seen: Seen) -> Transpose:
    return Transpose(order=tuple(map(seen.axis, seen.layer.dims if seen.layer else seen.constant(1)[1:])))


@TABLE.writes(Split)
def _split(layer: Split, site: Site) -> Code:
    return inline(sliced("{0}", {axis_of(layer.axis, site.shape): "{}:{}".format(*layer.span)}))


@reads("Split", "SplitV", "Unpack")
def _read_split(seen: Seen) -> Read:
    if seen.call.kind == "Unpack":
        axis = seen.axis(seen.call.options["axis"])
        split = Split(sizes=(1,) * seen.shape[axis - 1], part=seen.part, axis=axis)
        return Read([split, Reshape(shape=seen.output_shape)])
    axis = seen.axis(seen.constant(0 if seen.call.kind == "Split" else 2))
    return Read([Split(sizes=tuple(each.shape[axis] for each in seen.call.outputs), part=seen.part, axis=axis)])


@reads("StridedSlice")
def _read_slice(seen: Seen) -> Read:
    spans = _spans(seen)
    require(spans[0] == range(seen.inputs[0].shape[0]), "that leaves out rows")
    if any(span.step != 1 for span in spans):
        return read_thinned(seen, spans)
    operations: list[Operation] = []
    for axis, (span, size) in enumerate(zip(spans[1:], seen.shape, strict=False), start=1):
        operations += cut(axis, size, span.start, span.stop)
    if (tuple(map(len, spans[1:])) or (1,)) != seen.output_shape:
        operations.append(Reshape(shape=seen.output_shape))
    return Read(operations)


def _spans(seen: Seen) -> list[range]:
    """What a slice takes along each axis. Each mask has a bit for each entry of the index."""
    sizes, index = list(seen.inputs[0].shape), list[Any]()
    for place, (begin, end, step) in enumerate(zip(*(seen.constant(at).tolist() for at in (1, 2, 3)), strict=True)):
        has = {name: mask >> place & 1 for name, mask in seen.call.options.items() if name.endswith("_mask")}
        if has["ellipsis_mask"]:
            index.append(...)
        elif has["shrink_axis_mask"]:
            index.append(slice(begin, begin + 1 or None))
        elif not has["new_axis_mask"]:
            index.append(slice(None if has["begin_mask"] else begin, None if has["end_mask"] else end, step))
    return [range(size)[span] for size, span in zip(sizes, for_each_axis(index, len(sizes)), strict=True)]


@TABLE.writes(Pad, Crop)
def _border(layer: Border, site: Site) -> Code:
    name = f"layers.{'ZeroPadding' if layer.kind == 'pad' else 'Cropping'}{site.dimensions}D"
    return Code(called(name, amounts(margins(layer.amounts, site.dimensions))))


@reads(*in_each_rank("Cropping"), settings="cropping data_format")
def _read_crop(seen: Seen) -> Crop:
    return Crop(amounts=as_pairs(seen.layer.cropping), channels_last=is_last(seen.layer))


@reads(*PADS, settings="padding data_format")
def _read_pad(seen: Seen) -> Pad:
    pad, value = padding_of(seen.call, seen.values)
    require(value == 0, f"that fills with {value}")
    return pad


@TABLE.writes(Upsample)
def _upsample(layer: Upsample, site: Site) -> Code:
    return Code(called(f"layers.UpSampling{site.dimensions}D", short(layer.factors(site.shape))))


@reads(*in_each_rank("UpSampling"), settings="size data_format")
def _read_upsample(seen: Seen) -> Upsample:
    return Upsample(factor=tuple(np.ravel(seen.layer.size).tolist()), channels_last=is_last(seen.layer))
