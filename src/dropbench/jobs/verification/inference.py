"""Inference identity: with dropout off, a network is its weights and nothing more."""

import numpy as np

from dropbench.adapter import Adapter
from dropbench.execution.job import Host
from dropbench.jobs.verification.steps import judge_for, layer_outputs
from dropbench.judge.findings import NOT_FINITE, UNKNOWN, Cause, Check, Comparison, count_different, judged, skipped
from dropbench.judge.plain_causes import stays_on
from dropbench.judge.shadow import Step, exact
from dropbench.network import Array, Model, Weights, copied
from dropbench.network.reference import Reference
from dropbench.network.rounding import TINY, Rounded
from dropbench.study.feed import Feed, padded

ROWS = 256  # over a whole stack, but at least 16 for each model
VALUES = 2_000_000  # in all layers of those rows, beyond which there are fewer
SUSPECTS = 32  # of all the rows that are scored, those furthest from the reference are judged in full
OTHER_PREDICTIONS = Cause(
    "this adapter's predict() gives other outputs than its forward(), for some rows or sizes of batch",
    "make predict() give the last layer's outputs for every row",
    "predict_differs",
)


def sample_inputs(feed: Feed, rows: int = ROWS) -> Array:
    each = max(min(rows, 16), min(rows, VALUES // sum(feed.model.widths)) // len(feed.members))
    return feed.inputs(padded([np.resize(member.test, each) for member in feed.members])[0])


class Inference:
    """Judges one model at inference, on each network and set of weights that it is shown."""

    def __init__(self, host: Host, model: Model) -> None:
        self.host, self.model, self.judge = host, model, judge_for(host, model, optimizer=False)
        self.predictions: list[Check] = []
        self.changed, self.random, self.finite = 0, 0, True

    def show(self, network: Adapter, x: Array, scores: Array | None = None, rows: Array | slice = slice(None)) -> Step:
        """Judge these rows of a batch layer by layer, and hold their `scores` or new predictions to that."""
        weights = copied(network.weights())
        outputs = layer_outputs(self.model, network.forward(x.copy()))
        scores = np.array(network.predict(x.copy())) if scores is None else scores
        axis = x.ndim - 2

        def chosen(array: Array) -> Array:
            return array[(*[slice(None)] * axis, rows)] if array.shape[: axis + 1] == x.shape[:-1] else array

        step = Step.at_inference(chosen(x), weights, list(map(chosen, outputs)), len(self.predictions))
        self.judge.add(step)
        self.finite &= all(np.isfinite(array).all() for array in weights.values())
        if self.finite:
            self.changed += sum(count_different(array, weights[name]) for name, array in network.weights().items())
        self.predictions.append(self._agreement("predictions", step, chosen(scores)))
        return step

    def show_in_full(self, network: Adapter, x: Array, seed: int) -> None:
        """Also: that predictions repeat, and that dropout's layers make no difference."""
        first, second = (np.array(network.predict(x.copy())) for _ in range(2))
        self.random += count_different(first, second)
        self.finite &= bool(np.isfinite(first).all())
        step = self.show(network, x, first)
        if self.model.noise:
            twin = self.host.adapter(*self.model.without_dropout(step.before), seed).predict(x.copy())
            self.predictions.append(self._agreement("inference_no_dropout", step, np.array(twin)))

    def checks(self) -> list[Check]:
        layers = self.judge.checks()
        failed = [check for check in layers[::-1] if check.status == "fail"]
        if self.changed:
            text = "this adapter changes weights or running statistics when it predicts"
            cause = Cause(text, "switch to inference mode before predicting", "predicting_changes_weights")
        elif failed:
            cause = failed[0].whole_cause
        elif not self.finite:
            cause = NOT_FINITE
        elif self.random and self.model.noise:
            text = "this adapter's predictions are random, as when dropout stays on at inference"
            cause = stays_on("this adapter")._replace(text=text)
        else:
            cause = None
        checks = [
            *layers,
            judged("inference_repeat", self.random + self.changed, 0, *(cause or UNKNOWN), where="predictions"),
        ]
        for name, usual in (("predictions", OTHER_PREDICTIONS), ("inference_no_dropout", UNKNOWN)):
            if own := [check for check in self.predictions if check.check == name]:
                worst = max(own, key=lambda check: ("pass", "skipped", "fail").index(check.status))
                checks.append(worst.because(cause or usual) if worst.status == "fail" else worst)
        return checks

    def _agreement(self, check: str, step: Step, scores: Array) -> Check:
        """Scores against a step that was judged. Another path may round otherwise at every layer."""
        reference, weights = self.judge.reference, exact(step.before)
        values = {place: Rounded(array) for place, array in self.model.values(step.batch.x, step.trace.outputs).items()}
        lead = step.batch.x.shape[:-1]
        with np.errstate(all="ignore"):
            if all(value.shape == (*lead, *self.model.row_shapes[place]) for place, value in values.items()):
                last = reference.joined(
                    {head: reference.layer(head, values, weights, False)[0] for head in self.model.heads}
                )
                found = Comparison.of(check, "", scores, Rounded(reference.joined(values).value, 2 * last.error))
                if found.ratio <= 1:
                    return judged(check, found.error, found.limit, where="predictions")
            found = Comparison.of(check, "", scores, reference.scores(Rounded(step.batch.x), weights))
            if found.ratio <= 1 and not found.could_fail():
                why = "the predictions differ from the checked layers, and rounding cannot be ruled out"
                return skipped(check, why, "too_weak")
        return judged(check, found.error, found.limit, where="predictions")


class ScoredRows:
    """Follows all predictions that a network is scored on, and keeps the batch that strays most from the reference."""

    def __init__(self, model: Model, weights: Weights) -> None:
        self.reference = Reference(model)
        self.weights = {name: np.array(array, np.float32) for name, array in weights.items()}
        self.worst = -1.0
        self.kept: tuple[Array, Array, Array] | None = None  # inputs, scores, and the rows to judge

    def add(self, x: Array, scores: Array) -> None:
        with np.errstate(all="ignore"):
            expected = self.reference.scores(x, self.weights)
            scores = scores.reshape(expected.shape)
            apart = np.abs(scores - expected).max(-1) / (np.abs(expected).max(-1) + np.abs(expected).mean() + TINY)
        by_row = np.nan_to_num(apart, nan=np.inf).reshape(-1, x.shape[-2]).max(0)
        if by_row.max() > self.worst:
            self.worst, self.kept = by_row.max(), (x.copy(), scores.copy(), by_row.argsort()[-SUSPECTS:])
