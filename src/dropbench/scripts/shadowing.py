"""Hands a recorded pass to the judge, which recomputes it layer by layer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from dropbench.errors import UsageError
from dropbench.judge.findings import NOT_FINITE, UNKNOWN, Comparison
from dropbench.judge.judge import Judge
from dropbench.judge.shadow import Step, compare_passes
from dropbench.network import Array, Batch, Model, Trace, Weights, output_of
from dropbench.network.rounding import EPSILON, Rounded, Values
from dropbench.scripts.events import Head, Weight, is_same
from dropbench.scripts.findings import Findings
from dropbench.scripts.networks import switched_off
from dropbench.scripts.records import Backward, Learner, Pass

CHECKS = ("layer_outputs", "gradients", "running_statistics")
CONVENTIONS = {"torch": ("unbiased_running_variance",)}
MOST_STEPS, MOST_PASSES = 12, 4  # of one model, and of one model in one backward pass
MOST_WEIGHTS = 30_000_000


@dataclass
class Network:
    """A model as its first recorded pass showed it, up to its raw scores."""

    model: Model
    names: dict[Weight, str]
    first_weights: Weights
    judges: dict[str, Judge]  # a model may take another path in another pass


def is_due(made: Pass, affordable: bool) -> bool:
    """Always at first, and while a check is too weak. A second step shows a penalty on weights that start at zero."""
    learner = made.learner
    weights = sum(math.prod(weight.shape) for weight in learner.weights)
    if learner.opaque or made.site.unreached > MOST_PASSES or weights > MOST_WEIGHTS:
        return False
    if learner.network is None:
        return learner.shadowed < 4
    if learner.layers_shadowed < MOST_STEPS // 3 and any(judge.wanting for judge in learner.network.judges.values()):
        return True
    is_second = learner.layers_shadowed < 2 and learner.layers_seconds < 3
    return is_second or (affordable and learner.layers_shadowed < MOST_STEPS)


def recorded(made: Pass, call: Callable[[], Any], record: Callable[[Callable], Any], findings: Findings) -> Any:
    """The result of the script's own call, whatever the recorder makes of it."""
    if not made.wants_layers:
        return call()
    started, results = [], []

    def once() -> Any:
        started.append(True)
        results.append(call())
        return results[0]

    try:
        made.recording = record(once)._replace(result=None)
    except Exception as error:
        if started and not results:
            raise
        why = str(error) if isinstance(error, UsageError) else type(error).__name__
        findings.gap("layer_outputs", f"the model's layers could not be read ({why})", made.site.place)
    return results[0] if results else call()


def inner_values(made: Pass) -> list[tuple[Head, Any]]:
    """For the taps to fill in each one's gradient. The judge restarts from these, so its limits do not grow."""
    if not made.recording:
        return []
    outputs, tensors = made.recording.outputs, made.recording.tensors
    made.recording = made.recording._replace(tensors={})
    seen = [place for place in tensors if place >= 0 and outputs[place] is not None]
    made.inner = {place: Head(outputs[place], outputs[place]) for place in seen}
    return [(made.inner[place], tensors[place]) for place in seen]


def shadow(learner: Learner, backward: Backward, factor: float, findings: Findings, number: int) -> None:
    """`factor` leads from this backward pass's gradients to those that the optimizer's rule gets."""
    passes = [made for made in backward.passes if made.learner is learner]
    read = [made for made in passes if made.recording]
    if not read:
        return
    started = perf_counter()
    steps = [_step(made, backward, number) for made in read]
    (model, step), made = steps[-1], read[-1]
    by_identity = {id(live): weight for weight, live in made.weights.items()}
    parameters = made.recording.parameters.items()
    names = {by_identity[id(own.live)]: name for name, own in parameters if id(own.live) in by_identity}
    if learner.network is None:
        first_weights = step.before if learner.gathering else {}
        learner.network = Network(_up_to_scores(made.recording.network.model, model), names, first_weights, {})
    for obstacle in made.recording.network.obstacles:
        findings.gap("layer_outputs", f"dropbench has no formula for a part of the model: {obstacle}", made.site.place)
    judge = learner.network.judges.get(key := model.model_dump_json()) or _judge(model, learner)
    learner.network.judges[key] = judge
    is_complete = len(read) == len(passes) and all(each == model for each, _ in steps)
    if not is_complete or not backward.whole or any(each.backwards > 1 for each in read):
        step = step._replace(trace=step.trace._replace(gradients={}))
    else:
        step = _with_other_gradients(judge, step, [other for _, other in steps[:-1]], names, factor)
        if not made.inner and (judge.wanting or model.has("convolution")):
            step = _restarted(judge, step)
    if not judge.failed:
        judge.add(step, masks=False)
    if not judge.failed:
        judge.begin_again()  # it need not keep the step
    for each in read:
        each.recording, each.inner = None, {}
    learner.layers_shadowed += 1
    learner.layers_seconds += perf_counter() - started


def _judge(model: Model, learner: Learner) -> Judge:
    judge = Judge(model, CONVENTIONS.get(learner.framework.name, ()), "the model", optimizer=False)
    judge.reference = replace(judge.reference, accumulate=lambda own, other: own if other is None else own + other)
    return judge


def _step(made: Pass, backward: Backward, number: int) -> tuple[Model, Step]:
    """The model as this pass ran it, with its raw scores as its outputs."""
    recording, model = made.recording, made.recording.network.model
    before, values = recording.network.weights, model.values(recording.x, recording.outputs)
    after = before | recording.statistics
    if made.learner.framework.name == "mxnet":  # its running statistics move in the backward pass
        for name in recording.statistics.keys() & recording.parameters.keys():
            after[name] = made.learner.framework.array(recording.parameters[name].live)
    idle = {}
    for index, layer in enumerate(model.layers):
        given, output = values[model.sources[index][0]], values[index]
        if index in model.noise and output is not None and given is not None and is_same(given, output):
            idle[index] = switched_off(layer)
        elif layer.kind == "batch_norm" and is_same(before[name := f"{model.owner(index)}.mean"], after[name]):
            idle[index] = layer.replace(held=True)
    gradients, heads = {}, []
    for head in made.heads:
        same = [i for i in range(len(model.layers)) if values[i] is not None and is_same(values[i], head.scores)]
        if same and head.delta is not None:
            place = same[-1]
            heads.append(model.layers[place].name)
            gradients[output_of(place)] = head.delta.reshape(values[place].shape)
    last = max((model.places[name] for name in heads), default=-1)
    inner = {place: each.delta for place, each in made.inner.items() if place < last and each.delta is not None}
    gradients = {output_of(place): delta for place, delta in inner.items()} | gradients
    whole = {id(live): backward.whole.get(weight) for weight, live in made.weights.items()}
    for name, own in recording.parameters.items():
        if (gradient := whole.get(id(own.live))) is not None:
            gradients[name] = own.to_spec(gradient)
    ran = model.swapped(idle).replace(outputs=tuple(heads) or model.outputs)
    batch = Batch(recording.x, np.empty(0), np.empty(0))
    return ran, Step(number - 1, batch, before, Trace(recording.outputs, None, gradients), after)


def _up_to_scores(model: Model, ran: Model) -> Model:
    return model.replace(layers=model.layers[: max(ran.heads) + 1], outputs=ran.outputs)


def _expected(judge: Judge, step: Step) -> dict[str, Comparison]:
    found = (each for each in compare_passes(judge.reference, step) if isinstance(each, Comparison))
    return {each.name: each for each in found if each.check == "gradients" and each.name in step.before}


def _with_other_gradients(
    judge: Judge, step: Step, others: list[Step], names: dict[Weight, str], factor: float
) -> Step:
    """Add to what is expected the gradients of the model's other passes, and those of a penalty in the loss."""
    extra: dict[str, Any] = {}
    for other in others:
        extra = {name: found.expected for name, found in _expected(judge, other._replace(earlier=extra)).items()}
    found = _expected(judge, step._replace(earlier=extra))
    is_penalized = any(each.ratio > 1 and each.got.size > 3 for each in found.values())
    for weight, name in names.items():
        is_off = is_penalized and name in found and found[name].ratio > 1
        if is_off and (fitted := _penalty(found[name], step.before[name])):
            weight.l2, weight.l1 = (float(f"{each * factor:.3g}") for each in fitted[:2])
            extra[name] = fitted[2] + extra.get(name, 0.0)
    return step._replace(earlier=extra)


def _restarted(judge: Judge, step: Step) -> Step:
    """MXNet shows no gradient between layers, so the limits grow until they prove nothing.

    Restarting from the reference's own gradients gives tighter limits than rounding is sure to keep. They count only
    if the framework's gradients are within them.
    """
    given = step.trace.gradients
    asked = {output_of(place): np.empty(0) for place in range(max(judge.model.heads))} | given
    found = compare_passes(judge.reference, step._replace(trace=step.trace._replace(gradients=asked)))
    own = {each.name: each.expected.value for each in found if isinstance(each, Comparison) and each.name in asked}
    tighter = step._replace(trace=step.trace._replace(gradients=own | given))
    return tighter if all(each.ratio <= 1 for each in _expected(judge, tighter).values()) else step


def _penalty(found: Comparison, weight: Array) -> tuple[float, float, Values] | None:
    """The factors of L2 and L1 that explain what is left of a gradient, and their gradient."""
    left = (found.got - found.expected.value).ravel()
    allowed = np.broadcast_to(found.expected.error, weight.shape).ravel()
    limits = allowed + EPSILON * np.abs(found.got).ravel() + 1e-30
    terms = np.stack([weight.ravel(), np.sign(weight).ravel()], 1).astype(float)
    for used in ([0], [1], [0, 1]) if np.isfinite(left).all() else ():
        factors = np.zeros(2)
        factors[used] = np.linalg.lstsq(terms[:, used] / limits[:, None], left / limits, rcond=None)[0]
        doubt = 16 * EPSILON * np.abs(terms) @ np.abs(factors)
        if factors.min() >= 0 and (np.abs(left - terms @ factors) <= allowed + doubt).all():
            return factors[0], factors[1], Rounded((terms @ factors).reshape(weight.shape), doubt.reshape(weight.shape))
    return None


def conclude(learner: Learner, findings: Findings) -> None:
    """A framework's own layer is rarely at fault, so a departure with no name is only a gap in the proof."""
    place = learner.sites[0].place
    judges = list(learner.network.judges.values()) if learner.network else []
    checks = [check for judge in judges for check in judge.checks() if check.check in CHECKS]
    for check in checks:
        if check.status == "fail" and check.cause_id in (UNKNOWN.id, NOT_FINITE.id):
            why = check.cause if check.check != "gradients" else "the loss may have a term that dropbench does not know"
            findings.gap(check.check, f"{check.where} is not what the reference gives: {why}", place)
        elif check.status == "convention":
            findings.add(check.replace(status="pass", cause="", fix="", cause_id=""))
        elif check.cause_id != "unknown_layer":
            findings.add(check)
    if not findings.faults and not any(check == "layer_outputs" for check, _ in findings.gaps):
        for name in {"layer_outputs", "gradients"} - {check.check for check in checks}:
            findings.gap(name, "no step could be shadowed layer by layer", place)
