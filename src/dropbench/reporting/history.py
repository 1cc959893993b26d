"""asv's result files, and what git knows of their commits."""

import json
import math
import shutil
import subprocess
from collections.abc import Iterator
from itertools import product, repeat
from pathlib import Path

import pandas as pd

from dropbench.errors import UsageError
from dropbench.privacy import pseudonym, scrubbed

DEFAULT_FOLDER = Path(".asv", "results")
NAMED = ["benchmark", "machine", "environment", "framework", "case"]


def found_history() -> Path | None:
    """The history of the checkout that this runs in, if it has one."""
    return DEFAULT_FOLDER if (DEFAULT_FOLDER / "benchmarks.json").exists() else None


def read_history(folder: Path) -> pd.DataFrame:
    """Each value, oldest commit first, with NaN where it failed."""
    try:
        benchmarks = json.loads((folder / "benchmarks.json").read_text())
        files = [file for file in folder.glob("*/*.json") if file.name != "machine.json"]
        rows = [row for file in files for row in _rows(file, benchmarks)]
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"{folder} does not hold asv's results: {error}") from None
    table = pd.DataFrame(rows, columns=[*NAMED, "unit", "setting", "date", "commit", "value"]).astype({"value": float})
    log = [line.partition(" ") for line in _git(folder, "log", "--all", "--date-order", "--reverse", "--format=%H %s")]
    places = {commit: place for place, (commit, _, _) in enumerate(log)}
    # asv stores authors' dates, which a rebase leaves out of order. They serve outside the repository.
    order = table.commit.map(places) if table.commit.isin(places).all() else table.date
    table = table.iloc[order.argsort(kind="stable")].reset_index(drop=True)
    subjects = {commit: subject for commit, _, subject in log}
    subject = [scrubbed(subjects.get(commit, "")) for commit in table.commit]
    return table.assign(commit=table.commit.str[:7], subject=subject)


def only_docs_differ(folder: Path, old: str, new: str) -> bool:
    files = _git(folder, "diff", "--name-only", "--no-relative", "--end-of-options", old, new)
    return bool(files) and all(file.endswith(".md") or file.startswith(("docs/", "reports/")) for file in files)


def _git(folder: Path, *words: str) -> list[str]:
    """The lines that git prints, or none outside a repository."""
    if not shutil.which("git"):
        return []
    done = subprocess.run(["git", *words], cwd=folder, capture_output=True, text=True, errors="replace")
    return done.stdout.splitlines()


def _rows(file: Path, benchmarks: dict) -> Iterator[tuple]:
    run = json.loads(file.read_text())
    versions = scrubbed({"python": run["python"]} | run["requirements"] | run["env_vars"])
    setting = (pseudonym(file.parent.name), *(f"{name} {version}" for name, version in versions.items()))
    when = run["date"], run["commit_hash"]
    for name, columns in run["results"].items():
        found, current = dict(zip(run["result_columns"], columns, strict=False)), benchmarks.get(name)
        # As in asv, values from another version of a benchmark are not comparable.
        if current and found.get("version") == current["version"]:
            for parameters, value in zip(product(*found["params"]), found["result"] or repeat(None), strict=False):
                if value is not None and math.isnan(value):  # asv's mark for a skip; None is a failure
                    continue
                named = dict(zip(current["param_names"], (text.strip("'") for text in parameters), strict=True))
                series = named.pop("framework", "dropbench"), " ".join(named.values())
                yield name, file.parent.name, run["env_name"], *series, current["unit"], setting, *when, value
