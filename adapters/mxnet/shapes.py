"""Works out the shape of an input from the weights, as MXNet's models rarely state it."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dropbench.network import Shape
from dropbench.porting.portable import ShapeNeeded

Outputs = Callable[[Shape], list[Shape] | None]  # the outputs' shapes for rows of a shape, or None if those do not fit

SIDES = sorted(range(1, 513), key=lambda side: (-math.gcd(side, 32), side))  # the roundest first
FEW = 4
FAR_APART = (200, 401)  # a model that takes both sizes takes any


class Guess(NamedTuple):
    shape: Shape
    flattened: bool  # the model takes the same values in any shape


def _families(first: Shape) -> Iterator[Callable[[int], Shape]]:
    """The shapes that a layer with this weight might be given, by their size."""
    if len(first) == 2:  # an embedding, or a dense layer after something that changes the size
        yield lambda size: (size,)
    for channels in dict.fromkeys((first[1], first[0])) if len(first) > 2 else ():  # the second if it is depthwise
        yield lambda size, channels=channels: (channels, *[size] * (len(first) - 2))  # type: ignore[misc]
    if len(first) > 2:
        yield lambda size: (*[size] * (len(first) - 2), first[1])


def _require_settled(family: Callable[[int], Shape], size: int, outputs: Outputs) -> None:
    """Strides round, so neighbouring sizes fit the same weights. A round one will do if it is the least, or of few."""
    least = most = size
    while least > 1 and outputs(family(least - 1)) is not None:
        least -= 1
    while most < 2 * size and outputs(family(most + 1)) is not None:
        most += 1
    if size != least and (most - least >= FEW or size % FEW):
        raise ShapeNeeded(f"its weights fit any from {family(least)} to {family(most)}")


def worked_out(first: Shape | None, outputs: Outputs) -> Guess:
    """`first` is the shape of the first matrix or kernel that the input meets."""
    if first is None:
        raise ShapeNeeded("it has no weights that would settle it")
    for family in _families(first):
        if all(outputs(family(size)) is not None for size in FAR_APART):
            raise ShapeNeeded("its weights fit inputs of any size")
        for size in [first[1], *SIDES] if len(first) == 2 else SIDES:
            if (found := outputs(shape := family(size))) is None:
                continue
            if len(shape) > 1 and outputs((math.prod(shape),)) is not None:
                raise ShapeNeeded(f"it takes rows of shape {shape} and flat ones alike")
            _require_settled(family, size, outputs)
            return Guess(shape, len(shape) == 1 and outputs((1, *shape)) == found)
    raise ShapeNeeded("no flat row or square image fits its weights")
