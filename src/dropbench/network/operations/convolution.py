"""Convolution over one or two axes of space. As in all three frameworks, the kernel is not flipped."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from dropbench.network.arrays import Array, Shape
from dropbench.network.operations.base import Backward, Context, Gradients, Initializer, Mistake
from dropbench.network.operations.windows import Sizes, Windowed, Windows
from dropbench.network.rounding import Values, moved, sum_onto

KERNELS = ("kernel", "pointwise")


class Convolving(Windowed):
    """The kernel has the shape (*window, channels / groups, filters)."""

    stride: Sizes = 1
    dilation: Sizes = 1
    bias: bool = True

    def filters_and_groups(self, shape: Shape) -> tuple[int, int]:
        raise NotImplementedError

    def windows(self, shape: Shape) -> Windows:
        return self.placed(shape, self.stride, self.dilation)

    def output_shape(self, *shapes: Shape) -> Shape:
        counts, (filters, groups) = self.windows(shapes[0]).counts, self.filters_and_groups(shapes[0])
        if filters % groups or self.channels(shapes[0]) % groups:
            raise ValueError(
                f"{groups} groups must divide its {self.channels(shapes[0])} channels and {filters} filters"
            )
        return self.joined(filters, counts)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        filters, groups = self.filters_and_groups(shape)
        kernel = (*self.windows(shape).kernel, self.channels(shape) // groups, filters)
        return {"kernel": kernel} | ({"bias": (filters,)} if self.bias else {})

    def first_weights(self, shape: Shape, initializer: Initializer) -> dict[str, Array]:
        weights, fan_in = {}, 1
        for role, size in self.weight_shapes(shape).items():
            if role in KERNELS:
                fan_in = math.prod(size[:-1])
                weights[role] = initializer.matrix(size, fan_in, math.prod(size[:-2]) * size[-1])
            else:
                weights[role] = initializer.bias(size, fan_in)
        return weights

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        windows, (filters, groups), kernel = self.windows(at.shape), self.filters_and_groups(at.shape), at.own["kernel"]
        places, window = (x[0].shape[0], *windows.counts), math.prod(windows.kernel)
        count, terms = math.prod(places), math.prod(kernel.shape[:-1])
        # Each group is one product of matrices, with a row for each place of the window.
        gathered = moved(windows.gathered, self.to_last(x[0])).reshape((count, window, groups, -1))
        patches = gathered.transpose((2, 0, 1, 3)).reshape((groups, count, terms))
        matrices = kernel.reshape((terms, groups, -1)).swapaxes(0, 1)
        output = (patches @ matrices).swapaxes(0, 1).reshape((*places, filters))

        def backward(delta: Values) -> Gradients:
            rows = self.to_last(delta).reshape((count, filters))
            grouped = rows.reshape((count, groups, -1)).swapaxes(0, 1)
            own = {"kernel": (patches.swapaxes(1, 2) @ grouped).swapaxes(0, 1).reshape(kernel.shape)}
            if self.bias:
                own["bias"] = rows.sum(0)

            def of_input() -> list[Values]:
                parts = (grouped @ matrices.swapaxes(1, 2)).reshape((groups, count, window, -1))
                return [self.from_last(windows.scattered(parts.transpose((1, 2, 0, 3)).reshape((*places, window, -1))))]

            return Gradients(of_input, own)

        return self.from_last(sum_onto(at.own["bias"], output, terms) if self.bias else output), backward


class Convolution(Convolving):
    kind: Literal["convolution"] = "convolution"
    filters: PositiveInt
    groups: PositiveInt = 1

    def filters_and_groups(self, shape: Shape) -> tuple[int, int]:
        return self.filters, self.groups

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        yield from super().mistakes(shape)
        does, fix = "flips the kernel, as Theano did", "reverse it along each axis of space"
        yield Mistake("kernel_flipped", does, fix, self.as_a(FlippedConvolution))


class FlippedConvolution(Convolution):
    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        def flipped(own: dict[str, Values]) -> dict[str, Values]:
            return own | {"kernel": moved(lambda kernel: np.flip(kernel, range(kernel.ndim - 2)), own["kernel"])}

        output, backward = super().forward(at._replace(own=flipped(at.own)), *x)

        def flipped_backward(delta: Values) -> Gradients:
            inputs, own = backward(delta)
            return Gradients(inputs, flipped(own))

        return output, flipped_backward


class DepthwiseConvolution(Convolving):
    """Each channel by itself, into `multiplier` channels that follow one another."""

    kind: Literal["depthwise_convolution"] = "depthwise_convolution"
    multiplier: PositiveInt = 1

    def filters_and_groups(self, shape: Shape) -> tuple[int, int]:
        return self.channels(shape) * self.multiplier, self.channels(shape)


class SeparableConvolution(Convolving):
    """A depthwise convolution, then one over the channels alone, which has the bias."""

    kind: Literal["separable_convolution"] = "separable_convolution"
    filters: PositiveInt
    multiplier: PositiveInt = 1

    def halves(self) -> tuple[DepthwiseConvolution, Convolution]:
        shared = self.model_dump(include={"kernel", "padding", "stride", "dilation", "multiplier", "channels_last"})
        pointwise = Convolution(filters=self.filters, kernel=1, bias=self.bias, channels_last=self.channels_last)
        return DepthwiseConvolution(bias=False, **shared), pointwise

    def output_shape(self, *shapes: Shape) -> Shape:
        depthwise, pointwise = self.halves()
        return pointwise.output_shape(depthwise.output_shape(shapes[0]))

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        depthwise, pointwise = self.halves()
        later = pointwise.weight_shapes(depthwise.output_shape(shape))
        return depthwise.weight_shapes(shape) | {"pointwise": later.pop("kernel")} | later

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        depthwise, pointwise = self.halves()
        between, first_backward = depthwise.forward(at, *x)
        later = at._replace(shape=depthwise.output_shape(at.shape), own=at.own | {"kernel": at.own["pointwise"]})
        output, second_backward = pointwise.forward(later, between)

        def backward(delta: Values) -> Gradients:
            of_between, own = second_backward(delta)
            first = first_backward(of_between()[0])
            return Gradients(first.inputs, first.weights | {"pointwise": own.pop("kernel")} | own)

        return output, backward
