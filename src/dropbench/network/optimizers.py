"""Optimizers as pure functions: from a gradient and a state, the change to subtract and the next state."""

from dataclasses import dataclass

import numpy as np

from dropbench.frozen import Frozen
from dropbench.network.model import Model
from dropbench.network.operations.base import Number, Roles
from dropbench.network.rounding import Values, moved, value_of, where
from dropbench.network.training import Optimizer

State = dict[str, Values]


class Rule(Frozen):
    """What an optimizer does to one weight, in terms that hold for every framework."""

    kind: str  # a key of FORMULAS, or the name of an optimizer that has none
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    rate_outside: bool = False  # of the velocity, as in PyTorch
    beta1: float = 0.0
    beta2: float = 0.0
    rho: float = 0.0
    epsilon: float = 0.0
    epsilon_outside: bool = False  # of Adam's bias correction or of a root, as in PyTorch
    amsgrad: bool = False
    centered: bool = False
    momentum_decay: float = 0.0  # the pace at which Nadam's momentum warms up
    first_sum: float = 0.0  # where Adagrad's sum of squares starts
    l2: float = 0.0  # this times the weight joins the gradient
    weight_decay: float = 0.0  # this times the rate is the share by which the weight shrinks

    def updated(
        self, weight: Values, gradient: Values, state: State, rate: float, earlier: int, number: Number
    ) -> Values:
        """The weight after an update that follows `earlier` others."""
        if self.l2:
            gradient = gradient + number(self.l2) * weight
        if self.weight_decay:
            weight = weight * (1 - number(rate) * number(self.weight_decay))
        return weight - FORMULAS[self.kind](Update(self, earlier, number(rate), number), gradient, state)[0]


@dataclass
class Update:
    """What a formula needs besides the gradient and the state. It leaves any decay to its caller."""

    rule: Rule
    earlier: int  # updates before this one
    rate: Values
    number: Number = float

    def setting(self, name: str) -> Values:
        return self.number(getattr(self.rule, name))

    def correction(self, beta: str) -> Values:
        return 1 - self.setting(beta) ** (self.earlier + 1)

    def root(self, squares: Values) -> Values:
        epsilon = self.setting("epsilon")
        return np.sqrt(squares) + epsilon if self.rule.epsilon_outside else np.sqrt(squares + epsilon)


class ModelUpdate(Update):
    """An update by a model's own optimizer."""

    def __init__(self, model: Model, earlier: int, rate: Values, number: Number) -> None:
        own = model.optimizer.model_dump(include={"kind", *model.optimizer.own_settings})
        super().__init__(Rule(**own), earlier, rate, number)
        self.model = model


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


def sgd(step: Update, gradient: Values, state: State) -> tuple[Values, State]:
    """v = momentum v + rate g. To keep the rate outside v differs once the rate changes."""
    rule, momentum = step.rule, step.setting("momentum")
    if not rule.momentum:
        return step.rate * gradient, {}
    push = gradient if rule.rate_outside else step.rate * gradient
    velocity = push
    if "velocity" in state:
        velocity = momentum * state["velocity"] + (push * (1 - step.setting("dampening")) if rule.dampening else push)
    change = momentum * velocity + push if rule.nesterov else velocity
    return step.rate * change if rule.rate_outside else change, {"velocity": velocity}


def adam_moments(step: Update, gradient: Values, state: State) -> State:
    return {
        "first": average(state.get("first", 0.0), gradient, step.setting("beta1")),
        "second": average(state.get("second", 0.0), np.square(gradient), step.setting("beta2")),
    }


def bias_corrections(step: Update) -> tuple[Values, Values]:
    return step.correction("beta1"), step.correction("beta2") ** 0.5  # np.sqrt would turn float32 into float64


def adam(step: Update, gradient: Values, state: State) -> tuple[Values, State]:
    """rate √(1 - β₂ᵗ) / (1 - β₁ᵗ) m / (√v + ε), or with ε added after the bias correction."""
    new, epsilon = adam_moments(step, gradient, state), step.setting("epsilon")
    squares = new["second"]
    if step.rule.amsgrad:
        squares = new["most"] = np.maximum(state.get("most", 0.0), squares)
    first, second = bias_corrections(step)
    if step.rule.epsilon_outside:
        return step.rate / first * new["first"] / (np.sqrt(squares) / second + epsilon), new
    return step.rate * second / first * new["first"] / (np.sqrt(squares) + epsilon), new


def adamax(step: Update, gradient: Values, state: State) -> tuple[Values, State]:
    first, epsilon = average(state.get("first", 0.0), gradient, step.setting("beta1")), step.setting("epsilon")
    old = step.setting("beta2") * state.get("most", 0.0)
    if step.rule.epsilon_outside:
        most = divisor = np.maximum(old, np.abs(gradient) + epsilon)
    else:
        most = np.maximum(old, np.abs(gradient))
        divisor = most + epsilon
    return step.rate / step.correction("beta1") * first / divisor, {"first": first, "most": most}


def nadam(step: Update, gradient: Values, state: State) -> tuple[Values, State]:
    pace = step.rule.momentum_decay
    now, later = (step.number(step.rule.beta1 * (1 - 0.5 * 0.96 ** (pace * (step.earlier + n)))) for n in (1, 2))
    new = adam_moments(step, gradient, state)
    product = new["product"] = state.get("product", 1.0) * now
    # PyTorch multiplies each part by the rate, and either product may underflow.
    ahead = step.rate * later * new["first"] / (1 - product * later) + step.rate * (1 - now) * gradient / (1 - product)
    return ahead / (np.sqrt(new["second"] / step.correction("beta2")) + step.setting("epsilon")), new


def rmsprop(step: Update, gradient: Values, state: State) -> tuple[Values, State]:
    """rate g / √(v + ε), or with ε outside the root."""
    new = {"second": average(state.get("second", 0.0), np.square(gradient), step.setting("rho"))}
    spread = new["second"]
    if step.rule.centered:
        new["first"] = average(state.get("first", 0.0), gradient, step.setting("rho"))
        spread = spread - np.square(new["first"])
    if not step.rule.momentum:  # the frameworks multiply first, and that product may underflow
        return step.rate * gradient / step.root(spread), new
    change, velocity = sgd(step, gradient / step.root(spread), state)
    return change, new | velocity


def adagrad(step: Update, gradient: Values, state: State) -> tuple[Values, State]:
    second = state.get("second", step.setting("first_sum")) + np.square(gradient)
    return step.rate * gradient / step.root(second), {"second": second}


def adadelta(step: Update, gradient: Values, state: State) -> tuple[Values, State]:
    rho = step.setting("rho")
    second, changes = average(state.get("second", 0.0), np.square(gradient), rho), state.get("moved", 0.0)
    change = step.root(changes) / step.root(second) * gradient
    return step.rate * change, {"second": second, "moved": average(changes, np.square(change), rho)}


FORMULAS = {each.__name__: each for each in (sgd, adam, adamax, nadam, rmsprop, adagrad, adadelta)}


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
