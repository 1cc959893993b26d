"""How a training goes through its rows, and how its learning rate moves meanwhile."""

from typing import Literal

import numpy as np

from dropbench.frozen import Frozen
from dropbench.network import Array
from dropbench.scripts import places
from dropbench.scripts.findings import Findings
from dropbench.scripts.records import Learner, Scheduler
from dropbench.scripts.stints import Curve

EXACT_RATES = 2000  # updates, after which a change of the rate may be noted late


class Batches(Frozen):
    size: int  # the rows of one update
    updates: int
    per_epoch: int | None = None
    rows: int | None = None
    shuffled: bool | None = None
    last: Literal["kept", "dropped", "padded", "weighted_as_full"] | None = None  # a short last batch, if there is one
    coverage: tuple[tuple[int, int], ...] = ()  # as training goes on: the rows it took, and how many of them differ

    @property
    def epochs(self) -> float | None:
        return self.updates / self.per_epoch if self.per_epoch else None


def batches_of(learner: Learner) -> Batches:
    if not learner.steps:
        return Batches(size=0, updates=learner.updates)
    batches = _sizes_and_order(learner)
    return batches.replace(coverage=_coverage(learner.steps, batches.rows))


def _coverage(steps: list[Array], rows: int | None) -> tuple[tuple[int, int], ...]:
    """At counts of rows that two scripts share, whatever their batch sizes."""
    prints = np.concatenate(steps)
    first = np.unique(prints, return_index=True)[1]
    counts = {rows or 1, *(2**power for power in range(len(prints).bit_length()))}
    return tuple((count, int(np.sum(first < count))) for count in sorted(counts) if count <= len(prints))


def _sizes_and_order(learner: Learner) -> Batches:
    steps, source = learner.steps, learner.source
    sizes = np.array([len(each) for each in steps])
    size = int(sizes[:50].max() if len(sizes) < 4 else np.quantile(sizes, 0.75, method="higher"))
    per_epoch, is_padded = _epoch_by_repeats(steps)
    if source and source.batches and learner.furthest:
        per_update = max(1, round(size * source.batches / source.rows)) if source.rows else 1
        per_epoch = per_epoch if per_update > 1 and per_epoch else -(-source.batches // per_update)
    if not per_epoch:
        return Batches(size=size, updates=learner.updates, shuffled=source.shuffled if source else None)
    in_epoch = int(sizes[:per_epoch].sum()) if len(steps) >= per_epoch else None
    distinct = len(np.unique(np.concatenate(steps)))
    rows = source.rows if source and source.rows else distinct if is_padded else in_epoch
    if rows and in_epoch and in_epoch < distinct < in_epoch + size:
        rows = max(rows, distinct)
    shuffled = source.shuffled if source else None
    if per_epoch == 1:
        shuffled = None
    elif len(steps) > per_epoch and not shuffled:  # with a seed, Keras shuffles each epoch in the same way
        is_repeated = np.isin(steps[per_epoch], np.concatenate(steps[:per_epoch])).any()
        shuffled = not np.array_equal(steps[0], steps[per_epoch]) if is_repeated else shuffled
    found = Batches(size=size, updates=learner.updates, per_epoch=per_epoch, rows=rows, shuffled=shuffled)
    if not rows or not in_epoch or rows % size == 0 or rows < size:
        return found
    if in_epoch != rows:
        return found.replace(last="dropped" if in_epoch < rows else "padded")
    shares = dict(learner.factors)
    as_full = size in shares and np.isclose(shares.get(rows % size, 0), shares[size], rtol=1e-3, atol=0)
    return found.replace(last="weighted_as_full" if as_full else "kept")


def _epoch_by_repeats(steps: list[Array]) -> tuple[int | None, bool]:
    """The updates before the rows come round again, and whether the last of them is filled up with earlier rows."""
    _, first, which = np.unique(np.concatenate(steps), return_index=True, return_inverse=True)
    starts = np.cumsum([0, *map(len, steps)])
    for index in range(1, len(steps)):
        seen = first[which[starts[index] : starts[index + 1]]] < starts[index]
        is_last_new = first.max() < starts[index + 1]
        ends_in_old_rows = 0 < seen.sum() < len(seen) and np.array_equal(seen, np.sort(seen))
        if is_last_new and ends_in_old_rows and starts[index + 1] - len(first) == seen.sum():
            return index + 1, True
        if seen.mean() >= 0.5 and np.mean(first < starts[index]) > 1 - len(seen) / len(first) - 1e-9:
            # Rows that are drawn at random repeat long before the last of them has come.
            return (index if starts[index] < 1.5 * len(first) else max(1, round(len(first) / len(seen)))), False
    return None, False


def rate_curve(rates: Curve, at: Array) -> Array:
    starts, values = np.array(rates).T
    return values[np.maximum(np.searchsorted(starts, at, "right") - 1, 0)]


def check_epochs(learner: Learner, batches: Batches, findings: Findings) -> None:
    framework, source = learner.framework.name, learner.source
    learning = [site for site in learner.sites if site.first_update]
    findings.hold("epochs")
    for site in learning:
        if site.scorings and places.is_outside_loop(site.stack, site.first_update):
            why = "the backward pass and the update come after the loop over the batches"
            findings.fault("one_batch_per_epoch", framework, site.first_update[0], why=why)
            site.scorings.clear()
            return
    if len(learning) != 1 or learner.furthest:
        return
    place = next(filter(places.loops_around, learning[0].stack), None)
    if place and (line := places.ends_after_one_round(places.loops_around(place)[0])):
        findings.fault("one_batch_per_epoch", framework, place._replace(line=line), why="the loop ends after one batch")
    elif source and (source.batches or 0) > 2 and learner.updates > 1 and "next(" not in source.place.source:
        place = source.place if source.place.line else learning[0].place
        why = f"the loop ends after the first of {source.batches:,} batches"
        findings.fault("one_batch_per_epoch", framework, place, why=why)


def check_schedule(
    learner: Learner, batches: Batches, schedulers: list[Scheduler], is_cut: bool, findings: Findings
) -> None:
    framework, per_epoch, epochs = learner.framework.name, batches.per_epoch, batches.epochs
    rates = max((learner.history(weight).curve("rate") for weight in learner.weights), key=len, default=())
    own = [each for each in schedulers if learner in each.optimizer.learners]
    place = learner.places.get("schedule") or learner.places.get("optimizer", places.Place())
    if own and not any(each.steps for each in own) and (epochs or 0) >= 2 and len(rates) == 1:
        findings.fault("schedule_never_stepped", framework, own[0].place)
    if len(rates) < 2 or not per_epoch or not epochs or per_epoch < 3:
        return
    findings.hold("schedule")
    for each in own:
        if each.length and not is_cut and each.steps <= epochs + 1 and each.length >= 0.9 * learner.updates:
            findings.fault("schedule_per_epoch", framework, place, length=each.length)
        if each.length and each.steps >= 0.9 * learner.updates > 2 * each.length and abs(each.length - epochs) <= 1:
            effect = f"it is over after {each.length:,} of {learner.updates:,} updates"
            findings.fault("schedule_per_batch", framework, place, effect=effect, batches=per_epoch)
    if all(start % per_epoch == 0 for start, _ in rates if start < EXACT_RATES) or epochs < 2:
        return
    if effect := _spent_early(rates, learner.updates, epochs):
        findings.fault("schedule_per_batch", framework, place, effect=effect, batches=per_epoch)


def _spent_early(rates: Curve, updates: int, epochs: float) -> str:
    """How a rate that changes within epochs has run down, if it does so as one meant for whole epochs would."""
    (_, first), (first_change, _), (last_change, last) = rates[0], rates[1], rates[-1]
    peak = max(rate for _, rate in rates)
    later = rate_curve(rates, np.linspace(updates / 2, updates - 1, 500)).max()
    falls_at_once = rate_curve(rates, np.array([epochs]))[0] <= 0.9 * first
    falls_in_steps = falls_at_once and first_change > 1 and last <= 0.05 * peak
    if later <= 0.0101 * peak or (falls_at_once and later <= 0.05 * peak) or falls_in_steps:
        return f"the learning rate falls from {peak:.3g} to {later:.3g} in the first half of the {updates:,} updates"
    if last_change <= epochs + 1 and last < first:
        return f"it is over after {last_change:,} of {updates:,} updates"
    return ""
