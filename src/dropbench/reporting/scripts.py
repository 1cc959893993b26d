"""The answers about training scripts."""

from typing import Any

import pandas as pd

from dropbench.reporting.phrases import Answer, counted, listed, points, sentence
from dropbench.reporting.script_gap import Gap
from dropbench.results.tables import Results

SCRIPT_CHECKS = {
    "same_recipe": "Both scripts have the same layers, dropout, loss, optimizer, schedule, first weights and batches.",
    "dropout_rate": "No dropout rate is a keep probability, or drops everything.",
    "batch_norm": "Batch norm learns its statistics in training, and uses them at inference.",
    "gradient_scale": "The gradient is divided by the batch size once.",
    "cleared_gradients": "Each update applies the gradients of the backward passes since the last one, and no others.",
    "trained_weights": "Each weight that is not frozen gets a gradient and is in an optimizer.",
    "epochs": "Each epoch goes through all its batches.",
    "schedule": "The learning rate's schedule fits the length of the training.",
    "data_scale": "The scored rows are scaled as the training rows are.",
    "held_out_rows": "The scored rows were not trained on.",
    # A script is only watched, so these three test less than they do with an adapter.
    "mask_rate": "The share of values that dropout drops is its rate.",
    "mask_freshness": "In the steps that were shadowed, no dropout repeats its mask from one step to another.",
    "seed": "A script that sets a seed also seeds the generator that its masks come from.",
}


def script_answers(results: Results) -> list[Answer]:
    own = [_soundness(results, name) for name in results.manifest.scripts]
    return [_sameness(results), *own] if len(own) > 1 else own


def _soundness(results: Results, script: str) -> Answer:
    checks, question = results.checks, f"Is {script} sound?"
    checks = checks[(checks.experiment == script) & (checks.check != "same_recipe")]
    failed, skipped = (checks[checks.status == status] for status in ("fail", "skipped"))
    mistakes, stopped = failed[failed.check != "job"], failed[failed.check == "job"]
    if len(mistakes):
        places = failed.groupby("cause", sort=False)["where"].agg(listed)
        details = [f"{where}: {sentence(cause)}" if where else sentence(cause) for cause, where in places.items()]
        return Answer(question, "bad", f"No: it has {counted(len(mistakes), 'mistake')}.", details)
    if len(stopped):
        details = [sentence(_with_line(row.cause, row.where)) for row in stopped.itertuples()]
        return Answer(question, "bad", "Unknown: it did not run to its end.", details)
    held = listed(name.replace("_", " ") for name in checks.check[(checks.status == "pass") & (checks.check != "job")])
    details = [f"What holds: {held}."] if held else []
    if len(skipped):
        headline = "No mistake was found, but not all is proven." if held else "Not proven."
        return Answer(question, "bad", headline, [*map(sentence, skipped.cause.unique()), *details])
    return Answer(question, "good", "Yes: no mistake was found, and its steps match the reference.", details)


def _sameness(results: Results) -> Answer:
    (a, b), table, stored = results.manifest.scripts, results.differences, _stored_gap(results)
    question = f"Does {b} train as {a} does?"
    if not stored:
        return Answer(question, "bad", "Unknown: a script did not train to its end.", [])
    headline = f"The recipes differ in {counted(len(table), 'setting')}."
    if table.empty:
        headline = "The recipes are the same" + (", as far as they could be read." if len(results.unproven) else ".")
    if stored["obstacle"]:
        details = [f"No effect could be measured, as {stored['obstacle']}."] if len(table) else []
    else:
        gap = Gap(b, table, stored)
        headline = f"{gap.lead()} {gap.cause()}" if gap.cause() else f"{headline} {gap.lead()}"
        details = [*gap.scores(), *gap.effects(), *gap.remainder()]
    return Answer(question, "good" if results.ok else "bad", headline, details)


def _stored_gap(results: Results) -> dict[str, Any]:
    return next((stored["gap"] for _, stored in results.stored.of_kind("verify", "gap") if "gap" in stored), {})


def _differences_table(results: Results) -> list[list[str]]:
    metric = _stored_gap(results).get("metric", "accuracy")
    rows = [["setting", *results.manifest.scripts, "effect on R²" if metric == "r2" else "effect, points", "to match"]]
    for row in results.differences.itertuples():
        effect = "not measured"
        if pd.notna(row.effect):
            effect = f"{points(row.effect, metric)} ({points(row.low, metric)} to {points(row.high, metric)})"
        rows.append([row.setting, row.a, row.b, effect, _with_line(row.edit, row.where)])
    return rows


def _with_line(text: str, where: str) -> str:
    return f"{text} ({where})" if where else text


def recipe_table(results: Results) -> list[list[str]]:
    """The differences, or without any the recipes. The first row is the header."""
    if len(results.differences):
        return _differences_table(results)
    recipe = results.recipe
    if recipe.empty:
        return [["recipe", "found"], ["none", "no model was trained"]]
    is_alone = recipe.model.max() == 1
    columns = recipe.script if is_alone else recipe.script + ", model " + recipe.model.astype(str)
    wide = recipe.assign(column=columns).pivot_table("value", "setting", "column", "first", fill_value="", sort=False)
    return [["recipe", *wide.columns], *wide.reset_index().to_numpy().tolist()]
