"""Which changes `make bench-check` calls worse."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import ROOT

from dropbench.reporting.history import read_history

check = runpy.run_path(str(ROOT / "benchmarks" / "check.py"))
regressions = check["regressions"]


@pytest.mark.parametrize(
    ("benchmark", "old", "new", "worse"),
    [
        ("track_inference_violations", 0, 1, True),
        ("track_test_error", 0.20, 0.21, False),
        ("track_test_error", 0.20, 0.30, True),
        ("track_test_error", 0.30, 0.20, False),
        ("track_training_step_time", 1e-4, 1.1e-4, False),
        ("track_training_step_time", 1e-4, 1.5e-4, True),
        ("track_parity_error", 0.5, None, True),
        ("track_parity_error", None, 0.5, False),
    ],
)
def test_regressions(benchmark, old, new, worse):
    base, head = (pd.Series({(benchmark, "torch"): value}, dtype=float) for value in (old, new))
    assert bool(regressions(base, head)) == worse


def test_the_failed_check_comes_before_the_times_that_it_voided():
    values = {
        ("tracked.Fast.track_build_time", "torch", "sonar/hidden"): (0.1, None),
        ("tracked.Fast.track_failed_checks", "torch", "gradients"): (0, 7),
        ("tracked.Fast.track_command_time", "dropbench", "report"): (1, 3),
    }
    base, head = (pd.Series({key: pair[side] for key, pair in values.items()}, dtype=float) for side in (0, 1))
    first, second, third = check["lines"](base, head, regressions(base, head))
    assert "torch does not pass the check gradients" in first
    assert second.endswith("1 -> 3")
    assert third.endswith("0.1 -> failed (voided by a failed check)")


SUITE = """
import os
def track_answer(self): return 42
track_answer.version = "1"
profile = os.environ["DROPBENCH_PROFILE"].title()
globals()[profile] = type(profile, (), {"track_answer": globals().pop("track_answer")})
"""


def test_asv_keeps_both_profiles_and_a_hashed_environment_is_found(tmp_path, monkeypatch):
    def run(*words):
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    Path("suite").mkdir()
    Path("suite/__init__.py").touch()
    Path("suite/tracked.py").write_text(SUITE)
    Path("profiles.py").write_text((ROOT / "benchmarks" / "profiles.py").read_text())
    settings = {"version": 1, "project": "p", "repo": ".", "branches": ["HEAD"], "benchmark_dir": "suite"}
    settings |= {"environment_type": "virtualenv", "results_dir": ".asv/results", "plugins": [".profiles"]}
    Path("asv.conf.json").write_text(json.dumps(settings))
    run("git", "init")
    run("git", "-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "--allow-empty", "-m", "Begin")
    commit = run("git", "rev-parse", "HEAD")
    # The name of an existing environment is its interpreter's path.
    (deep := tmp_path / ("long" * 32)).symlink_to(sys.prefix)
    python = deep / Path(sys.executable).relative_to(sys.prefix)
    monkeypatch.setenv("HOME", str(tmp_path))
    run(sys.executable, "-m", "asv", "machine", "--yes")
    for profile in ("fast", "full"):
        monkeypatch.setenv("DROPBENCH_PROFILE", profile)
        run(sys.executable, "-m", "asv", "run", "-E", f"existing:{python}", "--set-commit-hash", commit)
    assert len(list(Path(".asv/results").glob("*/*-env-*.json"))) == 1
    both = {"tracked.Fast.track_answer", "tracked.Full.track_answer"}
    assert set(read_history(Path(".asv/results")).benchmark) == both
    assert [(key[0], value) for key, value in check["stored"](commit, 0).items()] == [(min(both), 42)]
