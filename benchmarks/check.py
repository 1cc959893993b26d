"""Exit 1 if HEAD is worse than a base commit, with a `worse:` line for each regression. Usage: check.py BASE"""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import pandas as pd

from dropbench.reporting.history import DEFAULT_FOLDER, read_history
from dropbench.results.regressions import is_worse

PROFILE = os.environ.get("DROPBENCH_PROFILE", "fast")
# What is wrong comes before what is slow.
ORDER = ("track_failed_checks", "track_inference_violations", "track_parity_error", "track_test_error")
NOISY_UNITS = ("seconds", "bytes")
REUSE_SECONDS = 3600  # for which the base's figures stand; a slowdown is always confirmed by measuring both again
KEY = ["benchmark", "framework", "case", "environment", "unit"]


def stored(commit: str, since: float) -> pd.Series:
    """This profile's values from the files written since that moment, with NaN where a benchmark failed."""
    files = [file for file in DEFAULT_FOLDER.glob(f"*/{commit[:8]}-*.json") if file.stat().st_mtime >= since]
    if not files:
        return pd.Series(dtype=float)
    # A file's name does not tell its environment: asv hashes a name of 128 characters or more.
    places = [(file.parent.name, json.loads(file.read_text())["env_name"]) for file in files]
    table = read_history(DEFAULT_FOLDER)
    own = (table.commit == commit[:7]) & table.benchmark.str.contains(f".{PROFILE.title()}.", regex=False)
    return table[own & table.set_index(["machine", "environment"]).index.isin(places)].set_index(KEY).value


def measure(commit: str) -> pd.Series:
    started = time.time()
    subprocess.run(["asv", "run", "--show-stderr", f"{commit}^!"], stdout=sys.stderr)
    if (found := stored(commit, started)).empty:
        sys.exit(f"asv measured nothing for {commit[:8]}; see above")
    return found


def regressions(base: pd.Series, head: pd.Series) -> list[tuple]:
    """Failed checks first. The figures that a failure voided come last."""

    def place(key: tuple) -> tuple[bool, int]:
        name = key[0].rpartition(".")[2]
        return pd.isna(head.get(key)), ORDER.index(name) if name in ORDER else len(ORDER)

    keys = head.index.union(base.index)
    return sorted(
        (key for key in keys if is_worse(key[0], base.get(key, math.nan), head.get(key, math.nan))), key=place
    )


def lines(base: pd.Series, head: pd.Series, worse: list[tuple]) -> Iterator[str]:
    failing = {key[1] for key in worse if key[0].endswith(ORDER[0])}
    for key in worse:
        benchmark, framework, case, *_ = key
        old, new = ("failed" if pd.isna(value := side.get(key)) else f"{value:.4g}" for side in (base, head))
        note = ""
        if benchmark.endswith(ORDER[0]) and new != "failed":
            note = f" ({framework} does not pass the check {case})"
        elif new == "failed" and framework in failing:
            note = " (voided by a failed check)"
        yield f"worse: {benchmark}({', '.join(filter(None, (framework, case)))}) {old} -> {new}{note}"


def main(base_name: str) -> int:
    found = subprocess.run(["git", "rev-parse", f"{base_name}^{{commit}}", "HEAD"], capture_output=True, text=True)
    if found.returncode:
        print(f"BASE: git knows no commit {base_name!r}", file=sys.stderr)
        return 2
    commits = found.stdout.split()
    base = stored(commits[0], time.time() - REUSE_SECONDS)
    if base.isna().all():  # nothing usable was stored
        base = measure(commits[0])
    head = measure(commits[1])
    if base.isna().all():
        print(f"BASE: no benchmark runs at {base_name}, so there is nothing to compare with", file=sys.stderr)
        return 2
    worse = regressions(base, head)
    # Noise comes and goes, so a rise must show again each time that either side is measured anew.
    for side in ("head", "base", "head"):
        if not any(key[-1] in NOISY_UNITS and pd.notna(head.get(key)) for key in worse):
            break
        base, head = (measure(commits[0]), head) if side == "base" else (base, measure(commits[1]))
        worse = [key for key in regressions(base, head) if key in worse]
    for line in lines(base, head, worse):
        print(line)
    if not worse:
        print(f"HEAD is no worse than {base_name} in any of {len(head)} values.")
    return int(bool(worse))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
