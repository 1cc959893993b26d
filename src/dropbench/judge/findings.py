"""What a check finds, and how one array is held against the reference."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dropbench.frozen import Frozen
from dropbench.network import Array, Model
from dropbench.network.rounding import TINY, Rounded

SMALLEST_FAULT = 0.01  # relative; a comparison in which this would not show is too weak to fail
Status = Literal["pass", "fail", "convention", "skipped"]

DESCRIPTIONS = {
    "job": "The job ran to its end.",
    "first_weights": "The network holds exactly the weights that it was given.",
    "same_outputs": "Given the same weights, each layer's output at inference matches the float64 reference.",
    "layer_outputs": "In training, each layer's output matches the reference, dropout's scale included.",
    "loss": "Each step's loss matches the reference.",
    "gradients": "Each gradient matches the reference, under the mask of the forward pass.",
    "running_statistics": "Batch norm's running mean and variance match the reference.",
    "updates": "Each update matches the reference optimizer, fed with the framework's gradients.",
    "mask_rate": "The share of values dropped is the rate, and noise has the right spread.",
    "mask_freshness": "Masks are independent across steps, rows, units, layers and stacked models.",
    "seed": "The same seed gives the same masks, and another seed others.",
    "fast_loop": "The loop that trains ends on the same weights as the traced steps.",
    "inference_dropout": "At inference, a dropout layer returns its input bit for bit.",
    "inference_repeat": "The network predicts the same twice, and predicting changes no weight.",
    "inference_no_dropout": "The network predicts as its weights do in a network with no dropout layers.",
    "predictions": "The fast path for predictions gives the checked outputs, at the sizes that scoring uses.",
    "same_layers": "Both models have the same layers, settings and weights.",
    "training_settings": "Both models have the same dropout, batch norm settings, and frozen and shared weights.",
    "same_predictions": "Both models, each in its own framework, give the same outputs.",
    "same_gradients": "The gradient of each weight and layer, in the model's own framework, matches the reference.",
    "training_dropout": "In training mode, the model's dropout comes on.",
}


INFERENCE_CHECKS = ("inference_dropout", "inference_repeat", "inference_no_dropout")


class Check(Frozen):
    check: str
    status: Status
    subject: str = ""  # single, stack or trained
    measured: float | None = None
    limit: float | None = None
    relative: float | None = None  # the largest error of a whole array, over that array's size
    step: int | None = None  # counted from 1
    where: str = ""
    cause: str = ""
    fix: str = ""
    cause_id: str = ""  # several are separated by spaces

    def because(self, cause: "Cause") -> "Check":
        return self.replace(cause=cause.text, fix=cause.fix, cause_id=cause.id)

    @property
    def whole_cause(self) -> "Cause":
        return Cause(self.cause, self.fix, self.cause_id)


class Cause(NamedTuple):
    """In the order in which `judged` takes them."""

    text: str
    fix: str = ""
    id: str = ""


UNKNOWN = Cause("no known convention or mistake explains this", "", "unknown")
NOT_FINITE = Cause("the numbers turned NaN or infinite", "lower the learning rate, or scale the data", "not_finite")


def skipped(check: str, cause: str, cause_id: str = "not_run", **details: Any) -> Check:
    """Not proven: it could not run, or was too weak to fail."""
    return Check(check=check, status="skipped", cause=cause, cause_id=cause_id, **details)


def judged(
    check: str, measured: float, limit: float, cause: str = "", fix: str = "", cause_id: str = "", **details: Any
) -> Check:
    """A pass or a failure. NaN fails."""
    finite: dict = {
        name: float(n) if np.isfinite(n) else None for name, n in (("measured", measured), ("limit", limit))
    }
    if measured <= limit and np.isfinite(limit):
        return Check(check=check, status="pass", **finite, **details)
    return Check(check=check, status="fail", cause=cause, fix=fix, cause_id=cause_id, **finite, **details)


@dataclass(frozen=True)
class Comparison:
    """One array from the framework, beside what the reference expects."""

    check: str
    name: str  # a layer's index; or with a role, a weight or the gradient at a place
    got: Array
    expected: Rounded
    ratio: float  # the worst error over its limit; above 1 fails
    error: float
    limit: float

    @classmethod
    def of(cls, check: str, name: str, got: Any, expected: Rounded) -> "Comparison":
        got = np.asarray(np.nan if got is None else got)
        if got.shape != expected.shape:
            return cls(check, name, got, expected, np.inf, np.nan, np.nan)
        errors, limits = np.abs(got - expected.value), np.broadcast_to(expected.error + TINY, got.shape)
        worst = np.argmax(errors / limits)  # NaN counts as the largest
        error, limit = float(errors.flat[worst]), float(limits.flat[worst])
        if not np.isfinite(error + limits.max()):
            return cls(check, name, got, expected, np.inf, np.nan, limit)
        return cls(check, name, got, expected, error / limit, error, limit)

    @property
    def key(self) -> tuple[str, str]:
        return self.check, self.name

    @property
    def layer(self) -> int | None:
        return int(self.name.partition(".")[0]) if self.name else None

    def could_fail(self, scale: float = 0.0) -> bool:
        """Whether a small fault would show. Where values cancel, the measure is the `scale` of their terms."""
        limits = self.expected.error + TINY
        shows = SMALLEST_FAULT * np.abs(self.expected.value) > limits
        return bool(shows.any() or np.max(limits) <= max(SMALLEST_FAULT * scale, 1e6 * TINY))

    def where(self, model: Model) -> str:
        return where(model, self.name) if self.name else self.check


def where(model: Model, name: str) -> str:
    """A layer's output, a weight or a gradient, in words."""
    place, _, role = name.partition(".")
    part = {"": "output", "output": "output's gradient"}.get(role, role)
    return f"{model.describe(int(place))} {part}"


def count_different(first: Any, second: Any) -> int:
    """How many values differ at all. NaN differs from everything."""
    first, second = np.asarray(first), np.asarray(second)
    return int(np.count_nonzero(first != second)) if first.shape == second.shape else max(first.size, second.size)
