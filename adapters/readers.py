"""What the frameworks' readers share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dropbench.network import Operation, is_trained
from dropbench.network.operations.arrangement import Split


class Unsupported(ValueError):
    """A call in a form that the graph cannot hold. The text follows the call's name, as in "a Dense with ..."."""


def require(holds: object, otherwise: str = "") -> None:
    if not holds:
        raise Unsupported(otherwise)


def shortest(number: Any) -> float:
    """The shortest decimal that float32 reads as the same number."""
    return float(str(np.float32(number)))


def learned(roles: Iterable[str]) -> list[str]:
    """Those that are not running statistics."""
    return [role for role in roles if is_trained(f".{role}")]


def with_frozen(layer: Operation, trains: Mapping[str, bool]) -> Operation:
    """`trains` says of each of the layer's weights whether training changes it."""
    own = learned(trains)
    frozen = tuple(role for role in own if not trains[role])
    return layer.replace(frozen=True if len(frozen) == len(own) else frozen) if frozen else layer


def for_each_axis(index: Sequence[Any], rank: int) -> list[Any]:
    """An index of numbers and slices, with whole slices for its ellipsis or for the axes that it leaves out."""
    at = index.index(...) if ... in index else len(index)
    return [*index[:at], *[slice(None)] * (rank - at - len(index[at + 1 :])), *index[at + 1 :]]


def cut(axis: int, size: int, start: int, stop: int) -> list[Operation]:
    """The layer that takes a span of an axis, or none for the whole of it."""
    sizes = tuple(filter(None, (start, stop - start, size - stop)))
    return [Split(sizes=sizes, part=1 if start else 0, axis=axis)] if stop - start < size else []
