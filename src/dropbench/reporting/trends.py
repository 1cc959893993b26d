"""asv's history in sentences and charts, because asv's own site needs a network."""

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dropbench.reporting import vega
from dropbench.reporting.history import NAMED, only_docs_differ, read_history
from dropbench.reporting.phrases import counted, listed, seconds
from dropbench.results.regressions import PARITY_FLOOR, is_worse

COMMITS = 40  # the latest, as more would crowd the charts
NOISY_UNITS = ("seconds", "bytes")
GAIN_DOUBT = 1.2  # nothing ever measures a gain again, so it must be this much clearer than a loss
PARITY = "track_parity_error"
# What these figures are while all is well. A flat line there would say nothing, or seem to be a measurement.
AT_REST = {
    PARITY: (
        PARITY_FLOOR,
        f"An error under {PARITY_FLOOR:g} of its limit is rounding. Only cases with more are drawn.",
    ),
    "track_failed_checks": (0, "Only checks that ever failed are drawn."),
    "track_inference_violations": (0, "Only cases that ever had one are drawn."),
}


class Commit(NamedTuple):
    name: str
    subject: str
    day: str
    changes: list[tuple[bool, str]]  # whether it is for the worse, and a sentence


class Trend(NamedTuple):
    title: str
    note: str
    charts: dict[str, vega.Chart]
    worsened: bool


class History:
    """The latest commits. A value has changed if `make bench-check` would say so of it and the one before."""

    def __init__(self, folder: Path) -> None:
        table = read_history(folder)
        table = table[table.commit.isin(table.commit.unique()[-COMMITS:])]
        self.table = table.assign(day=pd.to_datetime(table.date, unit="ms").dt.strftime("%Y-%m-%d"), worse=False)
        self.colours = vega.colours(sorted(set(table.framework)))
        self.several_profiles = len({name.rpartition(".")[0] for name in table.benchmark}) > 1
        self.changes = list(self._changes(folder))
        self.table.loc[[new.Index for _, new, worse in self.changes if worse], "worse"] = True

    def commits(self) -> list[Commit]:
        """Those that changed something, newest first, with a sentence for each benchmark and framework."""
        groups: dict[str, dict[tuple, list]] = {}
        for old, new, worse in self.changes:
            # One failure voids many figures, which then share a sentence.
            key = not worse, "" if math.isnan(old.value + new.value) else new.benchmark, new.framework
            groups.setdefault(new.commit, {}).setdefault(key, []).append((old, new))
        found = []
        for row in self.table.drop_duplicates("commit").itertuples():
            if own := groups.get(row.commit):
                changes = [(not key[0], self._sentence(pairs)) for key, pairs in sorted(own.items())]
                found.append(Commit(row.commit, row.subject, row.day, changes))
        return found[::-1]

    def trends(self) -> list[Trend]:
        """For each benchmark, a chart for each case. Each machine and set of versions has lines of its own."""
        table, found = self.table, []
        lines = {"color": vega.by_framework(self.colours)}
        if len(settings := set(table.setting)) > 1:
            shared = set.intersection(*map(set, settings))
            own_facts = [", ".join(fact for fact in own if fact not in shared) for own in table.setting]
            table = table.assign(setting=own_facts)
            legend = {"orient": "bottom", "columns": 2, "symbolFillColor": vega.INK}
            lines |= {"strokeDash": vega.label("setting", legend=None), "shape": vega.label("setting", legend=legend)}
        for benchmark, rows in table.groupby("benchmark"):
            at_rest, note = AT_REST.get(benchmark.rpartition(".")[2], (0, ""))
            charts = {}
            for case, own in rows.groupby("case"):
                if note and not (own.value > at_rest).any():
                    continue
                failed = ", ".join(dict.fromkeys(own.commit[own.value.isna()]))
                charts[f"{case} (failed at {failed})" if failed else case] = _chart(own, lines)
            found.append(Trend(self._title(benchmark), note, charts, bool(rows.worse.any())))
        return found

    def _changes(self, folder: Path) -> Iterator[tuple[Any, Any, bool]]:
        same_code = cache(partial(only_docs_differ, folder))
        for _, series in self.table.groupby(NAMED):
            last_value = None
            for old, new in pairwise(series.itertuples()):
                if math.isnan(new.value):
                    if not math.isnan(old.value):
                        last_value = old
                        yield old, new, True
                    continue
                if math.isnan(old.value):
                    yield old, new, False
                    old = last_value or old
                worse = is_worse(new.benchmark, old.value, new.value)
                doubt = GAIN_DOUBT if new.unit in NOISY_UNITS else 1
                better = not math.isnan(old.value) and is_worse(new.benchmark, doubt * new.value, old.value)
                # bench-check measures a time again before it believes it. With the same code, it would not hold.
                if (worse or better) and not (new.unit in NOISY_UNITS and same_code(old.commit, new.commit)):
                    yield old, new, worse

    def _title(self, benchmark: str) -> str:
        *place, function = benchmark.split(".")
        title = function.removeprefix("track_").replace("_", " ").capitalize()
        return f"{title} ({place[-1].lower()} profile)" if self.several_profiles else title

    def _sentence(self, pairs: list[tuple[Any, Any]]) -> str:
        """The largest of these changes, and how many more there are."""

        def size(pair: tuple[Any, Any]) -> float:
            low, high = sorted(each.value for each in pair)
            return high / low if low else math.inf

        old, new = pairs[0]
        if math.isnan(old.value + new.value):
            figures = listed(self._title(each.benchmark).lower() for _, each in pairs)
            cases = counted(len({each.case for _, each in pairs}), "case")
            if math.isnan(new.value):
                return f"A check or a benchmark of {new.framework} failed in {cases}, which leaves no {figures}."
            return f"The {figures} of {new.framework} could be measured again, in {cases}."
        old, new = max(pairs, key=size)
        what = f"{self._title(new.benchmark)} of {new.framework}" + (f" on {new.case}" if new.case else "")
        verb = "rose" if new.value > old.value else "fell"
        share = f" ({new.value / old.value - 1:+.0%})" if new.unit in NOISY_UNITS and old.value else ""
        others = f" It also {verb} in {counted(len(pairs) - 1, 'other case')}." if len(pairs) > 1 else ""
        return f"{what} {verb} from {_amount(old)} to {_amount(new)}{share}.{others}"


def _amount(row: Any) -> str:
    if row.unit == "seconds":
        return seconds(row.value)
    if row.benchmark.endswith(PARITY):
        return f"{'at most ' if row.value <= PARITY_FLOOR else ''}{row.value:.3g} of its limit"
    return {"bytes": f"{row.value / 1e6:,.0f} MB", "error": f"{row.value:.1%}"}.get(row.unit, f"{row.value:.3g}")


def _scale(unit: str, largest: float) -> tuple[str, float]:
    """The unit that people would use for values of this size, and the factor that gives it."""
    if unit == "seconds" and largest < 1:
        return ("milliseconds", 1e3) if largest >= 1e-3 else ("microseconds", 1e6)
    return {"bytes": ("megabytes", 1e-6), "error": ("error, %", 100)}.get(unit, (unit, 1))


def _chart(rows: pd.DataFrame, lines: dict[str, vega.Chart]) -> vega.Chart:
    unit, factor = _scale(rows.unit.iloc[0], rows.value.max())
    shown = rows[["commit", "day", "subject", "framework", *(["setting"] if "shape" in lines else []), "worse"]]
    x = vega.label("commit", axis={"labelAngle": -45, "labelOverlap": True})
    x["scale"] = {"domain": list(dict.fromkeys(rows.commit))}
    layers = [vega.mark("line", {"point": True}, **lines)]
    if (rows.worse & rows.value.notna()).any():
        ring = vega.mark("point", {"size": 220, "strokeWidth": 2}, color=lines["color"])
        layers.append(ring | {"name": "rings", "transform": [{"filter": {"field": "worse", "equal": True}}]})
    y = vega.number("value", unit, zero=True)
    drawn = vega.chart(shown.assign(value=factor * rows.value), *layers, height=120, x=x, y=y)
    return drawn | {"usermeta": {"about": ["day", "subject"]}}
