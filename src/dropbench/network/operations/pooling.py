"""Max, average and global pooling."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from dropbench.network.arrays import Array, Shape
from dropbench.network.operations.base import Backward, Channelled, Context, Gradients, Mistake
from dropbench.network.operations.windows import Sizes, Windowed, Windows
from dropbench.network.rounding import Rounded, Values, doubted, in_full, moved, size_along, value_of


def largest(x: Values, axes: tuple[int, ...]) -> tuple[Values, Values]:
    """The maximum, and each value's share of its gradient. A tie is a kink: any of the tied may get it."""
    top = value_of(x).max(axes, keepdims=True)
    error = x.errors.max(axes, keepdims=True) if isinstance(x, Rounded) else 0.0
    winners = value_of(x) >= top - 2 * error
    tied = winners.sum(axes, keepdims=True)
    return doubted(top, x, lambda: error), doubted(
        winners / tied, x, lambda: np.where(winners & (tied > 1), in_full(1.0, x.shape), 0.0)
    )


class Pool(Windowed):
    stride: Sizes | None = None  # by default the kernel
    rounding: Literal["down", "up"] = "down"  # of the output's size

    def windows(self, shape: Shape) -> Windows:
        return self.placed(shape, self.stride or self.kernel, rounds_up=self.rounding == "up")

    def output_shape(self, *shapes: Shape) -> Shape:
        windows = self.windows(shapes[0])
        if any(max(pair) >= size for pair, size in zip(windows.padding, windows.kernel, strict=True)):
            raise ValueError("its padding must be smaller than its window")
        return self.joined(self.channels(shapes[0]), windows.counts)

    def pooled(self, windows: Windows, x: Values) -> tuple[Values, Values]:
        """For channels-last `x`: each window's result, and each of its values' share of the gradient."""
        raise NotImplementedError

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        windows = self.windows(at.shape)
        output, shares = self.pooled(windows, self.to_last(x[0]))

        def of_input(delta: Values) -> list[Values]:
            return [self.from_last(windows.scattered(self.to_last(delta)[..., None, :] * shares))]

        return self.from_last(output[..., 0, :]), lambda delta: Gradients(lambda: of_input(delta), {})

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        yield from super().mistakes(shape)
        other = self.replace(rounding="up" if self.rounding == "down" else "down")
        does = f"rounds the size of pooling's output {other.rounding}"
        yield Mistake("other_pool_rounding", does, f"round it {self.rounding}; see ceil_mode", other)


class MaxPool(Pool):
    kind: Literal["max_pool"] = "max_pool"

    def fill(self) -> float:
        return -np.inf

    def pooled(self, windows: Windows, x: Values) -> tuple[Values, Values]:
        gathered = doubted(windows.gathered(value_of(x), self.fill()), x, lambda: windows.gathered(x.errors))
        return largest(gathered, (-2,))

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        yield from super().mistakes(shape)
        does, fix = "pads with zeros before max pooling, which hides negative values", "pad with minus infinity"
        yield Mistake("max_pool_zero_padded", does, fix, self.as_a(ZeroPaddedMaxPool))


class ZeroPaddedMaxPool(MaxPool):
    def fill(self) -> float:
        return 0.0


class AveragePool(Pool):
    kind: Literal["average_pool"] = "average_pool"
    count_padding: bool = False  # whether the padding's zeros count in the mean; what hangs over beyond it never does

    def counted(self, windows: Windows) -> Array:
        """How many values each window averages, with the shape (1, *counts, 1)."""
        ones = np.ones((1, *windows.space, 1))
        if self.count_padding:
            ones = np.pad(ones, [(0, 0), *windows.padding, (0, 0)], constant_values=1)
            beyond = [(0, needed[1] - pair[1]) for needed, pair in zip(windows.margins, windows.padding, strict=True)]
            windows = windows._replace(space=ones.shape[1:-1], padding=tuple(beyond), rounds_up=False)
        return windows.gathered(ones).sum(-2)

    def pooled(self, windows: Windows, x: Values) -> tuple[Values, Values]:
        gathered, counted = moved(windows.gathered, x), self.counted(windows)[..., None]
        return gathered.sum(-2, keepdims=True) / counted, np.ones((gathered.shape[-2], 1)) / counted

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        yield from super().mistakes(shape)
        does = "leaves the padding out of an average" if self.count_padding else "counts the padding in an average"
        other = self.replace(count_padding=not self.count_padding)
        yield Mistake("other_padding_count", does, f"set count_include_pad to {self.count_padding}", other)


class GlobalPool(Channelled):
    """Over all of space."""

    kind: Literal["global_average_pool", "global_max_pool"]
    keep_axes: bool = False  # with a size of 1

    def output_shape(self, *shapes: Shape) -> Shape:
        space = self.space(shapes[0])
        return self.joined(self.channels(shapes[0]), (1,) * len(space) if self.keep_axes else ())

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        (given,), axes = x, self.space_axes(at.shape)
        if self.kind == "global_max_pool":
            output, shares = largest(given, axes)
        else:
            output, shares = given.mean(axes, keepdims=True), np.full(at.shape, 1 / size_along(given.shape, axes))

        def of_input(delta: Values) -> list[Values]:
            # A framework may divide, or multiply by a rounded inverse.
            return [delta.reshape(output.shape) * shares * at.number(1.0)]

        return output.reshape((-1, *self.output_shape(at.shape))), lambda delta: Gradients(lambda: of_input(delta), {})

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        other = "global_max_pool" if self.kind == "global_average_pool" else "global_average_pool"
        does = f"uses {other} where the spec has {self.kind}"
        yield Mistake(f"{other}_for_{self.kind}", does, f"use {self.kind}", self.replace(kind=other))
