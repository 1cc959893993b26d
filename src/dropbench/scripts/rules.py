"""What an optimizer does to one weight, in terms that hold for every framework."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dropbench.frozen import Frozen
from dropbench.network.optimizers import average
from dropbench.network.rounding import Values

State = dict[str, Values]


class Rule(Frozen):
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
    first_sum: float = 0.0  # where Adagrad's sum of squares starts
    l2: float = 0.0  # this times the weight joins the gradient
    weight_decay: float = 0.0  # this times the rate is the share by which the weight shrinks

    def updated(
        self, weight: Values, gradient: Values, state: State, rate: float, earlier: int, number: Callable = float
    ) -> tuple[Values, State]:
        """The weight and the state after an update that follows `earlier` others."""
        if self.l2:
            gradient = gradient + number(self.l2) * weight
        change, state = self.change(gradient, state, rate, earlier, number)
        if self.weight_decay:
            weight = weight * (1 - number(rate) * number(self.weight_decay))
        return weight - change, state

    def change(
        self, gradient: Values, state: State, rate: float, earlier: int, number: Callable = float
    ) -> tuple[Values, State]:
        """What to subtract, but for any decay."""
        return FORMULAS[self.kind](Step(self, earlier, number(rate), number), gradient, state)


class Step(NamedTuple):
    rule: Rule
    earlier: int
    rate: Values
    number: Callable[[float], Any]

    def setting(self, name: str) -> Values:
        return self.number(getattr(self.rule, name))

    def correction(self, beta: str) -> Values:
        return 1 - self.setting(beta) ** (self.earlier + 1)

    def root(self, squares: Values) -> Values:
        epsilon = self.setting("epsilon")
        return np.sqrt(squares) + epsilon if self.rule.epsilon_outside else np.sqrt(squares + epsilon)


def _sgd(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    rule, momentum = step.rule, step.setting("momentum")
    if not rule.momentum:
        return step.rate * gradient, {}
    push = gradient if rule.rate_outside else step.rate * gradient
    velocity = push
    if "velocity" in state:
        velocity = momentum * state["velocity"] + (push * (1 - step.setting("dampening")) if rule.dampening else push)
    change = momentum * velocity + push if rule.nesterov else velocity
    return step.rate * change if rule.rate_outside else change, {"velocity": velocity}


def _moments(step: Step, gradient: Values, state: State) -> State:
    return {
        "first": average(state.get("first", 0.0), gradient, step.setting("beta1")),
        "second": average(state.get("second", 0.0), np.square(gradient), step.setting("beta2")),
    }


def _adam(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    new = _moments(step, gradient, state)
    second = new["second"]
    if step.rule.amsgrad:
        second = new["most"] = np.maximum(state.get("most", 0.0), second)
    correction, epsilon = step.correction("beta2") ** step.number(0.5), step.setting("epsilon")
    root = np.sqrt(second) + (epsilon * correction if step.rule.epsilon_outside else epsilon)
    return step.rate * correction / step.correction("beta1") * new["first"] / root, new


def _adamax(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    first, epsilon = average(state.get("first", 0.0), gradient, step.setting("beta1")), step.setting("epsilon")
    old = step.setting("beta2") * state.get("most", 0.0)
    if step.rule.epsilon_outside:
        most = divisor = np.maximum(old, np.abs(gradient) + epsilon)
    else:
        most = np.maximum(old, np.abs(gradient))
        divisor = most + epsilon
    return step.rate / step.correction("beta1") * first / divisor, {"first": first, "most": most}


def _nadam(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    """With PyTorch's warm-up of the momentum if `epsilon_outside`, and else with Keras', which is 250 times faster."""
    pace = 0.004 if step.rule.epsilon_outside else 1.0
    now, later = (step.number(step.rule.beta1 * (1 - 0.5 * 0.96 ** (pace * (step.earlier + n)))) for n in (1, 2))
    new = _moments(step, gradient, state)
    product = new["product"] = state.get("product", 1.0) * now
    ahead = later * new["first"] / (1 - product * later) + (1 - now) * gradient / (1 - product)
    return step.rate * ahead / (np.sqrt(new["second"] / step.correction("beta2")) + step.setting("epsilon")), new


def _rmsprop(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    new = {"second": average(state.get("second", 0.0), np.square(gradient), step.setting("rho"))}
    spread = new["second"]
    if step.rule.centered:
        new["first"] = average(state.get("first", 0.0), gradient, step.setting("rho"))
        spread = spread - np.square(new["first"])
    change, velocity = _sgd(step, gradient / step.root(spread), state)
    return change, new | velocity


def _adagrad(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    second = state.get("second", step.setting("first_sum")) + np.square(gradient)
    return step.rate * gradient / step.root(second), {"second": second}


def _adadelta(step: Step, gradient: Values, state: State) -> tuple[Values, State]:
    rho = step.setting("rho")
    second, moved = average(state.get("second", 0.0), np.square(gradient), rho), state.get("moved", 0.0)
    change = step.root(moved) / step.root(second) * gradient
    return step.rate * change, {"second": second, "moved": average(moved, np.square(change), rho)}


FORMULAS = {
    "sgd": _sgd,
    "adam": _adam,
    "adamax": _adamax,
    "nadam": _nadam,
    "rmsprop": _rmsprop,
    "adagrad": _adagrad,
    "adadelta": _adadelta,
}
