"""Name the causes of a difference: replay it under each known mistake and each wrong setting, and see which fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from dropbench.errors import UsageError
from dropbench.judge.findings import UNKNOWN, Cause, Comparison
from dropbench.judge.masks import MaskAudit
from dropbench.judge.shadow import Step, Unjudged, compare_layer
from dropbench.judge.suspects import Setting, Suspect, named_mistakes, settings_behind
from dropbench.network import Model
from dropbench.network.reference import Reference
from dropbench.network.rounding import TINY

MOST_FAULTS = 6  # that are looked for in one check
PAIRS_BUDGET, LAYER_COST = 2_000_000, 15_000  # in values that one replay computes
OUTPUT_CHECKS = ("layer_outputs", "same_outputs")


class Failure(NamedTuple):
    step: Step
    found: Comparison


Explanation = tuple[Suspect, ...]  # mistakes that are made together
Failures = dict[tuple[str, str], Failure]  # the first of each array, in the order in which they came


class Diagnosis(NamedTuple):
    reference: Reference  # with the mistakes that were found
    faults: list[list[Explanation]]  # for each fault, the explanations that fit it equally well
    unexplained: bool

    def cause(self, subject: str, since: str = "") -> Cause:
        """`since` says when the faults began, if not at the start."""
        if not self.faults:
            return UNKNOWN
        clauses, fixes, ids = [], [], []
        for fitting in self.faults:
            texts = [", and ".join(each.mistake.does for each in explanation) for explanation in fitting]
            clauses.append("; or it ".join(texts))
            fixes += [each.mistake.fix for each in fitting[0]] if len(fitting) == 1 else []
            ids += [each.id for explanation in fitting for each in explanation]
        text = f"{subject} {'; and it '.join(clauses)}{since}"
        if any(len(fitting) > 1 for fitting in self.faults):
            text = f"several causes fit: {text}"
        if self.unexplained:
            text, ids = f"{text}; a further difference has no known cause", [*ids, UNKNOWN.id]
        return Cause(text, "; and ".join(fixes), " ".join(dict.fromkeys(ids)))


@dataclass(frozen=True)
class Case:
    """A check that failed, and the steps that a cause must explain."""

    check: str
    steps: list[Step]
    # The comparisons of the steps from one number to another, under other formulas.
    replay: Callable[[Reference, int, int], Iterator[tuple[Step, Comparison]]]

    def failures(self, reference: Reference) -> Failures:
        """Of this check and of the forward pass, which no cause may spoil."""
        failures: Failures = {}
        for step, found in self.replay(reference, self.steps[0].number, self.steps[-1].number):
            if found.ratio > 1 and found.check in (self.check, *OUTPUT_CHECKS):
                failures.setdefault(found.key, Failure(step, found))
        return failures

    def again(self, reference: Reference, failure: Failure) -> Comparison:
        """The failed comparison alone, under other formulas."""
        step, failed = failure
        found: Iterator[Comparison | Unjudged]
        if failed.check in (*OUTPUT_CHECKS, "running_statistics") and failed.layer is not None:
            found = compare_layer(reference, step, failed.layer)
        else:
            found = (each for own, each in self.replay(reference, step.number, step.number) if own is step)
        return next((each for each in found if isinstance(each, Comparison) and each.key == failed.key), failed)

    def residuals(self, reference: Reference | None, failure: Failure) -> np.ndarray:
        """The failed array's errors, over the original limits, so that looser limits explain nothing."""
        failed = failure.found
        again = failed if reference is None else self.again(reference, failure)
        expected = again.expected if again.expected.shape == failed.got.shape else failed.expected
        errors = (failed.got - expected.value) / (failed.expected.error + TINY)
        return np.nan_to_num(np.ravel(errors), nan=1e30).clip(-1e30, 1e30)

    def mends(self, reference: Reference, failure: Failure) -> bool:
        closer = np.abs(self.residuals(reference, failure)).max() < max(1, failure.found.ratio / 2)
        return bool(closer and self.again(reference, failure).ratio <= 1)

    def draws_fit(self, reference: Reference, index: int | None) -> bool:
        """Any mask passes a replay, so a cause must also fit the share of values that its layer dropped."""
        masks = MaskAudit(reference.model)
        if self.check != "layer_outputs" or index not in masks.layers:
            return True
        for step in self.steps:
            masks.add(step.batch.x, step.trace.outputs, in_window=False)
        masks.layers = {index: masks.layers[index]}
        return masks.rate_check().status != "fail"


def diagnose(case: Case, reference: Reference) -> Diagnosis:
    """Mend one failing array after another, each by what explains it on every step and spoils no other."""
    faults: list[list[Explanation]] = []
    failures, given_up = case.failures(reference), set()
    for _ in range(MOST_FAULTS):
        kinds = {key: _kind(reference.model, each.found) for key, each in failures.items() if key[0] == case.check}
        if (key := next((key for key, kind in kinds.items() if kind not in given_up), None)) is None:
            break
        if fitting := _explanations(case, reference, failures, failures[key]):
            fewest = min(len(left) for _, left in fitting)
            best: dict[frozenset[str], tuple[Explanation, Failures]] = {}  # the first for each wording
            for explanation, left in fitting:
                if len(left) == fewest:
                    best.setdefault(_words(explanation), (explanation, left))
            faults.append([explanation for explanation, _ in best.values()])
            explanation, failures = next(iter(best.values()))
            reference = _under(reference, explanation) or reference
        else:
            given_up.add(kinds[key])
    return Diagnosis(reference, faults, any(check == case.check for check, _ in failures))


def _kind(model: Model, found: Comparison) -> str:
    """What is not tried again once it has no explanation. A forward pass may fail in other kinds of layer too."""
    return model.layers[found.layer].kind if found.check in OUTPUT_CHECKS and found.layer is not None else ""


def _words(explanation: Explanation) -> frozenset[str]:
    return frozenset(suspect.mistake.does for suspect in explanation)


def _under(reference: Reference, explanation: Explanation) -> Reference | None:
    """None if these mistakes make no valid network of the same shapes."""
    changed = reference
    try:
        for suspect in explanation:
            changed = suspect.mistake.applied_to(changed)
    except UsageError:
        return None
    same = changed.model.row_shapes == reference.model.row_shapes and changed.model.shapes == reference.model.shapes
    return changed if same else None


def _explanations(
    case: Case, reference: Reference, failures: Failures, failure: Failure
) -> list[tuple[Explanation, Failures]]:
    """Single mistakes, or else pairs, that mend this array. Each comes with the failures that it leaves."""
    if not np.isfinite(failure.found.ratio):
        return []
    fitting: list[tuple[Explanation, Failures]] = []
    beginnings: list[Explanation] = []  # that mend the first failing step and not the later ones

    def attempt(explanation: Explanation, aim: Failure) -> bool:
        """`aim` is the step that it must mend first, which is cheap to try."""
        changed = _under(reference, explanation)
        if changed is None or not case.mends(changed, aim):
            return False
        left = case.failures(changed)
        if not left.keys() <= failures.keys():
            return False
        if failure.found.key in left:
            if len(explanation) == 1 and not any(each[0].id == explanation[0].id for each in beginnings):
                beginnings.append(explanation)
            return False
        if not case.draws_fit(changed, failure.found.layer):
            return False
        fitting.append((explanation, left))
        return True

    def attempt_each_after(first: Explanation, base: Reference, again: Failure) -> None:
        taken = {suspect.id for suspect in first}
        for suspect in named_mistakes(base.model, again.found):
            if suspect.id not in taken:
                attempt((*first, suspect), again)
        if not any(len(left) == 0 for _, left in fitting):
            for setting in settings_behind(base.model, again.found):
                if f"wrong_{setting.name}" not in taken:
                    any(attempt((*first, suspect), again) for suspect in _fitted(case, base, setting, again))

    attempt_each_after((), reference, failure)
    for first in list(beginnings):
        base = _under(reference, first)
        if base and not fitting and (again := case.failures(base).get(failure.found.key)):
            attempt_each_after(first, base, again)
    before = case.residuals(None, failure)
    bases = ((suspect, _under(reference, (suspect,))) for suspect in named_mistakes(reference.model, failure.found))
    telling = ((each, base) for each, base in bases if base and abs(case.residuals(base, failure) - before).max() > 1)
    for suspect, base in islice(telling, 0 if fitting else _pairs_affordable(reference.model, failure)):
        if not fitting:
            attempt_each_after((suspect,), base, failure)
    return fitting


def _pairs_affordable(model: Model, failure: Failure) -> int:
    """How many mistakes are each tried together with all the others. In a large network that would take hours."""
    values = model.parameters + len(failure.step.batch.x) * sum(model.widths) + LAYER_COST * len(model.layers)
    return PAIRS_BUDGET // values


def _fitted(case: Case, reference: Reference, setting: Setting, failure: Failure) -> Iterator[Suspect]:
    """The number that fits best, to more and more digits."""
    from scipy.optimize import least_squares

    def residuals(logarithm: np.ndarray) -> np.ndarray:
        changed = _under(reference, (setting.mistaken_for(float(np.exp(logarithm[0]))),))
        return case.residuals(changed, failure) / failure.found.ratio

    upper = setting.largest
    first = np.log(min(setting.value or 0.01, upper * 0.9999))
    fit = least_squares(residuals, [first], bounds=(-40, np.log(upper)), max_nfev=25, gtol=1e-15)
    numbers = [0.0]
    if np.abs(fit.fun).max() < 0.5:
        numbers += [float(f"{np.exp(fit.x[0]):.{digits}g}") for digits in range(1, 7)]
    return (setting.mistaken_for(number) for number in dict.fromkeys(numbers) if number != setting.value)
