"""Inference identity: with dropout off, a network is its weights and nothing more."""

import numpy as np

from dropbench.adapter import Adapter
from dropbench.execution.job import Host
from dropbench.judge.diagnosis import NOT_FINITE, UNKNOWN, Case, diagnose
from dropbench.judge.findings import Check, Comparison, count_different, judged, layer_name
from dropbench.judge.shadow import compare_inference, judge_for, layer_outputs
from dropbench.network import Array, Dropout, Model, Weights, copied
from dropbench.network.reference import Reference
from dropbench.network.rounding import Rounded
from dropbench.study.feed import Feed, padded

ROWS = 256  # over a whole stack, but at least 16 for each model
STAYS_ON = "this adapter leaves dropout on at inference", "switch to inference mode before predicting"


def sample_inputs(feed: Feed) -> Array:
    rows = max(16, ROWS // len(feed.members))
    return feed.inputs(padded([np.resize(member.test, rows) for member in feed.members])[0])


def check_same_outputs(host: Host, model: Model, weights: Weights, x: Array, outputs: list[Array]) -> Check:
    def compare(reference: Reference) -> list[Comparison]:
        host.tick(None)
        return list(compare_inference(reference, weights, x, outputs))

    comparisons = compare(reference := judge_for(host.adapter, model))
    place = next((place for place, each in enumerate(comparisons) if each.ratio > 1), None)
    if place is None:
        worst = max(comparisons, key=lambda each: each.ratio)
        return judged("same_outputs", worst.error, worst.limit, where=worst.where(model))
    failure = comparisons[place]
    case = Case(reference, failure, lambda other: compare(other)[place], lambda other: _all_hold(compare(other)))
    return judged("same_outputs", failure.error, failure.limit, *diagnose(case), where=failure.where(model))


def _all_hold(comparisons: list[Comparison]) -> bool:
    return all(comparison.ratio <= 1 for comparison in comparisons)


def check_inference(host: Host, network: Adapter, feed: Feed) -> list[Check]:
    model, x, weights = feed.model, sample_inputs(feed), copied(network.weights())
    reference = judge_for(host.adapter, model)
    outputs = layer_outputs(model, network.forward(x.copy()))
    first, second = (np.array(network.predict(x.copy())) for _ in range(2))
    changed = sum(count_different(array, weights[name]) for name, array in network.weights().items())
    with np.errstate(all="ignore"):
        checks = [check_same_outputs(host, model, weights, x, outputs)]
        # `predict` may be a faster path than `forward`, so it is held to the reference too.
        expected = reference.forward(Rounded(x), {name: Rounded(array) for name, array in weights.items()})[-1]
        whole = Comparison.of("same_outputs", "", first, expected)
        identity = _dropout_is_identity(model, x, outputs)
        repeated = count_different(first, second)

        if not all(np.isfinite(array).all() for array in weights.values()):
            cause = NOT_FINITE
        elif changed:
            cause = "this adapter changes weights or running statistics when it predicts", STAYS_ON[1]
        elif identity and identity.status == "fail":
            cause = identity.cause, identity.fix
        elif repeated and model.has("dropout") and np.isfinite(first).all():
            cause = "this adapter's predictions are random, as when dropout stays on at inference", STAYS_ON[1]
        else:
            cause = UNKNOWN, ""
        if checks[0].status == "pass" and whole.ratio > 1:
            checks = [judged("same_outputs", whole.error, whole.limit, *cause, where="predictions")]
        checks.append(judged("inference_repeat", repeated + changed, 0, *cause, where="predictions"))
        if identity:
            # The same seed would rewind a global generator, to masks that the weights have learned from.
            twin = host.adapter(*model.without_dropout(weights), feed.mask_seed ^ 2).predict(x.copy())
            apart = Comparison.of("", "", first, Rounded(twin, 2 * expected.error))
            checks += [identity, judged("inference_no_dropout", apart.error, apart.limit, *cause, where="predictions")]
    return checks


def _dropout_is_identity(model: Model, x: Array, outputs: list[Array]) -> Check | None:
    for index, (layer, given, output) in enumerate(zip(model.layers, [x, *outputs], outputs, strict=False)):
        if isinstance(layer, Dropout) and (different := count_different(given, output)):
            cause = "this adapter's dropout changes its input at inference", "return the input as it is"
            if not np.isfinite(given).all():
                cause = NOT_FINITE
            elif given.shape == output.shape and ((output == 0) & (given != 0)).any():
                cause = STAYS_ON
            return judged("inference_dropout", different, 0, *cause, where=layer_name(model, index))
    return judged("inference_dropout", 0, 0) if model.has("dropout") else None
