"""The answers about training scripts."""

from typing import Any

import numpy as np
import pandas as pd

from dropbench.reporting.phrases import Answer, counted, listed, score, sentence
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
}
SHOWN = 60  # characters of a value in a sentence


def script_answers(results: Results) -> list[Answer]:
    own = [_soundness(results, name) for name in results.manifest.scripts]
    return [_difference(results), *own] if len(own) > 1 else own


def _soundness(results: Results, script: str) -> Answer:
    checks, question = results.checks, f"Is {script} sound?"
    checks = checks[(checks.experiment == script) & (checks.check != "same_recipe")]
    failed, skipped = (checks[checks.status == status] for status in ("fail", "skipped"))
    mistakes, stopped = failed[failed.check != "job"], failed[failed.check == "job"]
    if len(mistakes):
        details = [
            f"{row.where}: {sentence(row.cause)}" if row.where else sentence(row.cause) for row in failed.itertuples()
        ]
        return Answer(question, "bad", f"No: it has {counted(len(mistakes), 'mistake')}.", details)
    if len(stopped):
        row = next(stopped.itertuples())
        return Answer(
            question,
            "bad",
            "Unknown: it did not run to its end.",
            [sentence(row.cause + (f" ({row.where})" if row.where else ""))],
        )
    held = listed(name.replace("_", " ") for name in checks.check[(checks.status == "pass") & (checks.check != "job")])
    details = [f"What holds: {held}."] if held else []
    if len(skipped):
        headline = "No mistake was found, but not all is proven." if held else "Not proven."
        return Answer(question, "bad", headline, [*map(sentence, skipped.cause.unique()), *details])
    return Answer(question, "good", "Yes: no mistake was found, and its steps match the reference.", details)


def _amount(value: float, metric: str) -> str:
    if metric == "r2":
        return f"{value:.2f}"
    return f"{100 * value:.0f}" if abs(value) >= 0.095 else f"{100 * value:.1f}"


def _explains(row: Any, gap: float, metric: str) -> str:
    """In the direction of the gap, as in 'explains 20 (17 to 23)'."""
    sign = -1 if row.effect < 0 else 1
    low, high = sorted((sign * row.low, sign * row.high))
    verb = "explains" if row.effect * gap > 0 else "gains" if row.effect > 0 else "costs"
    what = f"{row.setting} of {row.b}" if row.b[:1].isdigit() and len(row.b) < 12 else f"{row.setting} ({row.b})"
    what = what if len(row.b) < SHOWN else row.setting
    return f"Its {what} {verb} {_amount(abs(row.effect), metric)} ({_amount(low, metric)} to {_amount(high, metric)})."


def _difference(results: Results) -> Answer:
    (a, b), table = results.manifest.scripts, results.differences
    question = f"Does {b} train as {a} does?"
    found = next((stored["gap"] for _, stored in results.stored.of_kind("verify", "gap") if "gap" in stored), None)
    if found is None:
        return Answer(question, "bad", "Unknown: a script did not train to its end.", [])
    counts = f"The recipes differ in {counted(len(table), 'setting')}." if len(table) else "The recipes are the same."
    if not len(table) and len(results.unproven):
        counts = "The recipes are the same, as far as they could be read."
    tone: Any = "good" if results.ok else "bad"
    if found["obstacle"]:
        return Answer(
            question,
            tone,
            counts,
            [sentence(f"no effect could be measured, as {found['obstacle']}")] if len(table) else [],
        )
    metric, scores = found["metric"], found.get("scores", found["retrained"])
    gap, unit = scores[1] - scores[0], "in R²" if metric == "r2" else "points"
    together, low, high = found["together"]
    is_real = not low <= 0 <= high and together * gap > 0  # retraining shows it too
    is_chance = not is_real and ("scores" not in found or abs(gap) <= 2.5 * found["spread"] + 1 / found["rows"])
    size, side = _amount(abs(gap), metric), "lower" if gap < 0 else "higher"
    lead = f"{b} scores {size} {side} {unit}." if metric == "r2" else f"{b} scores {size} {unit} {side}."
    if is_chance:
        lead = "The scores are as close as two runs of one script are."
    told = table[table.verdict.isin(["helps", "hurts"])]
    sentences = [_explains(row, 0 if is_chance else gap, metric) for row in told.itertuples()]
    details = sentences[1:]
    if len(idle := table[table.verdict == "not distinguishable"]):
        verb = "make" if len(idle) > 1 or idle.setting.iloc[0].endswith("s") else "makes"
        details.append(sentence(f"{listed(idle.setting)} {verb} no difference that can be told from chance"))
    if len(unmeasured := table[table.verdict == "not measured"]):
        details.append(f"Not measured alone: {listed(unmeasured.setting)}.")
    details += _remainder(table, found, gap, is_chance)
    whose = "The scripts' own models score" if "scores" in found else "Retrained, the two recipes score"
    details.append(f"{whose} {score(scores[0], metric)} and {score(scores[1], metric)} on held-out rows.")
    length = "" if found["share"] == 1 else f" for {found['share']:.1%} of its updates, to save time,"
    how = f"{a}'s recipe was trained {found['repeats']} times{length} with each difference swapped in alone"
    details += [f"{how}. The intervals hold together at 95%."] if len(table) else []
    headline = f"{lead} {sentences[0]}" if sentences else f"{counts} {lead}"
    return Answer(question, tone, headline, details)


def _remainder(table: pd.DataFrame, found: dict, gap: float, is_chance: bool) -> list[str]:
    measured, metric = table[table.verdict != "not measured"], found["metric"]
    total, halves = float(measured.effect.sum()), (measured.high - measured.low).to_numpy(float) / 2
    slack = np.sqrt(np.sum(halves**2) + (2.5 * found["spread"]) ** 2) + 0.1 * abs(gap)
    if is_chance or abs(gap - total) <= slack:
        return []
    together = found["together"][0]
    text = f"The differences found do not add up to the gap: one at a time they come to {_amount(total, metric)}"
    text += f" of {_amount(gap, metric)}"
    if abs(gap - together) <= slack:
        return [f"{text}, and all together to {_amount(together, metric)}, so they act on one another."]
    return [
        f"{text}. Something that dropbench does not see, or the shorter retraining, makes the rest."
        if found["share"] < 1
        else f"{text}. Something that dropbench does not see makes the rest."
    ]


def recipe_table(results: Results) -> list[list[str]]:
    """The first row is the header."""
    if len(results.manifest.scripts) > 1 and len(table := results.differences):
        is_r2 = any(
            stored["gap"].get("metric") == "r2" for _, stored in results.stored.of_kind("verify", "gap") if stored
        )
        factor, digits = (1, 3) if is_r2 else (100, 1)

        def effect(row: Any) -> str:
            numbers = (
                [] if pd.isna(row.effect) else [f"{factor * n:+.{digits}f}" for n in (row.effect, row.low, row.high)]
            )
            return "{} ({} to {})".format(*numbers) if numbers else "not measured"

        rows = [
            [row.setting, row.a, row.b, effect(row), row.edit + (f" ({row.where})" if row.where else "")]
            for row in table.itertuples()
        ]
        return [
            ["setting", *results.manifest.scripts, "effect on R²" if is_r2 else "effect, points", "to match"],
            *rows,
        ]
    recipe = results.recipe
    if recipe.empty:
        return [["recipe", "found"], ["none", "no model was trained"]]
    is_alone = recipe.model.max() == 1
    columns = recipe.script if is_alone else recipe.script + ", model " + recipe.model.astype(str)
    wide = recipe.assign(column=columns).pivot_table("value", "setting", "column", "first", fill_value="", sort=False)
    return [["recipe", *wide.columns], *wide.reset_index().to_numpy().tolist()]
