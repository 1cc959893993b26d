"""The formulas that differ from the spec's. `conventions` names and explains each one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dropbench.adapter import Batch
from dropbench.network import Activation, BatchNorm, Model, layers, losses, optimizers
from dropbench.network.optimizers import State, Step
from dropbench.network.reference import Formula
from dropbench.network.rounding import Rounded, Values, value_of


def dropout(forward: Formula, backward: Formula) -> dict[str, Formula]:
    """Dropout whose factors, as functions of the mask and the rate, differ between the two passes."""
    return {"dropout": lambda rate, x, kept: layers.elementwise(x * forward(kept, rate), lambda: backward(kept, rate))}


def inverted(kept: Values, rate: Values) -> Values:
    return kept / (1 - rate)


def tanh_gelu(layer: Activation, x: Values) -> tuple[Values, layers.Backward]:
    if layer.kind != "gelu":
        return layers.activation(layer, x)
    root = np.sqrt(2 / np.pi)
    curve = np.tanh(root * (x + 0.044715 * x * x * x))
    slope = 0.5 + 0.5 * curve + 0.5 * x * (1 - curve * curve) * root * (1 + 3 * 0.044715 * x * x)
    return layers.elementwise(0.5 * x * (1 + curve), lambda: slope)


def unbiased_variance(momentum: Values, x: Values, own: layers.Roles) -> layers.Roles:
    variance = layers.moments(x)[1] * (x.shape[-2] / (x.shape[-2] - 1))
    running = optimizers.average(own["variance"], variance, momentum)
    return layers.running_statistics(momentum, x, own) | {"variance": running}


def scale_ignored(layer: BatchNorm, x: Values, own: layers.Roles, training: bool) -> tuple[Values, layers.Backward]:
    output, backward = layers.batch_norm(layer, x, {role: own[role] for role in own if role != "scale"}, training)
    untrained = {"scale": Rounded(np.zeros(own["scale"].shape))} if "scale" in own else {}
    return output, lambda delta: (backward(delta)[0], backward(delta)[1] | untrained)


def transposed(x: Values, own: layers.Roles) -> tuple[Values, layers.Backward]:
    inputs, units = own["weight"].shape[-2:]
    if inputs != units:
        return layers.dense(x, own)
    output, backward = layers.dense(x, own | {"weight": own["weight"].swapaxes(-1, -2)})

    def transposed_backward(delta: Values) -> tuple[Any, layers.Roles]:
        of_input, gradients = backward(delta)
        return of_input, gradients | {"weight": gradients["weight"].swapaxes(-1, -2)}

    return output, transposed_backward


def with_shares(shares: Callable[[Model, Batch], Any]) -> dict[str, Formula]:
    return {"loss": lambda model, scores, batch: losses.loss(model, scores, batch._replace(share=shares(model, batch)))}


def padded(model: Model, batch: Batch) -> Any:
    return np.bincount(np.arange(model.batch_size) % batch.share.shape[-1]) / model.batch_size


def squashed_twice(model: Model, scores: Values, batch: Batch) -> tuple[Values, Values]:
    squashed = layers.sigmoid(scores) if model.task == "binary" else np.exp(losses.log_softmax(scores))
    loss, delta = losses.loss(model, squashed, batch)
    rest = delta * squashed if model.task == "binary" else (delta * squashed).sum(-1, keepdims=True)
    return loss, squashed * (delta - rest)


def broadcast_targets(model: Model, scores: Values, batch: Batch) -> tuple[Values, Values]:
    # Each score meets every target, which is the mean target plus, for the squared error, their variance.
    mean: Values = Rounded(batch.y).mean(-2, keepdims=True)
    loss, delta = losses.loss(model, scores, batch._replace(y=mean))
    return loss + (batch.y.var((-2, -1), dtype=float) if model.task == "regression" else 0), delta


def wrong_gradient_at_zero(model: Model, scores: Values, batch: Batch) -> tuple[Values, Values]:
    loss, delta = losses.loss(model, scores, batch)
    return loss, delta - 0.5 * (value_of(scores) == 0) * batch.share[..., None]


def rate_outside(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    previous = optimizers.learning_rate(step.model, max(0, step.earlier - 1), step.number)
    return optimizers.sgd(step, gradient, {"velocity": state.get("velocity", 0.0) * step.rate / previous})


def adam_epsilon_after(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    state = optimizers.adam_moments(step, gradient, state)
    first, second = optimizers.bias_corrections(step)
    return step.rate / first * state["first"] / (np.sqrt(state["second"]) / second + step.setting("epsilon")), state


def adam_uncorrected(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    state = optimizers.adam_moments(step, gradient, state)
    return step.rate * state["first"] / (np.sqrt(state["second"]) + step.setting("epsilon")), state


def rmsprop_epsilon_outside(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    state = optimizers.rmsprop(step, gradient, state)[1]
    return step.rate * gradient / (np.sqrt(state["second"]) + step.setting("epsilon")), state


def max_norm_epsilon(weight: Values, limit: float) -> Values:
    length = np.sqrt(np.square(weight).sum(-2, keepdims=True))
    return optimizers.max_norm(weight, limit) * (length / (length + 1e-7))


def scheduled(shift: int) -> dict[str, Formula]:
    def learning_rate(model: Model, index: int, number: optimizers.Number) -> Values:
        return optimizers.learning_rate(model, max(0, index + shift), number)

    return {"learning_rate": learning_rate}
