"""The answer to 'Does dropout help?'."""

from collections import defaultdict

import pandas as pd

from dropbench.reporting.phrases import Answer, effect, first_few, listed
from dropbench.reporting.sweep import QUESTION, Sweep
from dropbench.results.comparisons import ALL
from dropbench.results.tables import Results

LISTED_COLUMNS = 300  # of each kind; the report's table has them all


def is_sweep(results: Results) -> bool:
    """Whether a user's data is trained with and without dropout, as in a sweep and when its experiment is run again."""
    if len(results.manifest.experiments) != 1:
        return False
    [experiment] = results.manifest.experiments.values()
    drops = {variant: experiment.recipe(variant).network.has_dropout for variant in experiment.variants}
    pairs = [(variant, own.control) for variant, own in experiment.variants.items() if own.control]
    return bool(experiment.data.path and pairs) and all(drops[one] and not drops[other] for one, other in pairs)


def how_columns_were_read(columns: dict[str, str]) -> list[str]:
    by_kind = defaultdict(list)
    for name, how in columns.items():
        by_kind[how].append(name)
    return [f"{how[0].upper()}{how[1:]}: {first_few(names, LISTED_COLUMNS)}." for how, names in by_kind.items()]


def effects_answer(results: Results) -> Answer:
    effects = results.effects[results.effects.framework == ALL]
    if effects.empty:
        if not any(experiment.controls() for experiment in results.manifest.experiments.values()):
            return Answer(QUESTION, "open", "Not asked: there is one variant, and no control.", [])
        return Answer(QUESTION, "open", "Unknown: no two variants were trained and passed their checks.", [])
    answer = Sweep(results, effects).answer() if is_sweep(results) else _comparisons(results, effects)
    answer.details[:0] = [warning for data in results.manifest.data.values() for warning in data.warnings]
    # Dropout slows learning, so a short run is biased against it.
    return answer._replace(tone="open", headline="A quick run cannot tell.") if results.manifest.quick else answer


def _comparisons(results: Results, effects: pd.DataFrame) -> Answer:
    def dropout_of(experiment: str, variant: str) -> list:
        return [layer for layer in results.stored.networks[experiment, variant].layers if layer.kind == "dropout"]

    details, about_dropout = [], True
    for row in effects.itertuples():
        about_dropout &= dropout_of(row.experiment, row.variant) != dropout_of(row.experiment, row.control)
        usual_control = next(iter(results.manifest.experiments[row.experiment].variants))
        against = "" if row.control == usual_control else f" against {row.control}"
        note = ", one seed" if "not other seeds" in row.covers else ""
        found = effect(row, results.manifest.data[row.experiment].metric)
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
