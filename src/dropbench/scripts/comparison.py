"""Measures what each difference between two scripts does to the score."""

from collections.abc import Iterator
from dataclasses import replace
from time import process_time
from typing import Any, NamedTuple

import numpy as np

from dropbench.judge.findings import Check, skipped
from dropbench.network import Array
from dropbench.network.optimizers import FORMULAS
from dropbench.scripts import networks, wording
from dropbench.scripts.differences import differences, normalized
from dropbench.scripts.losses import Goal, row_scores
from dropbench.scripts.recipe import Recipe, Rows, Spread, Watched
from dropbench.scripts.retraining import Setup, retrained, schedule_of
from dropbench.scripts.swaps import Difference
from dropbench.study.statistics import Interval, Scores, effect

COLUMNS = ["topic", "a", "b", "effect", "low", "high", "setting", "verdict", "edit", "where"]
CORE_SECONDS = 50.0  # for all the retraining
REPEATS = (10, 6, 4, 3)
LARGE = 0.03  # of accuracy or R²
MOST_TEST_ROWS = 2000


class Measured(NamedTuple):
    effects: list[Interval | None]
    summary: dict[str, Any]


def compared(labels: list[str], found: list[Watched]) -> tuple[dict[str, Any], list[str]]:
    """The comparison's outcome, as it is stored, and its notes."""
    if not all(each.recipes for each in found) or any(
        each.check == "job" and each.status == "fail" for w in found for each in w.checks
    ):
        cause = "the recipes cannot be compared, as a script did not train to its end"
        return {"checks": [skipped("same_recipe", cause)], "differences": {"columns": COLUMNS, "rows": []}}, []
    notes = [
        f"{label} trains {len(each.recipes)} models; the one with the most updates is compared."
        for label, each in zip(labels, found, strict=True)
        if len(each.recipes) > 1
    ]
    a = normalized(found[0].recipes[0], found[0].recipes[0])
    b = normalized(found[1].recipes[0], a)
    if a.rule.kind != b.rule.kind:
        a = found[0].recipes[0]
    rows = [each.rows for each in found]
    listed = [*differences(a, b), *_data(a, b, rows[0], rows[1], notes)]
    obstacle = next(filter(None, (_obstacle(*each) for each in zip(labels, (a, b), rows, strict=True))), "")
    measured = Measured([None] * len(listed), {"obstacle": obstacle})
    if not obstacle and rows[0] and rows[1]:
        measured = _measure(_setups([a, b], [rows[0], rows[1]]), [rows[0], rows[1]], listed)
    pairs = sorted(
        zip(listed, measured.effects, strict=True), key=lambda pair: -abs(pair[1].estimate) if pair[1] else 1
    )
    table = [
        [
            each.topic,
            each.a,
            each.b,
            *(found[:3] if found else [None] * 3),
            each.setting,
            _verdict(found),
            each.edit,
            each.where,
        ]
        for each, found in pairs
    ]
    check = Check(check="same_recipe", status="pass")
    if pairs:
        first, more = pairs[0][0], f", and differs in {len(pairs) - 1} more" if pairs[1:] else ""
        cause = f"its recipe is not that of {labels[0]}: it has {first.b} for {first.a} as its {first.setting}{more}"
        check = check.replace(status="fail", cause=cause, fix=first.edit, where=first.where, cause_id="other_recipe")
    elif _is_unexplained(measured.summary):
        check = skipped("same_recipe", "no difference was found, but the scores are too far apart for one recipe")
    return {"checks": [check], "differences": {"columns": COLUMNS, "rows": table}, "gap": measured.summary}, notes


def _verdict(found: Interval | None) -> str:
    if found is None:
        return "not measured"
    return "helps" if found.low > 0 else "hurts" if found.high < 0 else "not distinguishable"


def _obstacle(label: str, recipe: Recipe, rows: Rows | None) -> str:
    network = recipe.network
    if network is None or network.has("unknown") or len(network.named_inputs) > 1 or len(network.heads) > 1:
        return f"the network of {label} has an unknown layer, or several inputs or outputs"
    if recipe.loss is None or recipe.rule.kind not in FORMULAS:
        return f"the {'optimizer' if recipe.loss else 'loss'} of {label} is not known"
    if rows is None or len(rows.x) < 20 or rows.x.shape[1] != network.inputs or not np.isfinite(rows.x).all():
        return f"too few of the rows of {label} could be recorded"
    return ""


def _data(a: Recipe, b: Recipe, one: Rows | None, other: Rows | None, notes: list[str]) -> Iterator[Difference]:
    def swap(a: Setup, b: Setup) -> Setup:
        if a.network.inputs != b.network.inputs:
            return a  # the layers' swap brings these rows
        x, test_x = (networks.in_layout(each, b.network, a.network) for each in (b.x, b.test_x))
        recipe = a.recipe.replace(batches=a.recipe.batches.replace(rows=b.recipe.batches.rows))
        return replace(a, recipe=recipe, x=x, y=b.y, test_x=test_x, test_y=b.test_y, is_whole=b.is_whole)

    def told(recipe: Recipe) -> str:
        size = f"{recipe.batches.rows:,} rows" if recipe.batches.rows else "rows"
        return f"{size} of {wording.spread_text(recipe.inputs)}" if recipe.inputs else size

    def difference(setting: str, edit: str, texts: tuple[str, str] | None = None) -> Difference:
        return Difference("data", setting, *(texts or (told(a), told(b))), edit, swap, b.lines.get("batches", ""))

    relation = _relation(a, b, one, other) if one and other else ""
    has_other_layout = bool(
        a.network and b.network and networks.input_shape(a.network) != networks.input_shape(b.network)
    )
    is_unlike = a.inputs and b.inputs and not _is_alike(a.inputs, b.inputs, has_other_layout)
    counts = [recipe.batches.rows for recipe in (a, b)]
    targets = [
        Spread.of(each.y) for each in (one, other) if one and other and each and one.y.shape[1:] == other.y.shape[1:]
    ]
    scored = [Spread.of(each.scored_x) for each in (one, other) if each and each.scored_x is not None]
    if a.inputs and (relation == "scaled" or (is_unlike and relation in ("", "other"))):
        yield difference("scale of the inputs", f"scale the inputs to {wording.spread_text(a.inputs)}")
    elif all(counts) and counts[0] != counts[1]:
        yield difference("training rows", f"train on the same {counts[0]:,} rows")
    elif relation == "relabelled" or (targets and relation != "same" and not _is_alike(targets[0], targets[1])):
        yield difference("targets", "give each row the target that the first script gives it", ("as given", "others"))
    elif len(scored) == 2 and not _is_alike(scored[0], scored[1], has_other_layout):
        texts = wording.spread_text(scored[0]), wording.spread_text(scored[1])
        yield difference("scale of the scored rows", f"scale the scored rows to {texts[0]}", texts)
    elif relation == "other":
        notes.append("The scripts train on different rows, which are alike in number and scale.")


def _relation(a: Recipe, b: Recipe, one: Rows, other: Rows) -> str:
    """Of two whole sets of training rows: the same, scaled, relabelled, or other."""
    if (len(one.x), len(other.x)) != (a.batches.rows, b.batches.rows) or one.x.shape != other.x.shape:
        return ""
    tables = [one.x, networks.in_layout(other.x, b.network, a.network) if a.network and b.network else other.x]
    columns = [np.sort(each[:, :: -(-each.shape[1] // 64)].astype(float), 0) for each in tables]
    if np.allclose(columns[0], columns[1], rtol=1e-4, atol=1e-5 * np.abs(columns[0]).max()):
        if one.y.shape != other.y.shape:
            return "same"
        moments = [
            x.astype(float).T @ y.reshape(len(y), -1)[:, :64] for x, y in zip(tables, (one.y, other.y), strict=True)
        ]
        return (
            "same"
            if np.allclose(moments[0], moments[1], rtol=1e-3, atol=1e-3 * np.abs(moments[0]).max())
            else "relabelled"
        )
    standard = [(each - each.mean(0)) / (each.std(0) + 1e-30) for each in columns]
    return "scaled" if np.allclose(standard[0], standard[1], atol=1e-3) else "other"


def _is_alike(one: Spread, other: Spread, in_any_order: bool = False) -> bool:
    """Whether two samples could be of the same rows, going by the typical column."""
    if one.means.shape != other.means.shape:
        return False
    means, deviations = (
        [np.sort(getattr(each, name)) if in_any_order else getattr(each, name) for each in (one, other)]
        for name in ("means", "deviations")
    )
    error, varying = np.sqrt(1 / one.rows + 1 / other.rows), np.minimum(*deviations) > 0
    if not varying.any():
        return True
    shifts = np.abs(means[0] - means[1])[varying] / np.maximum(*deviations)[varying]
    ratios = np.abs(np.log(deviations[0][varying] / deviations[1][varying]))
    return bool(
        shifts.max() < 0.5 + 6 * error and np.median(shifts) < 4 * error and np.median(ratios) < 0.1 + 4 * error
    )


def _goal(recipes: list[Recipe], rows: list[Rows]) -> Goal:
    tasks = {recipe.loss.task for recipe in recipes if recipe.loss}
    if tasks == {"regression"}:
        return "values"
    return "classes" if "multiclass" in tasks or all(each.y.shape[1] == 1 for each in rows) else "labels"


def _labels(goal: Goal, y: Array) -> Array:
    if goal != "classes" or y.ndim == 1:
        return y
    return y.argmax(1) if y.shape[1] > 1 else y[:, 0].round().astype(np.int64)


def _setups(recipes: list[Recipe], rows: list[Rows]) -> list[Setup]:
    """Scored on the rows that the scripts score, if both score some, and else on a fifth of their training rows."""
    goal, setups = _goal(recipes, rows), []
    for recipe, own in zip(recipes, rows, strict=True):
        assert recipe.network
        assert recipe.loss
        x, y = own.x, _labels(goal, own.y)
        if own.scored_x is not None and own.scored_y is not None and all(each.scored_x is not None for each in rows):
            every = -(-len(own.scored_x) // MOST_TEST_ROWS)
            test_x, test_y = own.scored_x[::every], _labels(goal, own.scored_y)[::every]
        else:
            # By a rank that neither the rows' order nor their scale changes, so that both hold out the same ones.
            ranks = np.argsort(np.argsort(np.sum((x - x.mean(0)) / (x.std(0) + 1e-12), 1, dtype=float)))
            held = ranks % max(5, len(x) // MOST_TEST_ROWS) == 2
            x, y, test_x, test_y = x[~held], y[~held], x[held][ranks[held].argsort()], y[held][ranks[held].argsort()]
        network = recipe.network.replace(layers=[layer.replace(frozen=False) for layer in recipe.network.layers])
        epochs = recipe.batches.epochs or recipe.batches.updates * recipe.batches.size / len(own.x)
        first = [own.first_weights[name] for name in network.shapes]
        trains = (epochs, wording.peak_rate(recipe), schedule_of(recipe), first, goal)
        setups.append(
            Setup(recipe, network, recipe.loss, *trains, x, y, test_x, test_y, len(own.x) == recipe.batches.rows)
        )
    return setups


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
        training = theirs + sum(
            own * each.updates * each.size / (a.updates * a.size)
            if each.size > a.size
            else own * each.updates / a.updates
            for each in setups
            if each is not b
        )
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
        if 4 * seconds < CORE_SECONDS and any(
            abs(each.estimate) > LARGE and each.low < 0 < each.high for each in found
        ):
            return trained(3 * repeats, 3 * seconds), 3 * repeats, share
    return scores, repeats, share


def _is_unexplained(summary: dict[str, Any]) -> bool:
    """Whether the scripts' own scores are much further apart than those of two runs of one recipe."""
    scores = summary.get("scores")
    return scores is not None and abs(scores[1] - scores[0]) > 5 * summary["spread"] + LARGE


def _effect(after: Array, before: Array, is_paired: bool, comparisons: int) -> Interval:
    if not is_paired:  # other test rows bring their own chance
        rows = after[:, np.arange(before.shape[1]) % after.shape[1]]
        after = rows - rows.mean(1, keepdims=True) + after.mean(1, keepdims=True)
    return effect(Scores(after - before, None), comparisons)


def _measure(pair: list[Setup], rows: list[Rows], listed: list[Difference]) -> Measured:
    a, b = pair
    summary: dict[str, Any] = {
        "metric": "r2" if a.goal == "values" else "accuracy",
        "rows": len(a.test_y),
        "obstacle": "",
    }
    own = [
        float(row_scores(setup.goal, setup.loss, each.scored_outputs, _labels(setup.goal, each.scored_y)).mean())
        for setup, each in zip(pair, rows, strict=True)
        if each.scored_outputs is not None and each.scored_y is not None
    ]
    if len(own) == 2:
        summary["scores"] = own
    swapped = [each.swap(a, b) if each.swap else None for each in listed]
    variants = [setup for setup in swapped if setup is not None and setup is not a]
    (base, whole, *scores), repeats, share = _train_all([a, b, *variants])

    def against_the_first(setup: Setup, found: Array, comparisons: int) -> Interval:
        return _effect(found, base, np.array_equal(setup.test_y, a.test_y), comparisons)

    found = {
        id(setup): against_the_first(setup, each, len(variants)) for setup, each in zip(variants, scores, strict=True)
    }
    summary |= {"retrained": [float(base.mean()), float(whole.mean())], "repeats": repeats, "share": share}
    summary["together"] = list(against_the_first(b, whole, 1)[:3])
    summary["spread"] = float(np.hypot(base.mean(1).std(ddof=1), whole.mean(1).std(ddof=1)))  # of one run's gap
    return Measured([found.get(id(setup)) for setup in swapped], summary)
