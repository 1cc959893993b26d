"""The sliding windows of convolution and pooling."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from dropbench.network.arrays import Array, Shape
from dropbench.network.operations.base import Channelled, Mistake
from dropbench.network.rounding import Values, added_up

Sizes = PositiveInt | tuple[PositiveInt, ...]  # one for all axes of space, or one for each
Margins = NonNegativeInt | tuple[NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt], ...]
Pairs = tuple[tuple[int, int], ...]  # before and after each axis of space


def per_axis(given: Sizes | Margins, axes: int) -> tuple:
    if isinstance(given, int):
        return (given,) * axes
    if len(given) != axes:
        raise ValueError(f"{list(given)} must have an entry for each of the {axes} axes of space")
    return given


def margins(given: Margins, axes: int) -> Pairs:
    return tuple((each, each) if isinstance(each, int) else each for each in per_axis(given, axes))


class Windows(NamedTuple):
    space: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: Pairs
    rounds_up: bool = False  # a last window may hang over the end, if it begins before the padding there

    @property
    def reach(self) -> Shape:
        return tuple(apart * (size - 1) + 1 for size, apart in zip(self.kernel, self.dilation, strict=True))

    @property
    def counts(self) -> Shape:
        """Of windows along each axis."""
        counts = []
        for size, reach, stride, (before, after) in zip(self.space, self.reach, self.stride, self.padding, strict=True):
            room = before + size + after - reach
            if room < 0:
                raise ValueError(
                    f"its window of {self.reach} does not fit into {self.space}; pad, or use a smaller one"
                )
            count = room // stride + 1
            hangs_over = self.rounds_up and room % stride and count * stride < before + size
            counts.append(count + 1 if hangs_over else count)
        return tuple(counts)

    @property
    def margins(self) -> Pairs:
        """The padding, with what the last window needs beyond it."""
        parts = zip(self.space, self.reach, self.stride, self.counts, self.padding, strict=True)
        return tuple(
            (before, max(after, (count - 1) * stride + reach - before - size))
            for size, reach, stride, count, (before, after) in parts
        )

    @property
    def is_even(self) -> bool:
        return all(before == after for before, after in self.padding)

    def same_padding(self) -> Pairs:
        """As Keras pads: the output is the input's size over the stride, rounded up, and an odd one goes after."""
        parts = zip(self.space, self.reach, self.stride, strict=True)
        totals = [max(0, (math.ceil(size / stride) - 1) * stride + reach - size) for size, reach, stride in parts]
        return tuple((total // 2, total - total // 2) for total in totals)

    def gathered(self, x: Array, fill: float = 0.0) -> Array:
        """From (rows, *space, channels) to (rows, *counts, window, channels)."""
        padded = np.pad(x, [(0, 0), *self.margins, (0, 0)], constant_values=fill)
        return np.stack([padded[place] for place in self._places()], axis=-2)

    def scattered(self, parts: Values) -> Values:
        """The reverse of `gathered`, which adds up where windows overlap."""

        def scatter(array: Array) -> Array:
            sizes = [before + size + after for size, (before, after) in zip(self.space, self.margins, strict=True)]
            padded = np.zeros((len(array), *sizes, array.shape[-1]))
            for offset, place in enumerate(self._places()):
                padded[place] += array[..., offset, :]
            inside = (slice(before, before + size) for size, (before, _) in zip(self.space, self.margins, strict=True))
            return padded[(slice(None), *inside)]

        overlap = math.prod(math.ceil(reach / stride) for reach, stride in zip(self.reach, self.stride, strict=True))
        return added_up(scatter, parts, overlap)

    def _places(self) -> Iterator[tuple[slice, ...]]:
        """For each place in the window, where it lies in the padded input."""
        counts = self.counts
        for offsets in product(*map(range, self.kernel)):
            parts = zip(offsets, self.dilation, self.stride, counts, strict=True)
            spans = (slice(at * apart, at * apart + (n - 1) * step + 1, step) for at, apart, step, n in parts)
            yield (slice(None), *spans)


class Windowed(Channelled):
    kernel: Sizes
    padding: Literal["same"] | Margins = 0

    def placed(self, shape: Shape, stride: Sizes, dilation: Sizes = 1, rounds_up: bool = False) -> Windows:
        space = self.space(shape)
        kernel, strides, dilations = (per_axis(each, len(space)) for each in (self.kernel, stride, dilation))
        windows = Windows(space, kernel, strides, dilations, (), rounds_up)
        padding = windows.same_padding() if self.padding == "same" else margins(self.padding, len(space))
        return windows._replace(padding=padding)

    def windows(self, shape: Shape) -> Windows:
        raise NotImplementedError

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        if not (windows := self.windows(shape)).is_even:
            other = self.replace(padding=[pair[::-1] for pair in windows.padding])
            yield Mistake("padding_other_side", "puts uneven padding on the other side", "pad explicitly", other)
