"""Follow a run step by step: the worst error of each quantity, and the first failure with its cause."""

from collections.abc import Iterator

import numpy as np

from dropbench.execution.job import Host
from dropbench.judge.diagnosis import UNKNOWN, Case, diagnose
from dropbench.judge.findings import Check, Comparison, count_different, judged
from dropbench.judge.masks import MaskAudit
from dropbench.judge.shadow import Observed, compare_passes, compare_update, judge_for
from dropbench.network import Model
from dropbench.network.reference import Reference

WINDOW = 48  # steps kept for replays and for tests of one mask against another
REPLAYED = 14  # steps from a failure on that a cause must explain; more than a shortened epoch
QUANTITIES = ("layer_outputs", "loss", "gradients", "running_statistics", "updates")


class Watch:
    def __init__(self, host: Host, model: Model, from_start: bool = True) -> None:
        self.host, self.reference = host, judge_for(host.adapter, model)
        self.from_start = from_start  # otherwise the optimizer's state is unknown, and updates cannot be judged
        self.masks = MaskAudit(model)
        self.window: list[Observed] = []
        self.states: dict = {}
        self.states_before_window: dict = {}
        self.worst: dict[str, tuple[Observed, Comparison]] = {}  # or, once a quantity fails, its first failure
        self.ratios: list[list[float]] = []  # for each step and quantity, the worst error over its limit
        self.relative_gradient_error = 0.0
        self.squared_update_limits: dict[str, float] = {}

    @property
    def first_failure(self) -> int | None:
        return min((step.number for step, found in self.worst.values() if found.ratio > 1), default=None)

    @property
    def seen_enough(self) -> bool:
        """Whether a failure has been followed for long enough to name it."""
        return self.first_failure is not None and len(self.ratios) > self.first_failure + WINDOW

    def add(self, step: Observed) -> None:
        if len(self.window) >= WINDOW and self.first_failure is None:
            self.masks.close_window()
            self.window, self.states_before_window = [], self.states
        self.window.append(step)
        self.masks.add(step.batch.x, step.trace.outputs)
        updates, self.states = compare_update(self.reference, step, self.states) if self.from_start else ([], {})
        ratios = dict.fromkeys(QUANTITIES, 0.0)
        errors = sizes = 0.0
        for found in (*compare_passes(self.reference, step), *updates):
            ratios[found.check] = max(ratios[found.check], found.ratio)
            if found.check not in self.worst or self.worst[found.check][1].ratio < min(found.ratio, 1 + 1e-12):
                self.worst[found.check] = step, found
            if found.check == "gradients" and np.isfinite(found.ratio):
                errors += _squared(found.got - found.expected.value)
                sizes += _squared(found.expected.value)
            elif found.check in ("updates", "running_statistics"):
                so_far = self.squared_update_limits.get(found.name, 0.0)
                self.squared_update_limits[found.name] = so_far + _squared(found.expected.error)
        self.relative_gradient_error = max(self.relative_gradient_error, (errors / sizes) ** 0.5 if sizes else 0)
        self.ratios.append(list(ratios.values()))

    def checks(self) -> list[Check]:
        checks: list[Check] = []
        forward: tuple[int, tuple[str, str]] | None = None  # the step and the cause of a wrong forward pass
        for name, (step, found) in sorted(self.worst.items(), key=lambda item: QUANTITIES.index(item[0])):
            cause = ("", "")
            if found.ratio > 1:
                # A wrong forward pass spoils the loss and the gradients too, and they tell nothing more.
                follows = forward is not None and name in ("loss", "gradients") and forward[0] <= step.number
                cause = forward[1] if forward and follows else self._cause(step, found)
                forward = (step.number, cause) if name == "layer_outputs" else forward
            relative = self.relative_gradient_error if name == "gradients" else None
            details: dict = {"step": step.number + 1, "where": found.where(self.reference.model), "relative": relative}
            checks.append(judged(name, found.error, found.limit, *cause, **details))
        return checks + self.masks.checks()

    def _cause(self, step: Observed, failure: Comparison) -> tuple[str, str]:
        moved = (count_different(step.after[name], step.before[name]) for name in step.trace.gradients)
        if failure.check == "updates" and not any(moved):
            short = step.batch.x.shape[-2] < self.reference.model.batch_size
            does = "drops a short last batch" if short else "skips the update"
            return f"this adapter {does}", "update at every step"
        # A fault may have been there all along, under the limit, or may have begun at the failing step.
        for onset in dict.fromkeys((self.window[0].number, step.number)):
            cause, fix = diagnose(self._case(step, failure, onset))
            if cause != UNKNOWN:
                return cause + (f", from step {onset + 1} on" if onset > self.window[0].number else ""), fix
        return UNKNOWN, ""

    def _case(self, failed: Observed, failure: Comparison, onset: int) -> Case:
        last = failed.number + REPLAYED
        states = self.states_before_window
        for step in self.window:
            if failure.check == "updates" and step.number < onset:
                states = compare_update(self.reference, step, states)[1]

        def replay(reference: Reference, first: int, last: int) -> Iterator[tuple[Observed, Comparison]]:
            own = states
            for step in self.window:
                self.host.tick(None)  # a large network's replays take minutes
                if failure.check == "updates" and onset <= step.number <= last:
                    found, own = compare_update(reference, step, own)
                    yield from ((step, each) for each in found)
                elif first <= step.number <= last:
                    wanted = (failure.check, "layer_outputs")
                    yield from ((step, each) for each in compare_passes(reference, step) if each.check in wanted)

        def retry(reference: Reference) -> Comparison:
            again = (each for step, each in replay(reference, failed.number, failed.number) if step is failed)
            same = (each for each in again if (each.check, each.name) == (failure.check, failure.name))
            return next(same, failure)

        def holds(reference: Reference) -> bool:
            if any(each.ratio > 1 for _, each in replay(reference, onset, last)):
                return False
            # Any mask passes the replay, so a cause must also fit the share of values that were dropped.
            masks = MaskAudit(reference.model)
            for step in self.window:
                if onset <= step.number <= last:
                    masks.add(step.batch.x, step.trace.outputs, count_only=True)
            return failure.check != "layer_outputs" or not masks.rates or masks.rate_check().status == "pass"

        return Case(self.reference, failure, retry, holds)


def _squared(array: np.ndarray) -> float:
    return float(np.vdot(array, array))
