"""Recompute one step in float64 from the framework's own weights, values and draws, so that no error accumulates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dropbench.judge.findings import Comparison
from dropbench.network import Array, Batch, Trace, Weights, is_trained, named, of_layer, output_of
from dropbench.network.operations.base import Backward, Roles
from dropbench.network.operations.unknown import Unknown
from dropbench.network.reference import Places, Reference
from dropbench.network.rounding import Rounded


class Step(NamedTuple):
    """One call of a network, as its framework made it.

    Without a loss in the trace, the backward pass starts from the gradients that it gives for the outputs, if any.
    """

    number: int  # from 0
    batch: Batch
    before: Weights
    trace: Trace
    after: Weights
    training: bool = True
    earlier: Weights | None = None  # the gradients of the step before

    @classmethod
    def at_inference(cls, x: Array, weights: Weights, outputs: list[Array], number: int = 0) -> "Step":
        nothing = np.empty(0)
        return cls(number, Batch(x, nothing, nothing), weights, Trace(outputs, None, {}), weights, training=False)

    @property
    def output_check(self) -> str:
        return "layer_outputs" if self.training else "same_outputs"


class Unjudged(NamedTuple):
    """An array that the reference has nothing to hold against."""

    check: str
    name: str


def exact(weights: Weights) -> dict[str, Rounded]:
    return {name: Rounded(array) for name, array in weights.items()}


def compare_passes(reference: Reference, step: Step) -> Iterator[Comparison | Unjudged]:
    """The forward and backward pass. Each layer starts from the framework's own values, which settles every kink."""
    model, weights = reference.model, exact(step.before)
    values: Places = {place: Rounded(array) for place, array in model.split(step.batch.x).items()}
    backwards: list[Backward | None] = []
    for index, got in enumerate(step.trace.outputs):
        due = (*step.batch.x.shape[:-1], *model.row_shapes[index])
        if got is not None and got.shape != due:
            yield Comparison.of(step.output_check, str(index), got, Rounded(np.zeros(due)))
            return
        found, expected, backward = _compare_output(reference, step, index, values, weights)
        if got is not None or expected is None:
            yield found
        values[index] = expected if got is None else Rounded(got)
        backwards.append(backward)
    yield from _compare_gradients(reference, step, values, backwards)
    for name, statistic in reference.statistics(values, weights).items() if step.training else ():
        yield Comparison.of("running_statistics", name, step.after[name], statistic)


def _compare_output(
    reference: Reference, step: Step, index: int, values: Places, weights: Roles
) -> tuple[Comparison | Unjudged, Rounded | None, Backward | None]:
    """Also the layer's output and backward function by the reference, if it has them."""
    model, got, check, draws = reference.model, step.trace.outputs[index], step.output_check, None
    noise, inputs = model.noise.get(index), [values[source] for source in model.sources[index]]
    hidden_draws = noise is not None and step.training and got is None
    if isinstance(model.layers[index], Unknown) or hidden_draws or any(each is None for each in inputs):
        return Unjudged(check, str(index)), None, None
    if noise is not None and step.training:
        draws = noise.read_draws(model.row_shapes[index], inputs[0].value, got)
    elif noise is not None:
        check = "inference_dropout"
    expected, backward = reference.layer(index, values, weights, step.training, draws)
    found = Unjudged(check, str(index)) if got is None else Comparison.of(check, str(index), got, expected)
    return found, expected, backward


def _compare_gradients(
    reference: Reference, step: Step, values: Places, backwards: list[Backward | None]
) -> Iterator[Comparison | Unjudged]:
    model, given, earlier = reference.model, step.trace.gradients, step.earlier or {}
    shown = [place for place in values if output_of(place) in given]
    due = {place: (*step.batch.x.shape[:-1], *model.row_shapes[place]) for place in shown}
    restarts = {
        place: Rounded(given[output_of(place)]) for place in shown if given[output_of(place)].shape == due[place]
    }
    arriving = {}
    if step.trace.loss is not None and all(values[head] is not None for head in model.heads):
        loss, delta = reference.loss(model, reference.joined(values), step.batch)
        yield Comparison.of("loss", "", step.trace.loss, loss)
        arriving = reference.at_heads(delta)
    elif not restarts:
        return
    if step.trace.loss is None:  # the outputs' gradients were given, and there is nothing to hold them against
        shown = [place for place in shown if place not in model.heads]
    for name, gradient in reference.backward(backwards, arriving, shown, restarts):
        if gradient is None or (step.trace.loss is None and name not in given):
            yield Unjudged("gradients", name)
        else:
            expected = reference.accumulate(gradient, earlier.get(name)) if name in model.shapes else gradient
            yield Comparison.of("gradients", name, given.get(name), expected)


def compare_update(reference: Reference, step: Step, states: dict) -> tuple[list[Comparison], dict]:
    """The update. The reference optimizer keeps its own `states`, and is fed the framework's gradients."""
    weights = {name: Rounded(array) for name, array in step.before.items() if is_trained(name)}
    gradients = {}
    for name in reference.model.trained:
        gradient = step.trace.gradients.get(name, np.nan)
        gradients[name] = Rounded(
            gradient if np.shape(gradient) == weights[name].shape else weights[name].value * np.nan
        )
    updated, states = reference.update(step.number, weights, gradients, states, step.batch.x.shape[-2])
    # Some optimizers reach the new weight in several writes, each of which rounds its last bit again.
    expected = weights | {name: weight + 0.0 for name, weight in updated.items()}
    return [Comparison.of("updates", name, step.after[name], weight) for name, weight in expected.items()], states


def compare_layer(reference: Reference, step: Step, index: int) -> Iterator[Comparison | Unjudged]:
    """One layer's output and running statistics alone, if the framework shows its inputs."""
    model, given = reference.model, reference.model.values(step.batch.x, step.trace.outputs)
    if any(given[source] is None for source in model.sources[index]):
        yield from compare_passes(reference, step)
        return
    values = {source: Rounded(given[source]) for source in model.sources[index]}
    weights = exact(named(model.owner(index), of_layer(step.before, model.owner(index))))
    yield _compare_output(reference, step, index, values, weights)[0]
    at = reference.context(index, weights, step.training)
    for name, statistic in named(index, model.layers[index].statistics(at, values[model.sources[index][0]])).items():
        yield Comparison.of("running_statistics", name, step.after[name], statistic)
