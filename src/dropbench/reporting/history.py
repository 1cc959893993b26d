"""asv's result files as charts, because asv's own site needs a network."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import pairwise, product, repeat
from pathlib import Path

import pandas as pd

from dropbench.errors import UsageError
from dropbench.privacy import pseudonym
from dropbench.reporting import vega

DEFAULT_FOLDER = Path(".asv", "results")
COMMITS = 40  # the latest, as more would crowd the charts
SMALLEST_STEP = 0.05  # as on asv's own site
NAMED = ["benchmark", "machine", "environment", "framework", "case"]


def found_history() -> Path | None:
    """The history of the checkout that this runs in, if it has one."""
    return DEFAULT_FOLDER if (DEFAULT_FOLDER / "benchmarks.json").exists() and find_spec("asv") else None


def read_history(folder: Path) -> pd.DataFrame:
    """Each value, oldest commit first, with NaN where it failed. `step` marks the changes that asv detects."""
    try:
        from asv.step_detect import detect_steps
    except ModuleNotFoundError:
        raise UsageError("drawing the history needs asv; install dropbench with the extra [dev]") from None
    try:
        benchmarks = json.loads((folder / "benchmarks.json").read_text())
        files = [file for file in folder.glob("*/*.json") if file.name != "machine.json"]
        rows = [row for file in files for row in _rows(file, benchmarks)]
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"{folder} does not hold asv's results: {error}") from None
    table = pd.DataFrame(rows, columns=[*NAMED, "unit", "setting", "date", "commit", "value"]).astype({"value": float})
    places = _places_in_git(folder)
    order = table.commit.map(places) if table.commit.isin(places).all() else table.date
    table = table.iloc[order.argsort(kind="stable")].reset_index(drop=True)
    table = table.assign(commit=table.commit.str[:7], step=False)
    for _, series in table.dropna(subset="value").groupby(NAMED):
        for (_, _, before, *_), (first, _, after, *_) in pairwise(detect_steps(series.value.tolist())):
            table.loc[series.index[first], "step"] = abs(after - before) > SMALLEST_STEP * before
    return table


def _places_in_git(folder: Path) -> dict[str, int]:
    """asv stores authors' dates, which a rebase leaves out of order. They serve outside the repository."""
    command = ["git", "rev-list", "--all", "--date-order", "--reverse"]
    listed = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout if shutil.which("git") else ""
    return {commit: place for place, commit in enumerate(listed.split())}


def _rows(file: Path, benchmarks: dict) -> Iterator[tuple]:
    run = json.loads(file.read_text())
    versions = {"python": run["python"]} | run["requirements"] | run["env_vars"]
    setting = (pseudonym(file.parent.name), *(f"{name} {version}" for name, version in versions.items()))
    when = run["date"], run["commit_hash"]
    for name, columns in run["results"].items():
        found, current = dict(zip(run["result_columns"], columns, strict=False)), benchmarks.get(name)
        # As in asv, values from another version of a benchmark are not comparable.
        if current and found.get("version") == current["version"]:
            for parameters, value in zip(product(*found["params"]), found["result"] or repeat(None), strict=False):
                named = dict(zip(current["param_names"], (text.strip("'") for text in parameters), strict=True))
                series = named.pop("framework", "dropbench"), " ".join(named.values())
                yield name, file.parent.name, run["env_name"], *series, current["unit"], setting, *when, value


def history_charts(table: pd.DataFrame) -> dict[str, dict[str, vega.Chart]]:
    """For each benchmark, a chart for each case. Each machine and set of versions has lines of its own."""
    table = table[table.commit.isin(table.commit.unique()[-COMMITS:])]
    lines = {"color": vega.by_framework(sorted(set(table.framework)))}
    if len(settings := set(table.setting)) > 1:
        shared = set.intersection(*map(set, settings))
        table = table.assign(setting=[", ".join(fact for fact in own if fact not in shared) for own in table.setting])
        legend = {"orient": "bottom", "columns": 2, "symbolFillColor": vega.INK}
        lines |= {"strokeDash": vega.label("setting", legend=None), "shape": vega.label("setting", legend=legend)}
    drawn: dict[str, dict[str, vega.Chart]] = {}
    for (benchmark, case), rows in table.groupby(["benchmark", "case"]):
        failed = ", ".join(dict.fromkeys(rows.commit[rows.value.isna()]))
        drawn.setdefault(benchmark, {})[f"{case} (failed at {failed})" if failed else case] = _chart(rows, lines)
    return drawn


def _chart(rows: pd.DataFrame, lines: dict[str, vega.Chart]) -> vega.Chart:
    unit, commits = rows.unit.iloc[0], list(dict.fromkeys(rows.commit))
    x = vega.label("commit", sort=commits, axis={"labelAngle": -45, "labelOverlap": True})
    y = vega.number("value", unit, zero=True) | {"axis": {"format": "~s" if unit in ("seconds", "bytes") else "~g"}}
    layers = [vega.mark("line", {"point": True}, **lines)]
    if rows.step.any():
        ring = vega.mark("point", {"size": 220, "strokeWidth": 2}, color=lines["color"])
        layers.append(ring | {"transform": [{"filter": {"field": "step", "equal": True}}]})
    shown = ["commit", "framework", "value", "step", *(["setting"] if "shape" in lines else [])]
    return vega.chart(rows[shown], *layers, height=120, x=x, y=y)
