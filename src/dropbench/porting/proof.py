"""Hold two models, each run in its own framework, to each other within float32 rounding."""

from typing import NamedTuple

import numpy as np

from dropbench.checks.verdicts import Check, Comparison, count_different, judged
from dropbench.porting.differences import Side, check_structure
from dropbench.porting.portable import Portable
from dropbench.reference.losses import log_softmax
from dropbench.reference.network import Reference
from dropbench.reference.rounding import Rounded
from dropbench.spec import Array, Dropout

GENERATED_ROWS = 512
ROWS_AT_ONCE = 2048


class Expected(NamedTuple):
    outputs: Rounded
    gradients: Rounded
    smooth: Array  # rows in which no ReLU is within rounding of its kink, so that the gradient has one value


def generated_inputs(network: Portable) -> tuple[Array, Array]:
    """Rows of four kinds (normal, pixel-like, sparse and large), and weights for the outputs' gradient."""
    random, shape = np.random.default_rng(0), (GENERATED_ROWS // 4, network.model.inputs)
    kinds = [random.normal(size=shape), random.random(shape), random.normal(size=shape) * (random.random(shape) < 0.3)]
    x = np.concatenate([*kinds, 10 * random.normal(size=shape)])
    return x.astype(np.float32), random.normal(size=(len(x), network.model.widths[-1])).astype(np.float32)


def _expected(network: Portable, x: Array, delta: Array | None = None) -> Expected:
    reference, weights = Reference(network.model), {name: Rounded(array) for name, array in network.weights.items()}
    value, backwards, smooth = Rounded(x), [], np.ones(len(x), bool)
    for index, layer in enumerate(network.model.layers):
        if layer.kind in ("relu", "leaky_relu"):
            smooth &= ~(np.abs(value.value) < value.error).any(-1)
        value, backward = reference.layer(index, value, weights, training=False)
        backwards.append(backward)
    gradient = Rounded(0 * value.value if delta is None else delta)
    if network.final:
        logarithms = log_softmax(value)
        probabilities = np.exp(logarithms)
        value, gradient = (
            (probabilities, gradient * probabilities) if network.final == "softmax" else (logarithms, gradient)
        )
        gradient = gradient - probabilities * gradient.sum(-1, keepdims=True)
    for backward in reversed(backwards if delta is not None else ()):
        gradient = backward(gradient)[0]()
    return Expected(value, gradient, smooth)


def _audit(side: Side, ran: dict[str, Array]) -> list[Check]:
    """Dropout must be off at inference and on in training, both by the reader's account and by what the model does."""
    network, random = side.network, count_different(*ran["twice"])
    has_dropout = (
        network.stuck_on
        or network.stuck_off
        or any(isinstance(layer, Dropout) and layer.rate for layer in network.model.layers)
    )
    on = (
        f"{side.label}'s dropout stays on at inference",
        "make it follow the mode: training=self.training, no training=True, no mode='always'",
    )
    cause = on if has_dropout and np.isfinite(ran["twice"]).all() else (f"{side.label}'s outputs are random or NaN", "")
    checks = [judged("inference_repeat", random, 0, *cause)]
    if has_dropout:
        checks.append(
            judged("inference_dropout", len(network.stuck_on) or random, 0, *cause, where=", ".join(network.stuck_on))
        )
        by_chance = all(layer.rate < 1 for layer in network.model.layers if isinstance(layer, Dropout))
        constant = by_chance and not ran["training_varies"]
        off = f"{side.label}'s dropout never comes on in training", "pass the training mode on to it"
        if constant and not network.stuck_off and not np.ptp(ran["outputs"], axis=0).any():
            checks.append(
                Check(check="training_dropout", status="skipped", cause="the outputs are the same for every input")
            )
        else:
            checks.append(
                judged(
                    "training_dropout",
                    len(network.stuck_off) or int(constant),
                    0,
                    *off,
                    where=", ".join(network.stuck_off),
                )
            )
    return checks


def _agreement(check: str, one: Array, other: Array, limit: Array, cause: tuple[str, str]) -> Check:
    found = Comparison.of(check, "", other, Rounded(one, limit))
    relative = np.linalg.norm(one - other) / (np.linalg.norm(one) or 1) if np.isfinite(found.ratio) else None
    return judged(check, found.error, found.limit, *cause, relative=None if relative is None else float(relative))


def prove(
    sides: list[Side], ran: list[dict[str, Array]], x: Array, delta: Array
) -> tuple[list[list[Check]], list[str]]:
    """The checks of each model, with those of the pair under the second, and notes on what was compared."""
    checks = [_audit(side, own) for side, own in zip(sides, ran, strict=True)]
    structure = check_structure(*sides)
    checks[1][:0] = structure
    if any(check.status == "fail" and check.check.startswith("inference") for own in checks for check in own):
        why = "a model's outputs are random, so they cannot be compared"
        checks[1] += [Check(check=name, status="skipped", cause=why) for name in ("same_predictions", "same_gradients")]
        return checks, []
    limits, firsts = [], []
    for side, own, found in zip(sides, ran, checks, strict=True):
        parts = [
            _expected(side.network, x[start : start + ROWS_AT_ONCE]).outputs for start in range(0, len(x), ROWS_AT_ONCE)
        ]
        limits.append(np.concatenate([part.error for part in parts]))
        misread = f"{side.label} computes something other than the layers that were read from it", ""
        found.append(
            _agreement(
                "same_outputs", np.concatenate([part.value for part in parts]), own["outputs"], limits[-1], misread
            )
        )
        firsts.append(_expected(side.network, x[: len(delta)], delta))
    cause = (
        (structure[0].cause, structure[0].fix)
        if structure[0].cause
        else ("the layers look alike, and yet the results differ", "")
    )
    outputs = [own["outputs"] for own in ran]
    checks[1].append(_agreement("same_predictions", outputs[0], outputs[1], limits[0] + limits[1], cause))
    if (smooth := firsts[0].smooth & firsts[1].smooth).any():
        limit = (firsts[0].gradients.error + firsts[1].gradients.error)[smooth]
        checks[1].append(
            _agreement("same_gradients", ran[0]["gradients"][smooth], ran[1]["gradients"][smooth], limit, cause)
        )
    else:
        checks[1].append(
            Check(check="same_gradients", status="skipped", cause="every row has a ReLU within rounding of its kink")
        )
    notes = [
        f"Outputs were compared on {len(delta)} generated rows, and gradients on {smooth.sum()} clear of every kink."
    ]
    if own_rows := len(x) - len(delta):
        same = np.count_nonzero(np.equal(*(each[len(delta) :].argmax(1) for each in outputs)))
        notes.append(
            f"Outputs were also compared on your {own_rows:,} rows."
            + f" The predicted class is the same on {same:,}." * (outputs[0].shape[1] > 1)
        )
    return checks, notes
