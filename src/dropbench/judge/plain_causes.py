"""The causes that a failed comparison shows by itself, without a replay."""

from contextlib import suppress

import numpy as np

from dropbench.judge.diagnosis import OUTPUT_CHECKS, Failure
from dropbench.judge.findings import NOT_FINITE, Cause, Comparison
from dropbench.network import Model, is_trained


def plain_cause(model: Model, failure: Failure, subject: str) -> Cause | None:
    step, found = failure
    got, expected, index = found.got, found.expected.value, found.layer
    if got.shape != expected.shape:
        return _of_shape(model, found, subject)
    if not (np.abs(expected) < np.finfo(np.float32).max).all():
        return NOT_FINITE
    if not np.isfinite(got).all():
        if index in model.noise and getattr(model.layers[index], "rate", 0) == 1:
            text = f"{subject}'s dropout gives NaN at rate 1, as MXNet's does"
            return Cause(text, "multiply by zero at rate 1", "nan_at_rate_one")
        return Cause(f"{subject} gives NaN or infinity where the reference is finite", "", "gives_nan")
    if found.check == "inference_dropout" and index is not None:
        dropped_some = ((got == 0) & (expected != 0)).any()
        if dropped_some or model.layers[index].kind != "dropout":
            return stays_on(subject)
        text = f"{subject}'s dropout changes its input at inference"
        return Cause(text, "return the input as it is", "dropout_scales_at_inference")
    if found.check != "updates":
        return None
    if is_trained(found.name) and found.name not in model.trained:
        text = f"{subject} trains a weight that is frozen"
        return Cause(text, "leave it out of the optimizer", "frozen_weight_trained")
    if all(np.array_equal(step.after[name], step.before[name]) for name in model.trained):
        if step.batch.x.shape[-2] < model.batch_size:
            return Cause(f"{subject} drops a short last batch", "update at every step", "short_batch_dropped")
        return Cause(f"{subject} skips the update", "update at every step", "update_skipped")
    return None


def stays_on(subject: str) -> Cause:
    text = f"{subject} leaves dropout on at inference"
    return Cause(text, "switch to inference mode before predicting", "dropout_on_at_inference")


def _of_shape(model: Model, found: Comparison, subject: str) -> Cause:
    got, due, index = found.got.shape, found.expected.shape, found.layer
    if found.check in OUTPUT_CHECKS and index is not None:
        row, sources = model.row_shapes[index], [model.row_shapes[source] for source in model.sources[index]]
        if got[-len(row) - 1 :] == (model.batch_size, *row):
            return Cause(f"{subject} pads a short last batch", "train on the rows given", "short_batch_padded")
        for mistake in model.layers[index].mistakes(sources[0]):
            with suppress(ValueError):
                if row != mistake.instead.output_shape(*sources) == got[1:]:
                    return Cause(f"{subject} {mistake.does}", mistake.fix, mistake.id)
    gave = "nothing" if not got and np.isnan(found.got) else f"shape {got}"
    return Cause(f"{subject} gives {gave} where shape {due} is due", "follow the shapes in model.shapes", "wrong_shape")
