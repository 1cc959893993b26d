"""From two watched scripts to their differences, each with its effect, and the check that there are none."""

from typing import Any

from dropbench.judge.findings import Check, skipped
from dropbench.reporting.phrases import counted
from dropbench.scripts import differences_network, differences_optimizer, differences_training, forms, measuring
from dropbench.scripts.differences import Difference, close
from dropbench.scripts.differences_data import in_data, shared_columns
from dropbench.scripts.recipe import Recipe, Rows, Watched
from dropbench.study.statistics import Interval

COLUMNS = ["topic", "a", "b", "effect", "low", "high", "setting", "verdict", "edit", "where"]
SHOWN = 40  # characters of two values in a sentence
NEAREST_LINE = {"schedule": "optimizer", "regularization": "optimizer", "data": "batches"}


def compared(labels: list[str], found: list[Watched]) -> tuple[dict[str, Any], list[str]]:
    """The comparison's outcome, as it is stored, and its notes."""
    has_stopped = any(check.check == "job" and check.status == "fail" for each in found for check in each.checks)
    if has_stopped or not all(each.recipes for each in found):
        cause = "the recipes cannot be compared, as a script did not train to its end"
        return {"checks": [skipped("same_recipe", cause)], "differences": {"columns": COLUMNS, "rows": []}}, []
    notes = [
        f"{label} trains {len(each.recipes)} models; the one with the most updates is compared."
        for label, each in zip(labels, found, strict=True)
        if len(each.recipes) > 1
    ]
    (a, b), rows = [each.recipes[0] for each in found], [each.rows for each in found]
    if all(weight.rule.kind == "sgd" for weight in (*a.weights, *b.weights)):
        a, b = _in_terms_of(a, a), _in_terms_of(b, a)
    listed = _differences(a, b, rows[0], rows[1], notes)

    effects: list[Interval | None] = [None] * len(listed)
    gap = {"obstacle": next(filter(None, map(measuring.obstacle, labels, (a, b), rows)), "")}
    if not gap["obstacle"]:
        effects, gap = measuring.measure([a, b], [each for each in rows if each], [each.swap for _, each in listed])
    table = []
    for (topic, each), effect in sorted(zip(listed, effects, strict=True), key=lambda pair: _rank(pair[1])):
        where = each.where or b.lines.get(topic) or b.lines.get(NEAREST_LINE.get(topic, ""), "")
        figures, edit = effect[:3] if effect else [None] * 3, each.edit.replace("{}", each.value(a))
        table.append([topic, each.value(a), each.value(b), *figures, each.setting, _verdict(effect), edit, where])
    check = _same_recipe(labels[0], table, gap, a)
    return {"checks": [check], "differences": {"columns": COLUMNS, "rows": table}, "gap": gap}, notes


def _differences(
    a: Recipe, b: Recipe, one: Rows | None, other: Rows | None, notes: list[str]
) -> list[tuple[str, Difference]]:
    """Each with its topic."""
    columns = shared_columns(a, b, one, other)
    both = forms.closest(a.network, b.network, columns) if a.network and b.network else None
    found = {
        "layers": differences_network.in_layers(a, b, both, columns),
        "dropout": differences_network.in_dropout(a, b, both),
        "loss": differences_training.in_loss(a, b),
        "optimizer": differences_optimizer.in_optimizer(a, b),
        "schedule": differences_optimizer.in_schedule(a, b),
        "regularization": differences_training.in_regularization(a, b),
        "init": differences_network.in_init(a, b),
        "batches": differences_training.in_batches(a, b),
        "data": in_data(a, b, one, other, notes),
    }
    return [(topic, each) for topic, own in found.items() for each in own]


def _in_terms_of(recipe: Recipe, other: Recipe) -> Recipe:
    """Plain SGD has two ways to say a decay, and can trade the loss's scale for the rate."""
    weights = (
        each if each.rule.momentum else each.replace(l2=each.l2 + each.weight_decay, weight_decay=0.0)
        for each in recipe.weights
    )
    recipe = recipe.replace(weights=tuple(weights))
    is_clipped = any(each.clip for each in recipe.weights)
    if not recipe.scale or not other.scale or is_clipped or close(recipe.scale, other.scale):
        return recipe
    factor = recipe.scale / other.scale
    if not close(recipe.peak_rate * factor, other.peak_rate):
        return recipe
    decays = ("l2", "l1", "weight_decay")
    shrunk = (each.replace(**{name: getattr(each, name) / factor for name in decays}) for each in recipe.weights)
    rates = tuple((start, rate * factor) for start, rate in recipe.rates)
    return recipe.replace(scale=other.scale, rates=rates, weights=tuple(shrunk))


def _rank(effect: Interval | None) -> float:
    return -abs(effect.estimate) if effect else 1


def _verdict(found: Interval | None) -> str:
    if found is None:
        return "not measured"
    return "helps" if found.low > 0 else "hurts" if found.high < 0 else "not distinguishable"


def _same_recipe(first_script: str, table: list[list], gap: dict[str, Any], recipe: Recipe) -> Check:
    if table:
        first = dict(zip(COLUMNS, table[0], strict=True))
        values = f" ({first['b']} in place of {first['a']})" if len(first["a"] + first["b"]) < SHOWN else ""
        more = f", and in {counted(len(table) - 1, 'more setting')}" if table[1:] else ""
        cause = f"its recipe differs from that of {first_script} in {first['setting']}{values}{more}"
        told = {"cause": cause, "fix": first["edit"], "where": first["where"]}
        return Check(check="same_recipe", status="fail", cause_id="other_recipe", **told)
    if recipe.gradients_changed or recipe.changed_elsewhere:
        what = "gradients" if recipe.gradients_changed else "weights"
        return skipped("same_recipe", f"both scripts change their {what} by hand, and those changes cannot be compared")
    if measuring.is_beyond_chance(gap):
        return skipped("same_recipe", "no difference was found, but the scores are too far apart for one recipe")
    return Check(check="same_recipe", status="pass")
