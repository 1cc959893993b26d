"""Whether a comparison could have failed. One that could not proves nothing."""

from collections.abc import Iterable

import numpy as np

from dropbench.judge.findings import SMALLEST_FAULT, Comparison
from dropbench.judge.shadow import Step
from dropbench.network import Model, output_of
from dropbench.network.rounding import TINY

MAXIMA = {"max_pool", "global_max_pool"}


def is_strong(model: Model, step: Step, found: Comparison) -> bool:
    if not np.isfinite(found.ratio) or found.check == "inference_dropout":
        return True
    if found.check == "updates":  # for one weight at least, an update that was left out would show
        if not any(step.trace.gradients[name].any() for name in model.trained if name in step.trace.gradients):
            return True
        return bool((np.abs(found.expected.value - step.before[found.name]) > 2 * found.expected.error + TINY).any())
    if found.could_fail() or found.layer is None:
        return found.could_fail()
    values = model.values(step.batch.x, step.trace.outputs)
    if found.check != "gradients":
        given = [values[source] for source in model.sources[found.layer]]
        only_zeros = all(each is not None and not each.any() for each in given)  # so there is nothing to hide
        return only_zeros or found.could_fail(_largest(given))
    value = values[found.layer]
    if found.name not in step.before and value is not None and not np.any(value):
        return True  # a dropout layer that gets only zeros hides its mask, and there is no signal to follow
    users = (layer.kind for layer, sources in zip(model.layers, model.sources, strict=True) if found.layer in sources)
    if found.name not in step.before and not MAXIMA.isdisjoint(users) and _same_totals(found):
        return True
    # A weight's gradient is a sum over rows and places, which a later batch norm can make cancel.
    delta = step.trace.gradients.get(output_of(found.layer)) if found.name in step.before else None
    terms = 0.0 if delta is None else float(np.abs(delta).sum()) / found.got.shape[-1]
    return found.could_fail(terms) or found.could_fail(_largest(step.trace.gradients.values()))


def _same_totals(found: Comparison) -> bool:
    """Tied maxima may share a gradient in any way, and every way keeps each row's total."""
    got, expected = (each.reshape(len(each), -1).sum(1) for each in (found.got, found.expected.value))
    return bool(np.abs(got - expected).max() < SMALLEST_FAULT * np.abs(expected).max())


def _largest(arrays: Iterable[np.ndarray | None]) -> float:
    return max((float(np.abs(array).max()) for array in arrays if array is not None), default=0.0)
