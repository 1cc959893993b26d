"""Layers that only pick, copy and arrange values."""

from typing import Any

import numpy as np
import torch

from dropbench.network import Operation
from dropbench.network.operations import arrangement, pooling
from dropbench.network.operations.base import axis_of
from dropbench.network.operations.windows import margins

from ...code import Code, Site, called, inline, short, sliced
from ...readers import cut, for_each_axis, require
from ..calls import Value
from ..met import Met, pairs_of
from .table import TABLE, padded, reads


@TABLE.writes(arrangement.Flatten)
def _flatten(layer: arrangement.Flatten, site: Site) -> Code:
    return Code("nn.Flatten()")


@TABLE.writes(arrangement.Reshape)
def _reshape(layer: arrangement.Reshape, site: Site) -> Code:
    return inline(called("{0}.reshape", -1, *layer.shape))


@reads("flatten", "view", "reshape", "view_as", "reshape_as", "squeeze", "unsqueeze", "unflatten")
def _read_reshape(met: Met, input: Value, *sizes: Any, **named_sizes: Any) -> list[Operation]:
    """The result's shape says it all. A flatten of flat inputs is kept, as it lets the model take images too."""
    require(input.tensor.dtype == met.result.tensor.dtype, "as another type")
    is_flat = len(met.shape_of(met.result)) == 1
    matters = len(met.shape) > 1 or met.call.name == "flatten" or (input.call is None and input.tensor.ndim > 1)
    return [arrangement.Flatten()] if is_flat and matters else []


@reads("contiguous", "clone", "detach", "data", "cpu", "float", "long", "int", "to", "type", "type_as", "alias")
def _read_copy(met: Met, input: Value, *settings: Any, **named_settings: Any) -> list[Operation]:
    dtype = met.result.tensor.dtype
    require(dtype in (input.tensor.dtype, torch.float32, torch.int32, torch.int64), f"to {dtype}")
    return []


@TABLE.writes(arrangement.Transpose)
def _transpose(layer: arrangement.Transpose, site: Site) -> Code:
    return inline(TABLE.transposed("{0}", (0, *layer.order)))


@reads("permute")
def _read_permute(met: Met, input: Value, *order: Any, dims: Any = None) -> Operation:
    first, *others = np.ravel(order if dims is None else dims).tolist()
    require(first % input.tensor.ndim == 0, "that moves the batch's axis")
    return arrangement.Transpose(order=tuple(map(met.axis, others)))


@reads("transpose", "swapaxes", "mT")
def _read_transpose(met: Met, input: Value, dim0: int = -2, dim1: int = -1) -> Operation:
    swapped = {met.axis(dim0): met.axis(dim1), met.axis(dim1): met.axis(dim0)}
    return arrangement.Transpose(order=tuple(swapped.get(axis, axis) for axis in range(1, len(met.shape) + 1)))


@reads("movedim", "moveaxis")
def _read_move(met: Met, input: Value, source: int, destination: int) -> Operation:
    order = [axis for axis in range(1, len(met.shape) + 1) if axis != met.axis(source)]
    order.insert(met.axis(destination) - 1, met.axis(source))
    return arrangement.Transpose(order=tuple(order))


@TABLE.writes(arrangement.Split)
def _split(layer: arrangement.Split, site: Site) -> Code:
    return inline(sliced("{0}", {axis_of(layer.axis, site.shape): "{}:{}".format(*layer.span)}))


@reads("split", "chunk", "split_with_sizes", "unbind")
def _read_split(met: Met, input: Value, *given: Any, dim: int = 0, **sizes: Any) -> Operation:
    dim = next(iter(given[0 if met.call.name == "unbind" else 1 :]), dim)
    parts = tuple(1 if met.call.name == "unbind" else each.tensor.shape[dim] for each in met.call.results)
    return arrangement.Split(sizes=parts, part=met.result.part, axis=met.axis(dim))


@reads("getitem")
def _read_index(met: Met, input: Value, index: Any) -> list[Operation]:
    entries = [each for each in (index if isinstance(index, tuple) else (index,)) if each is not None]
    require(all(type(each) in (int, slice, type(...)) for each in entries), "with a list or a tensor for an index")
    return _picked(met, dict(enumerate(for_each_axis(entries, input.tensor.ndim))))


@reads("slice")
def _read_slice(
    met: Met, input: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> list[Operation]:
    return _picked(met, {dim: slice(start, end, step)})


@reads("select")
def _read_select(met: Met, input: Value, dim: int, index: int) -> list[Operation]:
    return _picked(met, {dim: index})


@reads("narrow")
def _read_narrow(met: Met, input: Value, dim: int, start: int, length: int) -> list[Operation]:
    return _picked(met, {dim: slice(start, start + length or None)})


def _picked(met: Met, entries: dict[int, Any]) -> list[Operation]:
    layers: list[Operation] = []
    strides = [1] * len(met.shape)
    for dim, entry in entries.items():
        size = met.sources[0].tensor.shape[dim]
        taken = range(size)[entry] if isinstance(entry, slice) else range(entry % size, entry % size + 1)
        if taken != range(size):
            layers += cut(met.axis(dim), size, taken.start, taken.stop)
            strides[met.axis(dim) - 1] = taken.step
    require(strides[0] == 1, "with a step along the channels")
    return [*layers, pooling.MaxPool(kernel=1, stride=tuple(strides[1:]))] if max(strides) > 1 else layers


@TABLE.writes(arrangement.Pad)
def _pad(layer: arrangement.Pad, site: Site) -> Code:
    return inline(padded("{0}", margins(layer.amounts, site.dimensions)))


@TABLE.writes(arrangement.Crop)
def _crop(layer: arrangement.Crop, site: Site) -> Code:
    pairs = enumerate(margins(layer.amounts, site.dimensions), start=2)
    return inline(sliced("{0}", {axis: f"{before}:{-after or ''}" for axis, (before, after) in pairs}))


@reads("pad", "constant_pad_nd")
def _read_pad(met: Met, input: Value, pad: Any, mode: Any = "constant", value: float | None = None) -> list[Operation]:
    require(mode in ("constant", 0) and not value, f"with {value}" if value else f"in the mode {mode!r}")
    amounts = np.array([*[(0, 0)] * input.tensor.ndim, *pairs_of(pad)][-input.tensor.ndim :])
    channels_last = bool(amounts[1].any())
    require(not amounts[0].any() and not (channels_last and amounts[-1].any()), "along the batch, or along every axis")
    space = amounts[1:-1] if channels_last else amounts[2:]
    parts = (arrangement.Pad, np.maximum(space, 0)), (arrangement.Crop, np.maximum(-space, 0))
    return [kind(amounts=own.tolist(), channels_last=channels_last) for kind, own in parts if own.any()]


@TABLE.writes(arrangement.Upsample)
def _upsample(layer: arrangement.Upsample, site: Site) -> Code:
    return Code(called("nn.Upsample", scale_factor=short(layer.factors(site.shape))))


@reads("interpolate")
def _read_interpolate(
    met: Met,
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Operation:
    require(mode in ("nearest", "nearest-exact"), f"in the mode {mode!r}")
    return _read_nearest(met, input)


@reads("upsample_nearest1d", "upsample_nearest2d")
def _read_nearest(met: Met, input: Value, *sizes: Any) -> Operation:
    factors, rests = np.divmod(met.shape_of(met.result)[1:], met.shape[1:])
    require(not rests.any(), "by a factor that is not whole")
    return arrangement.Upsample(factor=factors.tolist())
