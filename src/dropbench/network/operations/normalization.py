"""Batch norm and layer norm."""

from collections.abc import Callable, Iterator
from typing import ClassVar, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from dropbench.network.arrays import Array, Shape
from dropbench.network.operations.base import (
    Backward,
    Channelled,
    Context,
    Gradients,
    Initializer,
    Mistake,
    Operation,
    Rate,
    Roles,
)
from dropbench.network.rounding import EPSILON, LIBRARY_FUNCTION, Values, doubted, size_along, value_of

STARTS = {"scale": 1.0, "shift": 0.0, "mean": 0.0, "variance": 1.0}


def moments(x: Values, axes: tuple[int, ...]) -> tuple[Values, Values]:
    """The mean and the biased variance."""
    mean = x.mean(axes, keepdims=True)
    return mean, np.square(x - mean).mean(axes, keepdims=True)


class Normalization(Operation):
    """scale (x - mean) / √(variance + ε) + shift."""

    epsilon: PositiveFloat = 1e-5
    scale: bool = True
    shift: bool = True

    @property
    def trained_roles(self) -> list[str]:
        return [role for role in ("scale", "shift") if getattr(self, role)]

    def first_weights(self, shape: Shape, initializer: Initializer) -> dict[str, Array]:
        return {role: np.full(size, STARTS[role]) for role, size in self.weight_shapes(shape).items()}

    def normalized(self, x: Values, mean: Values, variance: Values) -> tuple[Values, Values]:
        """The normal values, and the factor that made them."""
        inverse = 1 / np.sqrt(variance + self.epsilon)

        def of_two_products() -> Array:
            """Keras takes x * inverse - mean * inverse, which rounds worst. Both have the same error in `inverse`."""
            return EPSILON * (np.abs(value_of(x)) + np.abs(value_of(mean))) * value_of(inverse)

        return doubted((x - mean) * inverse, x, of_two_products), inverse


class BatchNorm(Normalization, Channelled):
    """Each channel over the batch and over space: the batch's statistics in training, the running ones otherwise."""

    stacks: ClassVar[bool] = True
    kind: Literal["batch_norm"] = "batch_norm"
    momentum: Rate = 0.9  # the weight of the old running statistic
    held: bool = False  # it uses the running statistics in training too, and they stay as they are

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        if self.shares:
            raise ValueError("batch norm cannot be shared, as frameworks update its statistics in different orders")
        return dict.fromkeys([*self.trained_roles, "mean", "variance"], (self.channels(shape),))

    def numbers(self) -> dict[str, float]:
        return {"epsilon": self.epsilon, "momentum": self.momentum}

    def uses_batch(self, training: bool) -> bool:
        return training and not self.held

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        (given,), (axes, spread) = x, self._layout(at.shape)
        own, on_batch = {role: spread(each) for role, each in at.own.items()}, self.uses_batch(at.training)
        mean, variance = moments(given, axes) if on_batch else (own["mean"], own["variance"])
        normal, inverse = self.normalized(given, mean, variance)
        scale = own.get("scale", 1.0)

        def backward(delta: Values) -> Gradients:
            sums = {"scale": (delta * normal).sum(axes), "shift": delta.sum(axes)}

            def of_input() -> list[Values]:
                through = spread(sums["shift"]) + normal * spread(sums["scale"]) if on_batch else 0.0
                return [(delta - through / size_along(given.shape, axes)) * inverse * scale]

            return Gradients(of_input, {role: sums[role] for role in sums if role in own})

        return normal * scale + own.get("shift", 0.0), backward

    def batch_variance(self, variance: Values, count: int) -> Values:
        return variance

    def statistics(self, at: Context, x: Values) -> Roles:
        """Momentum weighs the old value, and the variance is the biased one. PyTorch differs in both."""
        if not self.uses_batch(at.training):
            return {role: doubted(at.own[role], x, lambda: 0.0) for role in ("mean", "variance")}
        axes, momentum = self._layout(at.shape)[0], at.number(self.momentum)
        mean, variance = (each.reshape(at.own["mean"].shape) for each in moments(x, axes))
        batch = {"mean": mean, "variance": self.batch_variance(variance, size_along(x.shape, axes))}
        found = {role: momentum * at.own[role] + (1 - momentum) * batch[role] for role in batch}
        # MXNet recovers the variance from 1 / √(variance + ε), so it also rounds at the size of ε.
        return found | {"variance": doubted(found["variance"], x, lambda: LIBRARY_FUNCTION * self.epsilon)}

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        does, other = "gives batch norm's momentum to the new value", self.replace(momentum=1 - self.momentum)
        yield Mistake("batch_norm_momentum_reversed", does, "pass 1 - momentum", other)
        does, fix = (
            "keeps an unbiased running variance, as PyTorch does",
            "declare the convention unbiased_running_variance",
        )
        yield Mistake("unbiased_running_variance", does, fix, self.as_a(UnbiasedBatchNorm))
        does = "ignores batch norm's stored scale (gamma)"
        yield Mistake("batch_norm_scale_ignored", does, "turn fix_gamma off", self.as_a(UnscaledBatchNorm))
        does = "runs batch norm in the wrong mode"
        fix = "use the batch's statistics in training and the running ones at inference"
        yield Mistake("batch_norm_mode_reversed", does, fix, self.as_a(ReversedBatchNorm))

    def _layout(self, shape: Shape) -> tuple[tuple[int, ...], Callable[[Values], Values]]:
        """The axes that are averaged, counted from the end to allow a stack, and how a weight lines up with them."""
        axes = tuple(axis - len(shape) - 1 for axis in (0, *self.space_axes(shape)))
        sizes = (1, *self.joined(self.channels(shape), (1,) * (len(shape) - 1)))
        return axes, lambda weight: weight.reshape((*weight.shape[:-1], *sizes))


class UnbiasedBatchNorm(BatchNorm):
    def batch_variance(self, variance: Values, count: int) -> Values:
        return variance * (count / max(1, count - 1))


class ReversedBatchNorm(BatchNorm):
    def uses_batch(self, training: bool) -> bool:
        return not super().uses_batch(training)


class UnscaledBatchNorm(BatchNorm):
    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        output, backward = super().forward(at._replace(own={r: w for r, w in at.own.items() if r != "scale"}), *x)

        def without_scale(delta: Values) -> Gradients:
            inputs, own = backward(delta)
            if self.scale:
                own["scale"] = doubted(np.zeros(at.own["scale"].shape), delta, lambda: 0.0)
            return Gradients(inputs, own)

        return output, without_scale


class LayerNorm(Normalization):
    """Each row by itself, over its last axes."""

    kind: Literal["layer_norm"] = "layer_norm"
    last_axes: PositiveInt = 1

    def output_shape(self, *shapes: Shape) -> Shape:
        if self.last_axes > len(shapes[0]):
            raise ValueError(f"rows of shape {shapes[0]} have fewer axes than {self.last_axes}")
        return shapes[0]

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(self.trained_roles, shape[-self.last_axes :])

    def numbers(self) -> dict[str, float]:
        return {"epsilon": self.epsilon}

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        (given,), axes = x, tuple(range(-self.last_axes, 0))
        normal, inverse = self.normalized(given, *moments(given, axes))
        scale = at.own.get("scale", 1.0)

        def backward(delta: Values) -> Gradients:
            others = tuple(range(given.ndim - self.last_axes))
            sums = {"scale": (delta * normal).sum(others), "shift": delta.sum(others)}

            def of_input() -> list[Values]:
                scaled = delta * scale
                through = scaled.mean(axes, keepdims=True) + normal * (scaled * normal).mean(axes, keepdims=True)
                return [(scaled - through) * inverse]

            return Gradients(of_input, {role: sums[role] for role in at.own})

        return normal * scale + at.own.get("shift", 0.0), backward
