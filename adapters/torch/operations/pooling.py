"""Max, average and global pooling."""

import math
from typing import Any

import numpy as np

from dropbench.network import Operation
from dropbench.network.operations import arithmetic, arrangement, pooling

from ...code import Code, Site, called, composed_average, even_padding, short, unless
from ...readers import require
from ..calls import Value
from ..met import Met, pairs_of
from .table import TABLE, padded, reads


@TABLE.writes(pooling.MaxPool, pooling.AveragePool)
def _pool(layer: pooling.Pool, site: Site) -> Code:
    windows, averages = layer.windows(site.shape), isinstance(layer, pooling.AveragePool)
    name = f"nn.{'Avg' if averages else 'Max'}Pool{site.dimensions}d"
    sizes = {"stride": short(windows.stride) if windows.stride != windows.kernel else None}
    within_half = all(2 * before <= size for (before, _), size in zip(windows.padding, windows.kernel, strict=True))
    if windows.is_even and within_half:
        own = {"padding": even_padding(windows.padding), "ceil_mode": unless(False, windows.rounds_up)}
        if isinstance(layer, pooling.AveragePool) and own["padding"]:
            own["count_include_pad"] = layer.count_padding
        return Code(called(name, short(windows.kernel), **sizes, **own))
    made = called(name, short(windows.kernel), **sizes)
    if isinstance(layer, pooling.AveragePool):
        return Code(made, composed_average(layer, windows, padded, "torch.ones_like"))
    return Code(made, f"{{layer}}({padded('{0}', windows.margins, '-torch.inf')})")


def _windows(met: Met, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, around: list[int]) -> dict[str, Any]:
    """`around` is the padding of a call just before."""
    require(not around or not (np.any(padding) or ceil_mode), "that is padded twice")
    return {
        "kernel": met.sizes(kernel),
        "stride": met.sizes(stride or kernel),
        "padding": pairs_of(around) if around else met.sizes(padding),
        "rounding": "up" if ceil_mode else "down",
    }


@reads("max_pool1d", "max_pool2d")
def _read_max_pool(
    met: Met,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    around: Any = (),
) -> Operation:
    require(set(met.sizes(dilation)) == {1}, "with dilation")
    return pooling.MaxPool.parse(_windows(met, kernel_size, stride, padding, ceil_mode, around))


@reads("avg_pool1d", "avg_pool2d")
def _read_average_pool(
    met: Met,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    around: Any = (),
    counts: bool = False,
) -> Operation:
    require(divisor_override is None, "with divisor_override")
    settings = _windows(met, kernel_size, stride, padding, ceil_mode, around)
    if counts:  # the padding counts, and what the last window needs beyond it does not
        settings["rounding"] = "up"
    counts = counts if around else count_include_pad and bool(np.any(padding))
    return pooling.AveragePool.parse(settings | {"count_padding": counts})


@TABLE.writes(pooling.GlobalPool)
def _global_pool(layer: pooling.GlobalPool, site: Site) -> Code:
    made = f"nn.Adaptive{'Max' if layer.kind == 'global_max_pool' else 'Avg'}Pool{site.dimensions}d(1)"
    return Code(made) if layer.keep_axes else Code(made, "{layer}({0}).flatten(1)")


@reads("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d")
def _read_adaptive_pool(met: Met, input: Value, output_size: Any, return_indices: bool = False) -> list[Operation]:
    require(met.result.part == 0, "whose indices are used")
    averages, space, counts = "avg" in met.call.name, met.shape[1:], met.shape_of(met.result)[1:]
    if set(counts) == {1}:
        return [_global(averages, keep_axes=True)]
    kernel, stride = [], []
    for size, count in zip(space, counts, strict=True):
        starts, ends = np.arange(count) * size // count, -(np.arange(1, count + 1) * -size // count)
        steps = set(np.diff(starts).tolist()) or {1}
        require(len(steps) == len(set(ends - starts)) == 1 and min(steps), "whose windows differ in size or spacing")
        kernel.append(int(ends[0]))
        stride.append(min(steps))
    kind = pooling.AveragePool if averages else pooling.MaxPool
    return [] if space == counts else [kind(kernel=tuple(kernel), stride=tuple(stride))]


def _global(averages: bool, **settings: Any) -> Operation:
    return pooling.GlobalPool(kind="global_average_pool" if averages else "global_max_pool", **settings)


@reads("mean", "sum", "amax", "max")
def _read_reduction(
    met: Met, input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, axis: Any = None
) -> list[Operation]:
    """As pooling, over axes that follow one another."""
    dims = axis if dim is None else dim
    require(dims is not None and len(met.sources) == 1 and met.result.part == 0, "over all rows, or of two values")
    shape, axes = met.shape, sorted(map(met.axis, np.ravel(dims).tolist()))
    require(axes == list(range(axes[0], axes[-1] + 1)), "over axes that do not follow one another")
    outer, inner, within = shape[: axes[0] - 1], shape[axes[-1] :], math.prod(shape[axes[0] - 1 : axes[-1]])
    averages, layers = met.call.name in ("mean", "sum"), list[Operation]()
    if len(outer) + len(inner) == 1 and len(axes) < 3:
        layers.append(_global(averages, channels_last=not outer, keep_axes=keepdim))
    else:
        kind = pooling.AveragePool if averages else pooling.MaxPool
        layers += [arrangement.Reshape(shape=(math.prod(outer), within, math.prod(inner))), kind(kernel=(within, 1))]
    return [*layers, arithmetic.Affine(times=within)] if met.call.name == "sum" else layers
