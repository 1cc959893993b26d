"""The answers about speed. Every figure in them is a cell of the table `timings`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from dropbench.reporting.phrases import Answer, listed, seconds, sentence
from dropbench.results.tables import Results
from dropbench.results.timings import LOOPS, RANKED, not_timed

METHOD = "Times are for one model on one thread. Plain loops follow the tutorials, and tuned ones are dropbench's own."


class Measure(NamedTuple):
    verb: str
    unit: str
    seconds: str  # its columns
    ratio: str


TRAINING = Measure("trains", "a step", "step_seconds", "ratio")
INFERENCE = Measure("predicts", "to predict one row", "latency_seconds", "latency_ratio")


def times(ratio: float) -> str:
    digits = 2 if ratio < 10 else 1 if ratio < 100 else 0
    return "–" if pd.isna(ratio) else f"{ratio:,.{digits}f}×"


def rough(count: float) -> str:
    """To two significant digits."""
    if np.isinf(count):
        return "not clearly faster"
    return "–" if pd.isna(count) else f"{float(f'{count:.2g}'):,.0f}"


def named_timings(results: Results) -> pd.DataFrame:
    """With what the sentences call each network."""
    table = results.timings
    prefix = {"time": "", "sweep": "variant "}.get(results.manifest.kind)
    return table.assign(network=(table.experiment + " " if prefix is None else prefix) + table.variant)


def leading_loop(table: pd.DataFrame) -> str:
    """The one that users would write, unless frameworks can be compared only in another."""
    return max(LOOPS, key=lambda loop: min(2, table.framework[table.loop == loop].nunique()))


def winner(rivals: pd.DataFrame, measure: Measure) -> str | None:
    """The framework that is clearly faster than every other."""
    ranked = rivals.dropna(subset=measure.ratio).sort_values(measure.ratio)
    clear = len(ranked) > 1 and (ranked[f"{measure.ratio}_low"].iloc[1:] > 1).all()
    return ranked.framework.iloc[0] if clear else None


def ranking(rivals: pd.DataFrame, measure: Measure) -> str:
    """In one loop. For several networks, which must have the same winner, the figures are ranges."""
    ranked = rivals.dropna(subset=measure.ratio).sort_values(measure.ratio)
    (first, own), *rest = ranked.groupby("framework", sort=False)
    text = f"{first} takes {_span(own[measure.seconds], seconds)} {measure.unit}"
    text += "".join(f", {name} {_span(own[measure.ratio], times)} that" for name, own in rest)
    return f"{text} (too close to call)" if rest and None in _winners(ranked, measure).values() else text


def speed_answers(results: Results) -> list[Answer]:
    table, is_grid = named_timings(results), results.manifest.kind == "time"
    question, left_out = "Which framework is fastest?", _left_out(results)
    if table.empty:
        return [Answer(question, "open", "None can be ranked.", left_out)] if is_grid or left_out else []
    loop = leading_loop(table)
    details = _grid_details(table, loop) if is_grid else _run_details(table, loop)
    fastest = Answer(question, "plain", _headline(table, loop, is_grid), [*details, *left_out, METHOD])
    return [fastest, *_how_to_write_it(table), *_cost_of_dropout(table, loop)] if is_grid else [fastest]


def speed_table(results: Results) -> list[list[str]]:
    """The terminal's table for `dropbench time`."""
    table = results.timings
    loops = [loop for loop in LOOPS if (table.loop == loop).any()]
    headings = [f"{loop} {what}" for what in ("step", "prediction") for loop in loops]
    rows = [["network", "framework", *headings, "parity"]]
    for (variant, framework), own in table.groupby(["variant", "framework"], sort=False):
        by_loop = own.set_index("loop").reindex(loops)
        cells = map(seconds, [*by_loop.step_seconds, *by_loop.latency_seconds])
        rows.append([variant, framework, *cells, own.parity.iloc[0]])
    return rows


def _winners(table: pd.DataFrame, measure: Measure) -> dict[str, str | None]:
    return {network: winner(rivals, measure) for network, rivals in table.groupby("network", sort=False)}


def _headline(table: pd.DataFrame, loop: str, is_grid: bool) -> str:
    own = table[table.loop == loop]
    if own.framework.nunique() == 1:
        first = next(own[own.parity.isin(RANKED)].itertuples(), None)
        if first is None:
            return f"Only {own.framework.iloc[0]} was timed, and it is not proven to train the network."
        took = f"{seconds(first.step_seconds)} a step, and {seconds(first.latency_seconds)} to predict one row"
        return f"Only {first.framework} was timed. On {first.network}, its {loop} loop takes {took}."
    training, inference = (_winners(own, measure) for measure in (TRAINING, INFERENCE))
    return f"In {loop} loops, {_wins(training, TRAINING, is_grid, named=True)}; {_wins(inference, INFERENCE, is_grid)}."


def _wins(winners: dict[str, str | None], measure: Measure, is_grid: bool, named: bool = False) -> str:
    """With `named`, the networks are named even if one framework wins on them all."""
    by_framework: dict[str, list[str]] = {}
    for network, framework in winners.items():
        if framework:
            by_framework.setdefault(framework, []).append(network)
    if not by_framework:
        return f"none clearly {measure.verb} fastest" + (f" on {listed(winners)}" if named and not is_grid else "")
    parts: list[str] = []
    for framework, networks in sorted(by_framework.items(), key=lambda pair: -len(pair[1])):
        everywhere = len(networks) == len(winners)
        if is_grid and len(winners) > 1:
            where = " at every size" if everywhere else f" at {len(networks)} of {len(winners)} sizes"
        else:
            where = "" if everywhere and not named else f" on {listed(networks)}"
        parts.append(f"{framework}{where}" if parts else f"{framework} {measure.verb} fastest{where}")
    return ", and ".join(parts)


def _rankings(own: pd.DataFrame, measures: Iterable[Measure], names_loop: bool = True) -> Iterator[str]:
    """In one loop. Networks with the same rivals and the same clear winner share a sentence."""
    for measure in measures:
        ranked, groups = own.dropna(subset=measure.ratio), dict[tuple, list[str]]()
        for network, rivals in ranked.groupby("network", sort=False):
            is_close = len(rivals) > 1 and not winner(rivals, measure)
            groups.setdefault((network if is_close else winner(rivals, measure), *rivals.framework), []).append(network)
        for networks in groups.values():
            where = [f"in {own.loop.iloc[0]} loops"] if names_loop else []
            where += [f"on {listed(networks)}"] if len(networks) < own.network.nunique() else []
            figures = ranking(ranked[ranked.network.isin(networks)], measure)
            yield sentence(f"{' '.join(where)}, {figures}") if where else f"{figures}."


def _leading_first(table: pd.DataFrame, leading: str) -> list[tuple[str, pd.DataFrame]]:
    return sorted(table.groupby("loop", sort=False), key=lambda pair: pair[0] != leading)


def _run_details(table: pd.DataFrame, leading: str) -> Iterator[str]:
    """Figures for the leading loop, and only the winners of the others. The page's charts have them all."""
    for loop, own in _leading_first(table, leading):
        if loop == leading or own.framework.nunique() == 1:
            yield from _rankings(own, (TRAINING, INFERENCE), names_loop=loop != leading)
        else:
            yield f"In {loop} loops, {_wins(_winners(own, TRAINING), TRAINING, is_grid=False)}."


def _grid_details(table: pd.DataFrame, leading: str) -> Iterator[str]:
    for loop, own in _leading_first(table, leading):
        if own.framework.nunique() < 2:
            continue
        if own.network.nunique() == 1:
            yield from _rankings(own, (TRAINING, INFERENCE))
            continue
        winners = _winners(own, TRAINING)
        sentences = [f"In {loop} loops, {_wins(winners, TRAINING, is_grid=True)}."]
        if changes := [*_changes(own, "width", "batch"), *_changes(own, "batch", "width")]:
            sentences.append(f"The winner changes {'; '.join(changes)}.")
        if 0 < len(undecided := [network for network, name in winners.items() if not name]) < len(winners):
            sentences.append(f"It is too close to call at {'; '.join(undecided)}.")
        yield " ".join(sentences)
    own = table[table.loop == leading]
    if own.network.nunique() > 1:  # a prediction does not depend on the batch size, so it is named by its width
        by_width = own[own.batch == own.batch.min()]
        yield from _rankings(by_width.assign(network=by_width.network.str.partition(",")[0]), [INFERENCE])


def _changes(table: pd.DataFrame, along: str, fixed: str) -> Iterator[str]:
    """Where one clear winner gives way to another."""
    for value, line in table.groupby(fixed, dropna=False):
        winners = [(size, name) for size, rivals in line.groupby(along) if (name := winner(rivals, TRAINING))]
        at = "" if pd.isna(value) else f" (at {fixed} {value})"
        for (smaller, before), (larger, after) in pairwise(winners):
            if before != after:
                yield f"from {before} to {after} between {along} {smaller} and {larger}{at}"


def _span(values: pd.Series, show: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(show, (values.min(), values.max()))))


def _how_to_write_it(table: pd.DataFrame) -> Iterator[Answer]:
    ranked = table[table.parity.isin(RANKED)]
    plain = ranked[ranked.loop == "plain"].set_index(["network", "framework"]).step_seconds.rename("plain_seconds")
    others = ranked[ranked.loop != "plain"].join(plain, on=["network", "framework"], how="inner")
    if others.empty:
        return
    details = []
    for (framework, loop), own in others.groupby(["framework", "loop"], sort=False):
        gain = f"{_span(own.plain_seconds / own.step_seconds, times)} as many steps a second as the plain loop"
        verdict = f"It pays {when}" if (when := _when_it_pays(own)) else "It never clearly pays"
        details.append(f"{framework}, {loop} ({own.how.iloc[0]}): {gain}. {verdict}.")
    loop, subject = ("compiled", "Compiling") if (others.loop == "compiled").any() else ("tuned", "A tuned loop")
    whens = {name: _when_it_pays(own) for name, own in others[others.loop == loop].groupby("framework", sort=False)}
    never = listed(name for name, when in whens.items() if not when)
    pays = "; ".join(f"in {name} {when}" for name, when in whens.items() if when)
    headline = f"{subject} pays {pays}" if pays else f"Plainly. {subject} never clearly pays in {never}"
    headline += f"; not clearly in {never}." if pays and never else "."
    yield Answer("How should I write the loop?", "plain", headline, details)


def _when_it_pays(own: pd.DataFrame) -> str:
    """For one framework's loop at each size. Empty if it never does."""
    after = own.pays_after_steps[np.isfinite(own.pays_after_steps)]
    if after.empty:
        return ""
    when = f"after {_span(after.clip(lower=1), rough)} steps" if (after > 1).any() else "from the first step"
    return when if len(after) == len(own) else f"at {len(after)} of {len(own)} sizes, {when}"


def _cost_of_dropout(table: pd.DataFrame, leading: str) -> Iterator[Answer]:
    measured = table[table.parity.isin(RANKED)].dropna(subset="dropout_cost")
    details = [
        f"{framework}, {loop}: it {_what_dropout_adds(own)}."
        for (framework, loop), own in measured.groupby(["framework", "loop"], sort=False)
    ]
    if len(own := measured[measured.loop == leading]):
        headline = f"In {leading} loops, it {_what_dropout_adds(own)}."
        yield Answer("What does dropout itself cost?", "plain", headline, details)


def _what_dropout_adds(own: pd.DataFrame) -> str:
    clear = own.dropout_cost[own.dropout_cost_low > 0]
    if clear.empty:
        return "adds too little to a step to tell from noise"
    unclear = len(own) - len(clear)
    rest = f", and too little to tell in {unclear} of {len(own)} cases" if unclear else ""
    return f"adds {_span(clear, '{:.0%}'.format)} to a step{rest}"


def _left_out(results: Results) -> list[str]:
    table = results.timings
    unranked = table[~table.parity.isin(RANKED)]
    lines = [
        f"{framework} is not ranked on {listed(own.variant)}, as its checks there did not all pass."
        for framework, own in unranked.groupby("framework", sort=False)
    ]
    loops: dict[tuple[str, str], list[str]] = {}
    for (framework, loop), why in not_timed(results.stored).items():
        loops.setdefault((framework, why), []).append(loop)
    frameworks: dict[str, list[str]] = {}
    for (framework, why), own in loops.items():
        frameworks.setdefault(f"the {listed(own)} loop{'s' if own[1:] else ''}, as {why}", []).append(framework)
    return lines + [f"Not timed in {listed(names)}: {what}." for what, names in frameworks.items()]
