"""Whether two arrays of a whole network's outputs differ by no more than float32 rounding.

A bound that is carried through all layers soon grows too wide to fail. So the limit is a small share of a row's
largest output, and it is raised only for a row on which the network itself is seen to magnify rounding.
"""

import numpy as np

from dropbench.judge.findings import Cause, Check, judged, skipped
from dropbench.network import Activation, Array, Noise
from dropbench.network.operations.arrangement import Arrangement
from dropbench.network.reference import Reference
from dropbench.network.rounding import EPSILON, TINY
from dropbench.porting.generating import rows_within
from dropbench.porting.portable import Portable, last_uses

USUAL = 2e-5  # of a row's largest output
WIDEST = 1e-2  # a row with a wider limit proves nothing
WITHOUT_FORMULA = 1e-3  # a difference above this is no rounding, in a network whose magnification cannot be measured
JITTER = 2 * EPSILON  # about what one layer's rounding does to its output
MARGIN = 10
DRAWS = 3
PIECEWISE_LINEAR = ("relu", "leaky_relu", "relu6")


def reference_scores(network: Portable, x: Array, random: np.random.Generator | None = None) -> Array:
    """The graph's outputs in float64. With `random`, each layer's output is jittered as rounding would do."""
    model, reference = network.model, Reference(network.model)
    values = model.split(x.astype(float))
    last_use = last_uses(model)
    for index, layer in enumerate(model.layers):
        value = np.asarray(reference.layer(index, values, network.weights, training=False)[0], float)
        if random and not isinstance(layer, Arrangement | Noise):
            size = np.abs(value)
            if model.weight_shapes(index):  # a sum rounds at the size of its terms, however small its result
                size = size + size.mean(tuple(range(1, size.ndim)), keepdims=True)
            elif isinstance(layer, Activation) and layer.kind not in PIECEWISE_LINEAR:
                size = size + 1  # a fitted curve is as far off where it is tiny as where it is near 1
            value = value + JITTER * size * random.standard_normal(value.shape, np.float32)
        values = {place: each for place, each in values.items() if last_use.get(place, 0) > index} | {index: value}
    return model.joined(values)


def _magnified(network: Portable, x: Array) -> Array:
    """For each row, how far rounding may take its outputs."""
    exact, random = reference_scores(network, x), np.random.default_rng(0)
    spreads = [np.abs(reference_scores(network, x, random) - exact).max(1) for _ in range(DRAWS)]
    # One small draw must not make a false alarm, so a row gets at least what is typical of the others.
    return MARGIN * np.maximum(np.max(spreads, 0), np.median(spreads))


def agreement(check: str, network: Portable, x: Array, ours: Array, theirs: Array, cause: Cause) -> Check:
    """`ours` and `theirs` are (rows, outputs), for the rows `x` of `network`."""
    usable = np.isfinite(ours).all(1) | np.isfinite(theirs).all(1)
    if not usable.any():
        return skipped(check, "the outputs are NaN or infinite for every row", "not_finite")
    x, ours, theirs = x[usable], ours[usable].astype(float), theirs[usable].astype(float)
    errors, sizes = np.nan_to_num(np.abs(ours - theirs).max(1), nan=np.inf), np.abs(ours).max(1)
    sizes = np.nan_to_num(sizes, posinf=0) + TINY
    limits, has_formula = USUAL * sizes, not network.model.has("unknown")
    over = np.argsort(-errors / limits)[: np.count_nonzero(errors > limits)]
    at_once = rows_within(2e7, network, 1, 1024)
    for start in range(0, len(over), at_once):
        rows = over[start : start + at_once]
        guessed = WITHOUT_FORMULA * max(sizes[rows].max(), np.median(sizes))
        limits[rows] = np.fmax(limits[rows], _magnified(network, x[rows]) if has_formula else guessed)
        if (errors[rows] > limits[rows]).any():
            limits[over[start + at_once :]] = np.inf  # they need not be measured
            break
    worst = np.argmax(np.nan_to_num(errors / limits, nan=0))
    relative = float(np.linalg.norm(ours - theirs) / (np.linalg.norm(ours) or 1))
    found = judged(check, errors[worst], limits[worst], *cause, relative=relative if np.isfinite(relative) else None)
    if found.status == "pass" and not (limits < WIDEST * sizes).any():
        return skipped(check, "the network magnifies rounding so much that a fault could hide in it", "too_weak")
    return found
