"""The losses and updates that differ from the spec's. `conventions` names and explains each one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dropbench.network import Batch, Model, Optimizer, losses, optimizers
from dropbench.network.operations.activations import log_softmax, sigmoid
from dropbench.network.operations.base import Number, Roles
from dropbench.network.optimizers import ModelUpdate, State, Update
from dropbench.network.reference import Formula
from dropbench.network.rounding import Rounded, Values, summing, value_of


def with_shares(shares: Callable[[Model, Batch], Any]) -> dict[str, Formula]:
    return {"loss": lambda model, scores, batch: losses.loss(model, scores, batch._replace(share=shares(model, batch)))}


def padded(model: Model, batch: Batch) -> Any:
    return np.bincount(np.arange(model.batch_size) % batch.share.shape[-1]) / model.batch_size


def squashed_twice(model: Model, scores: Values, batch: Batch) -> tuple[Values, Values]:
    squashed = sigmoid(scores) if model.task == "binary" else np.exp(log_softmax(scores))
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


def rate_outside(step: ModelUpdate, gradient: Values, state: State) -> tuple[Values, State]:
    previous = optimizers.learning_rate(step.model, max(0, step.earlier - 1), step.number)
    return optimizers.sgd(step, gradient, {"velocity": state.get("velocity", 0.0) * step.rate / previous})


def epsilon_outside(step: ModelUpdate, gradient: Values, state: State) -> tuple[Values, State]:
    """Of Adam's bias correction, or of RMSprop's root."""
    rule = step.rule.model_copy(update={"epsilon_outside": True})
    return optimizers.FORMULAS[rule.kind](Update(rule, step.earlier, step.rate, step.number), gradient, state)


def adam_uncorrected(step: ModelUpdate, gradient: Values, state: State) -> tuple[Values, State]:
    state = optimizers.adam_moments(step, gradient, state)
    return step.rate * state["first"] / (np.sqrt(state["second"]) + step.setting("epsilon")), state


def max_norm_epsilon(weight: Values, limit: float) -> Values:
    length = np.sqrt(np.square(weight).sum(-2, keepdims=True))
    return optimizers.max_norm(weight, limit) * (length / (length + 1e-7))


def scheduled(shift: int) -> dict[str, Formula]:
    def learning_rate(model: Model, index: int, number: Number) -> Values:
        return optimizers.learning_rate(model, max(0, index + shift), number)

    return {"learning_rate": learning_rate}


def class_weights_normalized(model: Model, batch: Batch) -> Any:
    mean_weight = (losses.class_weights(model, batch.y)[..., 0] * batch.share).sum(-1, keepdims=True)
    return Rounded(batch.share / mean_weight) * Rounded(1.0, summing(batch.share.shape[-1]))


def never_cleared(gradient: Values, earlier: Any) -> Values:
    return gradient if earlier is None else gradient + Rounded(earlier, summing(1) * np.abs(earlier))


def clipped_one_by_one(optimizer: Optimizer, gradients: Roles, number: Number) -> Roles:
    return {name: optimizers.clipped(optimizer, {name: each}, number)[name] for name, each in gradients.items()}


def clip_norm_epsilon(optimizer: Optimizer, gradients: Roles, number: Number) -> Roles:
    limit = optimizer.clip_norm or 0.0
    factor = number(limit) / np.maximum(optimizers.total_norm(gradients) + 1e-6, limit)
    return {name: each * factor for name, each in gradients.items()}
