"""The job that measures what a framework does when left alone. Every entry is read off numbers that it computed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dropbench.execution.job import Host, Job
from dropbench.frozen import Frozen

Rows = Iterator[tuple[str, str]]


class Defaults(Frozen):
    defaults: dict[str, str]  # what was found for each setting


class MeasureDefaults(Job[Defaults]):
    def run(self, host: Host) -> Defaults:
        parts = (_dense, _dropout, _optimizers, _losses, _other_layers, _batches)
        return Defaults(defaults=dict(row for part in parts for row in part(host.framework.defaults)))


def _floats(values: Any) -> np.ndarray:
    return np.array(values, np.float32)


def _which(measured: Any, options: dict[str, Any], tolerance: float = 0.01) -> str:
    fitting = (name for name, value in options.items() if np.allclose(measured, value, tolerance, 0, equal_nan=True))
    return next(fitting, f"something else: {np.ravel(measured)[:3].tolist()}")


def _dense(framework: Any) -> Rows:
    weight, bias = framework.dense(400, 100)
    yield "Weight layout", "(inputs, units)" if weight.shape == (400, 100) else "(units, inputs)"
    kinds = {"uniform ±1/√inputs": 400**-0.5, "Glorot uniform": (6 / 500) ** 0.5, "uniform ±0.07": 0.07}
    yield "First weights", _which(np.abs(weight).max(), kinds)
    yield "First biases", "random" if bias.any() else "zero"


def _dropout(framework: Any) -> Rows:
    ones = np.ones((20, 20), np.float32)
    yield "Dropout in a new layer", "off" if framework.dropout(ones, 0.5, False).all() else "on"
    try:
        at_one = _which(framework.dropout(ones, 1.0, True), {"zeros": 0, "NaN": np.nan})
    except ValueError:
        at_one = "refused"
    yield "Dropout at rate 1", at_one
    infinite = framework.dropout(ones * np.inf, 0.5, True)
    yield "A dropped infinity", _which(infinite[~np.isinf(infinite)], {"0": 0, "NaN": np.nan})


def _optimizers(framework: Any) -> Rows:
    step = framework.optimizer("sgd", 0.0, momentum=0.5)
    change = step(1.0, 1.0) - step(0.0, 0.1)
    yield "Momentum", _which(change, {"rate inside the velocity": 0.5, "rate outside the velocity": 0.05})
    yield "A schedule's first step", f"{framework.first_rate(lambda index: index + 1.0) - 1:g}"

    # Under a constant gradient g, Adam moves by g / (g + ε), with ε over √(1 - β₂ᵗ) if it comes before the correction.
    step, gradient = framework.optimizer("adam", 0.0), 1e-7
    first, second = gradient / -np.diff([0, step(gradient, 1.0), step(gradient, 1.0)]) - gradient
    place = _which(first / second, {"after bias correction": 1, "before bias correction": 2**0.5})
    yield "Adam's ε", f"{first * (0.001**0.5 if place.startswith('before') else 1):.0e}, {place}"

    def rmsprop_divisor(gradient: float) -> float:
        return gradient / -framework.optimizer("rmsprop", 0.0)(gradient, 1.0)

    root, floor = rmsprop_divisor(1.0), rmsprop_divisor(1e-14)
    place = _which(rmsprop_divisor(floor / root) / floor, {"outside the root": 2, "inside the root": 2**0.5})
    yield "RMSprop's decay", f"{1 - root**2:.3g}"
    yield "RMSprop's ε", f"{floor ** (2 if place.startswith('inside') else 1):.0e}, {place}"
    change = 1 - framework.optimizer("adam", 1.0, weight_decay=0.1)(0.0, 0.1)
    yield "Adam's weight decay", _which(change, {"coupled (L2)": 0.1, "decoupled": 0.01})


def _losses(framework: Any) -> Rows:
    value, _ = framework.loss("squared", _floats([[2], [2]]), _floats([[0], [0]]))
    yield "Loss reduction", "mean" if value.size == 1 else "one loss for each row"
    yield "Squared error", _which(value, {"whole": 4, "halved": 2})
    _, gradient = framework.loss("binary", _floats([[0]]), _floats([[1]]))
    yield "Binary cross-entropy's gradient at 0", _which(gradient, {"0.5 - y": -0.5, "-y, which is wrong": -1})
    value, _ = framework.loss("from_logits", _floats([[3, 3]]), np.array([0]))
    yield "'Logits' in cross-entropy", _which(value, {"raw scores": np.log(2), "log-probabilities": -3})


def _other_layers(framework: Any) -> Rows:
    _, mean, variance = framework.batch_norm(_floats([[-2], [4]]))  # mean 1; variance 9, or 18 if unbiased
    new = mean.item()
    yield "Batch norm's momentum", f"{1 - new:.3g} on the old value"
    yield "Running variance", _which((variance.item() - (1 - new)) / new, {"biased": 9, "unbiased": 18})
    output, *_ = framework.batch_norm(_floats([[-1e-3], [1e-3]]))
    yield "Batch norm's ε", f"{(1e-3 / output[1].item()) ** 2 - 1e-6:.0e}"
    slopes = {form: f"{-output.item():.3g}" for form, output in framework.leaky_relu(_floats([[-1]])).items()}
    alike = len(set(slopes.values())) == 1
    yield "Leaky ReLU's slope", max(slopes.values()) if alike else ", ".join(map(" ".join, slopes.items()))
    if hasattr(framework, "max_norm"):
        limited = framework.max_norm(np.ones((4, 9), np.float32), 1.0)
        yield "Built-in max-norm", _which(limited, {"over axis 0": 1 / 2, "over axis 1": 1 / 3})


def _batches(framework: Any) -> Rows:
    if not hasattr(framework, "batches"):  # JAX has no loader of its own
        return
    rows = np.concatenate(framework.batches(np.arange(30, dtype=np.float32)[:, None], 16)).ravel()
    yield "Shuffling", "off" if (np.diff(rows[:16]) == 1).all() else "on"
    yield "A short last batch", _which(len(rows), {"kept": 30, "padded": 32, "dropped": 16})
