"""`diff`: what changed between two result folders, beyond noise."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from dropbench.errors import UsageError
from dropbench.execution.store import MEASUREMENTS
from dropbench.reporting.phrases import score, seconds
from dropbench.results.tables import SEVERITY, Results, worst_status
from dropbench.study import statistics

Rows = Iterator[tuple[str, str, str, str, str]]
TIME_NOISE = 1.25  # two runs on one idle machine differ by less, though the rounds within each agree more closely


def diff(old: str | Path | Results, new: str | Path | Results) -> pd.DataFrame:
    """A row for each change in versions, settings, defaults, checks, scores or times. `verdict` says if it is worse."""
    pair = [Results.of(old), Results.of(new)]
    if _measured(pair[0]).isdisjoint(_measured(pair[1])):
        folders = " and ".join(str(each.folder) for each in pair)
        raise UsageError(f"{folders} share no experiment in one framework; compare two runs of the same command")
    rows = [row for part in (_setting, _defaults, _checks, _scores, _times) for row in part(*pair)]
    return pd.DataFrame(rows, columns=["what", "where", "old", "new", "verdict"])


def _measured(results: Results) -> set[tuple[str, str]]:
    """Pairs of experiment and framework. Defaults belong to no experiment, and count only where they are all."""
    jobs, alone = results.manifest.jobs, results.manifest.kind == "defaults"
    return {(job.experiment, job.framework) for job in jobs if alone or job.kind not in MEASUREMENTS}


def _flat(value: Any, prefix: str = "") -> dict[str, str]:
    if not isinstance(value, dict):
        return {prefix: str(value)}
    return {name: text for key, each in value.items() for name, text in _flat(each, f"{prefix} {key}".strip()).items()}


def _setting(old: Results, new: Results) -> Rows:
    before, after = old.manifest.model_dump(), new.manifest.model_dump()
    for field in ("frameworks", "data", "device", "experiments", "machine", "quick", "seed"):
        what, prefix = ("version", "") if field == "frameworks" else ("setting", field)
        one, other = before[field], after[field]
        if field in ("frameworks", "experiments"):  # one row says that a whole entry came or went
            for name in sorted(one.keys() ^ other.keys()):
                was, now = ("present", "absent") if name in one else ("absent", "present")
                yield what, name, was, now, "changed"
        if field in ("frameworks", "experiments", "data"):
            one, other = ({name: each[name] for name in one if name in other} for each in (one, other))
        one, other = _flat(one, prefix), _flat(other, prefix)
        for name in one | other:
            if one.get(name) != other.get(name):
                yield what, name, one.get(name, "–"), other.get(name, "–"), "changed"


def _defaults(old: Results, new: Results) -> Rows:
    before = old.defaults.stack().to_dict()
    for (setting, framework), now in new.defaults.stack().items():
        if (was := before.get((setting, framework), now)) != now:
            yield "default", f"{framework}: {setting}", was, now, "changed"


def _checks(old: Results, new: Results) -> Rows:
    keys = ["framework", "experiment", "variant", "check"]
    before, after = (each.checks.groupby(keys, sort=False).status.agg(worst_status).to_dict() for each in (old, new))
    for key, status in after.items():
        was = before.get(key, "absent")
        rise = SEVERITY.index(status) - SEVERITY.index(before.get(key, "pass"))
        if rise:  # a failure that is no longer checked has not been mended
            verdict = "worse" if rise > 0 else "changed" if status == "skipped" else "better"
            yield "check", " ".join(filter(None, key)), was, status, verdict
    still_run = {(job.framework, job.experiment, job.variant) for job in new.manifest.jobs}
    for key, was in before.items():
        if key not in after and key[:3] in still_run:
            mended = key[3] == "job" and was != "pass"  # most jobs have a row only when they went wrong
            yield "check", " ".join(filter(None, key)), was, "absent", "better" if mended else "worse"
    if old.verdict != new.verdict:
        verdict = "better" if new.ok else "worse" if old.ok else "changed"
        yield "verdict", "all checks", old.verdict, new.verdict, verdict
    for framework in set(old.manifest.frameworks) & set(new.manifest.missing):
        yield "check", framework, "ran", f"cannot run: {new.manifest.missing[framework]}", "worse"


def _scores(old: Results, new: Results) -> Rows:
    def tested_on(results: Results, experiment: str) -> tuple:
        data = results.manifest.data[experiment]
        return data.fingerprint, data.metric, results.manifest.experiments[experiment].split

    shared = [key for key in new.scores if key in old.scores and tested_on(old, key[0]) == tested_on(new, key[0])]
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
    for row in old.timings.merge(new.timings, on=["experiment", "variant", "framework", "loop"]).itertuples():
        slower, faster = row.step_low_y > TIME_NOISE * row.step_high_x, row.step_low_x > TIME_NOISE * row.step_high_y
        if slower or faster:
            verdict = "changed (another machine)" if row.host_x != row.host_y else "worse" if slower else "better"
            where = f"{row.experiment} {row.variant} {row.framework}, {row.loop} loop"
            yield "step time", where, seconds(row.step_seconds_x), seconds(row.step_seconds_y), verdict
