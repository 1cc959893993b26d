"""Recompute one step in float64 from the framework's own weights and masks, so that no error accumulates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dropbench.adapter import Adapter, Batch, Trace
from dropbench.errors import JobError, UsageError
from dropbench.judge.conventions import CONVENTIONS, DECLARABLE
from dropbench.judge.findings import Comparison
from dropbench.judge.masks import read_mask
from dropbench.network import Array, BatchNorm, Dropout, Model, Weights, copied, index_and_role, is_trained
from dropbench.network.reference import Reference
from dropbench.network.rounding import LIBRARY_FUNCTION, Rounded


class Observed(NamedTuple):
    """One step, as the framework took it."""

    number: int  # from 0
    batch: Batch
    before: Weights
    trace: Trace
    after: Weights


def declared(adapter: type[Adapter], model: Model) -> list[str]:
    """Those of an adapter's conventions that matter for this model."""
    if unknown := [name for name in adapter.conventions if name not in DECLARABLE]:
        raise UsageError(f"no convention {unknown[0]!r} can be declared; choose from {', '.join(DECLARABLE)}")
    return [name for name in adapter.conventions if CONVENTIONS[name].applies(model)]


def judge_for(adapter: type[Adapter], model: Model) -> Reference:
    reference = Reference(model, Rounded.setting)
    for name in declared(adapter, model):
        reference = CONVENTIONS[name].applied_to(reference)
    return reference


def layer_outputs(model: Model, outputs: list[Array]) -> list[Array]:
    if len(outputs) != len(model.layers):
        raise JobError(f"the adapter gave {len(outputs)} outputs; give one for each of {len(model.layers)} layers")
    return [np.array(output) for output in outputs]


def observe(network: Adapter, model: Model, number: int, batch: Batch, before: Weights) -> Observed:
    outputs, loss, gradients = network.step(Batch(*map(np.copy, batch)))
    trace = Trace(layer_outputs(model, outputs), np.array(loss), copied(gradients))
    return Observed(number, batch, before, trace, copied(network.weights()))


def _kept(layer: Dropout, x: Array, output: Array) -> Rounded:
    if layer.rate in (0, 1):
        return Rounded(1 - layer.rate)
    kept, known = read_mask(layer, x, output)
    # A zero input hides its mask, so either value must pass. The root makes up for errors adding in quadrature.
    return Rounded(kept, ~known * np.sqrt(x.shape[-1]))


def compare_passes(reference: Reference, step: Observed) -> Iterator[Comparison]:
    """The forward and backward pass. Each layer starts from the framework's own input, which settles every kink."""
    values, backwards = [step.batch.x, *step.trace.outputs], []
    inputs = [Rounded(value) for value in values]
    weights = {name: array.astype(float) for name, array in step.before.items()}
    for index, layer in enumerate(reference.model.layers):
        got = values[index + 1]
        if got.shape != (shape := (*step.batch.x.shape[:-1], reference.model.widths[index + 1])):
            yield Comparison.of("layer_outputs", str(index), got, Rounded(np.zeros(shape)))
            return
        kept = _kept(layer, values[index], got) if isinstance(layer, Dropout) else None
        expected, backward = reference.layer(index, inputs[index], weights, training=True, kept=kept)
        backwards.append(backward)
        yield Comparison.of("layer_outputs", str(index), got, expected)
    loss, delta = reference.loss(reference.model, inputs[-1], step.batch)
    yield Comparison.of("loss", "", step.trace.loss, loss)
    for name, gradient in reference.gradients(backwards, delta).items():
        yield Comparison.of("gradients", name, step.trace.gradients.get(name), gradient)
    for name, statistic in reference.statistics(inputs, weights).items():
        # MXNet recovers the variance from 1 / √(variance + ε), so it also rounds at the size of ε.
        index, role = index_and_role(name)
        if role == "variance" and isinstance(norm := reference.model.layers[index], BatchNorm):
            slack = LIBRARY_FUNCTION * norm.epsilon
        else:
            slack = 0
        yield Comparison.of("running_statistics", name, step.after[name], statistic + Rounded(0, slack))


def compare_update(reference: Reference, step: Observed, states: dict) -> tuple[list[Comparison], dict]:
    """The update. The reference optimizer keeps its own `states`, and is fed the framework's gradients."""
    weights = {name: Rounded(array) for name, array in step.before.items() if is_trained(name)}
    gradients = {}
    for name, weight in weights.items():
        gradient = step.trace.gradients.get(name, np.nan)
        gradients[name] = Rounded(gradient if np.shape(gradient) == weight.shape else weight.value * np.nan)
    updated, states = reference.update(step.number, weights, gradients, states, step.batch.x.shape[-2])
    # Some optimizers reach the new weight in several writes, each of which rounds its last bit again.
    return [Comparison.of("updates", name, step.after[name], weight + 0.0) for name, weight in updated.items()], states


def compare_inference(reference: Reference, weights: Weights, x: Array, outputs: list[Array]) -> Iterator[Comparison]:
    """Each layer but dropout, which has a check of its own."""
    exact = {name: Rounded(array) for name, array in weights.items()}
    for index, (layer, given, got) in enumerate(zip(reference.model.layers, [x, *outputs], outputs, strict=False)):
        if not isinstance(layer, Dropout):
            expected = reference.layer(index, Rounded(given), exact, training=False)[0]
            yield Comparison.of("same_outputs", str(index), got, expected)
