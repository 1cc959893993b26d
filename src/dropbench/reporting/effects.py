"""The answer to 'Does dropout help?'."""

import re
from typing import Any

import pandas as pd

from dropbench.reporting.phrases import METRICS, Answer, counted, listed, points, score
from dropbench.results.comparisons import ALL
from dropbench.results.tables import Results
from dropbench.study import statistics

QUESTION = "Does dropout help?"


def is_sweep(results: Results) -> bool:
    """Whether the variants are named for their rates, as in a sweep and when its experiment is run again."""
    names = [name for experiment in results.manifest.experiments.values() for name in experiment.variants]
    return len(results.manifest.experiments) == 1 and all(re.fullmatch(r"[01](\.\d+)?( .*)?", name) for name in names)


def effects_answer(results: Results) -> Answer:
    effects = results.effects[results.effects.framework == ALL]
    if effects.empty:
        if not any(experiment.controls() for experiment in results.manifest.experiments.values()):
            return Answer(QUESTION, "open", "Not asked: there is one variant, and no control.", [])
        return Answer(QUESTION, "open", "Unknown: no two variants were trained and passed their checks.", [])
    answer = _choice(results, effects) if is_sweep(results) else _comparisons(results, effects)
    # Dropout slows learning, so a short run is biased against it.
    return answer._replace(tone="open", headline="A quick run cannot tell.") if results.manifest.quick else answer


def _effect(row: Any, metric: str) -> str:
    unit = "R²" if metric == "r2" else "points"
    digits = 2 if min(abs(row.low), abs(row.high)) < 0.001 or row.high - row.low < 0.005 else 1
    effect, low, high = (points(value, metric, digits) for value in (row.effect, row.low, row.high))
    return f"{effect} {unit} (95% interval {low} to {high})"


def _comparisons(results: Results, effects: pd.DataFrame) -> Answer:
    def dropout_of(experiment: str, variant: str) -> list:
        return [layer for layer in results.stored.networks[experiment, variant].layers if layer.kind == "dropout"]

    details, about_dropout = [], True
    for row in effects.itertuples():
        about_dropout &= dropout_of(row.experiment, row.variant) != dropout_of(row.experiment, row.control)
        usual_control = next(iter(results.manifest.experiments[row.experiment].variants))
        against = "" if row.control == usual_control else f" against {row.control}"
        note = ", one seed" if "not other seeds" in row.covers else ""
        found = _effect(row, results.manifest.data[row.experiment].metric)
        details.append(f"{row.experiment}, {row.variant}{against}: {found}{note}.")
    question, subject = (QUESTION, "It") if about_dropout else ("Which changes help?", "A change")
    several = effects.experiment.duplicated(keep=False)
    names = effects.experiment.mask(several, effects.experiment + " (" + effects.variant + ")")
    verdicts = set(effects.verdict)
    parts = [f"{each} on {listed(names[effects.verdict == each])}" for each in ("helps", "hurts") if each in verdicts]
    if not parts:
        return Answer(question, "plain", "No effect can be told from chance.", details)
    rest = "; elsewhere no effect can be told from chance" if "not distinguishable" in verdicts else ""
    return Answer(question, "plain", f"{subject} {listed(parts)}{rest}.", details)


def _choice(results: Results, effects: pd.DataFrame) -> Answer:
    name = effects.experiment.iloc[0]
    metric, variants = results.manifest.data[name].metric, list(results.manifest.experiments[name].variants)
    rates = all(variant.replace(".", "").isdigit() for variant in variants)
    noun, prefix = ("rate", "rate ") if rates else ("setting", "")
    helping = effects[effects.verdict == "helps"]
    best = next((helping if len(helping) else effects).nlargest(1, "effect").itertuples())
    hurting = listed(effects.variant[effects.verdict == "hurts"])
    details = [f"Worse than no dropout: {prefix}{hurting}."] if hurting else []
    if len(helping):
        headline = f"Yes: {prefix}{best.variant} is best, and gains {_effect(best, metric)} over no dropout."
    else:
        headline = f"No {noun} is {'distinguishably better than' if hurting else 'distinguishable from'} no dropout."
        details.insert(0, f"The nearest is {prefix}{best.variant}, at {_effect(best, metric)}.")
    if scores := results.comparisons.paired(name, variants):
        chosen, trivial = statistics.score_after_choosing(scores), results.models.baseline_score.mean()
        guess = "predicting the mean" if metric == "r2" else "guessing the most common class"
        details.append(
            f"With the {noun} chosen on other rows, {METRICS[metric]} is {score(chosen, metric)}; "
            f"{guess} gives {score(trivial, metric)}."
        )
    details.append(f"The intervals allow for {counted(len(effects), 'comparison')}, and cover {best.covers}.")
    return Answer(QUESTION, "plain", headline, details)
