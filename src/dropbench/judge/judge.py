"""Follow a network step by step: the worst error of each quantity, and the first failure with its causes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np

from dropbench.judge.conventions import DECLARABLE, declared
from dropbench.judge.diagnosis import Case, Diagnosis, Failure, diagnose
from dropbench.judge.findings import NOT_FINITE, UNKNOWN, Cause, Check, Comparison, judged, skipped, where
from dropbench.judge.masks import MaskAudit
from dropbench.judge.plain_causes import plain_cause
from dropbench.judge.shadow import Step, Unjudged, compare_passes, compare_update
from dropbench.judge.strength import is_strong
from dropbench.network import Model
from dropbench.network.operations.unknown import Unknown
from dropbench.network.reference import Reference
from dropbench.network.rounding import Rounded

WINDOW = 48  # steps kept for replays and for tests of one mask against another
WINDOW_BYTES = 2_000_000_000  # or fewer, of a large network
REPLAYED = 14  # steps from a failure on that a cause must explain; more than a shortened epoch
QUANTITIES = ("layer_outputs", "loss", "gradients", "running_statistics", "updates")
ORDER = (*QUANTITIES, "same_outputs", "inference_dropout")
# A wrong forward pass spoils the loss and the gradients too.
FOLLOWS = {
    "loss": ("layer_outputs",),
    "gradients": ("layer_outputs", "same_outputs", "loss"),
    "running_statistics": ("layer_outputs",),
}


class Judge:
    """Give it steps with `add`, then ask for its `checks`.

    `conventions` are the framework's declared departures, and `subject` is what the causes call it. Without
    `optimizer`, as when its state is unknown, updates are not judged. `tick` is called during long work.
    """

    def __init__(
        self,
        model: Model,
        conventions: Iterable[str] = (),
        subject: str = "this adapter",
        optimizer: bool = True,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self.model, self.subject, self.optimizer, self.tick = model, subject, optimizer, tick
        self.declared = declared(tuple(conventions), model)
        self.reference = Reference(model, Rounded.setting)
        for convention in self.declared.values():
            self.reference = convention.applied_to(self.reference)
        self.masks = MaskAudit(model, subject)
        self.window: list[Step] = []
        self.states: dict = {}
        self.states_before_window: dict = {}
        self.worst: dict[str, Failure] = {}  # or, once a quantity fails, its first failure
        self.could_fail: dict[tuple[str, str], bool] = {}  # for each array, in any step
        self.ratios: list[list[float]] = []  # for each training step and quantity, the worst error over its limit
        self.relative_gradient_error = 0.0
        self.squared_update_limits: dict[str, float] = {}
        self.steps_since_failure = 0

    @property
    def failed(self) -> bool:
        return any(map(self.has_failed, self.worst))

    def has_failed(self, check: str) -> bool:
        return check in self.worst and self.worst[check].found.ratio > 1

    @property
    def seen_enough(self) -> bool:
        """Whether a failure has been followed for long enough to name it."""
        return self.steps_since_failure > WINDOW

    @property
    def wanting(self) -> bool:
        """Whether some array has not yet had a comparison that could fail."""
        return not self.failed and not all(self.could_fail.values())

    def begin_again(self) -> None:
        """The next step is the first of a new network with a new optimizer. Call it only while nothing has failed."""
        self._close_window()
        self.states = self.states_before_window = {}

    def add(self, step: Step, masks: bool = True) -> None:
        if not self.failed and len(self.window) >= min(WINDOW, WINDOW_BYTES / _bytes(step)):
            self._close_window()
        self.window.append(step)
        if step.training and masks:
            self.masks.add(step.batch.x, step.trace.outputs)
        updates: list[Comparison] = []
        ratios, errors, sizes = dict.fromkeys(QUANTITIES, 0.0), 0.0, 0.0
        with np.errstate(all="ignore"):
            if self.optimizer and step.training:
                updates, self.states = compare_update(self.reference, step, self.states)
            for found in chain(compare_passes(self.reference, step), updates):
                self.tick()
                self._note_strength(step, found)
                if isinstance(found, Unjudged):
                    continue
                if found.check in ratios:
                    ratios[found.check] = max(ratios[found.check], found.ratio)
                if found.check not in self.worst or self.worst[found.check].found.ratio < min(found.ratio, 1 + 1e-12):
                    self.worst[found.check] = Failure(step, found)
                if found.check == "gradients" and found.name in step.before and np.isfinite(found.ratio):
                    errors += _squared(found.got - found.expected.value)
                    sizes += _squared(found.expected.value)
                elif found.check in ("updates", "running_statistics"):
                    so_far = self.squared_update_limits.get(found.name, 0.0)
                    self.squared_update_limits[found.name] = so_far + _squared(found.expected.error)
        self.relative_gradient_error = max(self.relative_gradient_error, (errors / sizes) ** 0.5 if sizes else 0)
        if step.training:
            self.ratios.append(list(ratios.values()))
        if self.failed:
            self.steps_since_failure += 1

    def checks(self) -> list[Check]:
        diagnoses: dict[str, tuple[Diagnosis | None, Cause]] = {}
        with np.errstate(all="ignore"):
            for name in ("layer_outputs", "same_outputs", "inference_dropout", *QUANTITIES[1:]):
                if self.has_failed(name):
                    earlier = [diagnoses[each] for each in FOLLOWS.get(name, ()) if each in diagnoses]
                    diagnoses[name] = self._diagnosed(self.worst[name], earlier[-1] if earlier else None)
        present = {check for check, _ in self.could_fail}
        checks = [self._check(name, diagnoses.get(name, (None, UNKNOWN))[1]) for name in ORDER if name in present]
        return with_root_causes([*checks, *self._mask_checks(checks)])

    def _close_window(self) -> None:
        self.masks.close_window()
        self.window, self.states_before_window = [], self.states

    def _note_strength(self, step: Step, found: Comparison | Unjudged) -> None:
        key = (found.check, "") if found.check == "updates" else (found.check, found.name)
        if not self.could_fail.get(key):
            self.could_fail[key] = isinstance(found, Comparison) and is_strong(self.model, step, found)

    def _check(self, name: str, cause: Cause) -> Check:
        weak = [array for (check, array), strong in self.could_fail.items() if check == name and not strong]
        if name in self.worst and (self.worst[name].found.ratio > 1 or not weak):
            step, found = self.worst[name]
            details: dict = {"step": step.number + 1 if step.training else None, "where": found.where(self.model)}
            relative = self.relative_gradient_error if name == "gradients" else None
            return self._as_declared(judged(name, found.error, found.limit, *cause, relative=relative, **details))
        place = where(self.model, weak[0]) if weak[0] else ""
        if unknown := [layer for layer in self.model.layers if isinstance(layer, Unknown)]:
            layers = ", ".join(f"{layer.name!r} ({layer.what})" for layer in unknown)
            return skipped(name, f"there is no formula for the layer {layers}", "unknown_layer", where=place)
        why = f"rounding could hide a fault in {place or 'the ' + name}, or it could not be seen"
        return skipped(name, why, "too_weak", where=place)

    def _as_declared(self, check: Check) -> Check:
        """What holds only under a declared convention is not a plain pass."""
        own = {name: each for name, each in self.declared.items() if DECLARABLE[name] == check.check}
        if check.status != "pass" or not own:
            return check
        does = "; and it ".join(each.does for each in own.values())
        return check.replace(status="convention", cause=f"{self.subject} {does}", cause_id=" ".join(own))

    def _mask_checks(self, others: list[Check]) -> list[Check]:
        """Masks cannot be judged if their layer is wrong, nor their rate if they are not independent."""
        checks = self.masks.checks() if self.ratios else []
        roots = [check for check in checks if (check.check, check.status) == ("mask_freshness", "fail")]
        if (forward := self.worst.get("layer_outputs")) and forward.found.layer in self.model.noise:
            roots[:0] = [check for check in others if check.check == "layer_outputs" and _is_named(check)]
        return [each.because(roots[0].whole_cause) if roots and each.status == "fail" else each for each in checks]

    def _diagnosed(
        self, failure: Failure, earlier: tuple[Diagnosis | None, Cause] | None
    ) -> tuple[Diagnosis | None, Cause]:
        """`earlier` is for a check whose failure this one may only follow from."""
        known, known_cause = earlier or (None, UNKNOWN)
        if cause := plain_cause(self.model, failure, self.subject):
            return None, known_cause if earlier else cause
        attempts = []
        # A fault may have been there all along, under the limit, or may have begun at the failing step.
        for onset in dict.fromkeys((self.window[0].number, failure.step.number)):
            case = self._case(failure, onset)
            if known and not any(check == case.check for check, _ in case.failures(known.reference)):
                return known, known_cause
            found = diagnose(case, known.reference if known else self.reference)
            since = f", from step {onset + 1} on" if onset > self.window[0].number else ""
            attempts.append((found, found.cause(self.subject, since)))
            if not found.unexplained:
                break
        best = min(attempts, key=lambda attempt: (attempt[0].unexplained, -len(attempt[0].faults)))
        return (known, known_cause) if earlier and not best[0].faults else best

    def _case(self, failure: Failure, onset: int) -> Case:
        check, last = failure.found.check, failure.step.number + REPLAYED
        alike = [step for step in self.window if step.training == failure.step.training]
        steps, states = [step for step in alike if onset <= step.number <= last], self.states_before_window
        for step in alike:
            if check == "updates" and step.number < onset:
                states = compare_update(self.reference, step, states)[1]

        def replay(reference: Reference, first: int, last: int) -> Iterator[tuple[Step, Comparison]]:
            own = states
            for step in steps:
                self.tick()  # a large network's replays take minutes
                if check == "updates" and step.number <= last:
                    found, own = compare_update(reference, step, own)
                    yield from ((step, each) for each in found)
                elif first <= step.number <= last:
                    yield from (
                        (step, each) for each in compare_passes(reference, step) if isinstance(each, Comparison)
                    )

        return Case(check, steps, replay)


def with_root_causes(checks: list[Check]) -> list[Check]:
    """Numbers that ran away take the cause of the failure that made them."""
    named = list(filter(_is_named, checks))
    return [each.because(named[0].whole_cause) if named and each.cause_id == NOT_FINITE.id else each for each in checks]


def _is_named(check: Check) -> bool:
    return check.status == "fail" and check.cause_id not in (UNKNOWN.id, NOT_FINITE.id)


def _bytes(step: Step) -> int:
    arrays = (*step.trace.outputs, *step.trace.gradients.values(), *step.after.values())
    return 1 + sum(array.nbytes for array in arrays if array is not None)


def _squared(array: np.ndarray) -> float:
    return float(np.vdot(array, array))
