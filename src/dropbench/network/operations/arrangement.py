"""Layers that only pick, copy and arrange values. Their shapes and gradients follow from `arranged`."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt

from dropbench.network.arrays import Array, Shape
from dropbench.network.operations.base import Backward, Channelled, Context, Gradients, Mistake, Operation, axis_of
from dropbench.network.operations.windows import Margins, Sizes, margins, per_axis
from dropbench.network.rounding import Values, added_up, moved


class Arrangement(Operation):
    def arranged(self, x: Array) -> Array:
        """Of a batch. A new value is zero."""
        raise NotImplementedError

    def output_shape(self, *shapes: Shape) -> Shape:
        shape = self.arranged(np.empty((0, *shapes[0]), bool)).shape[1:]
        if not all(shape):
            raise ValueError(f"it leaves nothing of rows of shape {shapes[0]}")
        return shape

    def origins(self, shape: Shape) -> Array:
        """For each value of an output row, its place in the input row counted from 1, or 0 if it is new."""
        return self.arranged(np.arange(1, math.prod(shape) + 1).reshape(1, *shape)).ravel()

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        def of_input(delta: Values) -> list[Values]:
            origins, size = self.origins(at.shape), math.prod(at.shape) + 1

            def returned(array: Array) -> Array:
                rows = [np.bincount(origins, row.ravel(), size)[1:] for row in array]
                return np.reshape(rows, (-1, *at.shape))

            copies = int(np.bincount(origins)[1:].max())
            return [added_up(returned, delta, copies) if copies > 1 else moved(returned, delta)]

        return moved(self.arranged, x[0]), lambda delta: Gradients(lambda: of_input(delta), {})


class Flatten(Arrangement):
    kind: Literal["flatten"] = "flatten"

    def arranged(self, x: Array) -> Array:
        return x.reshape(len(x), math.prod(x.shape[1:]))

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        fix = "bring the axes into the spec's order before the flatten"
        orders = [("last", FlattenChannelsLast), ("first", FlattenChannelsFirst)]
        for place, kind in orders[: len(shape) - 1]:  # with two axes, they are one order
            does = f"flattens in another channel order, with the channels {place}"
            yield Mistake(f"flatten_channels_{place}", does, fix, self.as_a(kind))


class FlattenChannelsLast(Flatten):
    def arranged(self, x: Array) -> Array:
        return super().arranged(np.moveaxis(x, 1, -1))


class FlattenChannelsFirst(Flatten):
    def arranged(self, x: Array) -> Array:
        return super().arranged(np.moveaxis(x, -1, 1))


class Reshape(Arrangement):
    kind: Literal["reshape"] = "reshape"
    shape: tuple[PositiveInt, ...] = Field(min_length=1)

    def arranged(self, x: Array) -> Array:
        if math.prod(x.shape[1:]) != math.prod(self.shape):
            raise ValueError(f"rows of shape {x.shape[1:]} cannot take the shape {self.shape}")
        return x.reshape(len(x), *self.shape)


class Transpose(Arrangement):
    kind: Literal["transpose"] = "transpose"
    order: tuple[PositiveInt, ...]  # the input's axes, from 1, as they stand in the output

    def arranged(self, x: Array) -> Array:
        if sorted(self.order) != list(range(1, x.ndim)):
            raise ValueError(f"its order must name each of the axes 1 to {x.ndim - 1} once")
        return x.transpose(0, *self.order)

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        does = "reshapes where it should transpose"
        yield Mistake("reshaped_for_transposed", does, "permute the axes", self.as_a(ReshapingTranspose))


class ReshapingTranspose(Transpose):
    def arranged(self, x: Array) -> Array:
        return x.reshape(super().arranged(x).shape)


class Split(Arrangement):
    """One part of a split along an axis. Each part that is wanted is a layer with the same input."""

    kind: Literal["split"] = "split"
    sizes: tuple[PositiveInt, ...]
    part: int = Field(ge=0)
    axis: int = 1

    @property
    def span(self) -> tuple[int, int]:
        return sum(self.sizes[: self.part]), sum(self.sizes[: self.part + 1])

    def arranged(self, x: Array) -> Array:
        axis = axis_of(self.axis, x.shape[1:])
        if sum(self.sizes) != x.shape[axis]:
            raise ValueError(f"its sizes must add up to the {x.shape[axis]} places along axis {axis}")
        return x.take(range(*self.span), axis)

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        for part in set(range(len(self.sizes))) - {self.part}:
            does = f"takes part {part} of a split where the spec has part {self.part}"
            yield Mistake(f"split_part_{part}", does, "count the parts from 0", self.replace(part=part))


class Border(Arrangement, Channelled):
    amounts: Margins  # before and after each axis of space

    def of_every_axis(self, shape: Shape) -> list[tuple[int, int]]:
        """The amounts along each axis of a batch."""
        space = margins(self.amounts, len(self.space(shape)))
        return [(0, 0), *space, (0, 0)] if self.channels_last else [(0, 0), (0, 0), *space]

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        if not isinstance(self.amounts, int):
            other = self.replace(amounts=[pair[::-1] for pair in margins(self.amounts, len(self.amounts))])
            yield Mistake(f"{self.kind}_other_side", f"{self.kind}s on the other side", "swap before and after", other)


class Pad(Border):
    """With zeros."""

    kind: Literal["pad"] = "pad"

    def arranged(self, x: Array) -> Array:
        return np.pad(x, self.of_every_axis(x.shape[1:]))


class Crop(Border):
    kind: Literal["crop"] = "crop"

    def arranged(self, x: Array) -> Array:
        pairs = zip(self.of_every_axis(x.shape[1:]), x.shape, strict=True)
        return x[tuple(slice(before, max(0, size - after)) for (before, after), size in pairs)]


class Upsample(Arrangement, Channelled):
    """Repeats each value: nearest-neighbour upsampling by a whole factor."""

    kind: Literal["upsample"] = "upsample"
    factor: Sizes = 2

    def factors(self, shape: Shape) -> Shape:
        return per_axis(self.factor, len(self.space(shape)))

    def arranged(self, x: Array) -> Array:
        for axis, factor in zip(self.space_axes(x.shape[1:]), self.factors(x.shape[1:]), strict=True):
            x = self.repeated(x, factor, axis)
        return x

    def repeated(self, x: Array, factor: int, axis: int) -> Array:
        return x.repeat(factor, axis)

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        does = "tiles the whole image where it should repeat each value"
        yield Mistake("tiled_for_upsampled", does, "use nearest-neighbour upsampling", self.as_a(TilingUpsample))


class TilingUpsample(Upsample):
    def repeated(self, x: Array, factor: int, axis: int) -> Array:
        return np.concatenate([x] * factor, axis)
