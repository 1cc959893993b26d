"""The table that the families fill."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from dropbench.network import Operation
from dropbench.network.operations.windows import Pairs

from ...code import Table
from .. import layers

Reader = Callable[..., Operation | list[Operation]]

# oneDNN gets some convolutions' gradients wrong on a tensor whose channels are last in memory (oneDNN issue 6035).
# With a single channel, `contiguous()` leaves it so.
COPIED = "clone(memory_format=torch.contiguous_format)"
TABLE = Table(channels_last=False, transposed=lambda text, order: f"{text}.permute{order}.{COPIED}")
READERS: dict[str, Reader] = {}
NAMES = vars(layers) | {"torch": torch, "nn": nn, "F": F}
ATTRIBUTES = {
    **dict.fromkeys(("weight", "kernel", "table", "slope", "scale"), "weight"),
    **dict.fromkeys(("bias", "shift"), "bias"),
    "mean": "running_mean",
    "variance": "running_var",
}


def reads(*names: str) -> Callable[[Reader], Any]:
    """A reader gets a `Met` and the call's arguments, so its parameters list all the settings that it understands."""

    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(names, reader))
        return reader

    return register


def padded(text: str, pairs: Pairs, value: str = "") -> str:
    if not any(map(any, pairs)):
        return text
    amounts = tuple(amount for pair in reversed(pairs) for amount in pair)
    return f"F.pad({text}, {amounts}, value={value})" if value else f"F.pad({text}, {amounts})"
