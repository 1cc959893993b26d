"""Max, average and global pooling."""

import math
from itertools import product
from typing import Any

import numpy as np

from dropbench.network.operations.pooling import AveragePool, GlobalPool, MaxPool, Pool

from ...code import Code, Site, called, composed_average, short, unless
from ...readers import require
from .table import TABLE, Read, Seen, in_each_rank, is_last, read_call, reads, row_shape
from .windows import PADS, is_same, padded, padding_of

MAX, AVERAGE = in_each_rank("MaxPooling"), in_each_rank("AveragePooling")
GLOBAL_MAX: list[type | str] = [*in_each_rank("GlobalMaxPooling"), "Max"]
WINDOW = "pool_size strides padding data_format"


@TABLE.writes(MaxPool, AveragePool)
def _pool(layer: Pool, site: Site) -> Code:
    windows, averages = layer.windows(site.shape), isinstance(layer, AveragePool)
    same = is_same(windows) and not (isinstance(layer, AveragePool) and layer.count_padding)
    made = called(
        f"layers.{'Average' if averages else 'Max'}Pooling{site.dimensions}D",
        short(windows.kernel),
        strides=short(windows.stride) if windows.stride != windows.kernel else None,
        padding="same" if same else None,
    )
    if same or not any(map(any, windows.margins)):
        return Code(made)
    if isinstance(layer, AveragePool):
        return Code(made, composed_average(layer, windows, padded, "ops.ones_like"))
    amounts = ((0, 0), *windows.margins, (0, 0))
    return Code(made, f'{{layer}}(ops.pad({{0}}, {amounts}, constant_values=float("-inf")))')


def _window(layer: Any) -> dict[str, Any]:
    padding = "same" if layer.padding == "same" else 0
    return {"kernel": layer.pool_size, "stride": layer.strides, "padding": padding, "channels_last": is_last(layer)}


@reads(*MAX, settings=WINDOW)
def _read_max_pool(seen: Seen) -> MaxPool | Read:
    pool = MaxPool(**_window(seen.layer))
    if not pool.padding and (before := seen.values.maker(seen.inputs[0], "PadV2")):
        pad, value = padding_of(before, seen.values)
        if value == -np.inf and pad.channels_last == pool.channels_last:
            return Read([pool.replace(padding=pad.amounts)], before.arguments[:1])
    return pool


@reads(*AVERAGE, settings=WINDOW)
def _read_average_pool(seen: Seen) -> AveragePool:
    return AveragePool(**_window(seen.layer))


def read_composed_average(seen: Seen) -> Read | None:
    """An average over padding, divided by the share of each window that counts."""
    pooled = seen.values.maker(seen.inputs[0], *AVERAGE)
    before = pooled and seen.values.maker(pooled.arguments[0], *PADS)
    if not pooled or not before:
        return None
    plain: Any = read_call(Seen(pooled, 0, seen.values)).operations[0]
    (pad, value), x, shares = padding_of(before, seen.values), before.arguments[0], seen.constant(1)
    if value or plain.padding or not (plain.channels_last and pad.channels_last):
        return None
    margins: Any = pad.amounts
    candidates = [plain.replace(padding=margins)]
    for afters in product(*(range(after + 1) for _, after in margins)):
        own = tuple((first, after) for (first, _), after in zip(margins, afters, strict=True))
        candidates.append(plain.replace(padding=own, count_padding=True, rounding="up"))
    for pool in candidates:
        windows = pool.windows(row_shape(x))
        if windows.margins == margins and np.allclose(pool.counted(windows) / math.prod(windows.kernel), shares):
            return Read([pool], [x], pooled)
    return None


@TABLE.writes(GlobalPool)
def _global_pool(layer: GlobalPool, site: Site) -> Code:
    name = f"layers.Global{'Max' if layer.kind == 'global_max_pool' else 'Average'}Pooling{site.dimensions}D"
    return Code(called(name, keepdims=unless(False, layer.keep_axes)))


@reads(*GLOBAL_MAX, *in_each_rank("GlobalAveragePooling"), "Mean", settings="data_format keepdims")
def _read_global_pool(seen: Seen) -> GlobalPool:
    last, rank = is_last(seen.layer), len(seen.shape)
    if not seen.layer:
        axes = sorted(map(seen.axis, np.ravel(seen.constant(1))))
        last = axes == list(range(1, rank))
        require(last or axes == list(range(2, rank + 1)), f"along the axes {axes}, which are not all those of space")
    kind: Any = "global_max_pool" if seen.call.kind in GLOBAL_MAX else "global_average_pool"
    return GlobalPool(kind=kind, channels_last=last, keep_axes=len(seen.output_shape) == rank)
