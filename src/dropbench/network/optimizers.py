"""Optimizers as pure functions: from a gradient and a state, the change to subtract and the next state."""

from typing import NamedTuple

import numpy as np

from dropbench.network.model import Model
from dropbench.network.operations.base import Number, Roles
from dropbench.network.rounding import Values, moved, value_of, where
from dropbench.network.training import Optimizer

State = dict[str, Values]


class Step(NamedTuple):
    """What an update needs besides the gradient."""

    model: Model
    earlier: int  # updates before this one
    rate: Values
    number: Number

    def setting(self, name: str) -> Values:
        return self.number(getattr(self.model.optimizer, name))


def learning_rate(model: Model, index: int, number: Number) -> Values:
    """The first update has index 0 and the full rate. MXNet counts from 1."""
    start, schedule = number(model.optimizer.learning_rate), model.optimizer.schedule
    if schedule is None:
        return start
    factor, progress = number(schedule.factor), index / model.schedule_steps
    match schedule.kind:
        case "step":
            return start * factor ** int(progress)
        case "exponential":
            return start * factor ** number(progress)
        case "cosine":
            return start * (factor + (1 - factor) * (0.5 + 0.5 * np.cos(np.pi * number(min(progress, 1)))))


def average(old: Values, new: Values, decay: Values) -> Values:
    return decay * old + (1 - decay) * new


def sgd(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    """v = momentum v + rate g. PyTorch keeps the rate outside v, which differs once the rate changes."""
    momentum, push = step.setting("momentum"), step.rate * gradient
    velocity = momentum * state.get("velocity", 0.0) + push
    return momentum * velocity + push if step.model.optimizer.nesterov else velocity, {"velocity": velocity}


def adam_moments(step: Step, gradient: Values, state: State) -> State:
    return {
        "first": average(state.get("first", 0.0), gradient, step.setting("beta1")),
        "second": average(state.get("second", 0.0), np.square(gradient), step.setting("beta2")),
    }


def bias_corrections(step: Step) -> tuple[Values, Values]:
    return 1 - step.setting("beta1") ** (step.earlier + 1), np.sqrt(1 - step.setting("beta2") ** (step.earlier + 1))


def adam(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    """rate √(1 - β₂ᵗ) / (1 - β₁ᵗ) m / (√v + ε): ε comes before the bias correction. PyTorch adds it after."""
    state = adam_moments(step, gradient, state)
    first, second = bias_corrections(step)
    return step.rate * second / first * state["first"] / (np.sqrt(state["second"]) + step.setting("epsilon")), state


def rmsprop(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    """rate g / √(v + ε). PyTorch adds ε outside the root."""
    second = average(state.get("second", 0.0), np.square(gradient), step.setting("rho"))
    return step.rate * gradient / np.sqrt(second + step.setting("epsilon")), {"second": second}


def max_norm(weight: Values, limit: float) -> Values:
    """Shrink each unit's incoming weights to a length of at most `limit`."""
    return weight * (limit / np.maximum(np.sqrt(np.square(weight).sum(-2, keepdims=True)), limit))


def total_norm(gradients: Roles) -> Values:
    flat = (each.reshape((-1,)) for each in gradients.values())
    return np.sqrt(np.square(moved(lambda *parts: np.concatenate(parts), *flat)).sum(0))


def clipped(optimizer: Optimizer, gradients: Roles, number: Number) -> Roles:
    """Each value to ±clip_value, or all gradients together to a length of clip_norm."""
    if optimizer.clip_value:
        limit = number(optimizer.clip_value)
        return {
            name: where(np.abs(each) > limit, limit * np.sign(value_of(each)), each) for name, each in gradients.items()
        }
    if optimizer.clip_norm:
        factor = number(optimizer.clip_norm) / np.maximum(total_norm(gradients), optimizer.clip_norm)
        return {name: each * factor for name, each in gradients.items()}
    return gradients
