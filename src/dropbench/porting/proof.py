"""Hold two models, each run in its own framework, to each other within float32 rounding."""

from typing import NamedTuple

import numpy as np

from dropbench.judge.findings import Check, Comparison, count_different, judged, skipped
from dropbench.network import Array, Dropout
from dropbench.network.losses import log_softmax
from dropbench.network.reference import Reference
from dropbench.network.rounding import Rounded
from dropbench.porting.differences import Side, check_structure
from dropbench.porting.portable import Portable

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
        value = logarithms
        if network.final == "softmax":
            value, gradient = probabilities, gradient * probabilities
        gradient = gradient - probabilities * gradient.sum(-1, keepdims=True)
    for backward in reversed(backwards if delta is not None else ()):
        gradient = backward(gradient)[0]()
    return Expected(value, gradient, smooth)


def _audit(side: Side, ran: dict[str, Array]) -> list[Check]:
    """Dropout must be off at inference and on in training, both by the reader's account and by what the model does."""
    network, random = side.network, count_different(*ran["twice"])
    rates = [layer.rate for layer in network.model.layers if isinstance(layer, Dropout)]
    has_dropout = network.stuck_on or network.stuck_off or any(rates)
    cause = f"{side.label}'s outputs are random or NaN", ""
    if has_dropout and np.isfinite(ran["twice"]).all():
        fix = "make it follow the mode: training=self.training, no training=True, no mode='always'"
        cause = f"{side.label}'s dropout stays on at inference", fix
    repeat = judged("inference_repeat", random, 0, *cause)
    if not has_dropout:
        return [repeat]
    off = judged("inference_dropout", len(network.stuck_on) or random, 0, *cause, where=", ".join(network.stuck_on))
    constant = 1 not in rates and not ran["training_varies"]
    if constant and not network.stuck_off and not np.ptp(ran["outputs"], axis=0).any():
        return [repeat, off, skipped("training_dropout", "the outputs are the same for every input")]
    cause = f"{side.label}'s dropout never comes on in training", "pass the training mode on to it"
    on = judged("training_dropout", len(network.stuck_off) or constant, 0, *cause, where=", ".join(network.stuck_off))
    return [repeat, off, on]


def _as_read(side: Side, x: Array, outputs: Array) -> tuple[Check, Array]:
    """Whether a model computes what its layers say, and how far rounding may take each of its outputs."""
    parts = [_expected(side.network, x[at : at + ROWS_AT_ONCE]).outputs for at in range(0, len(x), ROWS_AT_ONCE)]
    expected, limit = np.concatenate([part.value for part in parts]), np.concatenate([part.error for part in parts])
    misread = f"{side.label} computes something other than the layers that were read from it", ""
    return _agreement("same_outputs", expected, outputs, limit, misread), limit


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
        checks[1] += [skipped(name, why) for name in ("same_predictions", "same_gradients")]
        return checks, []
    outputs, limit = [own["outputs"] for own in ran], np.zeros(())
    for side, own, found in zip(sides, outputs, checks, strict=True):
        check, own_limit = _as_read(side, x, own)
        found.append(check)
        limit = limit + own_limit
    cause = structure[0].cause or "the layers look alike, and yet the results differ", structure[0].fix
    checks[1].append(_agreement("same_predictions", outputs[0], outputs[1], limit, cause))
    one, other = (_expected(side.network, x[: len(delta)], delta) for side in sides)
    if (smooth := one.smooth & other.smooth).any():
        gradients, limit = [own["gradients"][smooth] for own in ran], one.gradients.error + other.gradients.error
        checks[1].append(_agreement("same_gradients", gradients[0], gradients[1], limit[smooth], cause))
    else:
        checks[1].append(skipped("same_gradients", "every row has a ReLU within rounding of its kink"))
    return checks, _notes(outputs, len(delta), smooth.sum())


def _notes(outputs: list[Array], generated: int, smooth: int) -> list[str]:
    notes = [f"Outputs were compared on {generated} generated rows, and gradients on {smooth} clear of every kink."]
    one, other = (each[generated:] for each in outputs)
    if len(one):
        notes.append(f"Outputs were also compared on your {len(one):,} rows.")
        if one.shape[1] > 1:
            notes[-1] += f" The predicted class is the same on {np.count_nonzero(one.argmax(1) == other.argmax(1)):,}."
    return notes
