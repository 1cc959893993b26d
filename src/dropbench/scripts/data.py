"""Whether the scored rows are held out, and scaled as the training rows are."""

from typing import NamedTuple

import numpy as np

from dropbench.network import Array
from dropbench.scripts.epochs import Batches
from dropbench.scripts.findings import Findings
from dropbench.scripts.records import Learner, Scoring, Site

FEWEST_ROWS = 20  # fewer are a spot check, and no score
SPREAD, SHIFT = 1.7, 1.5  # a ratio of standard deviations, and a distance of means in them, that no sample explains


class Overlap(NamedTuple):
    site: Site
    scoring: Scoring
    rows: int
    seen: int  # of them, in training before
    covers: float  # the share of the training rows that are among them
    mixed: bool  # one batch has both kinds


def overlaps(learner: Learner, sites: list[Site]) -> list[Overlap]:
    """`sites` are the learner's own, and those of its copies."""
    if not learner.steps:
        return []
    found = []
    for site in sites:
        for scoring in site.scorings.values():
            steps = learner.steps[: scoring.step] if site.learner is learner else learner.steps
            if steps and scoring.prints:
                trained, scored = np.unique(np.concatenate(steps)), np.concatenate(scoring.prints)
                seen = np.isin(scored, trained)
                by_pass = np.split(seen, np.cumsum([len(each) for each in scoring.prints])[:-1])
                mixed = any(0 < each.sum() < len(each) for each in by_pass)
                covers = len(np.unique(scored[seen])) / len(trained)
                found.append(Overlap(site, scoring, len(scored), int(seen.sum()), covers, mixed))
    return found


def check_held_out(learner: Learner, batches: Batches, found: list[Overlap], findings: Findings) -> None:
    if not batches.per_epoch or len(learner.steps) < batches.per_epoch:
        return
    epoch = np.concatenate(learner.steps[: batches.per_epoch])[: batches.rows]
    counts = np.unique(epoch, return_counts=True)[1]
    by_chance = 2 * counts[counts > 1].sum() / len(epoch) + 0.05  # a table may hold equal rows
    found = [each for each in found if each.rows >= FEWEST_ROWS and not _is_a_grid(each.scoring)]
    found = [each for each in found if each.site.learner is not learner or each.scoring.step >= batches.per_epoch]
    if not found or by_chance > 0.9:
        return
    findings.hold("held_out_rows")
    has_held_out = any(
        each.seen <= by_chance * each.rows or (each.seen < each.rows and not each.mixed) for each in found
    )
    for each in found:
        share = each.seen / each.rows
        if share <= by_chance or each.seen < 5:
            continue
        is_partly_seen = share < 0.9 and each.mixed and (each.covers < 0.95 or not has_held_out)
        is_a_part_of_training = share >= 0.9 and not has_held_out and 0.05 <= each.covers <= 0.6
        if is_partly_seen or is_a_part_of_training:
            findings.fault("rows_leak", learner.framework.name, each.site.place, seen=each.seen, rows=each.rows)
        elif not has_held_out:
            findings.note(f"{each.site.place}: the model is scored only on rows that it trained on.")


def check_scale(learner: Learner, found: list[Overlap], findings: Findings) -> None:
    if not learner.some_rows:
        return
    trained = np.concatenate(learner.some_rows)
    for each in found:
        if not each.scoring.some_rows or each.seen > each.rows / 2 or _is_a_grid(each.scoring):
            continue
        scored = np.concatenate(each.scoring.some_rows)
        if min(len(scored), len(trained)) >= FEWEST_ROWS and scored.shape[1] == trained.shape[1]:
            findings.hold("data_scale")
            if scaled_differently(trained, scored):
                how = f"{describe(trained)} in training, and {describe(scored)} here"
                findings.fault("scaled_differently", learner.framework.name, each.site.place, how=how)


def describe(x: Array) -> str:
    mean, deviation = x.mean(dtype=float), x.std(dtype=float)
    return f"mean {mean if abs(mean) > deviation / 50 else 0:.2g} and standard deviation {deviation:.2g}"


def scaled_differently(one: Array, other: Array) -> bool:
    """Judged on the typical column, as a few may be heavy-tailed or nearly constant."""
    spreads = [x.std(0, dtype=float) for x in (one, other)]
    varying = (spreads[0] > 0) & (spreads[1] > 0)
    if not varying.any():
        return False
    ratios = np.log(spreads[1][varying] / spreads[0][varying])
    pooled = np.log(np.sum(spreads[1] ** 2) / np.sum(spreads[0] ** 2)) / 2
    limit = np.log(SPREAD) + 2 / np.sqrt(min(len(one), len(other)) * min(varying.sum(), 4))
    shifts = np.abs(one.mean(0, dtype=float) - other.mean(0, dtype=float))[varying] / np.maximum(*spreads)[varying]
    is_wider = abs(np.median(ratios)) > limit or np.median(np.abs(ratios)) > 2 * limit
    return bool((is_wider and abs(pooled) > limit) or np.median(shifts) > SHIFT)


def _is_a_grid(scoring: Scoring) -> bool:
    """Evenly spaced points are for a plot."""
    if not scoring.some_rows or scoring.some_rows[0].shape[1] > 3:
        return False
    for column in scoring.some_rows[0].T:
        steps = np.diff(np.unique(column))
        if len(steps) and np.abs(steps / steps.min() - np.round(steps / steps.min())).max() > 0.05:
            return False
    return True
