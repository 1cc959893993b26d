"""Each layer returns its output, and a function from the output's gradient to the gradients of input and weights."""

from collections.abc import Callable

import numpy as np

from dropbench.network.model import Activation, Array, BatchNorm, Dropout
from dropbench.network.rounding import Values, sum_onto

Roles = dict[str, Values]  # one layer's weights, or their gradients
Backward = Callable[[Values], tuple[Callable[[], Values], Roles]]  # the input's gradient is computed on demand


def per_row(vector: Values) -> Values:
    return vector[..., None, :]


def dense(x: Values, own: Roles) -> tuple[Values, Backward]:
    """x W + b, with W of shape (inputs, units). PyTorch and MXNet store its transpose."""

    def backward(delta: Values) -> tuple[Callable[[], Values], Roles]:
        gradients = {"weight": x.swapaxes(-1, -2) @ delta} | ({"bias": delta.sum(-2)} if "bias" in own else {})
        return lambda: delta @ own["weight"].swapaxes(-1, -2), gradients

    product = x @ own["weight"]
    return sum_onto(per_row(own["bias"]), product, x.shape[-1]) if "bias" in own else product, backward


def elementwise(output: Values, slope: Callable[[], Values]) -> tuple[Values, Backward]:
    return output, lambda delta: (lambda: delta * slope(), {})


def sigmoid(x: Values) -> Values:
    return 0.5 + 0.5 * np.tanh(0.5 * x)  # never overflows


def activation(layer: Activation, x: Values) -> tuple[Values, Backward]:
    """At exactly zero, ReLU and leaky ReLU take the slope of their left side. GELU is the exact one."""
    match layer.kind:
        case "relu" | "leaky_relu":
            slope = np.where(x > 0, 1.0, layer.slope if layer.kind == "leaky_relu" else 0.0)
            output = x * slope if layer.kind == "leaky_relu" else np.maximum(x, 0.0)
            return elementwise(output, lambda: slope)
        case "tanh":
            output = np.tanh(x)
            return elementwise(output, lambda: 1 - output * output)
        case "sigmoid":
            output = sigmoid(x)
            return elementwise(output, lambda: output * (1 - output))
        case "gelu":
            from scipy.special import erf

            below = 0.5 + 0.5 * erf(x / np.sqrt(2))
            return elementwise(x * below, lambda: below + x * np.exp(-0.5 * x * x) / np.sqrt(2 * np.pi))


def draw_mask(layer: Dropout, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """True for each value that is kept."""
    return random.random(layer.mask_shape(shape), dtype=np.float32) >= layer.rate


def dropout(rate: Values, x: Values, kept: Values) -> tuple[Values, Backward]:
    """Kept values grow by 1 / (1 - rate), so that inference needs no correction. Rate 1 gives zeros."""
    factor = kept / (1 - rate) if rate < 1 else 0.0
    return elementwise(x * factor, lambda: factor)


def moments(x: Values) -> tuple[Values, Values]:
    """The batch's mean and biased variance."""
    mean = x.mean(-2)
    return mean, np.square(x - per_row(mean)).mean(-2)


def batch_norm(layer: BatchNorm, x: Values, own: Roles, training: bool) -> tuple[Values, Backward]:
    """scale (x - mean) / √(variance + ε) + shift: the batch's statistics in training, the running ones otherwise."""
    mean, variance = moments(x) if training else (own["mean"], own["variance"])
    inverse = per_row(1 / np.sqrt(variance + layer.epsilon))
    normal = x * inverse - per_row(mean) * inverse  # the order that rounds worst, which Keras uses
    scale = per_row(own["scale"]) if "scale" in own else 1.0

    def backward(delta: Values) -> tuple[Callable[[], Values], Roles]:
        sums = {"scale": (delta * normal).sum(-2), "shift": delta.sum(-2)}
        through_statistics = (per_row(sums["shift"]) + normal * per_row(sums["scale"])) / x.shape[-2] if training else 0
        gradients = {role: sums[role] for role in sums if role in own}
        return lambda: (delta - through_statistics) * inverse * scale, gradients

    return normal * scale + (per_row(own["shift"]) if "shift" in own else 0.0), backward


def running_statistics(momentum: Values, x: Values, own: Roles) -> Roles:
    """Momentum weighs the old value, and the variance is the biased one. PyTorch differs in both."""
    batch = dict(zip(("mean", "variance"), moments(x), strict=True))
    return {role: momentum * own[role] + (1 - momentum) * batch[role] for role in batch}
