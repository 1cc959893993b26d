"""Which optimizer updated each weight of a model, from when to when, and with which settings."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from dropbench.network.optimizers import Rule
from dropbench.scripts.events import Change, Group, Weight

Curve = tuple[tuple[int, float], ...]  # each value, with the first update that had it
Note = tuple[int, dict[str, float]]  # an update, and a weight's settings from then on: none if it has left


@dataclass(eq=False)
class Stint:
    """One optimizer's work on one model. Updates are numbered as the model's are."""

    first: int
    last: int = -1
    updates: int = 0
    is_resumed: bool = False  # it began with the state of an earlier optimizer
    rules: dict[Weight, Rule] = field(default_factory=dict)
    notes: dict[int, list[Note]] = field(default_factory=lambda: defaultdict(list))  # by the weight's identity
    groups: list[Group] = field(default_factory=list)  # as they were last noted
    times_noted: int = 0
    noted_at: int = 0

    def updated(self, number: int, read: Callable[[], list[Group] | None], changes: list[Change]) -> None:
        if number == self.last:
            return  # it has stepped for another model
        for change in changes:
            self.rules.setdefault(change.weight, change.rule)
        if not self.updates:
            self.is_resumed = any(each.earlier or np.any(each.state.get("velocity", 0)) for each in changes)
        self.last, self.updates = number, self.updates + 1
        # Settings that change at every step are noted ever less often.
        is_due = not self.groups or number - self.noted_at > self.times_noted // 250
        if is_due and (groups := read()) is not None and groups != self.groups:
            self._note(number, groups)

    def _note(self, number: int, groups: list[Group]) -> None:
        left: dict[int, Note] = {weight: (number, {}) for group in self.groups for weight in group.weights}
        for group in groups:
            left |= dict.fromkeys(group.weights, (number, group.settings))
        for weight, note in left.items():
            self.notes[weight].append(note)
        self.groups, self.times_noted, self.noted_at = groups, self.times_noted + 1, number


class History:
    """Of one weight, through all the optimizers that held it."""

    def __init__(self, weight: Weight, stints: Iterable[Stint]) -> None:
        self.weight = weight
        self.stints = [each for each in stints if weight.identity in each.notes]
        self.notes = sorted((note for each in self.stints for note in self._notes(each)), key=lambda note: note[0])

    def _notes(self, stint: Stint) -> list[Note]:
        return stint.notes[self.weight.identity]

    def curve(self, name: str) -> Curve:
        """Of one setting, while the weight is trained."""
        return _changes((start, settings[name]) for start, settings in self.notes if name in settings)

    def rates(self, updates: int) -> Curve:
        """Over all the model's updates, with 0 wherever no optimizer holds the weight."""
        rates = {0: 0.0} | {each.last + 1: 0.0 for each in self.stints if self._has_ended(each, updates)}
        rates |= {start: settings.get("rate", 0.0) for start, settings in self.notes}
        return _changes(sorted(rates.items()))

    def _has_ended(self, stint: Stint, updates: int) -> bool:
        goes_on = any(other.first <= stint.last < other.last for other in self.stints)
        return stint.last + 1 < updates and not goes_on

    def moving(self) -> dict[str, Curve]:
        """The settings besides the rate that change within one optimizer."""
        names = {
            name
            for stint in self.stints
            for _, settings in self._notes(stint)
            for name, value in settings.items()
            if value != self._notes(stint)[0][1][name]
        }
        return {name: self.curve(name) for name in sorted(names - {"rate"})}

    def steps(self) -> float:
        """How often it is updated in one update of the model, from its first to its last."""
        if not self.stints:
            return 1.0
        spans = sorted((each.first, each.last + 1) for each in self.stints)
        covered = reached = 0
        for start, end in spans:
            covered, reached = covered + max(0, end - max(start, reached)), max(reached, end)
        return sum(each.updates for each in self.stints) / covered

    def later_rules(self) -> list[tuple[int, Rule]]:
        """The optimizers that took over and so changed the updates, each with its first update."""
        found, rule = [], self.weight.rule
        for before, stint in zip(self.stints, self.stints[1:], strict=False):
            new = stint.rules.get(self.weight, rule)
            if new is None or stint.first <= before.last:
                continue
            loses_state = not stint.is_resumed and (new.kind != "sgd" or new.momentum)
            if loses_state or new != rule:
                found.append((stint.first, new))
            rule = new
        return found


def peak(curve: Curve) -> float:
    return max((value for _, value in curve), default=0.0)


def as_shares(curve: Curve) -> Curve:
    highest = peak(curve) or 1
    return tuple((start, float(f"{value / highest:.7g}")) for start, value in curve)


def _changes(points: Iterable[tuple[int, float]]) -> Curve:
    found: list[tuple[int, float]] = []
    for start, value in points:
        if not found or value != found[-1][1]:
            found.append((start, value))
    return tuple(found)
