"""Judges one shadowed update: the gradients that went into it, and what it changed."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dropbench.judge.findings import Comparison
from dropbench.network import Array
from dropbench.network.optimizers import FORMULAS
from dropbench.network.rounding import Rounded
from dropbench.scripts import places, shadowing
from dropbench.scripts.events import Change, Clip, Live, Weight
from dropbench.scripts.evidence import Evidence
from dropbench.scripts.findings import Findings
from dropbench.scripts.loss_checks import check_loss
from dropbench.scripts.modes import Modes
from dropbench.scripts.records import Backward, Learner, Optimizer, Pass

Samples = dict[Weight, Array]
LARGEST_RATE = 1.5  # on the mean gradient and with momentum counted in, above which a summed loss cannot be meant


class Account(NamedTuple):
    """How the gradient in an update came from the backward passes before it."""

    kept: list[Backward]
    factor: float | None = None  # but for clipping


class Steps:
    def __init__(self, findings: Findings, modes: Modes, evidence: Evidence) -> None:
        self.findings, self.modes, self.evidence = findings, modes, evidence
        self.clips: dict[int | None, Clip] = {}  # by the weight's identity; under None, for any weight
        self.updated_weights: list[tuple[Learner, Weight, Live, Array]] = []

    def update(
        self, optimizer: Optimizer, changes: list[Change], backwards: Iterable[Backward], serial: int, step: int
    ) -> None:
        """`serial` is the number of the latest backward pass."""
        clips = {each.weight: self.clips.pop(each.weight.identity, self.clips.get(None)) for each in changes}
        updated = {change.weight for change in changes}
        since = [each for each in backwards if each.serial > (optimizer.mark or 0)]
        if optimizer.mark is None:
            is_whole = not any(weight.rule for weight in updated)
        else:
            is_whole = len(since) == serial - optimizer.mark
        for weight in {weight for each in since for made in each.passes for weight in made.weights}:
            weight.used += 1
        own = [each for each in since if not updated.isdisjoint(each.fresh)]
        for weight in (weight for each in own for weight in each.fresh):
            weight.had_gradient = True
        for learner in optimizer.learners:
            learner.places.setdefault("optimizer", optimizer.place)
        if optimizer.learners:
            account = self._account(optimizer, changes, own, bool(since), step) if is_whole else Account(own[-1:])
            self._judge_passes(account, changes, step)
            for weight in _changed_by_hand(account, [each for each in changes if not clips[each.weight]]):
                for learner in optimizer.learners:
                    learner.gradients_changed |= weight in learner.weights
            self._check_rules(optimizer.learners[0], changes, step)
        for learner in optimizer.learners:
            learner.shadowed += 1
        for change in changes:
            change.weight.rule = change.weight.rule or change.rule
            if own:  # else the clipping may have come before a backward pass that was not seen
                change.weight.clip = clips[change.weight] or change.weight.clip
            change.weight.applied = change.applied
        matrices = [change for change in changes if change.weight.role == "weight"]
        self.updated_weights = [each for each in self.updated_weights if each[1] not in updated]
        self.updated_weights += [
            (learner, change.weight, change.live, learner.framework.array(change.live))
            for learner in optimizer.learners[:1]
            for change in matrices
            if not change.weight.max_norm
        ]

    def _account(
        self, optimizer: Optimizer, changes: list[Change], own: list[Backward], any_backward: bool, step: int
    ) -> Account:
        learner = optimizer.learners[0]

        def fault(name: str, **figures: int) -> None:
            self.findings.fault(name, learner.framework.name, places.here(), step, **figures)

        applied = {each.weight: each.applied for each in changes if each.applied is not None}
        if not all(np.isfinite(gradient).all() for gradient in applied.values()):
            return Account(own[-1:])  # a scaler of the loss skips such steps; `_check_rules` sees if it does not
        if not any(map(np.any, applied.values())):
            if any(np.any(gradient) for each in own[-1:] for gradient in each.fresh.values()):
                fault("gradients_cleared_early")
            elif not any_backward and optimizer.updates and not any(w.had_gradient for w in learner.weights):
                fault("no_backward")
            return Account(own[-1:])
        for start in range(len(own)):
            if (found := _relation(applied, _summed(own[start:], applied))) is not None:
                same_line = [each for each in own[:start] if each.stack == own[-1].stack]
                if same_line:
                    fault("gradients_discarded", count=len(same_line) + len(own) - start)
                self.findings.hold("cleared_gradients")
                return Account(own[start:], found)
        if optimizer.updates and not optimizer.was_close:
            return Account(own[-1:])
        summed = _summed(own, applied)
        earlier = {weight: summed[weight] + weight.applied for weight in applied if weight.applied is not None}
        if own and earlier.keys() == applied.keys() and _relation(applied, earlier) is not None:
            fault("gradients_never_cleared")
        elif own:
            cause = "the gradients are changed between the backward pass and the update, in a way that is not known"
            self.findings.gap("cleared_gradients", cause, places.here())
        return Account(own[-1:])

    def _judge_passes(self, account: Account, changes: list[Change], step: int) -> None:
        updated = {change.weight for change in changes}
        passes = [made for each in account.kept for made in each.passes if not updated.isdisjoint(made.weights)]
        for backward in account.kept:
            for made in backward.passes:
                if made in passes and made.weights:
                    self.modes.learned_from(made, updated, step)
                    made.site.first_update = made.site.first_update or backward.stack
                    if not made.is_judged:
                        check_loss(made, self.evidence, self.findings, step)
                    made.is_judged = True
            for learner in dict.fromkeys(made.learner for made in backward.passes if made in passes):
                shadowing.shadow(learner, backward, (account.factor or 1) / changes[0].divisor, self.findings, step)
        if passes and len(passes) == len(account.kept) and (fit := passes[-1].fit) and account.factor:
            share, total = fit.factor * account.factor / changes[0].divisor, sum(made.rows for made in passes)
            passes[-1].learner.factors.append((total, share))
            self._check_scale(passes[-1], share, total, account.kept[-1], changes[0], step)

    def _check_scale(self, made: Pass, share: float, total: int, backward: Backward, change: Change, step: int) -> None:
        """`share` is each row's weight in the gradient that the optimizer's rule gets."""
        assert made.fit is not None
        size, outputs = made.rows, made.fit.targets.shape[-1]
        self.findings.hold("gradient_scale")
        if size < max(4, *made.site.sizes):
            return
        # Neither a halved squared error nor a sum over the outputs is a mistake.
        usual = {1, 0.5 if made.fit.loss.kind == "squared" else 1, 1 if made.fit.loss.task == "multiclass" else outputs}

        def divided_by(*counts: int) -> bool:
            return any(abs(share * count / factor - 1) < 1e-3 for count in counts for factor in usual)

        framework, rule = made.learner.framework.name, change.rule
        place = places.here() if framework == "mxnet" else backward.place
        if divided_by(size, total):
            return
        if divided_by(size * size, size * total):
            self.findings.fault("divided_twice", framework, place, step)
        elif divided_by(1):
            is_too_fast = rule.kind == "sgd" and change.rate * size > LARGEST_RATE * (1 - rule.momentum)
            if backward.unreduced or is_too_fast:
                self.findings.fault("summed_loss", framework, place, step, rows=size)
            else:
                self.findings.note(f"{place}: the loss is the sum over a batch's rows, not their mean.")

    def _check_rules(self, learner: Learner, changes: list[Change], step: int) -> None:
        framework = learner.framework.name
        for change in changes:
            weight, rule = change.weight, change.rule
            if change.gradient is None:
                continue
            if not np.isfinite(change.after).all() or not np.abs(change.gradient).max() < 1e18:
                self.findings.fault("diverged", framework, places.here(), step)
                return
            if rule.kind not in FORMULAS or change.before.dtype.itemsize < 4:
                unknown = f"{rule.kind} in half precision" if rule.kind in FORMULAS else rule.kind
                self.findings.gap("updates", f"dropbench has no formula for {unknown}", learner.places["optimizer"])
                continue
            state = {name: Rounded(values) for name, values in change.state.items()}
            given = Rounded(change.before), Rounded(change.gradient) + 0.0, state, change.rate, change.earlier
            expected = rule.updated(*given, Rounded.setting) + 0.0  # the weight may be written twice
            compared = Comparison.of("updates", "", change.after, expected)
            if compared.ratio > 1:
                cause = f"an update is not what {rule.kind} gives with the optimizer's settings"
                self.findings.gap("updates", cause, learner.places["optimizer"])
                return
            self.findings.hold("updates", compared.error, compared.limit, step=step, where=weight.name)

    def weights_between_steps(self, learner: Learner, learns: bool) -> None:
        """What the script did to the weights after the update, by the time that it calls the model again."""
        updated, self.updated_weights = self.updated_weights, []
        for owner, weight, live, old in updated:
            if owner is not learner or np.array_equal(old, new := learner.framework.array(live), equal_nan=True):
                continue
            axis = weight.units_axis
            by_unit = [np.moveaxis(each, axis, 0).reshape(each.shape[axis], -1) for each in (old, new)]
            if limit := _norm_limit(*by_unit):
                weight.max_norm = limit
            elif old.ndim == 2 and (limit := _norm_limit(*(each.T for each in by_unit))):
                weight.max_norm, weight.max_norm_reversed = limit, True
            elif learns:
                learner.changed_elsewhere = True


def _summed(backwards: list[Backward], applied: Samples) -> Samples:
    return {
        weight: sum((each.fresh[weight] for each in backwards if weight in each.fresh), np.zeros(len(gradient)))
        for weight, gradient in applied.items()
    }


def _changed_by_hand(account: Account, unclipped: list[Change]) -> list[Weight]:
    """The weights whose gradients are not those of the backward passes."""
    if not account.factor:
        return []
    applied = {each.weight: each.applied for each in unclipped if each.applied is not None and each.weight.had_gradient}
    expected = {weight: account.factor * total for weight, total in _summed(account.kept, applied).items()}
    largest = max((np.abs(each).max() for each in expected.values()), default=0.0)
    return [weight for weight, got in applied.items() if np.abs(got - expected[weight]).max() > 1e-3 * largest]


def _relation(applied: Samples, total: Samples) -> float | None:
    """The factor from `total` to `applied` before any clipping, or None if the one does not come from the other."""
    known = [weight for weight in applied if weight.had_gradient]
    if not known:
        return None
    got, given = (np.concatenate([each[weight] for weight in known]).astype(float) for each in (applied, total))
    if factor := _factor(got, given):
        is_a_division = abs(1 / factor - round(1 / factor)) < 1e-5 / factor and factor > 1e-4
        is_unscaling = np.log2(factor).is_integer()  # by a scaler of the loss
        return factor if is_a_division or is_unscaling or factor > 1 else 1.0
    if all(_factor(applied[weight], total[weight]) or not np.any(total[weight]) for weight in known) and np.any(given):
        return 1.0
    inside = np.abs(got) < np.abs(got).max()
    factor = _factor(got[inside], given[inside]) or 1.0
    return factor if _factor(got, np.clip(factor * given, -np.abs(got).max(), np.abs(got).max())) else None


def _factor(got: Array, given: Array) -> float | None:
    if not np.any(given):
        return None
    factor = float(got @ given / (given @ given))
    return factor if factor > 0 and np.abs(got - factor * given).max() <= 1e-4 * np.abs(got).max() else None


def _norm_limit(old: Array, new: Array) -> float | None:
    """The length to which the longer rows were cut, if that is all that happened."""
    lengths, limit = np.linalg.norm(old, axis=1, keepdims=True), np.linalg.norm(new, axis=1).max()
    if lengths.max() > limit * (1 + 1e-5) and np.allclose(new, old * np.minimum(1, limit / lengths), 1e-4, 1e-8):
        return float(f"{limit:.4g}")
    return None
