"""Measures what each difference between two scripts does to the score, within a budget of time."""

from dataclasses import replace
from time import process_time
from typing import Any

import numpy as np

from dropbench.network import Array
from dropbench.network.optimizers import FORMULAS
from dropbench.scripts.losses import Goal, row_scores
from dropbench.scripts.recipe import Recipe, Rows
from dropbench.scripts.retraining import Setup, retrained
from dropbench.scripts.swaps import Swap
from dropbench.study.statistics import Interval, Scores, effect

CORE_SECONDS = 50.0  # for all the retraining
REPEATS = (10, 6, 4, 3)
LARGE = 0.03  # of accuracy or R²
MOST_TEST_ROWS = 2000


def obstacle(label: str, recipe: Recipe, rows: Rows | None) -> str:
    """Why a script cannot be trained again, if it cannot."""
    network = recipe.network
    if network is None or network.has("unknown") or len(network.named_inputs) > 1 or len(network.heads) > 1:
        return f"the network of {label} has an unknown layer, or several inputs or outputs"
    rules = [weight.rule for weight in recipe.weights]
    rules += [each.rule for weight in recipe.weights for each in weight.handovers]
    if recipe.loss is None or any(rule.kind not in FORMULAS for rule in rules):
        return f"the {'optimizer' if recipe.loss else 'loss'} of {label} is not known"
    if any(weight.steps != 1 for weight in recipe.weights):
        return f"{label} does not update each weight once in a step"
    if rows is None or len(rows.x) < 20 or rows.x.shape[1] != network.inputs or not np.isfinite(rows.x).all():
        return f"too few of the rows of {label} could be recorded"
    return ""


def measure(
    recipes: list[Recipe], rows: list[Rows], swaps: list[Swap | None]
) -> tuple[list[Interval | None], dict[str, Any]]:
    """The effect of each swap, and the figures of the gap as they are stored."""
    goal, both_score = _goal(recipes, rows), all(each.scored_x is not None for each in rows)
    a, b = (_setup(recipe, own, goal, both_score) for recipe, own in zip(recipes, rows, strict=True))
    swapped = [swap(a, b) if swap else a for swap in swaps]
    variants = [setup for setup in swapped if setup is not a]
    (base, whole, *scores), repeats, share = _train_all([a, b, *variants])

    def against_the_first(setup: Setup, found: Array, comparisons: int) -> Interval:
        return _effect(found, base, np.array_equal(setup.test_y, a.test_y), comparisons)

    gap: dict[str, Any] = {
        "metric": "r2" if goal == "values" else "accuracy",
        "rows": len(a.test_y),
        "obstacle": "",
        "retrained": [float(base.mean()), float(whole.mean())],
        "repeats": repeats,
        "share": share,
        "together": list(against_the_first(b, whole, 1)[:3]),
        "spread": float(np.hypot(base.mean(1).std(ddof=1), whole.mean(1).std(ddof=1))),  # of one run's gap
    }
    own = [
        float(row_scores(goal, setup.loss, each.scored_outputs, _labels(goal, each.scored_y)).mean())
        for setup, each in zip((a, b), rows, strict=True)
        if each.scored_outputs is not None and each.scored_y is not None
    ]
    effects = [None if setup is a else against_the_first(setup, scores.pop(0), len(variants)) for setup in swapped]
    return effects, gap | {"scores": own} if len(own) == 2 else gap


def is_beyond_chance(gap: dict[str, Any]) -> bool:
    """Whether the scripts' own scores are much further apart than those of two runs of one recipe."""
    scores = gap.get("scores")
    return scores is not None and abs(scores[1] - scores[0]) > 5 * gap["spread"] + LARGE


def _goal(recipes: list[Recipe], rows: list[Rows]) -> Goal:
    tasks = {recipe.loss.task for recipe in recipes if recipe.loss}
    if tasks == {"regression"}:
        return "values"
    return "classes" if "multiclass" in tasks or all(each.y.shape[1] == 1 for each in rows) else "labels"


def _labels(goal: Goal, y: Array) -> Array:
    if goal != "classes" or y.ndim == 1:
        return y
    return y.argmax(1) if y.shape[1] > 1 else y[:, 0].round().astype(np.int64)


def _setup(recipe: Recipe, rows: Rows, goal: Goal, both_score: bool) -> Setup:
    """Scored on the rows that the script scores, if both score some, and else on a fifth of its training rows."""
    assert recipe.network
    assert recipe.loss
    x, y, batches = rows.x, _labels(goal, rows.y), recipe.batches
    if both_score and rows.scored_x is not None and rows.scored_y is not None:
        every = -(-len(rows.scored_x) // MOST_TEST_ROWS)
        test_x, test_y = rows.scored_x[::every], _labels(goal, rows.scored_y)[::every]
    else:
        # By a rank that neither the rows' order nor their scale changes, so that both hold out the same ones.
        ranks = np.argsort(np.argsort(np.sum((x - x.mean(0)) / (x.std(0) + 1e-12), 1, dtype=float)))
        held = ranks % max(5, len(x) // MOST_TEST_ROWS) == 2
        x, y, test_x, test_y = x[~held], y[~held], x[held][ranks[held].argsort()], y[held][ranks[held].argsort()]
    network = recipe.network.replace(layers=[layer.replace(frozen=False) for layer in recipe.network.layers])
    epochs = batches.epochs or batches.updates * batches.size / len(rows.x)
    first = [rows.first_weights[name] for name in network.shapes]
    data = x, y, test_x, test_y, len(rows.x) == batches.rows
    return Setup(recipe, network, recipe.loss, epochs, recipe.peak_rate, first, goal, *data)


def _seconds(setup: Setup, repeats: int) -> tuple[float, float]:
    """Of the processor, for a training's scoring and for all its updates."""
    few = replace(setup, test_x=setup.test_x[:64], test_y=setup.test_y[:64])
    times = []
    for updates in (1, 1, 4):
        started = process_time()
        retrained(few, repeats, updates)
        times.append(process_time() - started)
    step = max(times[2] - times[1], times[2] / 10) / 3
    return step * len(setup.test_x) / setup.size / 3, step * setup.updates


def _plan(setups: list[Setup]) -> tuple[int, float, float]:
    """The repeats and the share of each training that fit the time, and the time that they take."""
    a, b = setups[:2]
    alone = [None if each.network.stacks else _seconds(each, 1) for each in (a, b)]
    for repeats in REPEATS:
        (scoring, own), (_, theirs) = (
            _seconds(each, repeats) if one is None else (repeats * one[0], repeats * one[1])
            for each, one in zip((a, b), alone, strict=True)
        )
        # A larger batch takes longer in proportion, and a smaller one hardly less long.
        updates = sum(each.updates * max(1, each.size / a.size) for each in setups if each is not b)
        training = theirs + own * updates / a.updates
        scoring *= len(setups)
        if training + scoring <= CORE_SECONDS:
            return repeats, 1.0, training + scoring
    return repeats, 2.0 ** np.floor(np.log2(max(CORE_SECONDS - scoring, 5) / training)), CORE_SECONDS


def _train_all(setups: list[Setup]) -> tuple[list[Array], int, float]:
    """With more repeats, if there is time and a large effect is still in doubt."""
    from joblib import Parallel, cpu_count, delayed
    from threadpoolctl import threadpool_limits

    def trained(repeats: int, seconds: float) -> list[Array]:
        jobs = [delayed(retrained)(setup, repeats, max(1, round(share * setup.updates))) for setup in setups]
        return Parallel(min(cpu_count(), len(jobs)) if seconds > 8 else 1)(jobs)

    with threadpool_limits(1):
        repeats, share, seconds = _plan(setups)
        scores = trained(repeats, seconds)
        found = (_effect(each, scores[0], each.shape == scores[0].shape, len(setups)) for each in scores[2:])
        is_in_doubt = any(abs(each.estimate) > LARGE and each.low < 0 < each.high for each in found)
        if is_in_doubt and 4 * seconds < CORE_SECONDS:
            return trained(3 * repeats, 3 * seconds), 3 * repeats, share
    return scores, repeats, share


def _effect(after: Array, before: Array, is_paired: bool, comparisons: int) -> Interval:
    if not is_paired:  # other test rows bring their own chance
        rows = after[:, np.arange(before.shape[1]) % after.shape[1]]
        after = rows - rows.mean(1, keepdims=True) + after.mean(1, keepdims=True)
    return effect(Scores(after - before, None), comparisons)
