"""Max, average and global pooling."""

from typing import Any

from dropbench.network.operations.pooling import AveragePool, GlobalPool, MaxPool, Pool

from ...code import Code, Site, called, composed_average, even_padding, short
from ...dataflow import forms
from ...dataflow.program import Read, Value, matched, read
from ...readers import require
from .arrangement import padded, padding_of
from .convolution import Sizes, sizes
from .table import READERS, TABLE

LOWEST = -3.4e38  # the operators take no infinite setting
REDUCTIONS: dict[str, forms.Reduction] = {"mean": "mean", "max": "max", "sum": "sum"}


@TABLE.writes(MaxPool, AveragePool)
def _pool(layer: Pool, site: Site) -> Code:
    windows, averages = layer.windows(site.shape), isinstance(layer, AveragePool)
    name = f"nn.{'Avg' if averages else 'Max'}Pool{site.dimensions}D"
    strides = {"strides": short(windows.stride) if windows.stride != windows.kernel else None}
    # MXNet's ceil_mode keeps a last window that lies wholly in the padding, so rounding up is done by padding.
    if windows.is_even and windows.margins == windows.padding:
        own = {"padding": even_padding(windows.padding)}
        if isinstance(layer, AveragePool) and own["padding"]:
            own["count_include_pad"] = layer.count_padding
        return Code(called(name, short(windows.kernel), **strides, **own))
    made = called(name, short(windows.kernel), **strides)
    if isinstance(layer, AveragePool):
        return Code(made, composed_average(layer, windows, padded, "F.ones_like"))
    return Code(made, f"{{layer}}({padded('{0}', windows.margins, str(LOWEST))})")


@READERS.reads("Pooling", "Pooling_v1")
def _read_pool(
    y: Value,
    x: Value,
    *,
    kernel: Sizes = (),
    stride: Sizes = (),
    pad: Sizes = (),
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    count_include_pad: bool | None = None,
    layout: str | None = None,
) -> Read:
    require(pool_type in ("max", "avg"), f"with pool_type={pool_type}")
    require(x.rank < 5, "over three axes of space")
    own: dict[str, Any] = {"channels_last": layout in ("NWC", "NHWC")}
    if global_pool:
        kind = "global_max_pool" if pool_type == "max" else "global_average_pool"
        return read(x, GlobalPool.parse({"kind": kind, "keep_axes": True, **own}))
    require(pooling_convention != "same", "with pooling_convention=same")
    own |= {"kernel": sizes(kernel, 1), "stride": sizes(stride, 1), "padding": sizes(pad, 0)}
    own["rounding"] = "up" if pooling_convention == "full" else "down"
    if pool_type == "max":
        return read(x, MaxPool(**own))
    return read(x, AveragePool(count_padding=own["padding"] != 0 and count_include_pad in (None, True), **own))


def _unpadded_pool(value: Value, kind: type[Pool]) -> Pool | None:
    match READERS.of_call(value).layers:
        case (Pool(padding=0, rounding="down", channels_last=False) as layer,) if isinstance(layer, kind):
            return layer
    return None


@READERS.composes("Pooling")
def _read_padded_max(y: Value) -> Read | None:
    layer, (source, pairs, fill) = _unpadded_pool(y, MaxPool), padding_of(y.made_by.given[0])
    return read(source, layer.replace(padding=pairs)) if layer and fill <= LOWEST else None


@READERS.composes("broadcast_div")
def _read_padded_average(y: Value) -> Read | None:
    """What `composed_average` writes."""
    if not (parts := matched(y, ("broadcast_div", ("Pooling", "values"), ("Pooling", "ones")))):
        return None
    layer, other = (_unpadded_pool(each, AveragePool) for each in y.made_by.given)
    values, ones = padding_of(parts["values"]), padding_of(parts["ones"])
    like = matched(ones.source, ("ones_like", "x"))
    if layer is None or layer != other or like is None or values.fill or ones.fill:
        return None
    if like["x"] is values.source:
        return read(values.source, layer.replace(padding=values.pairs))
    counted = padding_of(like["x"])
    return read(values.source, layer.replace(padding=counted.pairs, rounding="up", count_padding=True))


@TABLE.writes(GlobalPool)
def _global_pool(layer: GlobalPool, site: Site) -> Code:
    made = f"nn.Global{'Max' if layer.kind == 'global_max_pool' else 'Avg'}Pool{site.dimensions}D()"
    return Code(made) if layer.keep_axes else Code(made, "F.flatten({layer}({0}))")


@READERS.reads(*REDUCTIONS)
def _read_reduction(
    y: Value, x: Value, *, axis: Sizes | None = (), keepdims: bool = False, exclude: bool = False
) -> Read:
    axes = [each % x.rank for each in ((axis,) if isinstance(axis, int) else axis or ())]
    others = [each for each in range(x.rank) if each not in axes]
    return forms.reduced(y, x, REDUCTIONS[y.made_by.operator], others if exclude else axes)
