"""Dropout and its family. Each can read its draws back from its input and output, for the judge to test."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat

from dropbench.network.arrays import Array, Shape
from dropbench.network.operations.activations import SELU_ALPHA, SELU_SCALE
from dropbench.network.operations.base import (
    Backward,
    Channelled,
    Context,
    Mistake,
    Operation,
    Rate,
    axis_of,
    elementwise,
)
from dropbench.network.rounding import EPSILON, TINY, Rounded, Values, in_full

RateBelowOne = Annotated[float, Field(ge=0, lt=1)]
SATURATION = -SELU_ALPHA * SELU_SCALE  # what alpha dropout sets a dropped value to


class Event(NamedTuple):
    """Something that happens to each draw with a known chance."""

    what: str  # completes "this adapter ... 30% of its values"
    chance: float
    happened: Array
    known: Array  # the draws that could be seen


class Noise(Operation):
    """A layer that is random in training, and the identity at inference."""

    @property
    def is_random(self) -> bool:
        raise NotImplementedError

    @property
    def acts(self) -> bool:
        """Whether it changes anything in training."""
        return self.is_random

    def shared_axes(self, shape: Shape) -> tuple[int, ...]:
        """The axes along which values share one draw. The batch's is 0."""
        return ()

    def draw(self, shape: Shape, x: Array, random: np.random.Generator) -> Array:
        raise NotImplementedError

    def read_draws(self, shape: Shape, x: Array, output: Array) -> Rounded:
        """What must have been drawn. A draw that cannot be seen carries an error that allows any."""
        raise NotImplementedError

    def events(self, shape: Shape, x: Array, output: Array) -> list[Event]:
        """The tests of the draws' distribution. The first also serves the tests of independence."""
        raise NotImplementedError

    def noisy(self, at: Context, x: Values) -> tuple[Values, Backward]:
        raise NotImplementedError

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        return self.noisy(at, x[0]) if at.training else elementwise(x[0], lambda: 1.0)


class Masking(Noise):
    """Each value is dropped with the chance `rate`. Its draws are True where it is kept."""

    rate: Rate

    @property
    def is_random(self) -> bool:
        return 0 < self.rate < 1

    @property
    def acts(self) -> bool:
        return self.rate > 0

    def numbers(self) -> dict[str, float]:
        return {"rate": self.rate}

    def seen(self, x: Array, output: Array) -> tuple[Array, Array]:
        """Which values were kept, and which show it. A zero input hides its mask."""
        known = np.abs(x) > TINY
        return known & (output != 0), known

    def draw(self, shape: Shape, x: Array, random: np.random.Generator) -> Array:
        shared = self._from_the_end(shape)
        sizes = [1 if axis - x.ndim in shared else size for axis, size in enumerate(x.shape)]
        return random.random(sizes, dtype=np.float32) >= self.rate

    def read_draws(self, shape: Shape, x: Array, output: Array) -> Rounded:
        if not self.is_random:
            return Rounded(1 - self.rate)
        kept, known = self._mask(shape, x, output)
        return Rounded(kept, np.where(known, 0.0, in_full(1.0, x.shape)))

    def events(self, shape: Shape, x: Array, output: Array) -> list[Event]:
        kept, known = self._mask(shape, x, output)
        return [Event("drops", self.rate, known & ~kept, known)]

    def factors(self, rate: Values, kept: Values) -> tuple[Values, Values]:
        """Of the forward and of the backward pass. Kept values grow, so that inference needs no correction."""
        factor = kept / (1 - rate) if rate < 1 else 0.0
        return factor, factor

    def noisy(self, at: Context, x: Values) -> tuple[Values, Backward]:
        forward, backward = self.factors(at.number(self.rate), at.draws)
        return elementwise(x * forward, lambda: backward)

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        fix = "switch to training mode before every step, also after an evaluation"
        yield Mistake("dropout_off", "trains with dropout off", fix, self.replace(rate=0.0))
        if self.rate:
            does = "takes the keep probability for the drop rate"
            yield Mistake("keep_probability", does, "pass the share to drop", self.replace(rate=1 - self.rate))

    def _from_the_end(self, shape: Shape) -> tuple[int, ...]:
        """Counted so, the shared axes are the same in a stack."""
        return tuple(axis - len(shape) - 1 for axis in self.shared_axes(shape))

    def _mask(self, shape: Shape, x: Array, output: Array) -> tuple[Array, Array]:
        kept, known = self.seen(x, output)
        if shared := self._from_the_end(shape):
            return kept.any(shared, keepdims=True), known.any(shared, keepdims=True)
        return kept, known


class Dropout(Masking):
    stacks: ClassVar[bool] = True
    kind: Literal["dropout"] = "dropout"
    # Keras' noise_shape (1, None) and (None, 1), or any axes, of which the batch's is 0.
    shared_along: Literal["batch", "features"] | tuple[int, ...] | None = None

    def output_shape(self, *shapes: Shape) -> Shape:
        if len(self.shared_axes(shapes[0])) > len(shapes[0]):
            raise ValueError("its mask is shared along every axis; leave one free")
        return shapes[0]

    def shared_axes(self, shape: Shape) -> tuple[int, ...]:
        match self.shared_along:
            case None:
                return ()
            case "batch":
                return (0,)
            case "features":
                return tuple(range(1, len(shape) + 1))
            case axes:
                return tuple(sorted({axis_of(axis, shape) if axis else 0 for axis in axes}))

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        yield from super().mistakes(shape)
        does, fix = "does not scale the values that dropout keeps", "multiply them by 1 / (1 - rate)"
        yield Mistake("dropout_unscaled", does, fix, self.as_a(UnscaledDropout))
        does = "does not apply dropout's mask in the backward pass"
        fix = "multiply the gradient by the forward pass's mask and scale"
        yield Mistake("backward_without_mask", does, fix, self.as_a(UnmaskedBackward))
        does, fix = "does not scale dropout's gradient", "multiply the gradient by 1 / (1 - rate) too"
        yield Mistake("backward_without_scale", does, fix, self.as_a(UnscaledBackward))
        if self.shared_along is not None:
            does, fix = (
                "does not share the mask along the axis that the spec names",
                "set noise_shape, axes or Dropout1d",
            )
            yield Mistake("mask_not_shared", does, fix, self.replace(shared_along=None))


class UnscaledDropout(Dropout):
    def factors(self, rate: Values, kept: Values) -> tuple[Values, Values]:
        return kept, kept


class UnmaskedBackward(Dropout):
    def factors(self, rate: Values, kept: Values) -> tuple[Values, Values]:
        return super().factors(rate, kept)[0], 1.0


class UnscaledBackward(Dropout):
    def factors(self, rate: Values, kept: Values) -> tuple[Values, Values]:
        return super().factors(rate, kept)[0], kept


class SpatialDropout(Masking, Channelled):
    """Drops whole channels."""

    kind: Literal["spatial_dropout"] = "spatial_dropout"

    def output_shape(self, *shapes: Shape) -> Shape:
        self.space(shapes[0])
        return shapes[0]

    def shared_axes(self, shape: Shape) -> tuple[int, ...]:
        return self.space_axes(shape)

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        yield from super().mistakes(shape)
        single = Dropout(rate=self.rate, name=self.name, inputs=self.inputs)
        yield Mistake("drops_single_values", "drops single values, not whole channels", "use spatial dropout", single)
        does, other = "takes the wrong axis for the channels", self.replace(channels_last=not self.channels_last)
        yield Mistake("other_channel_axis", does, "match the layer's data format to its input", other)


class AlphaDropout(Masking):
    """Sets dropped values to SELU's lowest, then restores the mean and the variance (Klambauer et al., 2017)."""

    kind: Literal["alpha_dropout"] = "alpha_dropout"
    rate: RateBelowOne

    def line(self, rate: Values) -> tuple[Values, Values]:
        """The factor and the offset that follow the mask."""
        factor = 1 / np.sqrt((1 - rate) * (1 + rate * SATURATION**2))
        return factor, -factor * SATURATION * rate

    def seen(self, x: Array, output: Array) -> tuple[Array, Array]:
        factor, offset = self.line(self.rate)
        before = (output - offset) / factor
        return np.abs(before - x) < np.abs(before - SATURATION), np.abs(x - SATURATION) > 100 * EPSILON

    def noisy(self, at: Context, x: Values) -> tuple[Values, Backward]:
        (factor, offset), kept = self.line(at.number(self.rate)), at.draws
        return elementwise(factor * (kept * (x - SATURATION) + SATURATION) + offset, lambda: factor * kept)

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        yield from super().mistakes(shape)
        plain = Dropout(rate=self.rate, name=self.name, inputs=self.inputs)
        yield Mistake("plain_for_alpha_dropout", "uses plain dropout for alpha dropout", "use AlphaDropout", plain)


class Gaussian(Noise):
    """Its draws are standard normal, times `spread`."""

    @property
    def spread(self) -> float:
        raise NotImplementedError

    @property
    def is_random(self) -> bool:
        return self.spread > 0

    def seen(self, x: Array, output: Array) -> tuple[Array, Array]:
        """The noise, and where it can be told from rounding."""
        raise NotImplementedError

    def draw(self, shape: Shape, x: Array, random: np.random.Generator) -> Array:
        return self.spread * random.standard_normal(x.shape)

    def events(self, shape: Shape, x: Array, output: Array) -> list[Event]:
        noise, known = self.seen(x, output)
        events = [Event("draws below the mean for", 0.5, known & (noise < 0), known)]
        for far in (0.5, 1.5, 2.5):
            what, beyond = f"draws beyond {far} standard deviations for", np.abs(noise) > far * self.spread
            events.append(Event(what, math.erfc(far / math.sqrt(2)), known & beyond, known))
        return events


class GaussianDropout(Gaussian):
    """Multiplies by normal noise of mean 1, whose variance is that of dropout at this rate."""

    kind: Literal["gaussian_dropout"] = "gaussian_dropout"
    rate: RateBelowOne

    @property
    def spread(self) -> float:
        return math.sqrt(self.rate / (1 - self.rate))

    def seen(self, x: Array, output: Array) -> tuple[Array, Array]:
        known = np.abs(x) > TINY / EPSILON
        return np.where(known, output / np.where(known, x, 1.0).astype(float) - 1, 0.0), known

    def read_draws(self, shape: Shape, x: Array, output: Array) -> Rounded:
        if not self.is_random:
            return Rounded(0.0)
        noise, known = self.seen(x, output)
        return Rounded(noise, np.where(known, EPSILON * np.abs(1 + noise), in_full(8 * self.spread, x.shape)))

    def noisy(self, at: Context, x: Values) -> tuple[Values, Backward]:
        return elementwise(x * (1 + at.draws), lambda: 1 + at.draws)


class GaussianNoise(Gaussian):
    """Adds normal noise."""

    kind: Literal["gaussian_noise"] = "gaussian_noise"
    stddev: NonNegativeFloat

    @property
    def spread(self) -> float:
        return self.stddev

    def seen(self, x: Array, output: Array) -> tuple[Array, Array]:
        return output.astype(float) - x, EPSILON * np.abs(x) < 1e-4 * self.stddev

    def read_draws(self, shape: Shape, x: Array, output: Array) -> Rounded:
        return Rounded(self.seen(x, output)[0] if self.is_random else 0.0)

    def noisy(self, at: Context, x: Values) -> tuple[Values, Backward]:
        return elementwise(x + at.draws, lambda: 1.0)
