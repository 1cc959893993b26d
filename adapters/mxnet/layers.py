"""Layers that Gluon lacks. A port copies the source of those that it uses."""

from typing import Any

from mxnet.gluon import nn


class Noisy(nn.HybridBlock):
    """A layer that acts only in training. Of all operators, dropout alone tells a hybridized block the mode."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        training = F.Dropout(F.ones_like(x), p=0.5, cudnn_off=True) != 1
        return F.where(training, self.noisy(F, x), x)

    def noisy(self, F: Any, x: Any) -> Any:
        raise NotImplementedError


class DropAll(Noisy):
    """Dropout at rate 1, where MXNet's own gives NaN."""

    def noisy(self, F: Any, x: Any) -> Any:
        return x * 0


class AlphaDropout(Noisy):
    def __init__(self, rate: float, **options: Any) -> None:
        super().__init__(**options)
        self.rate = rate

    def noisy(self, F: Any, x: Any) -> Any:
        lowest = -1.7580993408473766  # of SELU
        factor = ((1 - self.rate) * (1 + self.rate * lowest**2)) ** -0.5
        kept = F.random.uniform_like(F.zeros_like(x)) >= self.rate
        return factor * F.where(kept, x, F.ones_like(x) * lowest) - factor * lowest * self.rate


class GaussianDropout(Noisy):
    def __init__(self, rate: float, **options: Any) -> None:
        super().__init__(**options)
        self.rate = rate

    def noisy(self, F: Any, x: Any) -> Any:
        return x * (1 + (self.rate / (1 - self.rate)) ** 0.5 * F.random.normal_like(F.zeros_like(x)))


class GaussianNoise(Noisy):
    def __init__(self, stddev: float, **options: Any) -> None:
        super().__init__(**options)
        self.stddev = stddev

    def noisy(self, F: Any, x: Any) -> Any:
        return x + self.stddev * F.random.normal_like(F.zeros_like(x))


class ShapedPReLU(nn.HybridBlock):
    """Its slopes may vary along any axes."""

    def __init__(self, shape: tuple[int, ...], **options: Any) -> None:
        super().__init__(**options)
        self.alpha = self.params.get("alpha", shape=(1, *shape), init="zeros")

    def hybrid_forward(self, F: Any, x: Any, alpha: Any) -> Any:
        return F.where(x > 0, x, F.broadcast_mul(x, alpha))


class Rescaling(nn.HybridBlock):
    """x * times + plus, with constants that are broadcast."""

    def __init__(self, times: list, plus: list, **options: Any) -> None:
        super().__init__(**options)
        self.times, self.plus = self.params.get_constant("times", times), self.params.get_constant("plus", plus)

    def hybrid_forward(self, F: Any, x: Any, times: Any, plus: Any) -> Any:
        return F.broadcast_add(F.broadcast_mul(x, times), plus)


class SeparableConv(nn.HybridBlock):
    def __init__(self, depthwise: nn.HybridBlock, pointwise: nn.HybridBlock, **options: Any) -> None:
        super().__init__(**options)
        self.depthwise, self.pointwise = depthwise, pointwise

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.pointwise(self.depthwise(x))
