"""Whether a pass's loss is a known one, and the mistakes in what it is given."""

import numpy as np

from dropbench.network import Array
from dropbench.scripts import rows
from dropbench.scripts.events import Head, LossCall, is_same
from dropbench.scripts.evidence import Evidence
from dropbench.scripts.findings import Findings
from dropbench.scripts.loss_fits import Fit, identify, is_output, is_readable
from dropbench.scripts.losses import Loss
from dropbench.scripts.places import Place
from dropbench.scripts.records import Pass


def check_loss(made: Pass, evidence: Evidence, findings: Findings, step: int) -> None:
    learner = made.learner
    heads = [head for head in made.heads if head.delta is not None]
    learner.feeds |= made.feeds
    learner.has_idle_output |= len(heads) < len(made.heads)
    if made.feeds or not heads:
        return
    learner.places.setdefault("loss", _loss_place(made, heads[0], evidence))
    for head in heads:
        calls = sorted(evidence.calls, key=lambda call: not is_output(call.prediction, head))
        fit = identify(head, calls[:4], evidence.targets(head))
        if fit is None or fit.loss.kind not in ("cross_entropy", "binary", "squared", "absolute", "huber"):
            check_arguments(made, evidence, findings, step)
        if fit:
            _take_fit(made, head, fit, _loss_place(made, head, evidence), findings, step)
        elif is_readable(head):
            findings.gap("loss", "the loss is not one that dropbench knows", learner.places["loss"])
    if len(heads) > 1:
        made.fit = None


def check_arguments(made: Pass, evidence: Evidence, findings: Findings, step: int | None = None) -> None:
    """Mistakes that show in what the loss was given, whether or not it could be computed."""
    framework = made.learner.framework.name
    for head in made.heads:
        place = _loss_place(made, head, evidence)
        squashes = [(head.squash, head.output)] if head.squash else []
        squashes += [(each.name, each.result) for each in evidence.squashes_after if is_same(each.given, head.output)]
        for name in filter(None, (_squash_mistake(*each) for each in squashes)):
            findings.fault(name, framework, place, step)
        for name, figures in filter(None, (_misuse(call, head) for call in evidence.calls)):
            findings.fault(name, framework, place, step, **figures)


def _loss_place(made: Pass, head: Head, evidence: Evidence) -> Place:
    own = (call for call in evidence.calls if is_output(call.prediction, head) or is_output(call.target, head))
    return next((call.place for call in own), made.site.place)


def _take_fit(made: Pass, head: Head, fit: Fit, place: Place, findings: Findings, step: int) -> None:
    learner, loss = made.learner, fit.loss
    made.fit = fit
    rows.labelled(made, fit)
    form = loss.replace(class_weights=None, smoothing=0.0).model_dump_json()
    learner.losses[form] += 100 if fit.sure else 1
    learner.loss[form] = _merged(learner.loss.get(form), loss)
    findings.hold("loss", fit.error, 1.0, step=step, where=str(place))
    framework = learner.framework.name
    if loss.broadcast:
        findings.fault("broadcast_targets", framework, place, step)
    elif (squash := loss.squash or head.squash_before) and loss.kind in ("cross_entropy", "binary"):
        own = "softmax" if loss.kind == "cross_entropy" else "sigmoid"
        findings.fault("squashed_twice", framework, place, step, squash=squash, own=own)
    elif loss.kind == "negative_score":
        given = "probabilities" if loss.squash else "raw scores"
        findings.fault("not_log_probabilities", framework, place, step, given=given)


def _merged(old: Loss | None, new: Loss) -> Loss:
    """Each batch shows the weights of its own classes, up to a factor."""
    if old is None or not old.class_weights:
        return new
    shared = [label for label, weight in (new.class_weights or {}).items() if weight and label in old.class_weights]
    if not shared or not new.class_weights:
        return old
    factor = old.class_weights[shared[0]] / new.class_weights[shared[0]]
    return new.replace(class_weights={k: factor * w for k, w in new.class_weights.items()} | old.class_weights)


def _misuse(call: LossCall, head: Head) -> tuple[str, dict] | None:
    """A mistake that shows in what a library's loss was given, with the figures for its cause."""
    given, target = call.prediction, call.target
    if call.kind in ("cross_entropy", "binary") and is_output(target, head) and not is_output(given, head):
        return "loss_arguments_swapped", {}
    if not is_output(given, head) or not np.isfinite(given).all():
        return None
    if call.broadcasts and given.size == target.size > 1 and {given.ndim, target.ndim} == {1, 2}:
        return ("broadcast_targets", {}) if len(given) == len(target) == given.size else None
    if call.kind == "cross_entropy" and given.ndim == 2 and given.shape[1] == 1:
        return "softmax_over_one_unit", {}
    in_range = given.min() >= 0 and given.max() <= 1 + 1e-5
    if call.wants == "probabilities" and not in_range:
        return "scores_for_probabilities", {}
    if call.wants == "log_probabilities" and given.ndim == 2 and np.abs(np.exp(given).sum(1) - 1).max() > 0.01:
        return "not_log_probabilities", {"given": "probabilities" if in_range else "raw scores"}
    return None


def _squash_mistake(name: str, output: Array) -> str | None:
    """Of a softmax that leads to the loss."""
    if name == "sigmoid" or output.ndim != 2:
        return None
    shares = np.exp(output) if name == "log_softmax" else output
    if np.allclose(shares.sum(1), 1, atol=1e-3):
        return "softmax_over_one_unit" if shares.shape[1] == 1 else None
    return "softmax_over_rows" if len(shares) > 1 and np.allclose(shares.sum(0), 1, atol=1e-3) else None
