"""`diff`: what changed between two result folders, beyond noise."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from dropbench import statistics
from dropbench.reporting.phrases import score, seconds
from dropbench.results import SEVERITY, Results, worst_status

Rows = Iterator[tuple[str, str, str, str, str]]
TIME_NOISE = 1.25  # two runs on one idle machine differ by less, though the rounds within each agree more closely


def diff(old: str | Path | Results, new: str | Path | Results) -> pd.DataFrame:
    """A row for each change in versions, settings, checks, scores or times. `verdict` says if it is worse."""
    pair = [each if isinstance(each, Results) else Results(each) for each in (old, new)]
    rows = [row for part in (_setting, _checks, _scores, _times) for row in part(*pair)]
    return pd.DataFrame(rows, columns=["what", "where", "old", "new", "verdict"])


def _flat(value: Any, prefix: str = "") -> dict[str, str]:
    if not isinstance(value, dict):
        return {prefix: str(value)}
    return {name: text for key, each in value.items() for name, text in _flat(each, f"{prefix} {key}".strip()).items()}


def _setting(old: Results, new: Results) -> Rows:
    for what, fields in (
        ("version", {"frameworks"}),
        ("setting", {"seed", "quick", "device", "machine", "experiments", "data"}),
    ):
        before, after = (each.manifest.model_dump(include=fields) for each in (old, new))
        for field in sorted(fields):
            one, other = before[field], after[field]
            if field in ("frameworks", "experiments", "data"):  # one row says that a whole entry came or went
                alone = sorted(set(one) ^ set(other))
                yield from (
                    (what, name, *("present" if name in each else "absent" for each in (one, other)), "changed")
                    for name in alone
                    if field != "data"
                )  # type: ignore[misc]
                one, other = ({name: each[name] for name in each if name not in alone} for each in (one, other))
            one, other = (_flat(each, "" if field == "frameworks" else field) for each in (one, other))
            yield from (
                (what, name, one.get(name, "–"), other.get(name, "–"), "changed")
                for name in one | other
                if one.get(name) != other.get(name)
            )


def _checks(old: Results, new: Results) -> Rows:
    keys = ["framework", "experiment", "variant", "check"]
    before, after = (
        {key: worst_status(group) for key, group in each.checks.groupby(keys, sort=False).status} for each in (old, new)
    )
    for key, status in after.items():
        was = before.get(key, "absent")
        rise = SEVERITY.index(status) - SEVERITY.index(before.get(key, "pass"))
        if rise:
            yield "check", " ".join(filter(None, key)), was, status, "worse" if rise > 0 else "better"
    for framework in set(old.manifest.frameworks) & set(new.manifest.missing):
        yield "check", framework, "ran", f"cannot run: {new.manifest.missing[framework]}", "worse"


def _scores(old: Results, new: Results) -> Rows:
    shared = [
        key
        for key in new.scores
        if key in old.scores and old.manifest.data[key[0]].fingerprint == new.manifest.data[key[0]].fingerprint
    ]
    shared = [key for key in shared if old.manifest.experiments[key[0]].split == new.manifest.experiments[key[0]].split]
    for key in shared:
        repeats = min(len(each.scores[key].rows) for each in (old, new))
        before, after = (each.scores[key].first(repeats) for each in (old, new))
        found = statistics.effect(after - before, len(shared))
        if not found.low <= 0 <= found.high:
            metric = new.manifest.data[key[0]].metric
            values = [score(each.per_model().mean(), metric, 2) for each in (before, after)]
            yield metric, " ".join(key), values[0], values[1], "better" if found.low > 0 else "worse"


def _times(old: Results, new: Results) -> Rows:
    if old.timings.empty or new.timings.empty:
        return
    for row in old.timings.merge(new.timings, on=["experiment", "variant", "framework"]).itertuples():
        slower, faster = row.step_low_y > TIME_NOISE * row.step_high_x, row.step_low_x > TIME_NOISE * row.step_high_y
        if slower or faster:
            verdict = "changed (another machine)" if row.host_x != row.host_y else "worse" if slower else "better"
            yield (
                "step time",
                f"{row.experiment} {row.variant} {row.framework}",
                seconds(row.step_seconds_x),
                seconds(row.step_seconds_y),
                verdict,
            )
