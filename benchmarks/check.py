"""Exit 1 if HEAD is worse than a base commit, with a `worse:` line for each regression. Usage: check.py BASE"""

import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

from dropbench.reporting.history import DEFAULT_FOLDER, read_history

# A value is worse if it passes the base's by this factor and by this amount. The first name that matches counts.
THRESHOLDS = {
    "test_error": (1.1, 0.01),
    "inference_violations": (1, 0),
    "parity_error": (1, 0.5),  # from the floor to the limit
    "training_step_time": (1.25, 0),
    "peak_memory": (1.25, 0),
    "import_time": (1.5, 0.5),
    "command_time": (1.5, 0.2),
    "build_time": (2, 0.05),
    "": (1.5, 0),
}
NOISY_UNITS = ("seconds", "bytes")
REUSE_SECONDS = 3600  # for which the base's figures stand; a slowdown is always confirmed by measuring both again
KEY = ["benchmark", "framework", "case", "environment", "unit"]


def measure(commit: str, reuse_seconds: float = 0) -> pd.Series:
    """Each benchmark's value, with NaN where it failed."""

    def written_since(moment: float) -> list[Path]:
        return [file for file in DEFAULT_FOLDER.glob(f"*/{commit[:8]}-*.json") if file.stat().st_mtime >= moment]

    now = time.time()
    if not written_since(now - reuse_seconds):
        subprocess.run(["asv", "run", "--show-stderr", f"{commit}^!"], stdout=sys.stderr)
    if not (fresh := written_since(now - reuse_seconds)):
        sys.exit(f"asv measured nothing for {commit[:8]}; see above")
    table = read_history(DEFAULT_FOLDER)
    own = (table.commit == commit[:7]) & table.machine.isin([file.parent.name for file in fresh])
    return table[own & table.environment.isin([file.stem[9:] for file in fresh])].set_index(KEY).value


def regressions(base: pd.Series, head: pd.Series) -> list[tuple]:
    def worse(key: tuple) -> bool:
        factor, amount = next(THRESHOLDS[name] for name in THRESHOLDS if name in key[0])
        old, new = base.get(key, float("nan")), head.get(key, float("nan"))
        return pd.isna(new) or (new > factor * old and new > old + amount)

    return [key for key in head.index.union(base.index) if worse(key)]


def main(base_name: str) -> int:
    found = subprocess.run(["git", "rev-parse", f"{base_name}^{{commit}}", "HEAD"], capture_output=True, text=True)
    if found.returncode:
        print(f"BASE: git knows no commit {base_name!r}", file=sys.stderr)
        return 2
    commits = found.stdout.split()
    base = measure(commits[0], REUSE_SECONDS)
    if base.isna().all():  # nothing usable was stored, as after a change of profile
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
    for key in worse:
        old, new = ("failed" if pd.isna(value := side.get(key)) else f"{value:.4g}" for side in (base, head))
        print(f"worse: {key[0]}({', '.join(filter(None, key[1:3]))}) {old} -> {new}")
    if not worse:
        print(f"HEAD is no worse than {base_name} in any of {len(head)} values.")
    return int(bool(worse))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
