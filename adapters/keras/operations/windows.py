"""Padding, which convolution and pooling share with the layers that only pad."""

from typing import Any

import numpy as np

from dropbench.network.operations.arrangement import Pad
from dropbench.network.operations.windows import Pairs, Windows

from ...code import called, short
from ...readers import require
from .table import Call, Values, in_each_rank, is_last

PADS: list[type | str] = [*in_each_rank("ZeroPadding"), "Pad", "PadV2"]


def amounts(pairs: Pairs) -> Any:
    """As Keras's padding and cropping layers take them."""
    if all(before == after for before, after in pairs):
        return short(tuple(before for before, _ in pairs))
    return pairs if pairs[1:] else pairs[0]


def padded(text: str, pairs: Pairs) -> str:
    if not any(map(any, pairs)):
        return text
    return f"{called(f'layers.ZeroPadding{len(pairs)}D', amounts(pairs))}({text})"


def is_same(windows: Windows) -> bool:
    """Whether padding="same" gives these windows."""
    return any(map(any, windows.margins)) and windows.margins == windows.same_padding()


def as_pairs(given: Any) -> Pairs:
    return tuple(map(tuple, np.reshape(given, (-1, 2)).tolist()))


def padding_of(call: Call, values: Values) -> tuple[Pad, float]:
    """Where one of `PADS` pads, and with what."""
    if call.layer:
        return Pad(amounts=as_pairs(call.layer.padding), channels_last=is_last(call.layer)), 0.0
    pairs = as_pairs(values.constant(call.arguments[1]))
    value = values.constant(call.arguments[2]).item() if call.arguments[2:] else 0.0
    require(not any(pairs[0]) and not (any(pairs[1]) and any(pairs[-1])), "along the axis of rows or of channels")
    last = not any(pairs[-1])
    return Pad(amounts=pairs[1:-1] if last else pairs[2:], channels_last=last), value
