"""Layers that only pick, copy and arrange values."""

from typing import Any, NamedTuple

from dropbench.network.operations.arrangement import Crop, Flatten, Pad, Reshape, Split, Transpose, Upsample
from dropbench.network.operations.base import axis_of
from dropbench.network.operations.windows import Pairs, margins

from ...code import Code, Site, inline, short
from ...dataflow import forms
from ...dataflow.program import Read, Value, matched, read
from ...readers import for_each_axis, require
from .table import READERS, TABLE


@READERS.reads("_copy", "_copyto", "Cast", "amp_cast")
def _read_copy(y: Value, x: Value, *, dtype: str = "") -> Read:
    require(y.array.dtype == "float32", f"to {y.array.dtype}")
    return read(x)


@READERS.reads("broadcast_like", "broadcast_to", "broadcast_axis")
def _read_broadcast(y: Value, x: Value, *_: Value, shape: Any = (), axis: Any = (), size: Any = ()) -> Read:
    return forms.broadcast(y, x)


@TABLE.writes(Flatten)
def _flatten(layer: Flatten, site: Site) -> Code:
    return Code("nn.Flatten()")


@TABLE.writes(Reshape)
def _reshape(layer: Reshape, site: Site) -> Code:
    return inline(f"F.reshape({{0}}, {(0, *layer.shape)})")


@READERS.reads("Flatten")
def _read_flatten(y: Value, x: Value) -> Read:
    return read(x, Flatten())


@READERS.reads("Reshape", "reshape_like", "expand_dims", "squeeze")
def _read_reshape(
    y: Value,
    x: Value,
    *_: Value,
    shape: Any = (),
    reverse: bool = False,
    newshape: Any = (),
    order: str = "C",
    target_shape: Any = (),
    keep_highest: bool = False,
    axis: Any = None,
) -> Read:
    return forms.reshaped(y, x)


@TABLE.writes(Transpose)
def _transpose(layer: Transpose, site: Site) -> Code:
    return inline(TABLE.transposed("{0}", (0, *layer.order)))


@READERS.reads("transpose")
def _read_transpose(y: Value, x: Value, *, axes: tuple[int, ...] | None = None) -> Read:
    return forms.transposed(x, axes or ())


@READERS.reads("SwapAxis")
def _read_swap(y: Value, x: Value, *, dim1: int = 0, dim2: int = 0) -> Read:
    order = list(range(x.rank))
    order[dim1], order[dim2] = order[dim2], order[dim1]
    return forms.transposed(x, order)


@TABLE.writes(Split)
def _split(layer: Split, site: Site) -> Code:
    start, end = layer.span
    return inline(f"F.slice_axis({{0}}, axis={axis_of(layer.axis, site.shape)}, begin={start}, end={end})")


@READERS.reads("SliceChannel")
def _read_split(y: Value, x: Value, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> Read:
    return forms.split(y, x, axis)


@READERS.reads("slice_axis")
def _read_slice_axis(y: Value, x: Value, *, axis: int, begin: int, end: int | None) -> Read:
    return forms.sliced(y, x, {axis: slice(begin, end)})


@READERS.reads("__getitem__")
def _read_subscript(y: Value, x: Value, *, key: Any) -> Read:
    parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
    require(all(part is ... or isinstance(part, int | slice) for part in parts), "with an array of places")
    parts = for_each_axis(parts, x.rank)
    spans = (part if isinstance(part, slice) else slice(part, part + 1 or None) for part in parts)
    return forms.sliced(y, x, dict(enumerate(spans)))


def padded(text: str, pairs: Pairs, value: str = "") -> str:
    if not any(map(any, pairs)):
        return text
    if len(pairs) == 1:  # the operator needs two axes of space
        return f"F.squeeze({padded(f'F.expand_dims({text}, 2)', ((0, 0), *pairs), value)}, 2)"
    amounts = (0, 0, 0, 0, *(amount for pair in pairs for amount in pair))
    return f'F.pad({text}, "constant", {amounts}, {value})' if value else f'F.pad({text}, "constant", {amounts})'


class Padding(NamedTuple):
    source: Value
    pairs: Pairs  # of the axes of space
    fill: float


def _pairs(amounts: tuple[int, ...]) -> Pairs:
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))


def padding_of(value: Value) -> Padding:
    """What `padded` did to give `value`, which may be nothing."""
    flat = matched(value, ("squeeze", ("Pad=pad", ("expand_dims=added", "x"))))
    parts = flat if flat and flat["added"]["axis"] == 2 and not any(flat["pad"]["pad_width"][:6]) else None
    parts = parts or matched(value, ("Pad=pad", "x"))
    if parts is None or parts["pad"]["mode"] != "constant" or parts["x"].rank != value.rank:
        return Padding(value, ((0, 0),) * (value.rank - 2), 0.0)
    amounts = parts["pad"]["pad_width"][-2 * (value.rank - 2) :]
    return Padding(parts["x"], _pairs(amounts), parts["pad"].get("constant_value", 0))


@TABLE.writes(Pad)
def _pad(layer: Pad, site: Site) -> Code:
    return inline(padded("{0}", margins(layer.amounts, site.dimensions)))


@READERS.reads("Pad")
def _read_pad(y: Value, x: Value, *, mode: str, pad_width: tuple[int, ...], constant_value: float = 0) -> Read:
    require(mode == "constant", f"with mode={mode}")
    require(constant_value == 0, f"with constant_value={constant_value}")
    return forms.padded(x, _pairs(pad_width))


@READERS.composes("squeeze")
def _read_pad_of_one_axis(y: Value) -> Read | None:
    source, pairs, fill = padding_of(y)
    return None if source is y or fill else read(source, Pad(amounts=pairs))


@TABLE.writes(Crop)
def _crop(layer: Crop, site: Site) -> Code:
    pairs = margins(layer.amounts, site.dimensions)
    ends = (size - after for size, (_, after) in zip(site.shape[1:], pairs, strict=True))
    return inline(f"F.slice({{0}}, begin={(None, None, *(before for before, _ in pairs))}, end={(None, None, *ends)})")


@READERS.reads("slice")
def _read_slice(y: Value, x: Value, *, begin: tuple, end: tuple, step: tuple = ()) -> Read:
    return forms.sliced(y, x, dict(enumerate(map(slice, begin, end, step or [None] * len(begin)))))


@READERS.reads("slice_like")
def _read_slice_like(y: Value, x: Value, like: Value, *, axes: Any = ()) -> Read:
    return forms.sliced(y, x, dict(enumerate(map(slice, y.array.shape))))


@READERS.reads("Crop")
def _read_crop(
    y: Value, x: Value, *_: Value, offset: tuple[int, int] = (0, 0), h_w: Any = (), center_crop: bool = False
) -> Read:
    spans = {}
    for axis, start in enumerate(offset, start=2):
        size = y.array.shape[axis]
        start = (x.array.shape[axis] - size) // 2 if center_crop else start
        spans[axis] = slice(start, start + size)
    return forms.sliced(y, x, spans)


@TABLE.writes(Upsample)
def _upsample(layer: Upsample, site: Site) -> Code:
    call = "{0}"
    for axis, factor in enumerate(layer.factors(site.shape), start=2):
        call = f"F.repeat({call}, {factor}, axis={axis})"
    return inline(call)


@READERS.reads("repeat")
def _read_repeat(y: Value, x: Value, *, repeats: int, axis: int | None = None) -> Read:
    require(axis is not None, forms.ACROSS_ROWS)
    return forms.upsampled(y, x)


@READERS.composes("repeat")
def _read_repeat_of_two_axes(y: Value) -> Read | None:
    parts = matched(y, ("repeat=second", ("repeat=first", "x")))
    if parts is None or y.rank != 4 or (parts["first"].get("axis"), parts["second"].get("axis")) != (2, 3):
        return None
    return read(parts["x"], Upsample(factor=short((parts["first"]["repeats"], parts["second"]["repeats"]))))


@READERS.reads("UpSampling")
def _read_upsample(
    y: Value, x: Value, *others: Value, scale: int, sample_type: str, num_filter: int = 0, multi_input_mode: str = ""
) -> Read:
    require(sample_type == "nearest", f"with sample_type={sample_type}")
    require(not others, "of several inputs")
    return read(x, Upsample(factor=scale))
